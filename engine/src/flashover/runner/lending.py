"""The card's memory as one pool: pages and workspace hold experts until a step needs them."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import heapify, heappop, heappush
from math import ceil

import torch
from torch import Tensor

from flashover.model.expert_cache import ExpertCache
from flashover.model.stage import EVERY_LAYER
from flashover.offload.records import new_records, place_of
from flashover.plan import experts
from flashover.plan.types import Capacity
from flashover.spec.formats import RECORD_UNIT

_PIECE = 64 << 20  # bytes of workspace that change hands together


class Lending:
    """The cache's berths are its own, then those in pages from the last page down, and then those in the workspace.

    Workspace is memory that this gives back to torch's allocator for as long as steps are large.
    """

    def __init__(self, cache: ExpertCache, paged: list[Tensor], capacity: Capacity) -> None:
        self._cache, self._store, self._capacity = cache, cache.store, capacity
        store, split = cache.store, cache.store.split
        berths = list(self._in_pages(paged)) if split.borrows else []
        self._page_floors = [-page for page, _ in berths]  # negated, so that they rise
        self._in_pages_held = 0
        self._latest_workspace = 0  # berths' worth that the latest step needed
        self._missing = 0  # experts that have no berth beside the workspace that steps hold
        self._piece = max(1, min(_PIECE // store.record, split.workspace // 4))
        self._most_pieces = (
            (split.workspace + experts.staging_room(split.staging, store.sizes)) // self._piece * split.borrows
        )
        self._pieces: list[Tensor] = []
        self._first_in_workspace = split.berths + len(berths)
        places = [place for _, place in berths] + [0] * (self._most_pieces * self._piece)
        store.directory.add_berths(torch.tensor(places, dtype=torch.int64, device=store.origin.device))

    def start(self) -> None:
        """Fill the idle card with experts."""
        self.hold_pages(0)
        self._spare_workspace(0)
        if self._store.files:
            self._store.files.await_reader()
        self._cache.fill()

    def hold_pages(self, pages: int | None) -> None:
        """The first `pages` may hold keys from now on, and the others hold none. None stands for all."""
        if self._store.files:
            self._store.files.check()
        wanted = 0 if pages is None else bisect_left(self._page_floors, 1 - pages)
        first = self._store.split.berths
        berths = range(first + min(wanted, self._in_pages_held), first + max(wanted, self._in_pages_held))
        if berths:
            (self._cache.regain if wanted > self._in_pages_held else self._cache.lend)(berths)
        self._in_pages_held = wanted

    def make_room(self, tokens: int, beside: int = 0, before: int = 0) -> None:
        """For a prefill of so many tokens, and for so many bytes `beside` and `before` it. Decoding needs none."""
        cache, store = self._cache, self._store
        workspace = experts.workspace_berths(store.split, tokens, self._capacity.step_tokens, store.record)
        workspace = max(workspace, ceil(before / store.record)) + ceil(beside / store.record)
        workspace = min(workspace, store.split.workspace)
        # Room comes back a step late. One small step between large ones would fetch experts only to lose them.
        workspace, self._latest_workspace = max(workspace, self._latest_workspace), workspace
        held = cache.size - len(self._pieces) * self._piece + self._pieces_beside(workspace) * self._piece
        self._missing = store.count - held
        self._spare_workspace(workspace + experts.staging_room(self._staging(tokens), store.sizes))
        if cache.has_room and not cache.complete:
            cache.fill()

    @contextmanager
    def experts_for(self, tokens: int, which: slice = EVERY_LAYER) -> Iterator[bool]:
        """For those layers of a prefill that has been given room. Yield whether every expert is on the card."""
        cache, origin = self._cache, self._store.origin
        if staging := self._staging(tokens):
            with cache.streaming(new_records(2 * staging, len(origin), origin.device), which):
                yield False
        else:
            yield cache.complete

    def _staging(self, tokens: int) -> int:
        return experts.staging_berths(self._store.split, tokens, self._missing, len(self._store.layers))

    def _pieces_beside(self, berths: int) -> int:
        return max(0, self._most_pieces - ceil(berths / self._piece))

    def _spare_workspace(self, berths: int) -> None:
        wanted, had = self._pieces_beside(berths), len(self._pieces)
        if wanted == had:
            return
        first, stop = (self._first_in_workspace + count * self._piece for count in sorted((wanted, had)))
        if wanted < had:
            self._cache.lend(range(first, stop))
            del self._pieces[wanted:]
        else:
            starts = range(first, stop, self._piece)
            pieces, places = zip(*(self._store.new_berths(range(at, at + self._piece)) for at in starts), strict=True)
            self._pieces += pieces
            self._cache.regain(range(first, stop), torch.cat(places))

    def _in_pages(self, paged: list[Tensor]) -> Iterator[tuple[int, int]]:
        """Yield the first page and the place of each berth that fits the tensors, from the last page down.

        Each is cut from the tensor in which it reaches the fewest pages down. The spare page is always in use.
        """
        pages, store, left = self._capacity.pages, self._store, []
        for tensor in paged:
            start, page = tensor.data_ptr(), tensor.nbytes // pages
            end = (start + (pages - 1) * page) // RECORD_UNIT * RECORD_UNIT
            left.append(((start + store.record - end) / page, start, page, end))
        heapify(left)
        berth, floor = store.split.berths, pages
        while left:
            _, start, page, end = heappop(left)
            if (address := end - store.directory.size_of(berth)) >= start:
                berth, floor = berth + 1, min(floor, (address - start) // page)
                yield floor, place_of(address, store.origin)
                heappush(left, ((start + store.record - address) / page, start, page, address))
