"""Random inputs for kernels, and the measure by which a kernel is held to its twin."""

from dataclasses import fields, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.kernel_set import Kernels
from flashover.plan.memory import page_size
from flashover.plan.types import Capacity
from flashover.runner.slots import Slots
from flashover.spec.config import ModelConfig
from flashover.wire.steps import Row

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # a few roundings of each type


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each row is held to its own size, so that one wrong token cannot hide among many."""
    found, expected = (x.float().reshape(len(x), -1) for x in (found, expected))
    return (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)


def clone(state: Any) -> Any:
    return replace(state, **{field.name: getattr(state, field.name).clone() for field in fields(state)})


def make_batch(
    runs: list[tuple[int, int]], config: ModelConfig, device: torch.device, chunk: int = CHUNK
) -> tuple[Batch, Capacity]:
    """A batch of (first position, count) rows, in slots that are out of order, over scattered pages."""
    size = page_size(config)
    pages_each = ceil(max(start + count for start, count in runs) / size)
    capacity = Capacity(len(runs) + 1, len(runs) * pages_each + 1, size, pages_each * size, 0)
    slots = Slots(config, capacity, device, Kernels())
    slots.history.random_(config.vocabulary)
    pages = torch.randperm(len(runs) * pages_each).view(len(runs), -1).tolist()
    rows = [Row(len(runs) - 1 - row, count, pages[row]) for row, (_, count) in enumerate(runs)]
    for row, (start, _) in zip(rows, runs, strict=True):
        slots.lengths[row.slot] = start
    slots.add_pages(rows)
    return slots.batch(slots.layout(rows, chunk), slots.longest(rows)), capacity
