"""The MTP layer. From the streams that leave the last layer at p, and the token at p + 1, it predicts that at p + 2."""

from dataclasses import replace

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.int8 import Matrix
from flashover.kernels.operands import BlockOutput
from flashover.model.blocks import SparseAttention
from flashover.model.head import DraftHead, Head
from flashover.model.layer import HyperConnection, Layer
from flashover.model.loading import Loader
from flashover.plan.types import Capacity
from flashover.spec.shapes import EMBEDDING, MTP


class Drafter:
    def __init__(self, load: Loader, capacity: Capacity, head: Head) -> None:
        self.kernels, self.epsilon, self.embedding = load.kernels, load.config.epsilon, load.tables[EMBEDDING]
        self.token_norm, self.stream_norm = (load.norm(f"{MTP}.pre_fc_norm_{x}")[None] for x in ("embedding", "hidden"))
        self.from_token, self.from_stream = (load.matrix(f"{MTP}.", f"fc_{x}") for x in ("embedding", "hidden"))
        self.counts = torch.zeros(load.config.experts.count, dtype=torch.int32, device=load.source.device)
        self.layer = Layer(load, load.config.layers, capacity, self.counts)
        self.read_for_head = HyperConnection(load, f"{MTP}.hyper_connection_mixer.", gated=False)
        self.head = DraftHead(load, head, capacity.head_copy)
        self._ones = load.zeros(max(capacity.step_tokens, capacity.slots), load.config.streams, dtype=torch.float32) + 1

    def remember(self, streams: Tensor, batch: Batch) -> None:
        """Store the layer's keys for these positions. Nothing else of it matters where no draft is wanted."""
        assert isinstance(self.layer.mixer, SparseAttention)
        fused = torch.empty_like(streams)
        x, _ = self.layer.read_for_mixer(fused, self._fuse(streams, batch, fused))
        self.layer.mixer.store(x, batch)

    def advance(self, streams: Tensor, batch: Batch) -> None:
        """Replace the streams by those from which the head predicts a draft and the next draft starts."""
        self.counts.zero_()
        self.kernels.inject(streams, self.layer(streams, self._fuse(streams, batch, streams), batch))

    def logits(self, streams: Tensor, seen: Tensor, slots: Tensor, out: Tensor) -> Tensor:
        """`seen` is the sampler's."""
        return self.head(self.read_for_head(streams, None)[0], seen, slots, out)

    def _fuse(self, streams: Tensor, batch: Batch, out: Tensor) -> BlockOutput:
        """Project the streams into `out`. Return the next token's part, which the layer adds to each as it reads them.

        The norm takes one mean over all the streams, as vLLM's and SGLang's do.
        """
        self._project(streams.view(len(streams), 1, -1), self.stream_norm, self.from_stream, out)
        following = self.kernels.embed(self.embedding, 1, replace(batch, history=batch.history[:, 1:]))
        token = self._project(following, self.token_norm, self.from_token, following)
        return BlockOutput(self._ones[: len(token)], token[None])

    def _project(self, x: Tensor, norm: Tensor, weight: Matrix, out: Tensor) -> Tensor:
        normed = self.kernels.inject_and_norm(x, None, norm, self.epsilon, weight.dtype).view(-1, weight.shape[1])
        return self.kernels.linear(normed, weight, out.view_as(normed))
