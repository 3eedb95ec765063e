"""Sums across a stage's ranks. The order of addition is part of their definition."""

from collections.abc import Sequence

import torch
from torch import Tensor


def add_parts(parts: Tensor) -> Tensor:
    """Add [parts, tokens, hidden] from first to last, into float32 [1, tokens, hidden]."""
    total = torch.zeros_like(parts[:1], dtype=torch.float32)
    for part in parts:
        total += part
    return total


def sum_with_peers(parts_by_rank: Sequence[Tensor]) -> Tensor:
    """What every rank gets, when each gives its own parts."""
    return add_parts(torch.cat([add_parts(parts) for parts in parts_by_rank]))
