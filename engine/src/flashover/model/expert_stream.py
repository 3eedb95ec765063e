"""Brings a large step's missing experts to the card, each layer's while the layer before it runs.

The copy engine does this. It is faster than a kernel and needs no room on the processors, but the host has to name the
records. So such a step begins by waiting for the card's directory.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from flashover.kernels.kernel_set import Kernels
from flashover.offload.expert_store import ExpertStore
from flashover.offload.pinned import upload
from flashover.offload.records import place_of
from flashover.spec.formats import RECORD_UNIT


class ExpertStream:
    def __init__(
        self, store: ExpertStore, kernels: Kernels, side: torch.cuda.Stream | None, buffers: Tensor, which: slice
    ) -> None:
        """Those layers take turns in two `buffers`, uint8. Experts for which those have no room are read at home."""
        self._store, self._kernels, self._side, self._buffers = store, kernels, side, buffers
        directory = store.directory
        both = torch.stack((directory.places, directory.homes))[:, : directory.vacant]
        places, self._homes = both.cpu().numpy().reshape(2, directory.layers, -1)
        self._missing, layers = {}, range(directory.layers)[which]
        for layer in layers:
            size = store.sizes[layer]
            lanes = np.flatnonzero(places[layer] == self._homes[layer])[: buffers.shape[1] // size]
            first = place_of(buffers[layer % 2].data_ptr(), store.origin)
            places[layer, lanes] = first + size // RECORD_UNIT * np.arange(len(lanes))
            self._missing[layer] = lanes
        self._places = upload(places, buffers.device, np.int64)
        self._start(layers.start)

    def locate(self, layer: int) -> Tensor:
        """Return the places from which the layer's products are to read its experts."""
        if self._side:
            torch.cuda.current_stream().wait_stream(self._side)
        if layer + 1 in self._missing:  # no copy may outlast the last layer, since the buffers then go
            self._start(layer + 1)
        return self._places[layer]

    def _start(self, layer: int) -> None:
        store, size, homes = self._store, self._store.sizes[layer], self._homes[layer, self._missing[layer]]
        apart = np.diff(homes, prepend=homes[:1]) != size // RECORD_UNIT  # neighbours at home make one copy
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream())  # the layer before last has read this buffer by then
        with torch.cuda.stream(self._side):
            if store.files:
                self._kernels.await_records(store.files, layer, store.directory.places[store.directory.of_layer(layer)])
            buffer = self._buffers[layer % 2]
            for first, stop in pairwise([*np.flatnonzero(apart).tolist(), len(homes)]):
                records = store.at_home(int(homes[first]), (stop - first) * size)
                buffer[first * size : stop * size].copy_(records, non_blocking=True)
