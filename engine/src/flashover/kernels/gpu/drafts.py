"""DeltaNet over a token and its drafts. A program holds one head's state in its registers for the whole row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin
from flashover.kernels.gpu.deltanet_parts import (
    convolved,
    gated_norm,
    gates,
    head_channels,
    head_state,
    to_ring,
    token_stride,
    unit,
)
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights


@triton.jit(do_not_specialize=["count"])
def _try(
    CARD: constexpr, projected: Ptr, ring: Ptr, memory: Ptr, corrections: Ptr, taps: Ptr, rate: Ptr, bias: Ptr,
    norm: Ptr, out: Ptr, slots: Ptr, positions: Ptr, count: Val, C: constexpr, LENGTH: constexpr, MOST: constexpr,
    WIDTH: constexpr, EPSILON: constexpr,
) -> None:  # fmt: skip
    head, first = tl.program_id(0), tl.program_id(1) * count
    slot, start = tl.load(slots + first).to(tl.int64), tl.load(positions + first)
    key, value = tl.arange(0, C.key_width), tl.arange(0, C.value_width)
    memory = head_state(memory, slot, head, key, value, C)
    m = tl.load(memory, start > 0, 0.0)
    ring += slot * LENGTH * C.channels
    queries, values = head_channels(head, key, value, C)
    weight, head_rate, head_bias = tl.load(norm + value), tl.load(rate + head), tl.load(bias + head)
    dtype: constexpr = projected.dtype.element_ty
    begin(CARD)

    for before in range(count):
        own, position = projected + (first + before) * token_stride(C), start + before
        real = position >= 0
        q = unit(convolved(own, ring, taps, queries, position, before, real, C, LENGTH))
        k = unit(convolved(own, ring, taps, C.keys + queries, position, before, real, C, LENGTH))
        v = convolved(own, ring, taps, values, position, before, real, C, LENGTH)
        q, k, v = q.to(dtype).to(tl.float32), k.to(dtype).to(tl.float32), v.to(dtype).to(tl.float32)
        raw_q, raw_k, raw_v = tl.load(own + queries), tl.load(own + C.keys + queries), tl.load(own + values)
        z = tl.load(own + C.channels + head * C.value_width + value)
        beta, log_decay = gates(own, head_rate, head_bias, head, real, C)

        decay = tl.exp(log_decay)
        m *= decay
        correction = beta * (v - tl.sum(k[:, None] * m, 0))
        m += k[:, None] * correction[None, :]
        o = gated_norm(tl.sum(q[:, None] * m, 0) * C.key_width**-0.5, z, weight, C, EPSILON)
        tl.store(out + (first + before) * C.values + head * C.value_width + value, o)

        written = corrections + ((slot * MOST + before) * C.value_heads + head) * WIDTH
        tl.store(written + key, k)
        tl.store(written + C.key_width + value, correction)
        tl.store(written + C.key_width + C.value_width, decay)
        # The ring is too long for this to meet another head's read.
        to_ring(ring, position, head, queries, values, raw_q, raw_k, raw_v, C, LENGTH)


@triton.jit
def _keep(
    CARD: constexpr, memory: Ptr, corrections: Ptr, slots: Ptr, counts: Ptr, HEADS: constexpr, KEYS: constexpr,
    VALUES: constexpr, MOST: constexpr, WIDTH: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    head, row = tl.program_id(1), tl.program_id(2)
    slot, key, value = (
        tl.load(slots + row).to(tl.int64),
        tl.program_id(0) * TILE + tl.arange(0, TILE),
        tl.arange(0, VALUES),
    )
    memory += ((slot * HEADS + head) * KEYS + key[:, None]) * VALUES + value[None, :]
    m = tl.load(memory)
    for token in range(tl.load(counts + row)):
        written = corrections + ((slot * MOST + token) * HEADS + head) * WIDTH
        m *= tl.load(written + KEYS + VALUES)
        m += tl.load(written + key)[:, None] * tl.load(written + KEYS + value)[None, :]
    tl.store(memory, m)


def try_deltanet(
    card: Card, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor, batch: Batch
) -> Tensor:
    config, rows = weights.config, len(batch.rows)
    out = projected.new_empty(len(projected), config.values)
    card.launch(
        _try, (config.value_heads, rows), projected, state.ring, state.memory, corrections, weights.taps, weights.rate,
        weights.bias, weights.norm, out, batch.slots, batch.positions, len(projected) // rows, config,
        state.ring.shape[1], corrections.shape[1], corrections.shape[3], weights.epsilon, warps=8,
    )  # fmt: skip
    return out


def keep_deltanet(card: Card, memory: Tensor, corrections: Tensor, slots: Tensor, counts: Tensor) -> None:
    _, heads, keys, values = memory.shape
    tile = min(keys, 32)
    card.launch(
        _keep, (keys // tile, heads, len(slots)), memory, corrections, slots, counts, heads, keys, values,
        corrections.shape[1], corrections.shape[3], tile,
    )  # fmt: skip
