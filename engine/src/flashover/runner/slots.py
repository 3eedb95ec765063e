"""The sequences on the device: their tokens, lengths and pages, and the batches made from them."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.kernel_set import Kernels
from flashover.kernels.operands import Sequences
from flashover.model.rotary import coordinates, rotary_of
from flashover.offload.pinned import upload
from flashover.plan.depth import overshoot
from flashover.plan.types import Capacity
from flashover.spec.config import ModelConfig
from flashover.wire.pictures import Picture
from flashover.wire.steps import Resume, Row


class Slots:
    def __init__(
        self, config: ModelConfig, capacity: Capacity, device: torch.device, kernels: Kernels, pictures: bool = False
    ) -> None:
        self.device, self.spare = device, capacity.slots - 1
        self._page_size, self._kernels = capacity.page_size, kernels
        self._rotary = rotary_of(config.attention, device)
        self.lengths = torch.zeros(capacity.slots, dtype=torch.int32, device=device)
        self._overshoot, self._spare_page = overshoot(capacity.depth), capacity.pages - 1
        self.reach = capacity.max_model_len + self._overshoot  # no position is this far
        self.history = self.lengths.new_zeros(capacity.slots, self.reach + 1)
        self.sequences = Sequences(self.history, self.lengths, torch.zeros_like(self.lengths))
        self.page_table = self.lengths.new_full(
            (capacity.slots, ceil(self.reach / capacity.page_size)), self._spare_page
        )
        self._page_counts = [0] * capacity.slots
        # Each token's rotary position on the three axes. Without pictures, all three are its position in the sequence.
        self._counting = torch.arange(self.reach + 1 if pictures else 0, dtype=torch.int32, device=device)[:, None]
        self._coordinates = self._counting.repeat(capacity.slots, 1, 3) if pictures else None
        self._pictured: set[int] = set()  # the slots whose coordinates do not simply count

    def admit(self, slot: int, tokens: Sequence[int], resume: Resume | None = None) -> Tensor:
        """Start a sequence, and return its tokens on the device. Whatever runs past its pages goes to the spare one."""
        self.lengths[slot : slot + 1].fill_(resume.length if resume else 0)
        self._page_counts[slot] = len(resume.pages) if resume else 0
        self.page_table[slot].fill_(self._spare_page)
        if resume:
            self.page_table[slot, : len(resume.pages)] = upload(resume.pages, self.device)
        return self.history[slot, : len(tokens)].copy_(upload(tokens, self.device))

    def lay_out(self, slot: int, pictures: Sequence[Picture]) -> None:
        """Give a new sequence's tokens, and all that can follow them, their rotary positions."""
        if not pictures and slot not in self._pictured:
            return
        assert self._coordinates is not None
        known, saved = coordinates(pictures)
        self._coordinates[slot] = self._counting - saved
        self._coordinates[slot, : len(known)] = upload(known, self.device)
        (self._pictured.add if pictures else self._pictured.remove)(slot)

    def add_pages(self, rows: Sequence[Row]) -> None:
        entries = []
        for row in rows:
            entries += [(row.slot, self._page_counts[row.slot] + i, page) for i, page in enumerate(row.new_pages)]
            self._page_counts[row.slot] += len(row.new_pages)
        if entries:
            slots, places, pages = upload(entries, self.device).unbind(1)
            self.page_table[slots, places] = pages

    def add_drawn(self, rows: Sequence[Row]) -> None:
        """Take in the tokens that the last stage of a pipeline drew."""
        entries = [(row.slot, offset, token) for row in rows for offset, token in enumerate(row.drawn)]
        if entries:
            slots, offsets, tokens = upload(entries, self.device).unbind(1)
            self.history[slots, self.lengths[slots] + offsets] = tokens

    def repeat(self, rows: Sequence[Row], count: int) -> None:
        """Follow each slot's last token with `count` drafts, which repeat the tokens at its row's distance."""
        entries = [
            (row.slot, 1 + place, 1 + place % row.distance - row.distance) for row in rows for place in range(count)
        ]
        slots, places, sources = upload(entries, self.device).unbind(1)
        lengths = self.lengths[slots]
        self.history[slots, lengths + places] = self.history[slots, lengths + sources]

    def longest(self, rows: Sequence[Row]) -> int:
        """A bound that needs no reading of the lengths from the device."""
        return max(self._page_counts[row.slot] for row in rows) * self._page_size + self._overshoot

    def layout(self, rows: Sequence[Row], chunk: int = CHUNK) -> list[Tensor]:
        """Return the part of a batch that the plan alone decides: its slots, before, after, rows and chunks."""
        slots, counts = np.array([(row.slot, row.count) for row in rows]).T
        firsts = counts.cumsum() - counts
        before = np.arange(counts.sum()) - firsts.repeat(counts)
        after = counts.repeat(counts) - before - 1
        starts = np.flatnonzero(before % chunk == 0)
        row_table = np.stack((firsts, counts), 1)
        chunks = np.stack((starts, np.minimum(after[starts] + 1, chunk)), 1)
        return [upload(part, self.device) for part in (slots.repeat(counts), before, after, row_table, chunks)]

    def batch(self, layout: Sequence[Tensor], longest: int, back: int = 0, drafting: bool = False) -> Batch:
        """The rows start `back` before their slots' lengths, or before their newest tokens if `drafting`."""
        slots, before, after, rows, chunks = layout
        starts = self.sequences.newest if drafting else self.lengths
        rotation, positions = self._kernels.place_tokens(starts, slots, before, back, self._rotary, self._coordinates)
        return Batch(
            slots,
            positions,
            before,
            after,
            rows,
            chunks,
            rotation,
            self.history,
            self.page_table,
            self._page_size,
            longest,
        )

    def advance(self, slots: Tensor, last_positions: Tensor) -> None:
        self._kernels.extend(self.lengths, self.history, slots, last_positions, None)

    def append(self, slots: Tensor, last_positions: Tensor, tokens: Tensor) -> None:
        self._kernels.extend(self.sequences.newest, self.history, slots, last_positions, tokens)

    def drafts(self, slots: Tensor, count: int) -> Tensor:
        """Return the first `count` drafts of each slot."""
        return self.history[:, 1:].unfold(1, count, 1)[slots, self.lengths.index_select(0, slots)]
