"""What a step adds to its sequences, in a launch each, where torch takes up to forty."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.operands import Endings, Sequences
from flashover.kernels.twins.sequences import REJECTED

_REJECTED = constexpr(REJECTED)


@triton.jit(do_not_specialize=["spare", "history_width"])
def _extend(
    CARD: constexpr, ends: Ptr, history: Ptr, slots: Ptr, positions: Ptr, tokens: Ptr, spare: Val, history_width: Val
) -> None:
    begin(CARD)
    row = tl.program_id(0)
    slot, end = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    tl.store(ends + slot, tl.where(slot == spare, 0, end))
    if tokens is not None:
        tl.store(history + slot * history_width + end, tl.maximum(tl.load(tokens + row), 0))


@triton.jit(do_not_specialize=["width", "spare", "history_width"])
def _accept(
    CARD: constexpr, drawn: Ptr, slots: Ptr, positions: Ptr, history: Ptr, lengths: Ptr, newest: Ptr, seen: Ptr,
    stops: Ptr, last_positions: Ptr, imposed: Ptr, out: Ptr, counts: Ptr, width: Val, spare: Val, history_width: Val,
    V: constexpr, PLACES: constexpr,
) -> None:  # fmt: skip
    begin(CARD)
    row, place = tl.program_id(0), tl.arange(0, PLACES)
    first, inside = row * width, place < width
    slot, start = tl.load(slots + first).to(tl.int64), tl.load(positions + first)
    history += slot * history_width + start + place
    own, following = tl.load(history, inside, 0), tl.load(drawn + first + place, inside, 0)
    differs = own != tl.load(drawn + first + place - 1, inside & (place > 0), 0)
    ends = (tl.load(stops + slot * V + own) != 0) | (start + place >= tl.load(last_positions + slot))
    count = tl.maximum(tl.min(tl.where(inside & (ends | differs & (place > 0)), place, width)), 1)
    if imposed is not None:
        accepted = tl.load(imposed + row)
        count = tl.where(accepted < 0, count, tl.minimum(accepted + 1, width))
    stands, token = place < count, tl.maximum(following, 0)
    tl.debug_barrier()  # the drafts have been read
    tl.store(history + 1, tl.where(stands, token, 0), inside)
    tl.store(out + first + place, tl.where(stands, following, _REJECTED), inside)
    tl.atomic_add(seen + slot * V + token, 2, stands, sem="relaxed")
    length = tl.where(slot == spare, 0, start + count)
    tl.store(lengths + slot, length)
    tl.store(newest + slot, length)
    tl.store(counts + row, count)


@triton.jit(do_not_specialize=["width"])
def _keep_streams(
    CARD: constexpr, last: Ptr, streams: Ptr, slots: Ptr, counts: Ptr, width: Val, SIZE: constexpr, TILE: constexpr
) -> None:
    begin(CARD)
    row, k = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = row * width + tl.load(counts + row) - 1
    tl.store(last + tl.load(slots + row) * SIZE + k, tl.load(streams + token * SIZE + k, k < SIZE), k < SIZE)


def extend(card: Card, ends: Tensor, history: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor | None) -> None:
    card.launch(
        _extend, (len(slots),), ends, history, slots, positions, tokens, len(ends) - 1, history.shape[1], warps=1
    )


def accept_drafts(
    card: Card, drawn: Tensor, batch: Batch, sequences: Sequences, seen: Tensor, endings: Endings, out: Tensor,
    imposed: Tensor | None = None,
) -> Tensor:  # fmt: skip
    rows, history = len(batch.rows), sequences.history
    counts, width = drawn.new_empty(rows), len(drawn) // rows
    card.launch(
        _accept, (rows,), drawn, batch.slots, batch.positions, history, sequences.lengths, sequences.newest, seen,
        endings.stops, endings.last_positions, imposed, out, counts, width, batch.spare, history.shape[1],
        seen.shape[1], max(32, power_of_2(width)), warps=1,
    )  # fmt: skip
    return counts


def keep_streams(card: Card, last: Tensor, streams: Tensor, slots: Tensor, counts: Tensor) -> None:
    rows, size = len(slots), last.stride(0)
    card.launch(_keep_streams, (cdiv(size, 1024), rows), last, streams, slots, counts, len(streams) // rows, size, 1024)
