"""Gated DeltaNet: one fused kernel for decoding, and the chunked form for prefill.

Within a chunk, let G be the running sum of log decays, D[i, j] = exp(G[i] - G[j]) and M the state before it. Then

    U = (I + beta * tril(K K' * D, -1))^-1 beta (V - exp(G) K M)      the corrections that the tokens write
    O = exp(G) Q M + tril(Q K' * D) U
    M = exp(G[-1]) M + K' (D[-1] U)

The two square matrices do not depend on M, so all chunks compute them at once, and only products are sequential.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, remember, silu
from flashover.kernels.gpu.deltanet_parts import (
    convolved,
    convolved_in_row,
    gated_norm,
    gates,
    head_state,
    invert,
    token_stride,
    unit,
)
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights


@triton.jit
def _step(
    CARD: constexpr, projected: Ptr, ring: Ptr, memory: Ptr, taps: Ptr, rate: Ptr, bias: Ptr, norm: Ptr, out: Ptr,
    slots: Ptr, positions: Ptr, C: constexpr, LENGTH: constexpr, EPSILON: constexpr,
) -> None:  # fmt: skip
    """The query, key, value and gate are the rows of one tile. Triton would repeat a shorter one in every warp."""
    head, token = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token)
    key, value = tl.arange(0, C.key_width), tl.arange(0, C.value_width)
    memory = head_state(memory, slot, head, key, value, C)
    m = tl.load(memory, position > 0, 0.0)
    wide: constexpr = max(C.key_width, C.value_width)
    group: constexpr = C.value_heads // C.key_heads
    row, feature = tl.arange(0, 4)[:, None], tl.arange(0, wide)[None, :]
    keyed, gate = row < 2, row == 3
    channels = row * C.keys + head // group * C.key_width
    channels = tl.where(keyed, channels, 2 * C.keys + (row - 2) * C.values + head * C.value_width) + feature
    inside = feature < tl.where(keyed, C.key_width, C.value_width)
    ring, taps, mixes = ring + slot * LENGTH * C.channels + channels, taps + channels, inside & ~gate
    x, own_tap = tl.zeros((4, wide), tl.float32), tl.load(taps + (C.taps - 1) * C.channels, mixes, 0.0)
    for back in tl.static_range(1, constexpr(C.taps)):
        before = tl.load(ring + (position - back & LENGTH - 1) * C.channels, mixes & (back <= position), 0.0)
        x += before.to(tl.float32) * tl.load(taps + (C.taps - 1 - back) * C.channels, mixes, 0.0)
    weight, head_rate, head_bias = tl.load(norm + value), tl.load(rate + head), tl.load(bias + head)
    begin(CARD)

    own = projected + token * token_stride(C)
    raw = tl.load(own + channels, inside, 0.0)
    beta, log_decay = gates(own, head_rate, head_bias, head, position >= 0, C)
    x = silu(x + own_tap * raw.to(tl.float32))
    x = tl.where(gate, raw, tl.where(keyed, unit(x), x).to(raw.dtype))  # rounded as in prefill, so that the lanes agree
    x = tl.reshape(x.to(tl.float32), (4 * wide,))
    q, k = tl.gather(x, key, 0)[:, None], tl.gather(x, wide + key, 0)[:, None]
    v, z = tl.gather(x, 2 * wide + value, 0), tl.gather(x, 3 * wide + value, 0)

    m *= tl.exp(log_decay)
    m += k * (beta * (v - tl.sum(k * m, 0)))[None, :]
    tl.store(memory, m)
    o = gated_norm(tl.sum(q * m, 0) * C.key_width**-0.5, z, weight, C, EPSILON)
    tl.store(out + token * C.values + head * C.value_width + value, o)
    # Of the heads that share a query and a key, the first writes them.
    tl.store(ring + (position & LENGTH - 1) * C.channels, raw, mixes & (~keyed | (head % group == 0)))


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    CARD: constexpr, projected: Ptr, ring: Ptr, taps: Ptr, mixed: Ptr, slots: Ptr, positions: Ptr, before: Ptr,
    tokens: Val, C: constexpr, LENGTH: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    inside = token < tokens
    ring += tl.load(slots + token, inside, 0).to(tl.int64) * LENGTH * C.channels
    position, offset = tl.load(positions + token, inside, 0), tl.load(before + token, inside, 0)
    channels = tl.program_id(0) * C.key_width + tl.arange(0, C.key_width)[None, :]
    if C.channels % C.key_width != 0:
        channels = tl.minimum(channels, C.channels - 1)
    own = projected + token * token_stride(C)
    if tl.min(offset) >= C.taps - 1:  # nearly always, and so the ring costs nothing
        x = convolved_in_row(own, taps, channels, inside, C)
    else:
        x = convolved(own, ring, taps, channels, position, offset, inside, C, LENGTH)
    if tl.program_id(0) < 2 * C.key_heads:
        x = unit(x)
    tl.store(mixed + token * C.channels + channels, x, inside)


@triton.jit
def _within_chunks(
    CARD: constexpr, projected: Ptr, mixed: Ptr, rate: Ptr, bias: Ptr, chunks: Ptr, solvers: Ptr, readers: Ptr,
    decays: Ptr, C: constexpr, SIZE: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Write each token's row of the two square matrices, [tokens, heads, SIZE], and its G, [tokens, heads]."""
    begin(CARD)
    head, chunk = tl.program_id(0), tl.program_id(1)
    i = tl.arange(0, SIZE)
    token, inside = tl.load(chunks + 2 * chunk).to(tl.int64) + i, i < tl.load(chunks + 2 * chunk + 1)
    beta, log_decay = gates(
        projected + token * token_stride(C), tl.load(rate + head), tl.load(bias + head), head, inside, C
    )
    total = tl.cumsum(log_decay, 0)
    tl.store(decays + token * C.value_heads + head, total, inside)

    queries = mixed + token[:, None] * C.channels + head // (C.value_heads // C.key_heads) * C.key_width
    qk, kk = tl.zeros((SIZE, SIZE), tl.float32), tl.zeros((SIZE, SIZE), tl.float32)
    for step in range(0, C.key_width, DEPTH):
        columns = step + tl.arange(0, DEPTH)[None, :]
        q, k = (
            tl.load(queries + columns, inside[:, None], 0.0),
            tl.load(queries + C.keys + columns, inside[:, None], 0.0),
        )
        qk, kk = dot(CARD, q, k.T, qk), dot(CARD, k, k.T, kk)
    row, column = i[:, None], i[None, :]
    decay = tl.exp(tl.where(row >= column, total[:, None] - total[None, :], -float("inf")))
    places = (token[:, None] * C.value_heads + head) * SIZE + column
    tl.store(readers + places, qk * decay, inside[:, None])

    # The inverse's entries are near 1 at most, so float16's precision serves it better than bfloat16's range.
    exact: constexpr = tl.float32 if mixed.dtype.element_ty == tl.float32 else tl.float16
    inverse = invert(CARD, tl.where(row > column, beta[:, None] * kk * decay, 0.0).to(exact), SIZE)
    tl.store(solvers + places, inverse * beta[None, :], inside[:, None])


