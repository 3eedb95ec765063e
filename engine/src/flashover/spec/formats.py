"""How a weight is stored, once the spelling of the tool that wrote it is set aside."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Format:
    """A number format, and the (rows, columns) of a weight that share one scale."""

    kind: Literal["dense", "fp8", "nvfp4", "int4"]
    block: tuple[int, int] = (1, 1)


DENSE = Format("dense")
NVFP4 = Format("nvfp4", (1, 16))


@dataclass(frozen=True)
class ExpertFormats:
    """The formats of one layer's routed experts. Gate and up run as one product, so they share theirs."""

    gate_up: Format
    down: Format


@dataclass(frozen=True)
class TableShape:
    """A table that is read a row at a time: a PLE table or the input embedding."""

    rows: int
    width: int
    dtype: Literal["float8_e4m3fn", "bfloat16", "float16", "float32"]

    @property
    def row_bytes(self) -> int:
        return self.width * item_size(self.dtype)

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes


def item_size(dtype: str) -> int:
    return {"float8_e4m3fn": 1, "bfloat16": 2, "float16": 2, "float32": 4}[dtype]
