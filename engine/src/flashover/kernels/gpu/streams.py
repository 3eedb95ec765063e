"""Hyper-connections."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, inverse_rms, prefetch, scaled, sigmoid, silu, sum_parts
from flashover.kernels.gpu.dense import widen
from flashover.kernels.gpu.matrices import numbers_of, tensors_of
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.int8 import Matrix
from flashover.kernels.operands import BlockOutput


@triton.jit
def _inject_and_norm(
    CARD: constexpr, streams: Ptr, earlier_gate: Ptr, earlier_parts: Ptr, EARLIER_PARTS: constexpr, gate: Ptr,
    parts: Ptr, PARTS: constexpr, weight: Ptr, normed: Ptr, DEFERRED: constexpr, STREAMS: constexpr, HIDDEN: constexpr,
    EACH: constexpr, EPSILON: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    inside = columns < HIDDEN
    early: constexpr = EACH == 1 and parts is not None
    if normed is not None and EACH == 1:
        scale = tl.load(weight + tl.program_id(1) * HIDDEN + columns, inside)
    if early:
        row = token * STREAMS + tl.program_id(1)
        x, share = tl.load(streams + row * HIDDEN + columns, inside, 0.0), tl.load(gate + row)
    begin(CARD)
    own, stride = token * HIDDEN + columns, tl.num_programs(0).to(tl.int64) * HIDDEN
    if earlier_parts is not None:
        earlier = sum_parts(earlier_parts + own, inside, stride, EARLIER_PARTS)
    if parts is not None:
        y = sum_parts(parts + own, inside, stride, PARTS)
    for each in tl.static_range(EACH):
        stream = tl.program_id(1) * EACH + each
        places = (token * STREAMS + stream) * HIDDEN + columns
        if normed is not None and EACH > 1:
            scale = tl.load(weight + stream * HIDDEN + columns, inside)
        if not early:
            x = tl.load(streams + places, inside, 0.0)
        if earlier_parts is not None:
            x += tl.load(earlier_gate + token * STREAMS + stream) * earlier
        if parts is not None:
            x += (share if early else tl.load(gate + token * STREAMS + stream)) * y
            if not DEFERRED:
                tl.store(streams + places, x, inside)
        if normed is not None:
            tl.store(normed + places, x * inverse_rms(x, HIDDEN, EPSILON) * scale, inside)


@triton.jit
def _activate(
    CARD: constexpr, lowered: Ptr, hidden: Ptr, gate: Ptr, PARTS: constexpr, RANK: constexpr,
    GATES: constexpr, STRIDE: constexpr, STREAMS: constexpr, IN_FRAGMENTS: constexpr,
) -> None:  # fmt: skip
    token, width = tl.program_id(0), RANK + GATES
    columns = tl.arange(0, triton.next_power_of_2(RANK + GATES))
    begin(CARD)
    x = sum_parts(lowered + token * STRIDE + columns, columns < width, tl.num_programs(0) * STRIDE, PARTS) / STREAMS
    if IN_FRAGMENTS:
        thread, word = token % 8 * 4 + columns // 2 % 4, columns // 8 % 2 * 2 + token // 8 % 2
        places = token // 16 * 16 * RANK + columns // 16 * 256 + thread * 8 + word * 2 + columns % 2
    else:
        places = token * RANK + columns
    tl.store(hidden + places, silu(x), columns < RANK)
    if GATES > 0:
        tl.store(gate + token * GATES + columns - RANK, 2 * tl.sigmoid(x), (columns >= RANK) & (columns < width))


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    CARD: constexpr, normed: Ptr, hidden: Ptr, up: Ptr, scales: Ptr, steps: Ptr, out: Ptr, tokens: Val,
    STREAMS: constexpr, HIDDEN: constexpr, RANK: constexpr, TOKENS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """A program takes the same columns of every stream, so that their mean stays in its registers."""
    lanes: constexpr = triton.next_power_of_2(STREAMS)
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    both = tl.arange(0, lanes * COLUMNS)
    stream, column = both // COLUMNS, tl.program_id(0) * COLUMNS + both % COLUMNS
    features, real = stream * HIDDEN + column, (stream < STREAMS) & (column < HIDDEN)
    if TOKENS <= 16:
        lines = tl.minimum(64 * tl.arange(0, triton.next_power_of_2(triton.cdiv(RANK, 64))), RANK - 1)
        prefetch(CARD, up + tl.where(real, features, 0)[:, None] * RANK + lines[None, :])
    begin(CARD)
    x = tl.load(normed + token * (STREAMS * HIDDEN) + features[None, :], (token < tokens) & real[None, :], 0.0)
    logits = tl.zeros((TOKENS, lanes * COLUMNS), tl.float32)
    for step in range(0, RANK, DEPTH):
        k = step + tl.arange(0, DEPTH)[None, :]
        low = tl.load(hidden + token * RANK + k, (token < tokens) & (k < RANK), 0.0)
        tile = tl.load(up + features[:, None] * RANK + k, real[:, None] & (k < RANK), 0)
        weights = numbers_of(CARD, tile, steps, tl.where(real, features, 0), step, RANK, 32, low.dtype)
        logits = dot(CARD, low, weights.T, logits)
    logits = scaled(logits, scales, features[None, :], real[None, :])
    mean = tl.sum(tl.reshape(sigmoid(logits) * x.to(tl.float32), (TOKENS, lanes, COLUMNS)), 1) / STREAMS
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + token * HIDDEN + columns, mean, (token < tokens) & (columns < HIDDEN))


def inject(card: Card, streams: Tensor, update: BlockOutput) -> None:
    _pass_over_streams(card, streams, update, None, None, 0.0)


def inject_and_norm(
    card: Card, streams: Tensor, update: BlockOutput | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    normed = torch.empty_like(streams, dtype=dtype)
    _pass_over_streams(card, streams, update, weight, normed, epsilon)
    return normed


def activate(
    card: Card, normed: Tensor, lowered: Tensor, rank: int, in_fragments: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the low-rank hidden values, and the gate.

    A fragment is 16 values of 16 tokens, in the order of the registers in which a warp gives them to a tensor core.
    """
    tokens, streams, _ = normed.shape
    hidden = normed.new_empty(cdiv(tokens, 16) * 16 if in_fragments else tokens, rank)
    gate = lowered.new_empty(tokens, lowered.shape[2] - rank)
    card.launch(
        _activate, (tokens,), lowered, hidden, gate, len(lowered), rank, gate.shape[1], lowered.stride(1), streams,
        in_fragments, warps=4 if tokens <= 256 else 1, registers=128,
    )  # fmt: skip
    return hidden, gate


