"""Dense weights and attention's keys in 8 bits. A row has one scale, which maps its largest value to 127."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from flashover.weights.stepped import ZERO, Stepped

_ROWS_AT_ONCE = 2048  # bounds the float32 copies that rounding makes


@dataclass(frozen=True)
class Int8:
    """Stands in for a tensor. It is indexed like one, apart from its last axis."""

    codes: Tensor  # uint8 [..., width]
    scales: Tensor  # [...], in the type of the tensor that it stands in for

    @classmethod
    def zeros(cls, *shape: int, dtype: torch.dtype, device: torch.device) -> "Int8":
        codes = torch.full(shape, ZERO, dtype=torch.uint8, device=device)
        return cls(codes, codes.new_zeros(shape[:-1], dtype=dtype))

    @classmethod
    def of(cls, values: Tensor) -> "Int8":
        rounded = cls.zeros(*values.shape, dtype=values.dtype, device=values.device)
        for first in range(0, 0 if values.is_meta else len(values), _ROWS_AT_ONCE):
            rounded[first : first + _ROWS_AT_ONCE] = values[first : first + _ROWS_AT_ONCE]
        return rounded

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Int8":
        return Int8(self.codes[index], self.scales[index])

    def __setitem__(self, index: Any, values: Tensor) -> None:
        scales = (values.abs().amax(-1).float() / 127).to(self.dtype)
        steps = values.float() / torch.where(scales > 0, scales, 1).float()[..., None]
        self.codes[index], self.scales[index] = (steps + (ZERO + 0.5)).clamp(1, 255).to(torch.uint8), scales

    def float(self) -> Tensor:
        return (self.codes.float() - ZERO) * self.scales.float()[..., None]

    def clone(self) -> "Int8":
        return Int8(self.codes.clone(), self.scales.clone())


Rows: TypeAlias = Tensor | Int8
Matrix: TypeAlias = Rows | Stepped  # of dense weights


def stored(rows: Rows) -> tuple[Tensor, Tensor | None]:
    """Return what a kernel takes: the values, or the codes and their scales."""
    return (rows.codes, rows.scales) if isinstance(rows, Int8) else (rows, None)
