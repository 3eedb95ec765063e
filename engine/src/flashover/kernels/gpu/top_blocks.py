"""One program's top-k over a row of block scores. It has no atomics, and ties go to the lower block.

Searching for the cut counts the scores many times, so a long row is sifted first. Its blocks are dealt out to LANES
lanes, and a bound that KEEP of the lanes' maxima reach is one that the KEEP highest scores reach too. Neighbouring
blocks, whose scores are alike, fall in different lanes, so few others reach it.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from flashover.kernels.gpu.common import Ptr, Val

_HIGHEST, _TILE = constexpr(0x7FFFFFFF), constexpr(2048)


@triton.jit
def stored_at(pages: Ptr, block: Val, mask: Val, PAGE_BLOCKS: constexpr) -> Val:
    return tl.load(pages + block // PAGE_BLOCKS, mask, 0) * PAGE_BLOCKS + block % PAGE_BLOCKS


@triton.jit
def keep_highest(
    scores: Ptr, listed: Ptr, visible: Ptr, pages: Ptr, complete: Val, KEEP: constexpr, PAGE_BLOCKS: constexpr,
    LANES: constexpr, SPAN: constexpr,
) -> None:  # fmt: skip
    """Write where the KEEP best blocks are stored, oldest first. `listed` has room for LANES blocks."""
    bound, peak, count = 0, _HIGHEST + 0, LANES + 1
    if complete > LANES:
        bound, peak = _bound(scores, complete, KEEP, LANES, SPAN)
        count = _sift(scores, listed, complete, bound, KEEP, LANES, SPAN)
    if count <= LANES:
        tl.debug_barrier()
        _choose(scores, listed, count, bound, peak, visible, pages, KEEP, PAGE_BLOCKS, LANES)
    else:  # a short row, or one with thousands of ties
        _choose(scores, None, complete, 0, peak, visible, pages, KEEP, PAGE_BLOCKS, _TILE)


@triton.jit
def _ranks(scores: Ptr, listed: Ptr, entry: Val, count: Val) -> tuple[Val, Val]:
    """Return blocks and their ranks. Scores are never negative, so their bits order them. Past the end is -1."""
    if listed is None:
        block, wanted = entry, entry < (count + 3) // 4 * 4  # whole vectors
    else:
        block, wanted = tl.load(listed + entry, entry < count, 0), entry < count
    bits = tl.load(scores + block, wanted, 0.0).to(tl.int32, bitcast=True)
    return block, tl.where(entry < count, bits & _HIGHEST, -1)


@triton.jit
def _bound(scores: Ptr, complete: Val, KEEP: constexpr, LANES: constexpr, SPAN: constexpr) -> tuple[Val, Val]:
    """Return a rank that KEEP lanes reach, and not many more, and the highest rank."""
    dealt = tl.arange(0, SPAN // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    maxima = tl.zeros((LANES,), tl.int32)
    for start in range(0, complete, SPAN):
        maxima = tl.maximum(maxima, tl.max(_ranks(scores, None, start + dealt, complete)[1], 0))
    peak = tl.max(maxima)
    low, high, reached = tl.min(maxima), peak, LANES + 0
    while (low < high) & (reached > KEEP + KEEP // 2):
        middle = high - (high - low) // 2
        count = tl.sum((maxima >= middle).to(tl.int32))
        if count >= KEEP:
            low, reached = middle, count
        else:
            high = middle - 1
    return low, peak


@triton.jit
def _sift(
    scores: Ptr, listed: Ptr, complete: Val, bound: Val, KEEP: constexpr, LANES: constexpr, SPAN: constexpr
) -> Val:
    """List, in order, the blocks that reach the bound, as far as there is room. Return their number."""
    run, member = tl.arange(0, SPAN // 16) * 16, tl.arange(0, 16)[None, :]
    first_few = tl.where(bound == 0, KEEP, 0)  # ReLU makes zeros common, and only the first of them can win
    total = 0
    for start in range(0, complete, SPAN):
        block, ranks = _ranks(scores, None, start + run[:, None] + member, complete)
        # A word for each run of 16: a bit for each block that passes, and above those their count.
        words = tl.sum(tl.where((ranks >= tl.maximum(bound, 1)) | (block < first_few), (1 << member) + 0x10000, 0), 1)
        counts, bits = words >> 16, words & 0xFFFF
        place = total + tl.cumsum(counts, 0) - counts
        for turn in range(tl.max(counts)):
            lowest = bits & -bits
            which = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(listed + place + turn, start + run + which, (bits != 0) & (place + turn < LANES))
            bits ^= lowest
        total += tl.sum(counts)
    return total


@triton.jit
def _choose(
    scores: Ptr, listed: Ptr, count: Val, least: Val, high: Val, visible: Ptr, pages: Ptr, KEEP: constexpr,
    PAGE_BLOCKS: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    """The ranks lie between `least` and `high`."""
    # `above` ends as the count of ranks above the cut, unless the cut splits no tie.
    lane = tl.arange(0, TILE)
    held = _ranks(scores, listed, lane, count)[1]
    cut, above, reached = least + 0 * count, 0, count
    while (cut < high) & (reached != KEEP):
        middle = high - (high - cut) // 2
        passing = (held >= middle).to(tl.int32)
        for start in range(TILE, count, TILE):
            passing += (_ranks(scores, listed, start + lane, count)[1] >= middle).to(tl.int32)
        found = tl.sum(passing)
        if found >= KEEP:
            cut, reached = middle, found
        else:
            high, above = middle - 1, found

    # Keep those above the cut, and the first ones at it. One scan counts both kinds, in the halves of a word.
    ties, higher_so_far, equal_so_far = KEEP - above, 0, 0
    for start in range(0, count, TILE):
        block, ranks = _ranks(scores, listed, start + lane, count)
        kinds = ((ranks > cut).to(tl.int32) << 16) + (ranks == cut).to(tl.int32)
        earlier = tl.cumsum(kinds, 0) - kinds
        equal_earlier = equal_so_far + (earlier & 0xFFFF)
        keep = (ranks > cut) | ((ranks == cut) & (equal_earlier < ties))
        place = higher_so_far + (earlier >> 16) + tl.minimum(equal_earlier, ties)
        tl.store(visible + place, stored_at(pages, block, keep, PAGE_BLOCKS), keep)
        both = tl.sum(kinds)
        higher_so_far, equal_so_far = higher_so_far + (both >> 16), equal_so_far + (both & 0xFFFF)
