"""Per-layer embeddings: rows of a huge table, found by hashing a token with the ones before it."""

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import NgramHash, PleWeights
from flashover.model.loading import Loader
from flashover.plan.sizes import ring_length
from flashover.plan.types import Capacity
from flashover.spec.shapes import HASH_CONSTANTS, ple_embedding, ple_table


class Ple:
    def __init__(self, load: Loader, layer: int, capacity: Capacity) -> None:
        prefix, model, config = f"layers.{layer}.ple.", load.config, load.config.ple
        self.kernels = load.kernels
        self.project = load.matrix(prefix, "key_proj", "value_proj")
        multipliers, sizes, offsets = (
            load.source.tensor(f"{ple_embedding(layer)}.{name}", torch.int64) for name in HASH_CONSTANTS
        )
        self.hashing = NgramHash(multipliers, sizes, offsets, config.boundary_token)
        key, query, conv = (load.norm(f"{prefix}norm_{x}").view(model.streams, -1) for x in ("key", "query", "conv"))
        self.weights = PleWeights(model.epsilon, config.ngram, key, query, conv, load.taps(prefix + "conv1d"))
        self.table = load.tables[ple_table(layer)]
        self.ring = load.zeros(capacity.slots, ring_length(config.reach, capacity.depth), model.streams * model.hidden)

    def request_rows(self, batch: Batch) -> None:
        """Called before the stage's first layer, so that fetching overlaps the layers before this one."""
        self.kernels.request_rows(self.table, self.hashing, batch)

    def add_to(self, streams: Tensor, batch: Batch) -> None:
        rows = self.kernels.gather_ngrams(self.table, self.hashing, batch, self.project.dtype)
        self.kernels.add_ngrams(streams, self.kernels.linear(rows, self.project), self.weights, self.ring, batch)
