"""Reads the fields of blocks, and computes the values that they stand for. Blocks are uint8 [..., a row's bytes]."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashover.spec.blocks import Bits, BlockType, Field, ScaleType

E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Factors(NamedTuple):
    """A value is `step * level + offset`. The last two are float32, and each element serves some columns."""

    levels: Tensor  # [..., columns] int16
    steps: Tensor
    offsets: Tensor | None

    def values(self) -> Tensor:
        values = self.levels.unflatten(-1, (self.steps.shape[-1], -1)) * self.steps[..., None]
        if self.offsets is not None:
            values = values.flatten(-2).unflatten(-1, (self.offsets.shape[-1], -1)) + self.offsets[..., None]
        return values.flatten(-2)


def factors_of(blocks: Tensor, type: BlockType) -> Factors:
    codes = read_field(blocks, type, type.codes)
    levels = grid_of(type.grid, blocks.device)[codes.int()].flatten(-2) if type.grid else codes.short() - type.zero
    if type.signs:
        levels = torch.where(read_signs(blocks, type).bool(), -levels, levels)
    steps = scales = read_scales(blocks, type, type.scale)
    if type.multipliers:
        steps = _times(steps, type.slope * read_field(blocks, type, type.multipliers).float() + type.intercept)
    offsets = read_scales(blocks, type, type.offset_scale) if type.offset_scale else None
    if type.minimums:
        offsets = _times(scales if offsets is None else offsets, -read_field(blocks, type, type.minimums).float())
    return Factors(levels, type.factor * steps, offsets)


def read_field(blocks: Tensor, type: BlockType, field: Field) -> Tensor:
    """Return a row's elements: uint8 if they fit it, and otherwise int32."""
    blocks, below, total = blocks.unflatten(-1, (-1, type.bytes)), 0, None
    for piece in field.pieces:
        first, shifts, crosses = _places(piece, type.columns // field.per, blocks.device)
        found = blocks.index_select(-1, first)
        if crosses:
            found = found | blocks.index_select(-1, (first + 1).clamp(max=type.bytes - 1)).int() << 8
        if piece.width < 8:
            found = found.bitwise_right_shift_(shifts).bitwise_and_((1 << piece.width) - 1)
        found = found.to(torch.uint8 if field.bits <= 8 else torch.int32)
        total = found if total is None else total.bitwise_or_(found.bitwise_left_shift_(below))
        below += piece.width
    assert total is not None
    return (total.bitwise_xor_(field.flip) if field.flip else total).flatten(-2)


def read_signs(blocks: Tensor, type: BlockType) -> Tensor:
    """Return 1 for each column whose level is negative, in uint8."""
    assert type.signs is not None
    eights = read_field(blocks, type, type.signs)
    if type.signs.bits == 7:
        odd = eights ^ eights >> 4
        odd ^= odd >> 2
        eights |= (odd ^ odd >> 1) << 7
    return (eights[..., None] >> torch.arange(8, dtype=torch.uint8, device=blocks.device) & 1).flatten(-2)


def read_scales(blocks: Tensor, type: BlockType, field: Field) -> Tensor:
    return decode_scales(read_field(blocks, type, field), type.scale_type)


def decode_scales(bits: Tensor, type: ScaleType) -> Tensor:
    match type:
        case "float16":
            return bits.short().view(torch.float16).float()
        case "float32":
            return bits.view(torch.float32)
        case "e8m0":
            return (bits.int() << 23).clamp(min=1 << 22).view(torch.float32)
        case "e4m3":
            return bits.view(torch.float8_e4m3fn).float()


def write_field(blocks: Tensor, type: BlockType, field: Field, elements: Tensor) -> None:
    """Overwrite a field whose pieces each lie within one byte, and share it with no other element of the field."""
    blocks, elements = blocks.unflatten(-1, (-1, type.bytes)), elements.unflatten(-1, (-1, type.columns // field.per))
    for piece in field.pieces:
        first, shifts, _ = _places(piece, elements.shape[-1], blocks.device)
        mask = (1 << piece.width) - 1
        kept = blocks[..., first] & ~(mask << shifts)
        blocks[..., first], elements = kept | (elements & mask).to(torch.uint8) << shifts, elements >> piece.width


@cache
def grid_of(name: str, device: torch.device) -> Tensor:
    """Return int16 [codes, the levels of each]."""
    if name == "E2M1":
        return torch.tensor(E2M1_DOUBLED, dtype=torch.int16, device=device)[:, None]
    from gguf import quants  # only the I-quants need it

    declared = getattr(quants, name)
    declared.init_grid()
    levels = np.array(declared.kvalues)[:, None] if declared.grid is None else declared.grid[0, 0]
    if name == "IQ1_S":
        levels = np.concatenate((8 * levels + 1, 8 * levels - 1))
    return torch.tensor(levels, dtype=torch.int16, device=device)


@cache
def _places(piece: Bits, count: int, device: torch.device) -> tuple[Tensor, Tensor, bool]:
    """Return each element's first byte and its shift, and whether any reaches into the next byte."""
    places = torch.tensor([piece.at(element) for element in range(count)], device="cpu")
    shifts = (places % 8).to(torch.uint8)
    return (places // 8).to(device), shifts.to(device), bool(shifts.max() + piece.width > 8)


def _times(coarse: Tensor, fine: Tensor) -> Tensor:
    return (coarse[..., None] * fine.unflatten(-1, (coarse.shape[-1], -1))).flatten(-2)
