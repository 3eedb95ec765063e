"""Turns a table's gathered rows into numbers, where they are of a block type.

Rows may come straight from a file, so they are read as it has them. A table says where each column finds its bits.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, decode_scale, member
from flashover.kernels.gpu.sizes import cdiv
from flashover.spec.blocks import BlockType, Field, ScaleType
from flashover.weights.blocks import grid_of

_COLUMNS, _ROWS = 256, 4


@dataclass(frozen=True)
class _Place:
    """A field's pieces among the rows of the table."""

    first: int
    pieces: int
    bits: int
    flip: int


@dataclass(frozen=True, eq=False)
class _Reading:
    codes: _Place
    signs: _Place
    scale: _Place
    multipliers: _Place
    minimums: _Place
    offset_scale: _Place
    levels: int  # that a code finds in the grid
    zero: int
    scale_type: ScaleType
    factor: float
    slope: int
    intercept: int


@triton.jit
def _read(rows: Ptr, table: Ptr, column: Val, PLACE: constexpr, WIDTH: constexpr) -> Val:
    found, below = tl.zeros((rows.shape[0], column.shape[1]), tl.int32), tl.zeros_like(column)
    for piece in tl.static_range(member(PLACE, "pieces")):
        entry = tl.load(table + (PLACE.first + piece) * WIDTH + column)
        count, shift, own = entry & 15, entry >> 4 & 7, rows + (entry >> 7)
        two = tl.load(own).to(tl.int32) | tl.load(own + 1, shift + count > 8, 0).to(tl.int32) << 8
        found |= (two >> shift & (1 << count) - 1) << below
        below += count
    return found ^ PLACE.flip


@triton.jit(do_not_specialize=["count"])
def _unpack(
    CARD: constexpr, blocks: Ptr, table: Ptr, grid: Ptr, scale: Ptr, out: Ptr, count: Val, R: constexpr,
    BYTES: constexpr, WIDTH: constexpr, COPIES: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    wanted = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, column = blocks + tl.minimum(row, count - 1) * BYTES, tl.minimum(wanted, WIDTH - 1)
    begin(CARD)
    levels = _read(rows, table, column, member(R, "codes"), WIDTH) - R.zero
    if grid is not None:
        levels = tl.load(grid + levels * R.levels + column % R.levels).to(tl.int32)
    if R.signs.pieces:
        signs = _read(rows, table, column, member(R, "signs"), WIDTH)
        if R.signs.bits == 7:
            odd = signs ^ signs >> 4
            odd ^= odd >> 2
            signs |= (odd ^ odd >> 1) << 7
        levels = tl.where(signs >> column % 8 & 1 == 0, levels, -levels)
    own = decode_scale(_read(rows, table, column, member(R, "scale"), WIDTH), member(R, "scale_type"))
    step = own * R.factor
    if R.multipliers.pieces:
        step *= _read(rows, table, column, member(R, "multipliers"), WIDTH) * R.slope + R.intercept
    values = step * levels
    if R.offset_scale.pieces:
        own = decode_scale(_read(rows, table, column, member(R, "offset_scale"), WIDTH), member(R, "scale_type"))
    if R.minimums.pieces:
        values -= own * _read(rows, table, column, member(R, "minimums"), WIDTH)
    elif R.offset_scale.pieces:
        values += own
    values *= tl.load(scale)
    for copy in tl.static_range(COPIES):
        tl.store(out + (row * COPIES + copy) * WIDTH + wanted, values, (row < count) & (wanted < WIDTH))


def unpack_rows(card: Card, blocks: Tensor, type: BlockType, scale: Tensor, out: Tensor) -> None:
    """Fill `out`, [rows, copies, width], from `blocks`, [rows, bytes]."""
    count, copies, width = out.shape
    reading, table = _reading(type, width, out.device)
    grid = grid_of(type.grid, out.device) if type.grid else None
    card.launch(
        _unpack, (cdiv(count, _ROWS), cdiv(width, _COLUMNS)), blocks, table, grid, scale, out, count, reading,
        blocks.shape[1], width, copies, _ROWS, _COLUMNS, warps=8,
    )  # fmt: skip


@cache
def _reading(type: BlockType, width: int, device: torch.device) -> tuple[_Reading, Tensor]:
    """An entry of the table is a piece's first bit in the row, and below that, in four bits, its length."""
    entries: list[list[int]] = []

    def place(field: Field | None) -> _Place:
        if field is None:
            return _Place(0, 0, 0, 0)
        columns = [divmod(column, type.columns) for column in range(width)]
        for count, at in field.pieces:
            entries.append([8 * type.bytes * block + at(own // field.per) << 4 | count for block, own in columns])
        return _Place(len(entries) - len(field.pieces), len(field.pieces), field.bits, field.flip)

    reading = _Reading(
        place(type.codes), place(type.signs), place(type.scale), place(type.multipliers), place(type.minimums),
        place(type.offset_scale), type.codes.per, type.zero, type.scale_type, float(type.factor), type.slope,
        type.intercept,
    )  # fmt: skip
    return reading, torch.tensor(entries, dtype=torch.int32, device=device)
