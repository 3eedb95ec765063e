"""Attention over the blocks that the indexer chose. The query heads of one key head share each tile of keys."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, scaled, unscaled
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.int8 import stored
from flashover.kernels.operands import AttentionState
from flashover.spec.config import AttentionConfig


@triton.jit
def _seen(positions: Ptr, token: Val, C: constexpr) -> Val:
    length = tl.load(positions + token) + 1
    return tl.minimum(length // C.block, C.blocks) * C.block + length % C.block


@triton.jit
def _store_gated(
    out: Ptr, projected: Ptr, o: Val, token: Val, head: Val, feature: Val, mask: Val, C: constexpr, STRIDE: constexpr
) -> None:
    gate = tl.load(projected + token * STRIDE + (2 * head + 1) * C.width + feature, mask, 0.0).to(tl.float32)
    tl.store(out + (token * C.heads + head) * C.width + feature, o * tl.sigmoid(gate), mask)


@triton.jit
def _gather(CARD: constexpr, cache: Ptr, rows: Val, mask: Val, WIDTH: constexpr, DTYPE: constexpr) -> Val:
    found = tl.load(cache + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask[:, None], 0)
    return unscaled(CARD, found, DTYPE)


@triton.jit
def _attend(
    CARD: constexpr, queries: Ptr, projected: Ptr, visible: Ptr, keys: Ptr, key_scales: Ptr, values: Ptr,
    value_scales: Ptr, positions: Ptr, out: Ptr, pieces: Ptr, masses: Ptr, C: constexpr, STRIDE: constexpr,
    SPAN: constexpr, GROUP: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """With `pieces`, a program takes SPAN of the visible tokens, and leaves its mean and its log mass to `_join`."""
    begin(CARD)
    token, key_head, start = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * SPAN
    stop = tl.minimum(_seen(positions, token, C), start + SPAN)
    if start < stop:
        member, feature = tl.arange(0, GROUP)[:, None], tl.arange(0, C.width)[None, :]
        head, real = key_head * (C.heads // C.key_heads) + member, member < C.heads // C.key_heads
        q = tl.load(queries + (token * C.heads + head) * C.width + feature, real, 0.0)
        peak, mass = tl.full((GROUP,), -float("inf"), tl.float32), tl.zeros((GROUP,), tl.float32)
        total = tl.zeros(q.shape, tl.float32)
        # `Int8` scales go on the scores and the weights, which are fewer than the keys' features. A scale is a 127th of
        # a value, so this keeps its products clear of float16's smallest numbers and cannot overflow.
        lift: constexpr = 1.0 if value_scales is None else 64.0
        for first in range(start, stop, KEYS):
            entry = first + tl.arange(0, KEYS)
            block = tl.load(visible + token * (C.blocks + 1) + entry // C.block, entry < stop, 0).to(tl.int64)
            rows, seen = (block * C.block + entry % C.block) * C.key_heads + key_head, entry < stop
            k = _gather(CARD, keys, rows, seen, C.width, q.dtype)
            v = _gather(CARD, values, rows, seen, C.width, q.dtype)
            scores = scaled(dot(CARD, q, k.T), key_scales, rows[None, :], seen[None, :])
            scores = tl.where(seen[None, :], scores * (C.width**-0.5 * 1.4426950408889634), -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            lifted = scaled(weights * lift, value_scales, rows[None, :], seen[None, :])
            total = dot(CARD, lifted.to(v.dtype), v, total * fade[:, None])
            peak, mass = higher, mass * fade + tl.sum(weights, 1)
        total *= 1 / lift
        if pieces is None:
            _store_gated(out, projected, total / mass[:, None], token, head, feature, real, C, STRIDE)
        else:
            piece = (token * C.heads + head) * tl.num_programs(2) + tl.program_id(2)
            tl.store(pieces + piece * C.width + feature, total / mass[:, None], real)
            tl.store(masses + piece, (peak + tl.log2(mass))[:, None], real)


@triton.jit
def _join(
    CARD: constexpr, projected: Ptr, positions: Ptr, out: Ptr, pieces: Ptr, masses: Ptr, C: constexpr,
    STRIDE: constexpr, SPAN: constexpr, PIECES: constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index, feature = tl.arange(0, triton.next_power_of_2(PIECES)), tl.arange(0, C.width)
    piece, used = (token * C.heads + head) * PIECES + index, index * SPAN < _seen(positions, token, C)
    begin(CARD)
    mass = tl.load(masses + piece, used, -float("inf"))
    means = tl.load(pieces + piece[:, None] * C.width + feature[None, :], used[:, None], 0.0)
    weights = tl.exp2(mass - tl.max(mass))
    o = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    _store_gated(out, projected, o, token, head, feature, feature < C.width, C, STRIDE)


def attend(
    card: Card,
    queries: Tensor,
    projected: Tensor,
    visible: Tensor,
    state: AttentionState,
    config: AttentionConfig,
    batch: Batch,
) -> Tensor:
    tokens, most = len(queries), config.budget + config.block - 1
    keys, warps, stages = attend_tile(card, queries.dtype, tokens)
    span = most if tokens > 64 else max(keys, power_of_2(config.budget) // (32 if tokens <= 4 else 8))
    group = max(16, power_of_2(config.heads // config.key_heads))
    with in_pieces(card, projected, config, batch, span) as (out, count, pieces, masses):
        card.launch(
            _attend, (tokens, config.key_heads, count), queries, projected, visible, *stored(state.keys),
            *stored(state.values), batch.positions, out, pieces, masses, config, projected.shape[1], span, group, keys,
            warps=warps, stages=card.stages(stages, 2 * keys * config.width * queries.itemsize),
        )  # fmt: skip
    return out


@contextmanager
def in_pieces(
    card: Card, projected: Tensor, config: AttentionConfig, batch: Batch, span: int
) -> Iterator[tuple[Tensor, int, Tensor | None, Tensor | None]]:
    """Yield the output, the number of spans and, if that is not one, room for their results, which are then joined."""
    tokens, count = len(projected), cdiv(config.budget + config.block - 1, span)
    out = projected.new_empty(tokens, config.heads * config.width)
    if count == 1:
        yield out, count, None, None
        return
    pieces = out.new_empty(tokens, config.heads, count, config.width, dtype=torch.float32)
    masses = pieces.new_empty(tokens, config.heads, count)
    yield out, count, pieces, masses
    card.launch(
        _join, (tokens, config.heads), projected, batch.positions, out, pieces, masses, config, projected.shape[1],
        span, count,
    )  # fmt: skip


def attend_tile(card: Card, dtype: torch.dtype, tokens: int) -> tuple[int, int, int]:
    """Keys, warps and stages."""
    if not card.roomy(dtype):
        return 16, 8, 1
    return (64, 4, 3) if tokens <= 64 else (32, 2, 3)
