"""Declares each weight format: the tensors that hold a weight, their shapes and types, and their bytes on a card.

A format is the same in memory whichever tool wrote the checkpoint. `checkpoint/recognise.py` knows how each tool stores
it, and `weights/packed.py` computes the values that it stands for.
"""

from dataclasses import dataclass
from math import ceil, prod
from typing import Literal, NamedTuple

from flashover.spec.blocks import BlockType, block_type
from flashover.spec.planes import planes_of

Kind = Literal["dense", "fp8", "nvfp4", "int4", "blocks"]
PartName = Literal["codes", "scales", "zeros", "factor"]

RECORD_UNIT = 256  # bytes; an expert's record, and each part in it, starts at a multiple of this
_ITEM_SIZES = {"uint8": 1, "float8_e4m3fn": 1, "bfloat16": 2, "float16": 2, "float32": 4}
ANY_FLOAT = "any float"  # a part that is loaded in the checkpoint's float type, and kept on a card in the activations'


@dataclass(frozen=True)
class Part:
    """One of the tensors that together hold a weight, [out, in]."""

    name: PartName
    dtype: str  # torch's name for it, or ANY_FLOAT
    per: tuple[int, int] | Literal["block", "weight"]  # the rows and columns that one element serves
    card_bits: int | None = None  # of an element on a card, if that is fewer than its type has
    whole_words: bool = False  # on a card, each row is padded to a multiple of 32 bits

    def shape(self, block: tuple[int, int], rows: int, columns: int) -> tuple[int, ...]:
        """Return the part's shape for one weight. A block that overhangs the weight still has its element."""
        if self.per == "weight":
            return ()
        tall, wide = block if self.per == "block" else self.per
        return ceil(rows / tall), ceil(columns / wide)

    def card_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        bits = self.card_bits or 8 * (itemsize if self.dtype == ANY_FLOAT else item_size(self.dtype))
        if self.whole_words:
            return shape[0] * 4 * ceil(shape[1] * bits / 32)
        return prod(shape) * bits // 8


class _Declaration(NamedTuple):
    label: str  # as `flashover inspect` prints it, with the rows and columns of a block filled in
    code_bits: int  # the fewest that one value takes, without its scales
    parts: tuple[Part, ...]


_NIBBLES = Part("codes", "uint8", per=(1, 2))  # the low nibble of a byte is the even column

_DECLARATIONS: dict[Kind, _Declaration] = {
    "dense": _Declaration("unquantised", 16, (Part("codes", ANY_FLOAT, per=(1, 1)),)),
    # A value is its e4m3 code times its block's scale.
    "fp8": _Declaration(
        "fp8 in blocks of {rows}x{columns}",
        8,
        (Part("codes", "uint8", per=(1, 1)), Part("scales", "float32", per="block")),
    ),
    # A value is its e2m1 code times its block's e4m3 scale times the weight's factor.
    "nvfp4": _Declaration(
        "nvfp4",
        4,
        (_NIBBLES, Part("scales", "uint8", per="block"), Part("factor", "float32", per="weight")),
    ),
    # A value is its code less its block's zero, times its block's scale. Codes and zeros are 0 to 15.
    "int4": _Declaration(
        "int4 in groups of {columns}",
        4,
        (
            _NIBBLES,
            Part("scales", ANY_FLOAT, per="block", whole_words=True),
            Part("zeros", "uint8", per="block", card_bits=4, whole_words=True),
        ),
    ),
    # A row is bytes, which the block type in `spec/blocks.py` explains.
    "blocks": _Declaration("{name}", 1, (Part("codes", "uint8", per="block"),)),
}


@dataclass(frozen=True)
class Format:
    """A number format, and the (rows, columns) of a weight that share one scale.

    The fields are stored in the operator's records and are constants of compiled kernels, so all else is derived.
    """

    kind: Kind
    block: tuple[int, int] = (1, 1)
    name: str = ""  # of the block type, for the kind "blocks"

    @classmethod
    def of_blocks(cls, name: str, columns: int = 0) -> "Format":
        return cls("blocks", (1, block_type(name, columns).columns), name)

    @property
    def block_type(self) -> BlockType:
        return block_type(self.name, self.block[1])

    @property
    def parts(self) -> tuple[Part, ...]:
        return _DECLARATIONS[self.kind].parts

    @property
    def code_bits(self) -> int:
        if self.kind == "blocks":
            return self.block_type.codes.bits // self.block_type.codes.per
        return _DECLARATIONS[self.kind].code_bits

    @property
    def label(self) -> str:
        return _DECLARATIONS[self.kind].label.format(rows=self.block[0], columns=self.block[1], name=self.name)

    def shapes(self, rows: int, columns: int) -> dict[PartName, tuple[int, ...]]:
        """Return the shape of each part of one weight, as it is loaded."""
        if self.kind == "blocks":
            return {"codes": (rows, self.block_type.row_bytes(columns))}
        return {part.name: part.shape(self.block, rows, columns) for part in self.parts}

    def card_bytes(self, rows: int, columns: int, itemsize: int) -> int:
        return sum(self.part_bytes(rows, columns, itemsize))

    def part_bytes(self, rows: int, columns: int, itemsize: int) -> list[int]:
        """Return the bytes that each part of one weight has on a card. `itemsize` is that of the activations.

        The kernels also pad rows of 4-bit codes to a multiple of 64 columns. That is not counted, since the published
        widths need no padding.
        """
        if self.kind == "blocks":
            return [4 * rows * planes_of(self.block_type, columns).words]
        return [part.card_bytes(part.shape(self.block, rows, columns), itemsize) for part in self.parts]


DENSE = Format("dense")
NVFP4 = Format("nvfp4", (1, 16))


@dataclass(frozen=True)
class ExpertFormats:
    """The formats of one layer's routed experts. Gate and up run as one product, so they share theirs."""

    gate_up: Format
    down: Format

    def of(self, projection: str) -> Format:
        return self.down if projection == "down_proj" else self.gate_up


@dataclass(frozen=True)
class TableShape:
    """A table that is read a row at a time: a PLE table or the input embedding."""

    rows: int
    width: int
    dtype: str  # torch's name for a float type, or the name of a block type

    @property
    def block_type(self) -> BlockType | None:
        return None if self.dtype in _ITEM_SIZES else block_type(self.dtype, self.width)

    @property
    def row_bytes(self) -> int:
        return self.block_type.row_bytes(self.width) if self.block_type else self.width * item_size(self.dtype)

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes


def item_size(dtype: str) -> int:
    return _ITEM_SIZES[dtype]
