"""Saved slots and pages, on the device and in host memory. No copy waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from flashover.kernels.graphs import Graphs, Work
from flashover.offload.pinned import HostMemory, map_bytes, upload
from flashover.plan.sizes import PAGE_BUFFER, cell_bytes
from flashover.plan.types import Capacity
from flashover.wire.copies import Copy, Fetch, Restore, Save, Spill, Store


class Snapshots:
    """A page is its row of each paged tensor, end to end. A snapshot is a slot's rows, and then its last page."""

    def __init__(self, by_slot: list[Tensor], by_page: list[Tensor], capacity: Capacity) -> None:
        self._by_slot = [_bytes(tensor, capacity.slots) for tensor in by_slot]
        self._by_page = [_bytes(tensor, capacity.pages) for tensor in by_page]
        self._device = device = by_slot[0].device
        widths = [tensor.shape[1] for tensor in self._by_slot + self._by_page]
        self.size, page = sum(widths), sum(widths[len(by_slot) :])
        self._places = torch.empty(capacity.snapshots, self.size, dtype=torch.uint8, device=device)

        count = capacity.host_snapshots * capacity.snapshot_cells
        cell = cell_bytes(self.size, page, capacity.snapshot_cells)
        self._host = HostMemory(map_bytes(count * cell), device)
        if device.type == "cuda":
            self._host.data.zero_()  # on all cores, which the driver would do on one
        self._host.pin()
        self.cells = self._host.data.view(count, cell)

        # The link is fast only for large copies, so pages are gathered in a buffer. They move there as 8-byte words.
        rows = min(count, capacity.pages, max(1, PAGE_BUFFER // cell))
        self._buffer = torch.zeros(rows, cell, dtype=torch.uint8, device=device)
        self._words = [tensor.view(torch.int64) for tensor in self._by_page]
        self._numbers = torch.full((rows,), capacity.pages - 1, device=device)  # of the pages in the buffer
        self._side, self._graphs = torch.cuda.Stream() if device.type == "cuda" else None, Graphs()
        if self._side and rows and page:  # launching a kernel for each tensor would take longer than the link does
            self._graphs.capture(self._gather, rows)
            self._graphs.capture(self._scatter, rows)

    def copy(self, orders: Sequence[Copy]) -> None:
        for order in orders:
            match order:
                case Save(slot, page, place):
                    _copy(self._room(place), self._state(slot, page))
                case Restore(slot, page, place):
                    _copy(self._state(slot, page), self._room(place))
                case Spill(place, cells):
                    _copy(self._room(cells), self._room(place))
                case Store() | Fetch() if self._words:
                    self._move_pages(order)

    @contextmanager
    def copying(self, orders: Sequence[Copy]) -> Iterator[None]:
        """Make these copies beside the block's work. What follows the block waits for both."""
        side = self._side if orders else None
        if side:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side) if side else nullcontext():
            self.copy(orders)
        yield
        if side:
            torch.cuda.current_stream().wait_stream(side)

    def _move_pages(self, order: Store | Fetch) -> None:
        most, numbers = len(self._buffer), upload(order.pages, self._device, np.int64)
        for first in range(0, len(numbers), most):
            count, cells = min(most, len(numbers) - first), self._spans(order.cells[first : first + most])
            self._numbers[:count] = numbers[first : first + most]
            if isinstance(order, Fetch):
                _copy([self._buffer.view(-1)], cells)
                self._run(self._scatter, count)
            else:
                self._run(self._gather, count)
                _copy(cells, [self._buffer.view(-1)])

    def _run(self, work: Work, count: int) -> None:
        if count == len(self._buffer):
            self._graphs.run(work, count)
        else:
            work(count)

    def _gather(self, count: int) -> None:
        numbers = self._numbers[:count]
        for words, column in self._columns(count):
            column.copy_(words.index_select(0, numbers))

    def _scatter(self, count: int) -> None:
        numbers = self._numbers[:count]
        for words, column in self._columns(count):
            words.index_copy_(0, numbers, column)

    def _columns(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each paged tensor, with its part of the buffer's first rows."""
        widths = [words.shape[1] for words in self._words]
        return zip(self._words, self._buffer.view(torch.int64)[:count, : sum(widths)].split(widths, 1), strict=True)

    def _state(self, slot: int, page: int) -> list[Tensor]:
        return [tensor[slot] for tensor in self._by_slot] + [tensor[page] for tensor in self._by_page]

    def _room(self, place: int | list[int]) -> list[Tensor]:
        return [self._places[place]] if isinstance(place, int) else self._spans(place)

    def _spans(self, cells: list[int]) -> list[Tensor]:
        """The cells' bytes, with neighbours joined."""
        starts = [0, *(at for at in range(1, len(cells)) if cells[at] != cells[at - 1] + 1), len(cells)]
        return [self.cells[cells[start] : cells[stop - 1] + 1].view(-1) for start, stop in pairwise(starts)]


def _bytes(tensor: Tensor, rows: int) -> Tensor:
    return tensor.view(rows, -1).view(torch.uint8)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Each list stands for its tensors' bytes, end to end. Whatever the longer has beyond the other is left out."""
    ends = [np.cumsum([len(tensor) for tensor in each]) for each in (targets, sources)]
    cuts = np.union1d(*ends)
    cuts = cuts[cuts <= min(ends[0][-1], ends[1][-1])]
    torch._foreach_copy_(_cut(targets, ends[0], cuts), _cut(sources, ends[1], cuts), non_blocking=True)


def _cut(tensors: list[Tensor], ends: np.ndarray, cuts: np.ndarray) -> list[Tensor]:
    pieces, starts, ends_list = [], [0, *cuts.tolist()], ends.tolist()
    for index, (start, stop) in zip(ends.searchsorted(cuts).tolist(), pairwise(starts), strict=True):
        size = tensors[index].shape[0]
        offset = start - ends_list[index] + size
        pieces.append(tensors[index] if stop - start == size else tensors[index][offset : offset + stop - start])
    return pieces
