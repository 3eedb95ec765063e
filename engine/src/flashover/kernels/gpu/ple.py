"""Rows read straight from wherever they lie, and what PLE does with them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.block_rows import unpack_rows
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, decode_e4m3, earlier, inverse_rms, remember, silu
from flashover.kernels.gpu.fetch import await_rows, row_ids
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.operands import NgramHash, PleWeights
from flashover.offload.table import HostTable

_STORED = {"float8_e4m3fn": tl.uint8, "bfloat16": tl.uint16, "float16": tl.float16, "float32": tl.float32}


@triton.jit
def _rows_at(address: Val, STORED: constexpr) -> Ptr:
    return tl.multiple_of(address.to(tl.pointer_type(STORED)), 16)


@triton.jit
def _decode(x: Val, scale: Ptr, STORED: constexpr) -> Val:
    """FP8 and bfloat16 are read as integers, since the V100 has neither type. Blocks stay bytes for now."""
    if STORED == tl.uint8:
        x = decode_e4m3(x)
    elif STORED == tl.uint16:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x if STORED == tl.int8 else x.to(tl.float32) * tl.load(scale)


@triton.jit(do_not_specialize=["history_width"])
def _embed(
    CARD: constexpr, address: Ptr, scale: Ptr, out: Ptr, history: Ptr, slots: Ptr, positions: Ptr, history_width: Val,
    STORED: constexpr, STREAMS: constexpr, HIDDEN: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HIDDEN))
    row = tl.load(history + tl.load(slots + token).to(tl.int64) * history_width + tl.load(positions + token))
    x = tl.load(_rows_at(tl.load(address), STORED) + row.to(tl.int64) * HIDDEN + columns, columns < HIDDEN, 0)
    x = _decode(x, scale, STORED)
    for stream in tl.static_range(STREAMS):
        tl.store(out + (token * STREAMS + stream) * HIDDEN + columns, x, columns < HIDDEN)


@triton.jit(do_not_specialize=["history_width"])
def _gather(
    CARD: constexpr, address: Ptr, tiers: Ptr, scale: Ptr, out: Ptr, multipliers: Ptr, sizes: Ptr, offsets: Ptr,
    history: Ptr, slots: Ptr, positions: Ptr, history_width: Val, STORED: constexpr, BOUNDARY: constexpr,
    NGRAM: constexpr, HEADS: constexpr, WIDTH: constexpr, WORKER: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HEADS))
    first_pinned, first_in_file = tl.load(tiers), tl.load(tiers + 1)
    on_device, pinned = _rows_at(tl.load(tiers + 2), STORED), _rows_at(tl.load(address), STORED)
    row = row_ids(
        token, head, multipliers, sizes, offsets, history, slots, positions, history_width, BOUNDARY, NGRAM, HEADS
    )[:, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    places, mask = (token * HEADS + head[:, None]) * WIDTH + columns, (head[:, None] < HEADS) & (columns < WIDTH)
    starts = tl.where(row < first_pinned, on_device + row * WIDTH, pinned + (row - first_pinned) * WIDTH)
    x = tl.load(starts + columns, mask & (row < first_in_file), 0)
    if WORKER:  # volatile, since a cache may still hold the last step's rows from the same addresses
        fetched = tl.load(
            _rows_at(tl.load(tiers + 3), STORED) + places, mask & (row >= first_in_file), 0, volatile=True
        )
        x = tl.where(row < first_in_file, x, fetched)
    tl.store(out + places, _decode(x, scale, STORED), mask)


@triton.jit
def _gate(
    CARD: constexpr, streams: Ptr, projected: Ptr, normed: Ptr, key_norm: Ptr, query_norm: Ptr, conv_norm: Ptr,
    STREAMS: constexpr, HIDDEN: constexpr, EPSILON: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HIDDEN))
    features, inside = tl.program_id(1) * HIDDEN + columns, columns < HIDDEN
    projected += token * (STREAMS + 1) * HIDDEN
    key = tl.load(projected + features, inside, 0.0).to(tl.float32)
    value = tl.load(projected + STREAMS * HIDDEN + columns, inside, 0.0).to(tl.float32)
    x = tl.load(streams + token * STREAMS * HIDDEN + features, inside, 0.0)
    key *= inverse_rms(key, HIDDEN, EPSILON) * tl.load(key_norm + features, inside, 0.0)
    match = (
        tl.sum(key * x * inverse_rms(x, HIDDEN, EPSILON) * tl.load(query_norm + features, inside, 0.0)) * HIDDEN**-0.5
    )
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    value *= tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, match)))
    tl.store(streams + token * STREAMS * HIDDEN + features, x + value, inside)
    value *= inverse_rms(value, HIDDEN, EPSILON) * tl.load(conv_norm + features, inside, 0.0)
    tl.store(normed + token * STREAMS * HIDDEN + features, value, inside)


@triton.jit
def _convolve(
    CARD: constexpr, streams: Ptr, normed: Ptr, ring: Ptr, taps: Ptr, slots: Ptr, positions: Ptr, before: Ptr,
    TAPS: constexpr, DILATION: constexpr, LENGTH: constexpr, WIDTH: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, inside = token * WIDTH + columns, columns < WIDTH
    ring += tl.load(slots + token).to(tl.int64) * LENGTH * WIDTH + columns
    position, offset = tl.load(positions + token), tl.load(before + token)
    total = tl.zeros((TILE,), tl.float32)
    for back in tl.static_range(TAPS):
        x = earlier(normed + places, WIDTH, ring, position, offset, back * DILATION, inside, LENGTH, WIDTH)
        total += x * tl.load(taps + (TAPS - 1 - back) * WIDTH + columns, inside, 0.0)
    tl.store(streams + places, tl.load(streams + places, inside) + silu(total), inside)


def embed(card: Card, table: HostTable, streams: int, batch: Batch) -> Tensor:
    out = table.scale.new_empty(len(batch.slots), streams, table.shape.width)
    with _gathering(card, table, out) as (rows, stored):
        card.launch(
            _embed, (len(out),), table.address, table.scale, rows, batch.history, batch.slots, batch.positions,
            batch.history.stride(0), stored, *rows.shape[1:], warps=8,
        )  # fmt: skip
    return out


def gather_ngrams(card: Card, table: HostTable, hashing: NgramHash, batch: Batch, dtype: torch.dtype) -> Tensor:
    tokens, heads = len(batch.slots), len(hashing.sizes)
    out = table.scale.new_empty(tokens * heads, 1, table.shape.width, dtype=dtype)
    await_rows(card, table)
    with _gathering(card, table, out) as (rows, stored):
        card.launch(
            _gather, (tokens,), table.address, table.tiers, table.scale, rows, hashing.multipliers, hashing.sizes,
            hashing.offsets, batch.history, batch.slots, batch.positions, batch.history.shape[1], stored,
            hashing.boundary, len(hashing.multipliers), heads, rows.shape[2], table.mailbox is not None, warps=8,
        )  # fmt: skip
    return out.view(tokens, -1)


@contextmanager
def _gathering(card: Card, table: HostTable, out: Tensor) -> Iterator[tuple[Tensor, tl.dtype]]:
    """Yield where a kernel is to put rows, and their type. Blocks come to the card whole, and are unpacked there."""
    if (type := table.shape.block_type) is None:
        yield out, _STORED[table.shape.dtype]
        return
    blocks = out.new_empty(len(out), 1, table.shape.row_bytes, dtype=torch.uint8)
    yield blocks, tl.int8
    unpack_rows(card, blocks[:, 0], type, table.scale, out)


def add_ngrams(card: Card, streams: Tensor, projected: Tensor, weights: PleWeights, ring: Tensor, batch: Batch) -> None:
    (tokens, count, hidden), (_, length, width) = streams.shape, ring.shape
    normed = ring.new_empty(tokens, width)
    card.launch(
        _gate, (tokens, count), streams, projected, normed, weights.key_norm, weights.query_norm, weights.conv_norm,
        count, hidden, weights.epsilon, warps=8,
    )  # fmt: skip
    card.launch(
        _convolve, (tokens, cdiv(width, 1024)), streams, normed, ring, weights.taps, batch.slots,
        batch.positions, batch.before, len(weights.taps), weights.dilation, length, width, 1024,
    )  # fmt: skip
    remember(card, normed, ring, batch)
