"""The memory that holds a rank's experts: berths on the card, pinned host memory, and the checkpoint's files."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from flashover.offload.directory import Directory
from flashover.offload.expert_files import ExpertFiles
from flashover.offload.pinned import HostMemory, map_bytes, upload
from flashover.offload.records import PROJECTIONS, Arrange, RecordLayout, new_records, place_of
from flashover.plan.experts import FILE_COST, mean_record
from flashover.plan.types import ExpertSplit
from flashover.spec.census import Census
from flashover.spec.errors import EngineError
from flashover.spec.formats import RECORD_UNIT
from flashover.spec.units import in_units
from flashover.weights.packed import Packed


class ExpertStore:
    """Of each layer's experts, the first have their home in pinned memory. The rest have it in the files, or none."""

    def __init__(
        self, census: Census, layers: range, held: range, split: ExpertSplit, arrange: Arrange, dtype: torch.dtype,
        device: torch.device,
    ) -> None:  # fmt: skip
        self.layers, self.held, self.split, self._census = layers, held, split, census
        formats = dict.fromkeys(map(census.formats_of, layers))
        self._layouts = {each: RecordLayout.of(census.config, each, arrange, dtype) for each in formats}
        self.sizes = [self._layouts[census.formats_of(layer)].size for layer in layers]  # of a record, in bytes
        self.record = mean_record(self.sizes)
        self._pinned = pinned = min(split.pinned, len(held))
        self._others = len(held) - pinned
        if not split.in_files and len(layers) * self._others > split.berths:
            raise EngineError(f"{split} leaves experts with no place. Plan for this checkpoint.")

        self.origin = new_records(1, max(self.sizes), device)[0].zero_()
        self.directory = Directory(self.sizes, held, split.berths, device)
        self._berths, places = self.new_berths(range(split.berths))
        self.directory.berths.copy_(places)
        # Zeroing takes the pages with every core, and so pinning is several times faster.
        self._host = HostMemory(map_bytes(pinned * sum(self.sizes)).zero_(), device)
        self._first_home = place_of(self._host.pin(), self.origin)
        self.files = ExpertFiles(layers, held, pinned, self.origin) if split.in_files and self._others else None
        for layer in range(len(layers)):
            self._give_homes(layer)

    @property
    def count(self) -> int:
        return len(self.layers) * len(self.held)

    @property
    def loaded(self) -> range:
        """The experts of each layer that the loader is to read. Those in real files are read when they are needed."""
        return self.held[: self._pinned] if self.files and not self.files.synthetic else self.held

    def describe(self, berths: int) -> str:
        """A sentence for the log, given the berths of the idle card."""
        pinned = len(self.layers) * self._pinned
        counts = min(berths, self.count), pinned, self.count - pinned if self.files else 0
        device, host, files = (in_units(count * self.record) for count in counts)
        config, last = self._census.config, self.layers[-1]
        whole = self.count == config.layers * config.experts.count
        whose = "" if whole else f" of each rank with layers {self.layers.start} to {last}"
        return (
            f"Experts{whose}: up to {counts[0]:,} of {self.count:,} on the device ({device}), with {host} pinned and "
            f"{files} in files"
        )

    def new_berths(self, berths: range) -> tuple[Tensor, Tensor]:
        """Allocate these berths end to end. Return their memory and their places."""
        starts = list(accumulate(map(self.directory.size_of, berths), initial=0))
        memory = new_records(1, starts.pop(), self.origin.device)[0]
        first = place_of(memory.data_ptr(), self.origin)
        return memory, upload([first + start // RECORD_UNIT for start in starts], memory.device, np.int64)

    def at_home(self, place: int, size: int) -> Tensor:
        """Return so many bytes of host memory, from an expert's home on."""
        start = (place - self._first_home) * RECORD_UNIT
        if self.files and not 0 <= start < len(self._host.data):
            return self.files.at_home(place, size)
        return self._host.data[start : start + size]

    def stacks(self, layer: int) -> list[Packed]:
        return self._layouts[self._census.formats_of(layer)].stacks(self.origin)

    def add(self, layer: int, which: range, pieces: Iterable[Packed]) -> None:
        """Take in consecutive experts, as one arranged piece for each projection."""
        layout, layer = self._layouts[self._census.formats_of(layer)], self.layers.index(layer)
        records = self.origin.new_zeros(len(which), layout.size)
        for projection, piece in zip(PROJECTIONS, pieces, strict=True):
            layout.write(records, projection, piece)
        first = self.held.index(which.start)
        pinned = max(0, min(len(which), self._pinned - first))
        at_home = self._host.data[self._pinned * sum(self.sizes[:layer]) + first * layout.size :]
        at_home[: pinned * layout.size].copy_(records[:pinned].flatten(), non_blocking=True)
        if pinned < len(which):
            self._add_others(layer, first + pinned - self._pinned, records[pinned:])

    def _add_others(self, layer: int, first: int, records: Tensor) -> None:
        if self.files:
            self.files.write(layer, first, pad(records, (0, len(self.origin) - records.shape[1])))
            return
        # The berths begin with a turn of all the layers for each of their experts that have no home.
        directory, others = self.directory, torch.arange(first, first + len(records), device=records.device)
        berths, experts = others * len(self.layers) + layer, others + layer * directory.lanes + self._pinned
        turns = self._berths[: self._others * sum(self.sizes)].view(self._others, -1)
        turns[first : first + len(records), sum(self.sizes[:layer]) : sum(self.sizes[: layer + 1])] = records
        directory.owners[berths], directory.places[experts] = experts, directory.berths[berths]

    def _give_homes(self, layer: int) -> None:
        directory, first = self.directory, layer * self.directory.lanes
        start = self._first_home + self._pinned * sum(self.sizes[:layer]) // RECORD_UNIT
        homes = [(1.0, self._run(start, self._pinned, self.sizes[layer]))]
        for cost, own in homes + ([(FILE_COST, self.files.homes(layer))] if self.files else []):
            experts = slice(first, first := first + len(own))
            directory.places[experts] = directory.homes[experts] = own
            directory.costs[experts] = cost

    def _run(self, first: int, count: int, size: int) -> Tensor:
        return first + size // RECORD_UNIT * torch.arange(count, device=self.origin.device)