@triton.jit
def _across_chunks(
    CARD: constexpr, mixed: Ptr, solvers: Ptr, readers: Ptr, decays: Ptr, memory: Ptr, out: Ptr, rows: Ptr, slots: Ptr,
    positions: Ptr, C: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    head = tl.program_id(1)
    dtype: constexpr = mixed.dtype.element_ty
    first, count = tl.load(rows + 2 * tl.program_id(2)).to(tl.int64), tl.load(rows + 2 * tl.program_id(2) + 1)
    i, key = tl.arange(0, SIZE), tl.arange(0, C.key_width)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    memory += (
        (tl.load(slots + first).to(tl.int64) * C.value_heads + head) * C.key_width + key[:, None]
    ) * C.value_width + value
    m = tl.load(memory, tl.load(positions + first) > 0, 0.0)
    queries = head // (C.value_heads // C.key_heads) * C.key_width + key[None, :]
    for done in range(0, count, SIZE):
        token, inside = first + done + i[:, None], done + i[:, None] < count
        q = tl.load(mixed + token * C.channels + queries, inside, 0.0)
        k = tl.load(mixed + token * C.channels + C.keys + queries, inside, 0.0)
        v = tl.load(mixed + token * C.channels + 2 * C.keys + head * C.value_width + value, inside, 0.0)
        square = (token * C.value_heads + head) * SIZE + i[None, :]
        solver, reader = tl.load(solvers + square, inside, 0.0), tl.load(readers + square, inside, 0.0)
        total = tl.load(decays + (first + tl.minimum(done + i, count - 1)) * C.value_heads + head)[:, None]
        last = tl.load(decays + (first + tl.minimum(done + SIZE, count) - 1) * C.value_heads + head)

        before = m.to(dtype)
        u = dot(CARD, solver, (v.to(tl.float32) - tl.exp(total) * dot(CARD, k, before)).to(dtype))
        o = dot(CARD, reader, u.to(dtype), tl.exp(total) * dot(CARD, q, before))
        tl.store(out + token * C.values + head * C.value_width + value, o, inside)
        m = dot(CARD, k.T, (u * tl.exp(last - total)).to(dtype), m * tl.exp(last))
    tl.store(memory, m)


@triton.jit
def _finish(
    CARD: constexpr, out: Ptr, projected: Ptr, norm: Ptr, C: constexpr, HEADS: constexpr, EPSILON: constexpr
) -> None:
    begin(CARD)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    value, inside = tl.arange(0, C.value_width)[None, :], head < C.value_heads
    out += token * C.values + head * C.value_width + value
    z = tl.load(projected + token * token_stride(C) + C.channels + head * C.value_width + value, inside, 0.0)
    o = tl.load(out, inside, 0.0).to(tl.float32) * C.key_width**-0.5
    tl.store(out, gated_norm(o, z, tl.load(norm + value), C, EPSILON), inside)


def within_chunks(
    card: Card, projected: Tensor, mixed: Tensor, weights: DeltaNetWeights, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what does not depend on the state: the two square matrices, and G."""
    config, tokens, heads = weights.config, len(mixed), weights.config.value_heads
    solvers, readers = projected.new_empty(2, tokens, heads, CHUNK)
    decays = projected.new_empty(tokens, heads, dtype=torch.float32)
    depth, _, warps, _ = chunk_tile(card, projected.dtype)
    card.launch(
        _within_chunks, (heads, len(batch.chunks)), projected, mixed, weights.rate, weights.bias, batch.chunks, solvers,
        readers, decays, config, CHUNK, min(depth, config.key_width), warps=warps,
        registers=168 if warps == 4 else 0,  # so that three programs share a processor
    )  # fmt: skip
    return solvers, readers, decays


def through_chunks(
    card: Card, projected: Tensor, mixed: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch,
    out: Tensor,
) -> None:  # fmt: skip
    """Advance the state by the convolved tokens, `mixed`, and write their output before its norm."""
    config, squares = weights.config, within_chunks(card, projected, mixed, weights, batch)
    _, values, warps, stages = chunk_tile(card, projected.dtype)
    values = min(values, config.value_width)
    stages = card.stages(stages, CHUNK * (2 * config.key_width + 2 * CHUNK + values) * projected.itemsize)
    card.launch(
        _across_chunks, (config.value_width // values, config.value_heads, len(batch.rows)), mixed, *squares,
        state.memory, out, batch.rows, batch.slots, batch.positions, config, CHUNK, values, warps=warps, stages=stages,
    )  # fmt: skip


def deltanet(
    card: Card,
    projected: Tensor,
    weights: DeltaNetWeights,
    state: DeltaNetState,
    batch: Batch,
    through_chunks: Callable[..., None] = through_chunks,
) -> Tensor:
    config, tokens, length = weights.config, len(projected), state.ring.shape[1]
    heads, out = config.value_heads, projected.new_empty(tokens, config.values)
    if batch.decoding:
        warps = 4 if card.ptx and heads * tokens > card.processors else 8  # two programs of 4 share a processor
        card.launch(
            _step, (heads, tokens), projected, state.ring, state.memory, weights.taps, weights.rate, weights.bias,
            weights.norm, out, batch.slots, batch.positions, config, length, weights.epsilon, warps=warps,
        )  # fmt: skip
        return out

    mixed = projected.new_empty(tokens, config.channels)
    card.launch(
        _convolve, (cdiv(config.channels, config.key_width), cdiv(tokens, 32)), projected, state.ring,
        weights.taps, mixed, batch.slots, batch.positions, batch.before, tokens, config, length, 32, warps=8,
    )  # fmt: skip
    remember(card, projected, state.ring, batch)
    through_chunks(card, projected, mixed, weights, state, batch, out)
    return finish(card, out, projected, weights)


def finish(card: Card, out: Tensor, projected: Tensor, weights: DeltaNetWeights) -> Tensor:
    """Norm and gate the output, in place."""
    grid = len(out), cdiv(weights.config.value_heads, 16)
    card.launch(_finish, grid, out, projected, weights.norm, weights.config, 16, weights.epsilon)
    return out


def chunk_tile(card: Card, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Key features at a time within a chunk, value features of a program across chunks, warps and stages."""
    return (128, 64, 4, 3) if card.roomy(dtype) else (16, 16, 16, 1)
