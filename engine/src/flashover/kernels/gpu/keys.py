"""Norms, rotation and the pages of sparse attention."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, earlier, inverse_rms, remember
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.int8 import stored
from flashover.kernels.operands import AttentionState, AttentionWeights


@triton.jit
def _features(WIDTH: constexpr, PAIRS: constexpr) -> tuple[Val, Val]:
    """Return a head's features and the partner that each one turns with."""
    feature = tl.arange(0, WIDTH)[None, :]
    return feature, tl.where(feature < PAIRS, feature + PAIRS, feature - PAIRS)


@triton.jit
def _turned(
    x: Val, other: Val, norm: Ptr, rotation: Ptr, WIDTH: constexpr, PAIRS: constexpr, EPSILON: constexpr
) -> Val:
    feature, partner = _features(WIDTH, PAIRS)
    turns, pair = feature < 2 * PAIRS, feature % PAIRS
    cos, sin = tl.load(rotation + pair, turns, 1.0), tl.load(rotation + PAIRS + pair, turns, 0.0)
    other *= tl.load(norm + partner, turns, 0.0) * tl.where(feature < PAIRS, -sin, sin)
    return (x * tl.load(norm + feature) * cos + other) * inverse_rms(x, WIDTH, EPSILON)


@triton.jit
def _turn_heads(
    source: Ptr, norm: Ptr, rotation: Ptr, head: Val, HEADS: constexpr, STRIDE: constexpr, WIDTH: constexpr,
    PAIRS: constexpr, EPSILON: constexpr,
) -> Val:  # fmt: skip
    feature, partner = _features(WIDTH, PAIRS)
    x = tl.load(source + head * STRIDE + feature, head < HEADS, 0.0).to(tl.float32)
    other = tl.load(source + head * STRIDE + partner, (head < HEADS) & (feature < 2 * PAIRS), 0.0).to(tl.float32)
    return _turned(x, other, norm, rotation, WIDTH, PAIRS, EPSILON).to(source.dtype.element_ty)


@triton.jit
def _store_heads(target: Ptr, scales: Ptr, x: Val, place: Val, head: Val, HEADS: constexpr, WIDTH: constexpr) -> None:
    """With `scales`, as `Int8`."""
    rows = place * HEADS + head
    if scales is not None:
        scale = (tl.max(tl.abs(x.to(tl.float32)), 1, keep_dims=True) / 127).to(x.dtype)
        tl.store(scales + rows, scale, head < HEADS)
        steps = tl.div_rn(x.to(tl.float32), tl.where(scale > 0, scale.to(tl.float32), 1.0))
        x = tl.minimum(tl.maximum(steps + 128.5, 1.0), 255.0).to(tl.int32).to(tl.uint8)
    tl.store(target + rows * WIDTH + tl.arange(0, WIDTH)[None, :], x, head < HEADS)


@triton.jit(do_not_specialize=["table_width", "remembers"])
def _store_keys(
    CARD: constexpr, projected: Ptr, queries: Ptr, index_queries: Ptr, keys: Ptr, key_scales: Ptr, values: Ptr,
    value_scales: Ptr, blocks: Ptr, ring: Ptr, query_norm: Ptr, key_norm: Ptr, index_query_norm: Ptr,
    index_key_norm: Ptr, rotation: Ptr, slots: Ptr, positions: Ptr, before: Ptr, page_table: Ptr, table_width: Val,
    remembers: Val, C: constexpr, STRIDE: constexpr, PAGE: constexpr, LENGTH: constexpr, EPSILON: constexpr,
    HEADS: constexpr,
) -> None:  # fmt: skip
    """A token's programs share out the jobs: keys and values, index queries, the block, then the query heads."""
    token, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pairs: constexpr = C.rotary.features // 2
    kept: constexpr = C.key_heads * C.width
    indexed: constexpr = C.index_heads * C.index_width
    own, rotation = projected + token * STRIDE, rotation + token * 4 * pairs
    own_keys = own + 2 * C.heads * C.width
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token)
    place = tl.load(page_table + slot * table_width + position // PAGE).to(tl.int64) * PAGE + position % PAGE
    begin(CARD)
    if job == 0:
        key_head = tl.arange(0, triton.next_power_of_2(C.key_heads))[:, None]
        k = _turn_heads(own_keys, key_norm, rotation, key_head, C.key_heads, C.width, C.width, pairs, EPSILON)
        v = tl.load(own_keys + kept + key_head * C.width + tl.arange(0, C.width)[None, :], key_head < C.key_heads, 0.0)
        _store_heads(keys, key_scales, k, place, key_head, C.key_heads, C.width)
        _store_heads(values, value_scales, v, place, key_head, C.key_heads, C.width)
    elif job == 1:
        index_head = tl.arange(0, triton.next_power_of_2(C.index_heads))[:, None]
        index_q = _turn_heads(own_keys + 2 * kept, index_query_norm, rotation, index_head, C.index_heads,
                              C.index_width, C.index_width, pairs, EPSILON)  # fmt: skip
        _store_heads(index_queries, None, index_q, token, index_head, C.index_heads, C.index_width)
    elif job == 2:
        raw, past = own_keys + 2 * kept + indexed, ring + slot * LENGTH * C.index_width
        feature, partner = _features(C.index_width, pairs)
        if remembers:
            tl.store(past + (position & LENGTH - 1) * C.index_width + feature, tl.load(raw + feature))
        if (position + 1) % C.block == 0:
            offset, back = tl.load(before + token), tl.arange(0, triton.next_power_of_2(C.block))[:, None]
            x = earlier(
                raw + feature, STRIDE, past + feature, position, offset, back, back < C.block, LENGTH, C.index_width
            )
            other = earlier(
                raw + partner, STRIDE, past + partner, position, offset, back, back < C.block, LENGTH, C.index_width
            )
            key = _turned(tl.sum(x, 0, keep_dims=True) / C.block, tl.sum(other, 0, keep_dims=True) / C.block,
                          index_key_norm, rotation + 2 * pairs, C.index_width, pairs, EPSILON)  # fmt: skip
            tl.store(blocks + place // C.block * C.index_width + feature, key)
    else:
        head = (job - 3) * HEADS + tl.arange(0, HEADS)[:, None]
        q = _turn_heads(own, query_norm, rotation, head, C.heads, 2 * C.width, C.width, pairs, EPSILON)
        _store_heads(queries, None, q, token, head, C.heads, C.width)


def store_keys(
    card: Card, projected: Tensor, weights: AttentionWeights, state: AttentionState, batch: Batch
) -> tuple[Tensor, Tensor]:
    config, tokens, heads_at_once = weights.config, len(projected), 8
    queries = projected.new_empty(tokens, config.heads, config.width)
    index_queries = projected.new_empty(tokens, config.index_heads, config.index_width)
    card.launch(
        _store_keys, (tokens, 3 + cdiv(config.heads, heads_at_once)), projected, queries, index_queries,
        *stored(state.keys), *stored(state.values), state.blocks, state.ring, weights.query_norm, weights.key_norm,
        weights.index_query_norm, weights.index_key_norm, batch.rotation, batch.slots, batch.positions, batch.before,
        batch.page_table, batch.page_table.shape[1], int(batch.decoding), config, projected.shape[1], batch.page_size,
        state.ring.shape[1], weights.epsilon, heads_at_once,
    )  # fmt: skip
    if not batch.decoding:  # the ring has room for a token and its drafts beside what they read, but not for more
        remember(card, projected[:, -config.index_width :], state.ring, batch)
    return queries, index_queries
