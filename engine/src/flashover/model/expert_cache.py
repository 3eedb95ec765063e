"""Keeps the experts that steps use on the card. It decides only how soon an expert is read, and never what is read.

The host knows how many berths there are, and only the device knows who has them. Only a streamed step waits to ask.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.kernel_set import Kernels
from flashover.kernels.operands import Routing
from flashover.model.expert_stream import ExpertStream
from flashover.offload.expert_store import ExpertStore
from flashover.offload.pinned import upload


class ExpertCache:
    def __init__(self, store: ExpertStore, kernels: Kernels) -> None:
        self.store, self._directory, self._kernels = store, store.directory, kernels
        self._sizes = Counter(map(store.directory.size_of, range(store.split.berths)))  # of berths that are not lent
        self.complete = False  # every expert has a berth
        self._side = torch.cuda.Stream(priority=-1) if store.origin.is_cuda else None
        self._stream: ExpertStream | None = None

    @property
    def size(self) -> int:
        return self._sizes.total()

    @property
    def has_room(self) -> bool:
        """Whether every expert could have a berth now."""
        return all(
            self._sizes[size] >= layers * len(self.store.held) for size, layers in Counter(self.store.sizes).items()
        )

    @property
    def may_complete(self) -> bool:
        return len(self._directory.owners) >= self.store.count

    def locate(self, layer: int, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the `sources` and the `places` for a layer's routing."""
        directory, layer = self._directory, self.store.layers.index(layer)
        if batch.on_card or self._stream:
            places = self._stream.locate(layer) if self._stream else directory.places[directory.of_layer(layer)]
            return places, places
        self._kernels.admit_experts(directory, layer, routing, batch)
        self._bring(layer, directory.sources, directory.targets)
        return directory.sources, directory.targets

    def spoil_if_failed(self, streams: Tensor) -> None:
        """NaN fails a step's requests, where experts that never came from the files would give them wrong tokens."""
        if self.store.files:
            streams *= self.store.files.health

    @contextmanager
    def streaming(self, staging: Tensor, which: slice) -> Iterator[None]:
        """For a step that uses nearly every expert of those layers, and so need not wait for the router to name them.

        They pass through `staging`, an even number of records, and so the cache keeps what decoding needs.
        """
        self._stream = ExpertStream(self.store, self._kernels, self._side, staging.view(2, -1), which)
        try:
            yield
        finally:
            self._stream = None

    def lend(self, berths: range) -> None:
        """Give up berths. Their experts move to others, so that the least used of all are those that leave."""
        for size in self._directory.by_size:
            if own := [berth for berth in berths if self._directory.size_of(berth) == size]:
                self._lend(upload(own, self.store.origin.device, np.int64), size)
        self.complete &= self.has_room

    def _lend(self, berths: Tensor, size: int) -> None:
        directory, fitting = self._directory, self._directory.by_size[size]
        movers = directory.owners[berths]
        directory.owners.index_fill_(0, berths, directory.lent)
        worth, order = directory.worth(movers).sort(descending=True)
        least, others = directory.worth(directory.owners[fitting]).topk(len(berths), largest=False)
        others = fitting[others]
        movers, sources, stayers = movers[order], directory.berths[berths[order]], directory.owners[others]
        moves = worth > least
        targets, leavers = torch.where(moves, directory.berths[others], sources), torch.where(moves, stayers, movers)
        self._kernels.move_records(self.store.origin[:size], sources, targets)
        directory.owners[others] = torch.where(moves, movers, stayers)
        directory.places[movers] = targets
        directory.places[leavers] = directory.homes[leavers]
        self._sizes[size] -= len(berths)

    def regain(self, berths: range, places: Tensor | None = None) -> None:
        """Take berths back, empty. They may have moved to new `places`."""
        self._directory.owners[berths.start : berths.stop] = self._directory.vacant
        if places is not None:
            self._directory.berths[berths.start : berths.stop] = places
        self._sizes.update(map(self._directory.size_of, berths))

    def fill(self) -> None:
        """Fetch missing experts into the vacant berths, evenly by layer, and those from the files first."""
        directory = self._directory
        places = directory.places[: directory.vacant].view(directory.layers, -1)
        sources, targets = torch.zeros_like(places), torch.zeros_like(places)
        for size, fitting in directory.by_size.items():
            if len(fitting):
                enters, berths = self._give_vacant(fitting, [each == size for each in self.store.sizes])
                sources, targets = torch.where(enters, places, sources), torch.where(enters, berths, targets)
        for layer in range(directory.layers):
            self._bring(layer, sources[layer], targets[layer])
        places.copy_(torch.where(sources != targets, targets, places))
        self.complete = self.has_room

    def _give_vacant(self, fitting: Tensor, layers: list[bool]) -> tuple[Tensor, Tensor]:
        """Make these layers' missing experts the owners of these berths. Return which got one, and its place."""
        directory, vacant = self._directory, self._directory.owners[fitting] == self._directory.vacant
        missing = (directory.places == directory.homes)[: directory.vacant].view(directory.layers, -1)
        missing &= upload(layers, fitting.device, np.bool_)[:, None]
        turns = missing.flip(1).T.flatten().cumsum(0).view(-1, directory.layers).T.flip(1) - 1
        enters = missing & (turns < vacant.sum())
        berths = fitting[(~vacant).argsort(stable=True)][turns.clamp(0, len(fitting) - 1)]
        # A last entry takes what is written for the experts that get no berth.
        owners = torch.cat((directory.owners, directory.owners[:1]))
        experts = torch.arange(directory.vacant, device=berths.device).view_as(berths)
        owners[torch.where(enters, berths, len(directory.owners))] = experts
        directory.owners.copy_(owners[:-1])
        return enters, directory.berths[berths]

    def _bring(self, layer: int, sources: Tensor, targets: Tensor) -> None:
        if self.store.files:
            self._kernels.await_records(self.store.files, layer, sources)
        self._kernels.move_records(self.store.origin[: self.store.sizes[layer]], sources, targets)
