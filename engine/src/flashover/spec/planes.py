"""How a card holds experts of a block type. Each field becomes planes of int32 words, at about its size in the file.

A plane is [spans, rows, lanes], where a span is the columns that one word of each lane covers. The lanes divide 16
columns among them, and a word's successive bits serve successive runs of 16. A thread of a tensor core therefore finds
the two neighbouring columns that it needs with one shift and one mask, and a tile's rows are neighbours in memory.
"""

from dataclasses import dataclass
from functools import cache
from math import ceil

from flashover.spec.blocks import BlockType, Field, ScaleType

RUN = 64  # columns. Rows are padded with zeros to a multiple of this


@dataclass(frozen=True)
class Plane:
    """A kernel's constant. One with no bits stands for a field that the type lacks."""

    bits: int = 0
    per: int = 1  # the columns that one element serves. If that is 1, each half of a word has one column of a pair
    lanes: int = 0
    step: int = 16  # columns from one element of a word to the next
    span: int = RUN
    start: int = 0  # the words that each row has in the planes before this one

    def words(self, columns: int) -> int:
        return ceil(ceil(columns / RUN) * RUN / self.span) * self.lanes


@dataclass(frozen=True, eq=False)
class Planes:
    """A kernel's constant. There is one for each type and width, so a launch hashes only its identity."""

    low: Plane  # of the codes
    high: Plane
    signs: Plane
    scale: Plane
    multipliers: Plane
    minimums: Plane
    offset_scale: Plane
    words: int  # in a row
    grid_bytes: int  # with 16 bits for each level, or 0
    centre: int  # the code that is computed as 0, so that a 16-bit product loses least
    scale_type: ScaleType
    factor: float
    slope: int
    intercept: int

    def bands(self, columns: int) -> list[int]:
        """The lanes of each span of each plane, in the order of memory."""
        own = self.low, self.high, self.signs, self.scale, self.multipliers, self.minimums, self.offset_scale
        return [plane.lanes for plane in own if plane.bits for _ in range(plane.words(columns) // plane.lanes)]


@cache
def planes_of(type: BlockType, columns: int) -> Planes:
    bits, per = type.codes.bits, type.codes.per
    if type.grid and per == 1:  # two neighbouring codes look their levels up together
        bits, per = 2 * bits, 2
    low = 8 if type.grid else 4 if bits >= 4 else 2
    fields = type.scale, type.multipliers, type.minimums, type.offset_scale
    planes, start = [], 0
    for size in (low, per), (bits - low, per), (int(type.signs is not None), 1), *map(_size, fields):
        planes.append(plane := _plane(*size, start))
        start += plane.words(columns)
    lower, upper, signs, scale, multipliers, minimums, offset_scale = planes
    grid_bytes = (2 * per << bits) * bool(type.grid)
    centre = 1 << bits - 1 if type.has_offset else type.zero
    return Planes(
        lower, upper, signs, scale, multipliers, minimums, offset_scale, start, grid_bytes, centre,
        type.scale_type, float(type.factor), type.slope, type.intercept,
    )  # fmt: skip


def _size(field: Field | None) -> tuple[int, int]:
    return (1 << (field.bits - 1).bit_length(), field.per) if field else (0, 1)


def _plane(bits: int, per: int, start: int) -> Plane:
    if not bits:
        return Plane()
    step = max(16, per)
    return Plane(bits, per, min(8, step // per), step, step * (16 if per == 1 else 32) // bits, start)
