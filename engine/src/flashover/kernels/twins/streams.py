"""Hyper-connections: adding to the residual streams, float32 [tokens, streams, hidden], and reading from them."""

import torch
from torch import Tensor

from flashover.kernels.int8 import Matrix
from flashover.kernels.operands import BlockOutput, StreamWeights
from flashover.kernels.twins.common import normalise
from flashover.kernels.twins.dense import linear_parts


def inject(streams: Tensor, update: BlockOutput) -> None:
    if update.earlier is not None:
        inject(streams, update.earlier)
    streams += update.gate[:, :, None] * update.parts.float().sum(0)[:, None]


def inject_and_norm(
    streams: Tensor, update: BlockOutput | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """Apply the update, in place unless it is deferred, and return the streams, each normed by itself."""
    if update is not None:
        streams = streams.clone() if update.deferred else streams
        inject(streams, update)
    return normalise(streams, weight, epsilon).to(dtype)


def mix_streams(normed: Tensor, lowered: Tensor, up: Matrix) -> tuple[Tensor, Tensor]:
    """Return a block's input, [tokens, hidden], and the gate for its output, [tokens, streams or none].

    `lowered` holds, in parts, the low-rank projection of the normed streams and then the gate's logits.
    """
    rank = up.shape[1]
    lowered = lowered.sum(0) / normed.shape[1]
    hidden = torch.nn.functional.silu(lowered[:, :rank]).to(normed.dtype)
    weights = torch.sigmoid(hidden.float() @ up.float().T).view_as(normed)
    return (weights * normed).mean(1).to(normed.dtype), 2 * torch.sigmoid(lowered[:, rank:])


def read_token(streams: Tensor, update: BlockOutput | None, weights: StreamWeights) -> tuple[Tensor, Tensor]:
    """A whole hyper-connection, for one token."""
    normed = inject_and_norm(streams, update, weights.norm, weights.epsilon, weights.up.dtype)
    return mix_streams(normed, linear_parts(normed.flatten(1), weights.down), weights.up)
