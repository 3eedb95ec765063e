"""Random weights of a block type: random bytes, with scales that give the values the wanted size."""

from functools import cache

import torch
from torch import Tensor

from flashover.spec.blocks import BlockType
from flashover.weights.blocks import factors_of, read_field, write_field

_SAMPLE = 1 << 16  # values from which a type's mean and deviation are estimated


def fill_scales(blocks: Tensor, type: BlockType, deviation: float, generator: torch.Generator) -> Tensor:
    """Turn random bytes into blocks whose values have a mean near 0, and about this standard deviation."""
    spread, offset_scale = _moments(type)
    count = blocks.shape[-1] // type.bytes * type.columns // type.scale.per
    scales = torch.empty(*blocks.shape[:-1], count, device=blocks.device)
    scales.uniform_(0.8 * deviation / spread, 1.2 * deviation / spread, generator=generator)
    if type.scale_type != "e4m3" and type.scale_type != "e8m0":  # signs that vary cancel the mean of the levels
        scales *= torch.empty_like(scales).random_(2, generator=generator).mul_(2).sub_(1)
    return _write(blocks, type, scales, offset_scale)


def _write(blocks: Tensor, type: BlockType, scales: Tensor, offset_scale: float) -> Tensor:
    write_field(blocks, type, type.scale, _bits(scales, type))
    if type.offset_scale:
        write_field(blocks, type, type.offset_scale, _bits(offset_scale * scales, type))
    return blocks


def _bits(scales: Tensor, type: BlockType) -> Tensor:
    match type.scale_type:
        case "float16":
            return scales.half().view(torch.int16).int()
        case "float32":
            return scales.view(torch.int32)
        case "e8m0":
            return scales.log2().round().int() + 127
        case "e4m3":
            return scales.to(torch.float8_e4m3fn).view(torch.uint8).int()


@cache
def _moments(type: BlockType) -> tuple[float, float]:
    """With a scale of 1: the root mean square of the values, and the offset's scale that centres them."""
    generator, count = torch.Generator().manual_seed(0), -(-_SAMPLE // type.columns)
    blocks = torch.randint(256, (count * type.bytes,), dtype=torch.uint8, generator=generator, device="cpu")
    ones = torch.ones(read_field(blocks, type, type.scale).shape, device="cpu")
    without, with_one = (factors_of(_write(blocks, type, ones, each), type).values().mean() for each in (0.0, 1.0))
    offset_scale = float(without / (without - with_one)) if type.offset_scale else 0.0
    values = factors_of(_write(blocks, type, ones, offset_scale), type).values()
    return float(values.square().mean().sqrt()), offset_scale
