"""Attention over the blocks that the indexer chose. The query heads of one key head share each tile of keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, scaled, sigmoid, unscaled
from flashover.kernels.gpu.neighbours import PARTY, Lists, find_party, unite
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.int8 import stored
from flashover.kernels.operands import AttentionState
from flashover.spec.config import AttentionConfig

# `Int8` scales go on the scores and the weights, which are fewer than the keys' features. A scale is a 127th of a
# value, so this factor keeps its products clear of float16's smallest numbers and cannot overflow.
_LIFT = constexpr(64.0)
_LOWEST = constexpr(-1e30)  # finite, since a query may see nothing of its first tiles

# A party's tile needs this much shared memory. Cards with less also multiply too slowly to gain from it.
_FOR_PARTIES = 200 << 10
_GAIN = 7  # so many tokens can each read a key alone, in the time that a whole party takes for it


@triton.jit
def _seen(positions: Ptr, token: Val, C: constexpr) -> Val:
    length = tl.load(positions + token) + 1
    return tl.minimum(length // C.block, C.blocks) * C.block + length % C.block


@triton.jit
def _store_gated(
    out: Ptr, projected: Ptr, o: Val, token: Val, head: Val, feature: Val, mask: Val, C: constexpr, STRIDE: constexpr
) -> None:
    gate = tl.load(projected + token * STRIDE + (2 * head + 1) * C.width + feature, mask, 0.0).to(tl.float32)
    tl.store(out + (token * C.heads + head) * C.width + feature, o * sigmoid(gate), mask)


@triton.jit
def _gather(CARD: constexpr, cache: Ptr, rows: Val, mask: Val, WIDTH: constexpr, DTYPE: constexpr) -> Val:
    found = tl.load(cache + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask[:, None], 0)
    return unscaled(CARD, found, DTYPE)


@triton.jit
def _fold(
    CARD: constexpr, q: Val, keys: Ptr, key_scales: Ptr, values: Ptr, value_scales: Ptr, rows: Val, real: Val,
    seen: Val, peak: Val, mass: Val, total: Val,
) -> tuple[Val, Val, Val]:  # fmt: skip
    """Take a tile of keys into the running softmax. `seen` says which query sees which of the `real` rows."""
    width: constexpr = q.shape[1]
    k, v = _gather(CARD, keys, rows, real, width, q.dtype), _gather(CARD, values, rows, real, width, q.dtype)
    scores = tl.where(seen, scaled(dot(CARD, q, k.T), key_scales, rows[None, :], real[None, :]), -float("inf"))
    factor: constexpr = width**-0.5 * 1.4426950408889634
    higher = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights, fade = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
    lifted = weights if value_scales is None else scaled(weights * _LIFT, value_scales, rows[None, :], real[None, :])
    return higher, mass * fade + tl.sum(weights, 1), dot(CARD, lifted.to(v.dtype), v, total * fade[:, None])


@triton.jit
def _mean(total: Val, mass: Val, value_scales: Ptr) -> Val:
    return total / (mass if value_scales is None else mass * _LIFT)[:, None]


@triton.jit
def _attend(
    CARD: constexpr, queries: Ptr, projected: Ptr, visible: Ptr, keys: Ptr, key_scales: Ptr, values: Ptr,
    value_scales: Ptr, positions: Ptr, listed: Ptr, out: Ptr, pieces: Ptr, masses: Ptr, C: constexpr, STRIDE: constexpr,
    SPAN: constexpr, GROUP: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """With `pieces`, a program takes SPAN of the visible tokens, and leaves its mean and its log mass to `_join`."""
    token, key_head, start = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * SPAN
    stop = tl.minimum(_seen(positions, token, C), start + SPAN)
    begin(CARD)
    if listed is not None:
        stop = tl.where(tl.load(listed + token) > 0, 0, stop)
    if start < stop:
        member, feature = tl.arange(0, GROUP)[:, None], tl.arange(0, C.width)[None, :]
        head, real = key_head * (C.heads // C.key_heads) + member, member < C.heads // C.key_heads
        q = tl.load(queries + (token * C.heads + head) * C.width + feature, real, 0.0)
        peak, mass = tl.full((GROUP,), _LOWEST, tl.float32), tl.zeros((GROUP,), tl.float32)
        total = tl.zeros(q.shape, tl.float32)
        for first in range(start, stop, KEYS):
            entry = first + tl.arange(0, KEYS)
            block = tl.load(visible + token * (C.blocks + 1) + entry // C.block, entry < stop, 0).to(tl.int64)
            rows, seen = (block * C.block + entry % C.block) * C.key_heads + key_head, entry < stop
            peak, mass, total = _fold(
                CARD, q, keys, key_scales, values, value_scales, rows, seen, seen[None, :], peak, mass, total
            )
        if pieces is None:
            _store_gated(out, projected, _mean(total, mass, value_scales), token, head, feature, real, C, STRIDE)
        else:
            piece = (token * C.heads + head) * tl.num_programs(2) + tl.program_id(2)
            tl.store(pieces + piece * C.width + feature, _mean(total, mass, value_scales), real)
            tl.store(masses + piece, (peak + tl.log2(mass))[:, None], real)


@triton.jit
def _attend_together(
    CARD: constexpr, queries: Ptr, projected: Ptr, keys: Ptr, key_scales: Ptr, values: Ptr, value_scales: Ptr,
    chunks: Ptr, lengths: Ptr, places: Ptr, seers: Ptr, out: Ptr, C: constexpr, STRIDE: constexpr, MOST: constexpr,
    HEADS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """A program takes HEADS heads of a party's tokens through its list. Later parties have more, and so start first."""
    begin(CARD)
    party = (tl.num_programs(2) - 1 - tl.program_id(2)).to(tl.int64)
    first, count = find_party(chunks, party)
    length = tl.load(lengths + first, count > 0, 0)
    if length > 0:
        both, feature, key_head = tl.arange(0, PARTY * HEADS)[:, None], tl.arange(0, C.width)[None, :], tl.program_id(1)
        token, member = first + both // HEADS, tl.program_id(0) * HEADS + both % HEADS
        head = key_head * (C.heads // C.key_heads) + member
        real = (both // HEADS < count) & (member < C.heads // C.key_heads)
        q = tl.load(queries + (token * C.heads + head) * C.width + feature, real, 0.0)
        peak, mass = tl.full((PARTY * HEADS,), _LOWEST, tl.float32), tl.zeros((PARTY * HEADS,), tl.float32)
        total, every = tl.zeros(q.shape, tl.float32), tl.full((KEYS,), True, tl.int1)
        for done in range(0, length, KEYS):
            entry = party * MOST + done + tl.arange(0, KEYS)
            rows = tl.load(places + entry).to(tl.int64) * C.key_heads + key_head
            seen = tl.load(seers + entry)[None, :] & 1 << both // HEADS != 0
            peak, mass, total = _fold(
                CARD, q, keys, key_scales, values, value_scales, rows, every, seen, peak, mass, total
            )
        mean = _mean(total, tl.where(mass == 0, 1.0, mass), value_scales)  # a row past the party's end sees nothing
        _store_gated(out, projected, mean, token, head, feature, real, C, STRIDE)


@triton.jit
def _join(
    CARD: constexpr, projected: Ptr, positions: Ptr, out: Ptr, pieces: Ptr, masses: Ptr, C: constexpr,
    STRIDE: constexpr, SPAN: constexpr, PIECES: constexpr, FEATURES: constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index, feature = tl.arange(0, triton.next_power_of_2(PIECES)), tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)
    piece, used = (token * C.heads + head) * PIECES + index, index * SPAN < _seen(positions, token, C)
    begin(CARD)
    mass = tl.load(masses + piece, used, -float("inf"))
    means = tl.load(pieces + piece[:, None] * C.width + feature[None, :], used[:, None], 0.0)
    weights = tl.exp2(mass - tl.max(mass))
    o = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    _store_gated(out, projected, o, token, head, feature, feature < C.width, C, STRIDE)


def attend_together(
    card: Card, queries: Tensor, projected: Tensor, lists: Lists, state: AttentionState, config: AttentionConfig,
    batch: Batch, out: Tensor,
) -> None:  # fmt: skip
    """Write the output of the tokens whose party has a list."""
    group = config.heads // config.key_heads
    heads = 2 if group % 4 else 4
    card.launch(
        _attend_together, (cdiv(group, heads), config.key_heads, len(lists.places)), queries, projected,
        *stored(state.keys), *stored(state.values), batch.chunks, *lists, out, config, projected.shape[1],
        lists.places.shape[1], heads, 64, warps=2 * heads, stages=3,
    )  # fmt: skip


def attend(
    card: Card,
    queries: Tensor,
    projected: Tensor,
    visible: Tensor,
    state: AttentionState,
    config: AttentionConfig,
    batch: Batch,
    together: Callable[..., None] = attend_together,
) -> Tensor:
    tokens, most = len(queries), config.budget + config.block - 1
    keys, spans, warps, stages = attend_tile(card, queries.dtype, tokens)
    span = most if spans == 1 else max(keys, power_of_2(config.budget) // spans)
    group = max(16, power_of_2(config.heads // config.key_heads))
    with in_pieces(card, projected, config, batch, span) as (out, count, pieces, masses):
        listed = None
        if count == 1 and not batch.decoding and card.roomy(queries.dtype) and card.shared_memory >= _FOR_PARTIES:
            lists = unite(card, visible, len(state.keys), config, batch, _GAIN)
            together(card, queries, projected, lists, state, config, batch, out)
            listed = lists.lengths
        card.launch(
            _attend, (tokens, config.key_heads, count), queries, projected, visible, *stored(state.keys),
            *stored(state.values), batch.positions, listed, out, pieces, masses, config, projected.shape[1], span,
            group, keys, warps=warps, stages=card.stages(stages, 2 * keys * config.width * queries.itemsize),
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
    features = min(config.width, 32) if count > 16 else config.width
    card.launch(
        _join, (tokens, config.heads, config.width // features), projected, batch.positions, out, pieces, masses,
        config, projected.shape[1], span, count, features,
    )  # fmt: skip


def attend_tile(card: Card, dtype: torch.dtype, tokens: int) -> tuple[int, int, int, int]:
    """Keys, the spans into which a whole budget of them is cut, warps and stages."""
    spans = 1 if tokens > 64 else 32 if tokens <= 4 else 16 if tokens <= 8 else 8
    if not card.roomy(dtype):
        return 16, spans, 8, 1
    return (64, spans, 4, 3) if tokens <= 64 else (32, spans, 2, 3)
