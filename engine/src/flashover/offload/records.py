"""An expert as one run of bytes, its record, which is the same on the card and in host memory.

Kernels find a record by its place: its distance from a record of zeros on the card, the origin, in RECORD_UNITs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.spec.config import ModelConfig
from flashover.spec.formats import RECORD_UNIT, ExpertFormats, PartName
from flashover.spec.shapes import expert_shapes
from flashover.weights.packed import Packed
from flashover.weights.source import Projection

# Each projection's stack, its place among an expert's weights in that stack, and the number of those.
PROJECTIONS: dict[Projection, tuple[int, int, int]] = {
    "gate_proj": (0, 0, 2),
    "up_proj": (0, 1, 2),
    "down_proj": (1, 0, 1),
}

Arrange = Callable[[Packed, torch.dtype], Packed]


@dataclass(frozen=True)
class RecordLayout:
    """One expert's two stacks, part after part, as a set of kernels arranges them."""

    samples: tuple[Packed, ...]  # on the meta device
    starts: dict[tuple[int, PartName], int]  # bytes, by stack and part
    size: int

    @classmethod
    def of(cls, config: ModelConfig, formats: ExpertFormats, arrange: Arrange, dtype: torch.dtype) -> "RecordLayout":
        shapes, samples, starts, size = expert_shapes(config), [], {}, 0
        for projection in "gate_proj", "down_proj":
            stack, _, each = PROJECTIONS[projection]
            blank = Packed.empty(
                formats.of(projection), (each, *shapes[projection]), torch.float32, torch.device("cpu")
            )
            samples.append(sample := arrange(blank, dtype).map(lambda _, part: part.to("meta")))
            for part in sample.format.parts:
                starts[stack, part.name] = size
                size += -(-sample.part(part.name).nbytes // RECORD_UNIT) * RECORD_UNIT
        return cls(tuple(samples), starts, size)

    def stacks(self, record: Tensor) -> list[Packed]:
        """Return views of one record: gate and up, and down."""
        return [self._view(record[None], stack).map(lambda _, part: part[0]) for stack in range(len(self.samples))]

    def write(self, records: Tensor, projection: Projection, piece: Packed) -> None:
        """Put one arranged projection of some experts into their records, uint8 [experts, size or more]."""
        stack, place, _ = PROJECTIONS[projection]
        self._view(records, stack).map(lambda _, part: part[:, place]).copy_(piece)

    def bytes_of(self, projection: Projection, name: PartName) -> slice:
        """Where a record has one part of one projection."""
        stack, place, each = PROJECTIONS[projection]
        start, size = self.starts[stack, name], self.samples[stack].part(name).nbytes // each
        return slice(start + place * size, start + (place + 1) * size)

    def _view(self, records: Tensor, stack: int) -> Packed:
        def view(name: PartName, sample: Tensor) -> Tensor:
            start = self.starts[stack, name]
            return records[:, start : start + sample.nbytes].view(sample.dtype).unflatten(1, sample.shape)

        return self.samples[stack].map(view)


def new_records(count: int, size: int, device: torch.device) -> Tensor:
    """Return uint8 [count, size], starting at a whole unit."""
    memory = torch.empty(count * size + RECORD_UNIT, dtype=torch.uint8, device=device)
    return memory[-memory.data_ptr() % RECORD_UNIT :][: count * size].view(count, size)


def place_of(address: int, origin: Tensor) -> int:
    return (address - origin.data_ptr()) // RECORD_UNIT


def bytes_at(tensor: Tensor, place: int) -> Tensor:
    """Return a view of as many bytes as a tensor has, from `place` units further on. torch has no public way."""
    address = tensor.data_ptr() + place * RECORD_UNIT
    memory = torch._C._construct_storage_from_data_pointer(address, tensor.device, tensor.nbytes)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(memory)


def stack_at(stack: Packed, place: int) -> Packed:
    """Given a stack of the origin, return that of the record at `place`."""
    return stack.map(lambda _, part: bytes_at(part, place).view(part.dtype).view(part.shape))
