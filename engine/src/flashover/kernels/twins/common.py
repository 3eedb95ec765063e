"""Pieces that several twins share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from flashover.kernels.batch import Batch


def normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def each_row(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Yield each row's tokens, slot and first position."""
    for first, count in batch.rows.tolist():
        yield slice(first, first + count), int(batch.slots[first]), int(batch.positions[first])


def earlier(values: Tensor, ring: Tensor, batch: Batch, back: int) -> Tensor:
    """Return each token's value from `back` positions before it, in float32, or zero before the sequence starts."""
    kept = ring[batch.slots, (batch.positions - back) % ring.shape[1]]
    found = torch.where((batch.before >= back)[:, None], values.roll(back, 0), kept)
    return torch.where((batch.positions >= back)[:, None], found.float(), 0.0)


def remember(values: Tensor, ring: Tensor, batch: Batch) -> None:
    last = batch.after < ring.shape[1]
    ring[batch.slots[last], batch.positions[last] % ring.shape[1]] = values[last]


def convolve(values: Tensor, ring: Tensor, taps: Tensor, dilation: int, batch: Batch) -> Tensor:
    """Return SiLU of the causal depthwise convolution of `values`, and keep their tail in the ring."""
    terms = [tap * earlier(values, ring, batch, back * dilation) for back, tap in enumerate(taps.flip(0))]
    remember(values, ring, batch)
    return torch.nn.functional.silu(torch.stack(terms).sum(0))
