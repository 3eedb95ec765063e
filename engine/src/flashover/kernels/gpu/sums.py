"""Sums across a stage's ranks in one launch: each writes its values into every rank's inbox, and adds up its own.

A word is its own flag. It is EMPTY until its value arrives, and its reader empties it again, so no store has to be
ordered before another and nothing needs a fence or an atomic, which PCIe may not carry. Stores and polls have the
system's scope.

Each tile uses its two halves in turn, and keeps its own turn, so sums of any sizes may follow each other. A rank
returns to a half only after it got the reader's values for the other one. The reader sent those from a later kernel
than the one that emptied the first half, and all writes to a card's memory meet in its L2 cache.

A rank that gives up waiting raises its host's alarm. From then on it sends nothing, and all its sums are NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin
from flashover.kernels.peers import EMPTY, TILE, Peers


@triton.jit
def _in_order(parts: Ptr, count: Val, places: Val, values: Val) -> Val:
    """The count is no constant, so that one kernel serves every block. Twelve loads are in flight at a time."""
    total = tl.zeros(places.shape, tl.float32)
    for first in range(0, count, 12):
        for each in tl.static_range(12):
            inside = (places < values) & (first + each < count)
            total += tl.load(parts + (first + each) * values + places, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def _words(addresses: Ptr, index: constexpr) -> Ptr:
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def _post(row: Ptr, bits: Val, TILE: constexpr, PTX: constexpr) -> None:
    """Triton's own stores have no scope. Its interpreter runs no assembly."""
    even, odd = tl.split(tl.reshape(bits, (TILE // 4, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    fours = row + 4 * tl.arange(0, TILE // 4)
    if PTX:
        tl.inline_asm_elementwise(
            "st.relaxed.sys.global.v4.b32 [$1], {$2, $3, $4, $5}; // $0", "=r,l,r,r,r,r",
            [fours.to(tl.int64), a, b, c, d], tl.int32, False, 1,
        )  # fmt: skip
    else:
        tl.store(fours, a)
        tl.store(fours + 1, b)
        tl.store(fours + 2, c)
        tl.store(fours + 3, d)


@triton.jit(do_not_specialize=["count", "tokens"])
def _add_parts(
    CARD: constexpr, parts: Ptr, out: Ptr, count: Val, tokens: Val, HIDDEN: constexpr, TILE: constexpr
) -> None:
    places, values = tl.program_id(0) * TILE + tl.arange(0, TILE), tokens * HIDDEN
    begin(CARD)
    tl.store(out + places, _in_order(parts, count, places, values), places < values)


@triton.jit(do_not_specialize=["count", "tokens"])
def _sum_with_peers(
    CARD: constexpr, parts: Ptr, out: Ptr, addresses: Ptr, turns: Ptr, patience: Ptr, count: Val, tokens: Val,
    HIDDEN: constexpr, WIDTH: constexpr, TILE: constexpr, EMPTY: constexpr, PTX: constexpr,
) -> None:  # fmt: skip
    """One warp, so that all threads leave the loop together. A ragged tile is sent whole."""
    tile, columns = tl.program_id(0), tl.arange(0, TILE)
    places, values, inbox = tile * TILE + columns, tokens * HIDDEN, _words(addresses, WIDTH)
    rows = ()
    for rank in tl.static_range(WIDTH):
        rows += (_words(addresses, rank),)  # type: ignore[assignment]
    begin(CARD)
    turn, left = tl.load(turns + tile), tl.load(patience, volatile=True)
    own = _in_order(parts, count, places, values).to(tl.int32, bitcast=True)
    half, total = (2 * tile + turn) * (WIDTH * TILE), tl.zeros((TILE,), tl.float32)
    missing = tl.full((), 1, tl.int32)
    if left > 0:
        for rank in tl.static_range(WIDTH):
            _post(rows[rank] + half, tl.where(own == EMPTY, 0x7FFFFFFF, own), TILE, PTX)
        while (missing > 0) & (left > 0):
            total, absent = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.int32)
            for rank in tl.static_range(WIDTH):
                bits = tl.load(inbox + half + rank * TILE + columns, volatile=True)
                total += bits.to(tl.float32, bitcast=True)
                absent |= (bits == EMPTY).to(tl.int32)
            missing, left = tl.max(absent), left - 1
        for rank in tl.static_range(WIDTH):
            _post(inbox + half + rank * TILE, tl.full((TILE,), EMPTY, tl.int32), TILE, PTX)
        tl.store(turns + tile, 1 - turn)
        if missing > 0:
            tl.store(patience, 0)
            tl.store(_words(addresses, WIDTH + 1), 1, cache_modifier=".wt")
    tl.store(out + places, tl.where(missing > 0, float("nan"), total), places < values)


def add_parts(card: Card, parts: Tensor) -> Tensor:
    count, tokens, hidden = parts.shape
    out = parts.new_empty(1, tokens, hidden, dtype=torch.float32)
    card.launch(_add_parts, (triton.cdiv(tokens * hidden, TILE),), parts, out, count, tokens, hidden, TILE, warps=1)
    return out


def sum_with_peers(card: Card, peers: Peers, parts: Tensor) -> Tensor:
    """Every rank must make the same calls, in the same order and on one stream at a time."""
    count, tokens, hidden = parts.shape
    out, tiles = parts.new_empty(1, tokens, hidden, dtype=torch.float32), triton.cdiv(tokens * hidden, TILE)
    assert tiles <= len(peers.turns)
    card.launch(
        _sum_with_peers, (tiles,), parts, out, peers.addresses, peers.turns, peers.patience, count, tokens, hidden,
        peers.width, TILE, EMPTY, card.sm > 0, warps=1,
    )  # fmt: skip
    return out
