"""Where a model gets its weights."""

from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from flashover.spec.dense import Form
from flashover.spec.formats import TableShape
from flashover.weights.packed import Packed
from flashover.weights.stepped import Stepped

Projection = Literal["gate_proj", "up_proj", "down_proj"]
_Matrix = TypeVar("_Matrix", Tensor, Stepped)


class Piece(NamedTuple):
    """Some rows (axis 0) or columns (axis 1) of a matrix, or the whole of any tensor."""

    name: str
    axis: int = 0
    which: range | None = None


class ExpertRun(NamedTuple):
    layer: int
    projection: Projection
    which: range


class WeightSource(Protocol):
    """Names are the checkpoint's, without `model.` or `model.language_model.`: `layers.0.mlp.gate.weight`."""

    device: torch.device

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return one tensor on the device. A quantised `.weight` is unpacked, and a tied `lm_head` is resolved."""

    def piece(self, name: str, dtype: torch.dtype, axis: int, which: range) -> Tensor:
        """Return some rows (axis 0) or columns (axis 1) of a matrix, and read little more than their own bytes."""

    def stepped(self, piece: Piece, form: Form, dtype: torch.dtype) -> Stepped:
        """Return all or part of a matrix that the checkpoint quantised, in the form that the census gives it."""

    def experts(self, layer: int, projection: Projection, which: range) -> Packed:
        """Return one projection of consecutive routed experts, on the device and still packed.

        The MTP layer counts as the one after the last.
        """

    def expect(self, order: list[Piece | ExpertRun]) -> None:
        """Say what will be asked for, once each and in about this order, so that their reading can run ahead."""

    def fill_table(self, name: str, rows: Tensor, first: int = 0) -> float:
        """Fill host memory, uint8 [rows, row bytes], with a table as stored from row `first` on, and return its scale.

        `name` is `embed_tokens` or `layers.N.ple.ple_embedding.ngram_embedding`.
        """


def check_table_memory(rows: Tensor, table: TableShape, first: int) -> None:
    if not 0 <= first <= table.rows - len(rows):
        raise ValueError(f"A table of {table.rows:,} rows has no {len(rows):,} rows from row {first:,} on.")
    if rows.shape != (len(rows), table.row_bytes) or rows.dtype != torch.uint8 or not rows.is_contiguous():
        raise ValueError(
            f"A table needs contiguous uint8 [{len(rows)}, {table.row_bytes}], not {rows.dtype} {list(rows.shape)}."
        )


def cut(matrix: _Matrix, axis: int, which: range | None) -> _Matrix:
    """Copy part of a matrix, so that the rest can be freed."""
    if which is None or len(which) == matrix.shape[axis]:
        return matrix
    if isinstance(matrix, Stepped):
        return matrix.take(axis, torch.arange(which.start, which.stop, device=matrix.codes.device))
    return matrix.narrow(axis, which.start, len(which)).clone(memory_format=torch.contiguous_format)
