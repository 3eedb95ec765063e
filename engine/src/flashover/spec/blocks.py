"""Declares the block types: those of GGUF, and a few more into which safetensors' formats are joined.

A row of weights is a run of blocks, and a block is a fixed number of bytes that holds bit fields. In every type,

    value = factor * scale * multiplier * level + offset

A type says only where its fields lie. The one torch decoder, the tables' kernel and the experts' layout on a card all
follow from that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

ScaleType = Literal["float16", "float32", "e8m0", "e4m3"]


class Bits(NamedTuple):
    width: int  # at most 8
    at: Callable[[int], int]  # the first bit in the block, given the number of a field's element


class Field(NamedTuple):
    per: int  # the columns that one element serves
    pieces: tuple[Bits, ...]  # lowest first
    flip: int = 0  # bits to invert, which turns a signed number into an unsigned one

    @property
    def bits(self) -> int:
        return sum(piece.width for piece in self.pieces)


@dataclass(frozen=True, eq=False)
class BlockType:
    name: str
    columns: int
    bytes: int
    codes: Field
    scale: Field
    zero: int = 0  # a level is its code less this, unless the type has a grid
    grid: str = ""  # the name of a table in which a code finds the levels of its columns
    signs: Field | None = None  # of 8 levels. If it has 7 bits, the eighth makes the number of minuses even
    scale_type: ScaleType = "float16"
    factor: float = 1.0
    multipliers: Field | None = None
    slope: int = 1  # a multiplier is `slope * element + intercept`
    intercept: int = 0
    # The offset is `-minimum * offset_scale`. With no minimum it is the offset's scale, and that defaults to
    # the block's own.
    minimums: Field | None = None
    offset_scale: Field | None = None

    @property
    def has_offset(self) -> bool:
        return bool(self.minimums or self.offset_scale)

    def row_bytes(self, columns: int) -> int:
        return columns // self.columns * self.bytes


def _lanes(start: int, count: int, width: int = 1) -> Bits:
    """Elements fill the low bits of `width` bytes, then the next bits of the same bytes, and then further bytes."""
    each = 8 // count
    return Bits(count, lambda e: 8 * (start + e // (width * each) * width + e % width) + e // width % each * count)


def _records(start: int, size: int, count: int, first: int = 0, each: int = 1) -> Bits:
    """Records of `size` bytes follow one another, and each has `each` elements in a row from its bit `first` on."""
    return Bits(count, lambda e: 8 * (start + e // each * size) + first + e % each * count)


def _field(per: int, *pieces: Bits, flip: int = 0) -> Field:
    return Field(per, pieces, flip)


def _number(start: int, per: int, size: int = 2) -> Field:
    return Field(per, tuple(_records(start + byte, size, 8) for byte in range(size)))


def _small(name: str, size: int, *codes: Bits) -> BlockType:
    return BlockType(name, 32, size, Field(1, codes), _number(0, 32))


def _large(name: str, size: int, codes: Field, scale_at: int = 0) -> BlockType:
    return BlockType(name, 256, size, codes, _number(scale_at, 256))


def _with_minimums(name: str, size: int, *codes: Bits) -> BlockType:
    """Twelve bytes hold eight multipliers and minimums of 6 bits. The last four of each are in two pieces."""
    multipliers = (
        Bits(4, lambda e: 8 * (4 + e) if e < 4 else 8 * (8 + e)),
        Bits(2, lambda e: 8 * (4 + e) + 4 if e < 4 else 8 * e + 6),
    )
    minimums = (
        Bits(4, lambda e: 8 * (8 + e) + 4 * (e >= 4)),
        Bits(2, lambda e: 8 * (8 + e) + 4 if e < 4 else 8 * (4 + e) + 6),
    )
    return replace(
        _large(name, size, Field(1, codes)),
        multipliers=Field(32, multipliers), minimums=Field(32, minimums), offset_scale=_number(2, 256),
    )  # fmt: skip


def _gridded(name: str, size: int, codes: Field, signs: Bits | None, multipliers: Field, factor: float) -> BlockType:
    return replace(
        _large(name, size, codes), grid=name, signs=signs and _field(8, signs), multipliers=multipliers, slope=2,
        intercept=1, factor=factor,
    )  # fmt: skip


def _e2m1(name: str, columns: int, codes: Bits, scale: Field, scale_type: ScaleType) -> BlockType:
    """The grid holds twice the values, which are whole numbers."""
    size = columns // 2 + columns // scale.per
    return BlockType(name, columns, size, _field(1, codes), scale, grid="E2M1", scale_type=scale_type, factor=0.5)


# fmt: off
_TYPES = (
    replace(_small("Q4_0", 18, _lanes(2, 4, 16)), zero=8),
    replace(_small("Q4_1", 20, _lanes(4, 4, 16)), offset_scale=_number(2, 32)),
    replace(_small("Q5_0", 22, _lanes(6, 4, 16), _lanes(2, 1)), zero=16),
    replace(_small("Q5_1", 24, _lanes(8, 4, 16), _lanes(4, 1)), offset_scale=_number(2, 32)),
    BlockType("Q8_0", 32, 34, _field(1, _lanes(2, 8), flip=128), _number(0, 32), zero=128),
    BlockType("Q2_0", 64, 18, _field(1, _lanes(2, 2)), _number(0, 64), zero=1),
    replace(
        _large("Q2_K", 84, _field(1, _lanes(16, 2, 32)), scale_at=80), multipliers=_field(16, _records(0, 1, 4)),
        minimums=_field(16, _records(0, 1, 4, first=4)), offset_scale=_number(82, 256),
    ),
    replace(
        _large("Q3_K", 110, _field(1, _lanes(32, 2, 32), _lanes(0, 1, 32)), scale_at=108), zero=4,
        multipliers=_field(16, _lanes(96, 4, 8), _lanes(104, 2, 4)), intercept=-32,
    ),
    _with_minimums("Q4_K", 144, _lanes(16, 4, 32)),
    _with_minimums("Q5_K", 176, _lanes(48, 4, 32), _lanes(16, 1, 32)),
    replace(
        _large("Q6_K", 210, _field(1, _lanes(0, 4, 64), _lanes(128, 2, 32)), scale_at=208), zero=32,
        multipliers=_field(16, _lanes(192, 8), flip=128), intercept=-128,
    ),
    replace(_small("IQ4_NL", 18, _lanes(2, 4, 16)), grid="IQ4_NL"),
    replace(
        _large("IQ4_XS", 136, _field(1, _lanes(8, 4, 16))), grid="IQ4_NL",
        multipliers=_field(32, _lanes(4, 4), _lanes(2, 2)), intercept=-32,
    ),
    _gridded(
        "IQ3_XXS", 98, _field(4, _lanes(2, 8)), _records(66, 4, 7, each=4), _field(32, _records(66, 4, 4, first=28)),
        1 / 4,
    ),
    _gridded("IQ3_S", 110, _field(4, _lanes(2, 8), _lanes(66, 1)), _lanes(74, 8), _field(32, _lanes(106, 4)), 1),
    _gridded(
        "IQ2_XXS", 66, _field(8, _records(2, 8, 8, each=4)), _records(6, 8, 7, each=4),
        _field(32, _records(6, 8, 4, first=28)), 1 / 8,
    ),
    _gridded(
        "IQ2_XS", 74, _field(8, _records(2, 2, 8), _records(3, 2, 1)), _records(3, 2, 7, first=1),
        _field(16, _lanes(66, 4)), 1 / 8,
    ),
    _gridded("IQ2_S", 82, _field(8, _lanes(2, 8), _lanes(66, 2)), _lanes(34, 8), _field(16, _lanes(74, 4)), 1 / 8),
    # In these two, a code's highest bit moves all its levels by an eighth. Their grid has both, times 8.
    _gridded(
        "IQ1_S", 50, _field(8, _lanes(2, 8), _records(34, 2, 3, each=4), Bits(1, lambda e: 8 * 34 + e // 4 * 16 + 15)),
        None, _field(32, _records(34, 2, 3, first=12)), 1 / 8,
    ),
    replace(
        _gridded(
            "IQ1_M", 56, _field(8, _lanes(0, 8), _lanes(32, 4)), None, _field(16, _records(48, 2, 3, each=4)), 1 / 8
        ),
        grid="IQ1_S", scale=_field(256, *(_records(49 + 2 * word, 0, 4, first=4) for word in range(4))),
    ),
    _e2m1("MXFP4", 32, _lanes(1, 4, 16), _number(0, 32, 1), "e8m0"),
    _e2m1("NVFP4", 64, _lanes(4, 4, 8), _number(0, 16, 1), "e4m3"),
)
# fmt: on
GGUF_TYPES = {each.name: each for each in _TYPES}


@cache
def block_type(name: str, columns: int) -> BlockType:
    """`columns` matters only for the types of safetensors, whose block is its codes and then the rest."""
    match name:
        case "int8":
            codes, scale = _field(1, _lanes(0, 8)), _number(columns, columns, 4)
            return BlockType(name, columns, columns + 4, codes, scale, zero=128, scale_type="float32")
        case "int8 with zeros":
            zeros = _number(columns + 4, columns, 1)
            return replace(block_type("int8", columns), name=name, bytes=columns + 5, zero=0, minimums=zeros)
        case "mxfp4":
            return _e2m1(name, 32, _lanes(0, 4), _number(16, 32, 1), "e8m0")
        case "nvfp4 rows":
            return _e2m1(name, columns, _lanes(0, 4), _number(columns // 2, 16, 1), "e4m3")
    return GGUF_TYPES[name]
