"""Lists the keys that any of a prompt's neighbouring tokens sees, so that attention can read them once for all."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.gpu.top_blocks import stored_at
from flashover.spec.config import AttentionConfig

PARTY = constexpr(32)  # tokens of one chunk that share a list. Each has a bit in a word
PADDING = constexpr(128)  # keys that nobody sees follow a list, so that its last tile needs no mask
_PARTIES, _TILE = constexpr(CHUNK // PARTY.value), constexpr(512)


class Lists(NamedTuple):
    lengths: Tensor  # [tokens] of the token's party's list, or 0 where the token is to attend alone
    places: Tensor  # [parties, longest list] where each key is stored, oldest first
    seers: Tensor  # like `places`: a bit for each of the party's tokens that sees the key


@triton.jit
def find_party(chunks: Ptr, party: Val) -> tuple[Val, Val]:
    """Return its first token and its number of tokens, which may be below 1."""
    chunk, skipped = chunks + 2 * (party // _PARTIES), party % _PARTIES * PARTY
    return tl.load(chunk).to(tl.int64) + skipped, tl.minimum(tl.load(chunk + 1) - skipped, PARTY)


@triton.jit(do_not_specialize=["table_width"])
def _unite(
    CARD: constexpr, visible: Ptr, chunks: Ptr, slots: Ptr, positions: Ptr, page_table: Ptr, ranks: Ptr, marks: Ptr,
    lengths: Ptr, places: Ptr, seers: Ptr, table_width: Val, stride: Val, C: constexpr, PAGE_BLOCKS: constexpr,
    GAIN: constexpr, MOST: constexpr,
) -> None:  # fmt: skip
    """`ranks` gets each page's place in its sequence, on which all sequences that share the page agree."""
    begin(CARD)
    party, lane, member = tl.program_id(0).to(tl.int64), tl.arange(0, _TILE), tl.arange(0, PARTY)
    first, count = find_party(chunks, party)
    length = 0
    if count >= PARTY // 2:  # so never a token with its drafts, which must not be spoilt by a draft's NaN
        start, pages = tl.load(positions + first), page_table + tl.load(slots + first).to(tl.int64) * table_width
        blocks = tl.cdiv(start + count, C.block)
        marks += party * stride
        for done in range(0, blocks, _TILE):
            block = done + lane
            opens = (block < blocks) & (block % PAGE_BLOCKS == 0)
            tl.store(ranks + tl.load(pages + block // PAGE_BLOCKS, opens), block // PAGE_BLOCKS, opens)
            tl.store(marks + block, 0, block < blocks)
        tl.debug_barrier()

        ends = start + member + 1
        seen = tl.where(member < count, tl.minimum(ends // C.block, C.blocks) + (ends % C.block > 0), 0)
        for done in range(0, tl.max(seen), 128):
            entry = done + tl.arange(0, 128)[None, :]
            real = entry < seen[:, None]
            stored = tl.load(visible + (first + member[:, None]) * (C.blocks + 1) + entry, real, 0)
            marked = tl.load(ranks + stored // PAGE_BLOCKS, real, 0) * PAGE_BLOCKS + stored % PAGE_BLOCKS
            tl.atomic_or(marks + marked, (1 << member)[:, None], real, sem="relaxed")
        tl.debug_barrier()

        most, within = tl.sum(seen) // GAIN * C.block, tl.arange(0, C.block)[None, :]
        places, seers, done = places + party * MOST, seers + party * MOST, 0
        while (done < blocks) & (length <= most):
            block = done + lane
            word = tl.load(marks + block, block < blocks, 0, cache_modifier=".cg")
            taken = (word != 0).to(tl.int32)
            at = length + (tl.cumsum(taken, 0) - taken) * C.block
            listed = (word != 0) & (at < most)
            stored = stored_at(pages, block, listed, PAGE_BLOCKS)
            # No token sees a later key. One past the party's end may be stale, so a real key is read in its place.
            later = block[:, None] * C.block + within - start
            own = tl.where(later < count, word[:, None] & (-1 << tl.minimum(tl.maximum(later, 0), PARTY - 1)), 0)
            place = stored[:, None] * C.block + tl.where(later < count, within, 0)
            tl.store(places + at[:, None] + within, place, listed[:, None])
            tl.store(seers + at[:, None] + within, own, listed[:, None])
            length += tl.sum(taken) * C.block
            done += _TILE
        length = tl.where(length <= most, length, 0)
        spare = length + tl.arange(0, PADDING)
        tl.store(places + spare, tl.load(pages) * PAGE_BLOCKS * C.block)
        tl.store(seers + spare, 0)
    tl.store(lengths + first + member, length, member < count)


def unite(card: Card, visible: Tensor, stored_tokens: int, config: AttentionConfig, batch: Batch, gain: int) -> Lists:
    """A party gets a list only if its tokens together see `gain` times as many keys as that holds."""
    parties, most = len(batch.chunks) * _PARTIES.value, (config.blocks + 1) * PARTY.value // gain * config.block
    most = (cdiv(most, PADDING.value) + 1) * PADDING.value
    lists = Lists(visible.new_empty(len(visible)), *visible.new_empty(2, parties, most))
    ranks = visible.new_empty(stored_tokens // batch.page_size)
    marks = visible.new_empty(parties, cdiv(batch.longest + batch.page_size, 16 * config.block) * 16)
    card.launch(
        _unite, (parties,), visible, batch.chunks, batch.slots, batch.positions, batch.page_table, ranks, marks, *lists,
        batch.page_table.shape[1], marks.shape[1], config, batch.page_size // config.block, gain, most, warps=8,
    )  # fmt: skip
    return lists
