"""Dense matrices that a checkpoint quantised. Each code becomes a byte, so one set of kernels reads every format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flashover.spec.dense import GROUP, Form
from flashover.weights.blocks import E2M1_DOUBLED, Factors, factors_of, read_field, read_scales
from flashover.weights.packed import Packed, decode_e4m3

ZERO = 128  # the code of 0. Unsigned codes become floats by bit operations, which are faster than conversions
_STEP_TYPES = {"half": torch.float16, "single": torch.float32, "double": torch.int64, "e4m3": torch.float32}
_SLAB = 1 << 24  # values that are converted at a time


@dataclass(frozen=True)
class Stepped:
    """Stands in for a matrix. A value is its code's number times the step of its 32 columns.

    An int64 step is two float32, a and b, which are the steps of the first and the last 16 columns. If b is odd, then a
    is the step of all, and b times bits 1 to 4 of each half's own word is added. Their low five bits are then left out.
    No format's steps have so many digits that they need those bits.

    Where matrices are joined, some may not be quantised. Their rows are `plain`.
    """

    codes: Tensor  # [rows, columns]: uint8 for whole numbers plus ZERO, and int8 for the bytes of e4m3
    steps: Tensor  # [rows, columns / 32]
    dtype: torch.dtype  # of the matrix that it stands in for
    plain: Tensor | None = None
    order: Tensor | None = None  # int32: where in the matrix each row of `codes`, and then of `plain`, belongs

    @classmethod
    def empty(cls, form: Form, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> "Stepped":
        codes = torch.empty(rows, columns, dtype=torch.int8 if form == "e4m3" else torch.uint8, device=device)
        return cls(codes, codes.new_empty(rows, columns // GROUP, dtype=_STEP_TYPES[form]), dtype)

    @classmethod
    def of(cls, packed: Packed, form: Form, shape: tuple[int, int], dtype: torch.dtype) -> "Stepped":
        """Convert a stack of one weight, a few whole blocks of rows at a time."""
        whole, block = cls.empty(form, *shape, dtype, packed.codes.device), packed.format.block[0]
        count = max(_SLAB // (block * shape[1]), 1) * block
        for first in range(0, shape[0], count):
            codes, steps = _convert(packed.rows(first, first + count), form)
            whole.codes[first : first + count], whole.steps[first : first + count] = codes[0], steps[0]
        return whole

    @classmethod
    def join(cls, parts: Sequence["Stepped | Tensor"]) -> "Stepped":
        """Return matrices one below the other. At least one is stepped, and those that are have one form."""
        stepped, plain = [p for p in parts if isinstance(p, Stepped)], [p for p in parts if isinstance(p, Tensor)]
        first = stepped[0]
        if len(stepped) > 1:
            first = cls(torch.cat([p.codes for p in stepped]), torch.cat([p.steps for p in stepped]), first.dtype)
        if not plain:
            return first
        is_plain = torch.cat([torch.full((len(part),), isinstance(part, Tensor), device="cpu") for part in parts])
        order = is_plain.byte().argsort(stable=True).to(first.codes.device, torch.int32)
        return replace(first, plain=torch.cat(plain), order=order)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.codes.shape[1]))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.steps, self.plain, self.order) if part is not None)

    def __len__(self) -> int:
        return len(self.codes if self.order is None else self.order)

    def __getitem__(self, rows: slice) -> "Stepped":
        assert self.plain is None
        return replace(self, codes=self.codes[rows], steps=self.steps[rows])

    def take(self, axis: int, which: Tensor) -> "Stepped":
        """Copy some rows, or some columns in whole groups."""
        groups = which[::GROUP] // GROUP if axis else which
        return replace(self, codes=self.codes.index_select(axis, which), steps=self.steps.index_select(axis, groups))

    def float(self) -> Tensor:
        numbers = decode_e4m3(self.codes) if self.codes.dtype == torch.int8 else self.codes.float() - ZERO
        steps, offsets = self.steps, None
        if steps.dtype == torch.int64:
            words = steps.unsqueeze(-1).view(torch.int32)
            shifted, bare = (words[..., 1:] & 1).bool(), (words & ~31).view(torch.float32)
            steps = torch.where(shifted, bare[..., :1], words.view(torch.float32)).flatten(1)
            offsets = torch.where(shifted, bare[..., 1:] * (words >> 1 & 15), 0.0).flatten(1)
        values = Factors(numbers, steps.float(), offsets).values()
        if self.plain is None or self.order is None:
            return values
        return torch.cat((values, self.plain.float()))[self.order.argsort()]


def _convert(packed: Packed, form: Form) -> tuple[Tensor, Tensor]:
    if form == "e4m3":
        rows, columns = packed.codes.shape[1:]
        tall, wide = packed.format.block
        steps = packed.part("scales").repeat_interleave(tall, 1).repeat_interleave(wide // GROUP, 2)
        return packed.codes.view(torch.int8), steps[:, :rows, : columns // GROUP]
    (levels, steps, offsets), counts = _factors(packed)
    wide, groups = packed.format.block[1], levels.shape[2] // GROUP

    def spread(x: Tensor, each: int) -> Tensor:
        """A safetensors group may overhang the row."""
        served = levels.shape[2] // x.shape[2] if packed.format.kind == "blocks" else wide
        return x.repeat_interleave(served // each, 2)[..., : groups * GROUP // each].contiguous()

    if form != "double":
        return levels + ZERO, spread(steps, GROUP)
    if offsets is None:
        return levels + ZERO, spread(steps, GROUP // 2).view(torch.int64) & ~(1 << 32)
    words = torch.stack((spread(steps, GROUP), spread(offsets, GROUP)), -1).view(torch.int32).flatten(2)
    return levels + ZERO, (words & ~31 | counts << 1).view(torch.int64) | 1 << 32


def _factors(packed: Packed) -> tuple[Factors, Tensor | int]:
    """Return levels that a signed byte holds, and how many times the offset is added to each 16 columns."""
    match packed.format.kind:
        case "nvfp4":
            levels = torch.tensor(E2M1_DOUBLED, dtype=torch.int16, device=packed.codes.device)[packed.nibbles().int()]
            return Factors(levels, decode_e4m3(packed.part("scales")) * packed.part("factor") / 2, None), 1
        case "int4":
            codes, wide = packed.nibbles().short(), packed.format.block[1]
            zeros = packed.part("zeros").repeat_interleave(wide, 2)[..., : codes.shape[2]]
            return Factors(codes - zeros, packed.part("scales").float(), None), 1
    blocks, type = packed.codes, packed.format.block_type
    levels, steps, offsets = found = factors_of(blocks, type)
    if offsets is not None and type.codes.bits == 8:
        return Factors(levels - ZERO, steps, offsets + ZERO * steps), 1
    if type.minimums and type.minimums.per < GROUP and type.multipliers and type.offset_scale:
        # Q2_K has a step and an offset for every 16 columns. Its levels are so small that they can take the multiplier.
        levels *= read_field(blocks, type, type.multipliers).repeat_interleave(type.multipliers.per, 2)
        scales, offsets = (read_scales(blocks, type, field) for field in (type.scale, type.offset_scale))
        return Factors(levels, scales, -offsets), read_field(blocks, type, type.minimums).int()
    return found, 1
