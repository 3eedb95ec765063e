"""A copy of the output head in 4 bits, which finds the few rows that are worth reading for a draft."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashover.kernels.int8 import Matrix
from flashover.plan.sizes import coarse_columns

MIDDLE = 7.5  # the code that would stand for 0
_ROWS_AT_ONCE = 2048  # bounds the float32 copies that rounding makes
_STEP = 0.335  # of the standard deviation. With 16 levels, that leaves a normal distribution the least error
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Coarse:
    """A row has `centre` taken off, is divided by `spread` and rotated, and is then `(codes - MIDDLE) * scale`.

    The rows of a trained head have much in common, and its columns differ in size. Without the centre and the spread,
    the errors of its logits are 3 to 13 times as large. The rotation shares a row's outliers among many columns, so
    that its values are close to normal whatever they were.
    """

    codes: Tensor  # int16 [rows, columns / 4]: each nibble, from the lowest, serves one quarter of the columns
    scales: Tensor  # float32, as are the next two
    spread: Tensor  # at most 1, since the inputs take it
    centre: Tensor

    @classmethod
    def of(cls, weight: Matrix) -> "Coarse":
        (rows, columns), like = weight.shape, weight[:1].float()
        codes, scales = like.new_empty(rows, coarse_columns(columns) // 4, dtype=torch.int16), like.new_empty(rows)
        centre, squares = like.new_zeros(columns), like.new_zeros(columns)
        if like.is_meta:
            return cls(codes, scales, squares, centre)
        for _, values in _pieces(weight):
            centre += values.sum(0) / rows
        for _, values in _pieces(weight):
            squares += (values - centre).square().sum(0)
        spread = (squares / squares.max().clamp(min=_TINY)).sqrt().clamp(min=1e-3)
        for which, values in _pieces(weight):
            even = rotate((values - centre) / spread)
            scales[which] = (_STEP * even.square().mean(1).sqrt()).clamp(min=_TINY)
            nibbles = (even / scales[which, None] + MIDDLE).round().clamp(0, 15).int().unflatten(1, (4, -1))
            codes[which] = nibbles[:, 0] | nibbles[:, 1] << 4 | nibbles[:, 2] << 8 | nibbles[:, 3] << 12
        return cls(codes, scales, spread, centre)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values())

    def __len__(self) -> int:
        return len(self.codes)

    def levels(self, rows: slice) -> Tensor:
        """Return these rows' codes less MIDDLE, in float32."""
        codes = self.codes[rows]
        return torch.cat([codes >> shift & 15 for shift in range(0, 16, 4)], 1) - MIDDLE


def rotate(rows: Tensor) -> Tensor:
    """Pad the rows, and multiply them by Hadamard's matrix in the widest blocks that divide them. Products stay."""
    columns = coarse_columns(rows.shape[1])
    matrix = rows.new_ones(1, 1)
    while len(matrix) < columns & -columns:
        matrix = torch.cat((matrix.repeat(1, 2), torch.cat((matrix, -matrix), 1)))
    blocks = pad(rows, (0, columns - rows.shape[1])).unflatten(1, (-1, len(matrix)))
    return (blocks @ matrix).flatten(1) * len(matrix) ** -0.5


def _pieces(weight: Matrix) -> Iterator[tuple[slice, Tensor]]:
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        which = slice(first, first + _ROWS_AT_ONCE)
        yield which, weight[which].float()
