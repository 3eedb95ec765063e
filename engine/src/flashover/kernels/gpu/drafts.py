"""DeltaNet over a token and its drafts, which are one short chunk in the terms of `deltanet.py`."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, silu
from flashover.kernels.gpu.deltanet import finish
from flashover.kernels.gpu.deltanet_parts import from_ring, from_row, gates, head_state, invert, token_stride, unit
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights, RoundUpdates


@triton.jit
def _recall(CARD: constexpr, keys: Val, m: Val) -> Val:
    """These corrections stay in the state, so tensor cores get it in two halves, with twice the type's digits."""
    if CARD.tensor_cores and keys.dtype != tl.float32:
        high = m.to(keys.dtype)
        found = dot(CARD, keys, (m - high.to(tl.float32)).to(keys.dtype), dot(CARD, keys, high))
    else:
        found = dot(CARD, keys.to(tl.float32), m)
    return found


@triton.jit
def _finite(x: Val) -> Val:
    return tl.abs(x) < float("inf")


@triton.jit(do_not_specialize=["count"])
def _try(
    CARD: constexpr, projected: Ptr, ring: Ptr, memory: Ptr, corrections: Ptr, taps: Ptr, rate: Ptr, bias: Ptr,
    out: Ptr, slots: Ptr, positions: Ptr, count: Val, C: constexpr, LENGTH: constexpr, MOST: constexpr,
    WIDTH: constexpr, VALUES: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """A product takes at least 16 rows, so a tile holds the queries of 8 TOKENS or more, and then their keys."""
    head, first = tl.program_id(1), tl.program_id(2) * count
    slot, start = tl.load(slots + first).to(tl.int64), tl.load(positions + first)
    key, value = tl.arange(0, C.key_width), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    m = tl.load(head_state(memory, slot, head, key, value, C), start > 0, 0.0)
    head_rate, head_bias = tl.load(rate + head), tl.load(bias + head)
    dtype: constexpr = projected.dtype.element_ty
    group: constexpr = C.value_heads // C.key_heads
    i = tl.arange(0, 2 * TOKENS)
    row, column, token = i[:, None], i[None, :], i[:, None] % TOKENS
    inside, is_key = token < count, row >= TOKENS
    writes, ring = inside & is_key, ring + slot * LENGTH * C.channels
    keys = row // TOKENS * C.keys + head // group * C.key_width + key[None, :]
    values = 2 * C.keys + head * C.value_width + value[None, :]
    qk = from_ring(ring, taps, keys, start, token, C, LENGTH)
    v = from_ring(ring, taps, values, start, token, C, LENGTH)
    begin(CARD)

    own, newest = projected + (first + token) * token_stride(C), ring + (start + token & LENGTH - 1) * C.channels
    raw_qk, raw_v = tl.load(own + keys, inside, 0.0), tl.load(own + values, inside, 0.0)
    gated = projected + (first + i % TOKENS) * token_stride(C)
    beta, log_decay = gates(gated, head_rate, head_bias, head, i % TOKENS < count, C)
    qk = unit(silu(qk + from_row(own, taps, keys, token, inside, C))).to(dtype)
    v = silu(v + from_row(own, taps, values, token, inside, C)).to(dtype).to(tl.float32)
    # The ring is too long for these to meet another program's reads.
    tl.store(newest + keys, raw_qk, inside & (tl.program_id(0) == 0) & (head % group == 0))
    tl.store(newest + values, raw_v, writes)

    total = tl.reshape(tl.cumsum(tl.reshape(log_decay, (2, TOKENS)), 1), (2 * TOKENS,))
    causal, decay = (column >= TOKENS) & (token >= column - TOKENS), tl.exp(total[:, None] - total[None, :])
    overlaps = tl.where(causal, dot(CARD, qk, qk.T) * decay, 0.0)
    recalled = tl.exp(total)[:, None] * _recall(CARD, qk, m)
    lower, errors = beta[:, None] * overlaps, beta[:, None] * (v - recalled)
    # Zero times NaN is NaN, so a draft that is not finite stays out of the products. Only its own output shows it.
    solver = invert(CARD, tl.where((row > column) & _finite(lower), lower, 0.0), TOKENS)
    u = dot(CARD, solver, tl.where(writes & _finite(errors), errors, 0.0))
    o = dot(CARD, overlaps, u, tl.where(_finite(errors), recalled, errors))
    tl.store(out + (first + token) * C.values + head * C.value_width + value[None, :], o, inside & ~is_key)
    written = corrections + ((slot * MOST + token) * C.value_heads + head) * WIDTH
    tl.store(written + C.key_width + value[None, :], u, writes)
    if tl.program_id(0) == 0:
        tl.store(written + key[None, :], qk, writes)
        tl.store(written + C.key_width + C.value_width, tl.exp(log_decay)[:, None], writes)


@triton.jit
def _floats_at(address: Ptr) -> Ptr:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def _keep(
    CARD: constexpr, addresses: Ptr, slots: Ptr, counts: Ptr, HEADS: constexpr, KEYS: constexpr, VALUES: constexpr,
    MOST: constexpr, WIDTH: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    tiles: constexpr = KEYS // TILE
    head, layer, row = tl.program_id(0) // tiles, tl.program_id(1), tl.program_id(2)
    memory, corrections = _floats_at(addresses + 2 * layer), _floats_at(addresses + 2 * layer + 1)
    slot = tl.load(slots + row).to(tl.int64)
    key, value = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE), tl.arange(0, VALUES)
    memory += ((slot * HEADS + head) * KEYS + key[:, None]) * VALUES + value[None, :]
    m = tl.load(memory)
    begin(CARD)
    for token in range(tl.load(counts + row)):
        written = corrections + ((slot * MOST + token) * HEADS + head) * WIDTH
        m *= tl.load(written + KEYS + VALUES)
        m += tl.load(written + key)[:, None] * tl.load(written + KEYS + value)[None, :]
    tl.store(memory, m)


def try_deltanet(
    card: Card, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor, batch: Batch
) -> Tensor:
    config, rows = weights.config, len(batch.rows)
    count = len(projected) // rows
    out = projected.new_empty(len(projected), config.values)
    values, warps = (64, 4) if card.roomy(projected.dtype) else (16, 8)
    values = min(config.value_width, values)
    card.launch(
        _try, (config.value_width // values, config.value_heads, rows), projected, state.ring, state.memory,
        corrections, weights.taps, weights.rate, weights.bias, out, batch.slots, batch.positions, count, config,
        state.ring.shape[1], corrections.shape[1], corrections.shape[3], values, max(8, triton.next_power_of_2(count)),
        warps=warps,
    )  # fmt: skip
    return finish(card, out, projected, weights)


def keep_deltanet(card: Card, updates: RoundUpdates, slots: Tensor, counts: Tensor) -> None:
    (_, heads, keys, values), (_, most, _, width) = updates.memories[0].shape, updates.corrections[0].shape
    tile = min(keys, 32)
    grid = heads * keys // tile, len(updates.memories), len(slots)
    card.launch(_keep, grid, updates.addresses, slots, counts, heads, keys, values, most, width, tile)
