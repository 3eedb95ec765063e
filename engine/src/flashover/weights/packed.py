"""The one in-memory form of each weight format, whichever tool wrote the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.spec.formats import ANY_FLOAT, Format, PartName, TableShape
from flashover.weights.blocks import factors_of

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Packed:
    """A stack of weights, [count, out, in], in the bits that the checkpoint gave.

    It has the parts that `spec/formats.py` declares for its format, each with `count` as a first axis. The other fields
    are None.
    """

    format: Format
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    factor: Tensor | None = None

    @classmethod
    def empty(cls, format: Format, shape: tuple[int, int, int], floats: torch.dtype, device: torch.device) -> "Packed":
        """Allocate a stack, [count, out, in]. `floats` is the type of the parts that may have any float type."""
        count, rows, columns = shape
        shapes, parts = format.shapes(rows, columns), dict[str, Tensor]()
        for part in format.parts:
            dtype = floats if part.dtype == ANY_FLOAT else getattr(torch, part.dtype)
            parts[part.name] = torch.empty(count, *shapes[part.name], dtype=dtype, device=device)
        return cls(format, **parts)

    @classmethod
    def join(cls, stacks: Sequence["Packed"]) -> "Packed":
        """Return stacks of one format and shape as one stack."""
        return stacks[0].map(lambda name, _: torch.cat([stack.part(name) for stack in stacks]))

    def part(self, name: PartName) -> Tensor:
        """Return a part that the format declares."""
        return getattr(self, name)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return every field in the order of the kernels' parameters, which are the same for all formats."""
        return self.codes, self.scales, self.zeros, self.factor

    def map(self, change: Callable[[PartName, Tensor], Tensor]) -> "Packed":
        """Return a stack of the same format, with `change` applied to each part."""
        parts: dict[str, Tensor] = {part.name: change(part.name, self.part(part.name)) for part in self.format.parts}
        return Packed(self.format, **parts)

    def __getitem__(self, which: slice) -> "Packed":
        return self.map(lambda _, part: part[which])

    def copy_(self, source: "Packed") -> None:
        for part in self.format.parts:
            self.part(part.name).copy_(source.part(part.name))

    def rows(self, first: int, stop: int) -> "Packed":
        """Return a view of some rows of every weight. `first` must be the first row of a block."""
        before, through = self.format.shapes(first, 0), self.format.shapes(stop, 0)
        return self.map(lambda name, part: part[:, before[name][0] : through[name][0]] if before[name] else part)

    def nibbles(self) -> Tensor:
        """Return 4-bit codes one to a byte, [count, out, in]."""
        return torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(-2)

    def unpack(self) -> Tensor:
        """Return the weights' values in float32, [count, out, in]."""
        match self.format.kind:
            case "dense":
                return self.codes.float()
            case "fp8":
                values = decode_e4m3(self.codes)
                return values * self._spread(self.part("scales"), values)
            case "nvfp4":
                table = torch.tensor(_E2M1 + tuple(-value for value in _E2M1), device=self.codes.device)
                values, scales = table[self.nibbles().int()], decode_e4m3(self.part("scales"))
                return values * self._spread(scales, values) * self.part("factor")[:, None, None]
            case "int4":
                values = self.nibbles().float()
                return (values - self._spread(self.part("zeros"), values)) * self._spread(self.part("scales"), values)
            case "blocks":
                return factors_of(self.codes, self.format.block_type).values()

    def _spread(self, blocks: Tensor, like: Tensor) -> Tensor:
        rows, columns = self.format.block
        spread = blocks.float().repeat_interleave(rows, 1).repeat_interleave(columns, 2)
        return spread[:, : like.shape[1], : like.shape[2]]


def table_values(rows: Tensor, table: TableShape) -> Tensor:
    """Return the float32 values of a table's rows, uint8 [..., row bytes], without the table's scale."""
    if type := table.block_type:
        return factors_of(rows, type).values()
    return rows.view(getattr(torch, table.dtype)).float()


def decode_e4m3(codes: Tensor) -> Tensor:
    """Return the float32 values of e4m3 bytes. torch does this in software, so it works on any card."""
    return codes.view(torch.float8_e4m3fn).float()