def mix_streams(card: Card, normed: Tensor, lowered: Tensor, up: Matrix) -> tuple[Tensor, Tensor]:
    (tokens, streams, width), rank = normed.shape, up.shape[1]
    out = normed.new_empty(tokens, width)
    if tokens > 256 and not isinstance(up, Tensor):  # each tile of tokens would otherwise unpack it again
        up = widen(card, up, normed.dtype)
    hidden, gate = activate(card, normed, lowered, rank)
    rows, columns, depth, warps, stages = mix_tile(card, tokens, normed.dtype)
    stages = card.stages(stages, (rows + power_of_2(streams) * columns) * depth * normed.itemsize)
    grid = cdiv(width, columns), cdiv(tokens, rows)
    card.launch(
        _mix, grid, normed, hidden, *tensors_of(up)[:3], out, tokens, streams, width, rank, rows, columns, depth,
        warps=warps, stages=stages,
    )  # fmt: skip
    return out, gate


def mix_tile(card: Card, tokens: int, dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    """Tokens, columns, depth, warps and stages."""
    if not card.roomy(dtype):
        return 8, 16, 32, 4, 2
    if tokens <= 16:
        return 16, 8, 64, 2, 6
    return (power_of_2(tokens), 8, 64, 4, 6) if tokens <= 64 else (64, 32, 64, 4, 3)


def _pass_over_streams(
    card: Card,
    streams: Tensor,
    update: BlockOutput | None,
    weight: Tensor | None,
    normed: Tensor | None,
    epsilon: float,
) -> None:
    tokens, count, hidden = streams.shape
    earlier, deferred = (update.earlier, update.deferred) if update else (None, False)
    each = 1 if tokens <= 64 else count  # few tokens need more programs; many should read their parts only once
    card.launch(
        _inject_and_norm, (tokens, count // each), streams, *_operands(earlier), *_operands(update), weight, normed,
        deferred, count, hidden, each, epsilon, warps=16 if hidden > 2048 else 4,
        registers=0 if each > 1 and card.ptx else 128,
    )  # fmt: skip


def _operands(update: BlockOutput | None) -> tuple[Tensor | None, Tensor | None, int]:
    return (update.gate, update.parts.contiguous(), len(update.parts)) if update else (None, None, 0)
