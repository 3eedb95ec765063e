"""A range of layers, acting on the residual streams: float32 [tokens, streams, hidden]."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.int8 import stored
from flashover.kernels.operands import RoundUpdates
from flashover.model.blocks import DeltaNet, SparseAttention
from flashover.model.drafter import Drafter
from flashover.model.head import Head
from flashover.model.layer import HyperConnection, Layer
from flashover.model.loading import Loader
from flashover.plan.types import Capacity
from flashover.spec.shapes import EMBEDDING

EVERY_LAYER = slice(None)


class Stage:
    """The first stage also holds the embedding, and the last the output head and the MTP layer."""

    def __init__(
        self, load: Loader, layers: range, capacity: Capacity, progress: Callable[[str, int, int], None]
    ) -> None:
        self.kernels, self.config, self.indices = load.kernels, load.config, layers
        self.expert_cache = load.expert_cache
        self.first, self.last = layers.start == 0, layers.stop == self.config.layers
        # Tokens that each layer sent to each expert in the latest step.
        self.expert_counts = torch.zeros(
            len(layers), self.config.experts.count, dtype=torch.int32, device=load.source.device
        )
        progress("Loading layers", 0, len(layers))
        drafting = self.last and capacity.drafts > 0
        load.expect([*layers, *([self.config.layers] if drafting else [])])
        if self.first:
            self.embedding = load.tables[EMBEDDING]
        if self.last:
            self.read_for_head = HyperConnection(load, "hyper_connection_mixer.", gated=False)
            self.head = Head(load)
        self.layers: list[Layer] = []
        for index, counts in zip(layers, self.expert_counts, strict=True):
            self.layers.append(Layer(load, index, capacity, counts))
            progress("Loading layers", len(self.layers), len(layers))
        self.drafter = Drafter(load, capacity, self.head) if drafting else None
        deltanets = [mixer for mixer in self._mixers() if isinstance(mixer, DeltaNet)]
        memories, corrections = [each.state.memory for each in deltanets], [each.corrections for each in deltanets]
        self._round_updates = RoundUpdates.of(memories, corrections) if deltanets else None

    def slot_state(self) -> list[Tensor]:
        """The tensors that have a row for each slot, apart from those that only bridge one step."""
        tensors = [layer.ple.ring for layer in self.layers if layer.ple is not None]
        for mixer in self._mixers():
            tensors += [mixer.state.ring, *([mixer.state.memory] if isinstance(mixer, DeltaNet) else [])]
        return tensors

    def paged_state(self) -> list[Tensor]:
        """The tensors whose rows are divided among the pages."""
        states = (mixer.state for mixer in self._mixers() if isinstance(mixer, SparseAttention))
        tensors = (tensor for state in states for tensor in (*stored(state.keys), *stored(state.values), state.blocks))
        return [tensor for tensor in tensors if tensor is not None]

    def embed(self, batch: Batch) -> Tensor:
        return self.kernels.embed(self.embedding, self.config.streams, batch)

    def advance(self, streams: Tensor, batch: Batch, which: slice = EVERY_LAYER) -> Tensor:
        """Take the streams through the layers, in place."""
        layers = self.layers[which]
        for layer in layers:
            if layer.ple is not None:
                layer.ple.request_rows(batch)
        self.expert_counts.zero_()
        update = None
        for layer in layers:
            x, gate = layer.start(streams, update, batch)
            del update  # its parts would otherwise stay through the whole layer
            update = layer.finish(streams, x, gate, batch)
        assert update is not None  # a stage has at least one layer
        self.kernels.inject(streams, update)
        if self.expert_cache:
            self.expert_cache.spoil_if_failed(streams)
        return streams

    def try_each_kind(self, streams: Tensor, batch: Batch) -> None:
        """Run one layer with each kind of mixer. That has a step's products, in a small part of its time."""
        self.expert_counts.zero_()
        for layer in {type(layer.mixer): layer for layer in self.layers if layer.ple is None}.values():
            layer(streams, None, batch)
        if self.drafter is not None:
            self.drafter.remember(streams, batch)

    def keep(self, slots: Tensor, counts: Tensor) -> None:
        """Let the first `counts` tokens of each slot's last verified row stand. The others leave no trace."""
        if self._round_updates:
            self.kernels.keep_deltanet(self._round_updates, slots, counts)

    def logits(self, streams: Tensor, out: Tensor | None = None) -> Tensor:
        """Return float32 [tokens, vocabulary]."""
        return self.head(self.read_for_head(streams, None)[0], out)

    def _mixers(self) -> list[DeltaNet | SparseAttention]:
        return [layer.mixer for layer in (*self.layers, *([self.drafter.layer] if self.drafter else []))]
