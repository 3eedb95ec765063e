"""Random weights drawn directly as codes and scales, with no float copy to quantise."""

import math

import torch
from torch import Tensor

from flashover.spec.formats import Format
from flashover.weights.packed import Packed
from flashover.weights.random_blocks import fill_scales

# Root mean squares of the values that the draws below give.
_E2M1_RMS = 2.926  # all 16 codes
_NVFP4_SCALE_RMS = 187.6  # e4m3 codes 0x70 to 0x77: 128 to 240
_FP8_RMS = 13.51  # exponents 8 to 11: 2 to 30, with either sign
_INT4_RMS = 4.637  # all 16 codes, less a zero of 7 or 8


def random_packed(format: Format, shape: tuple[int, int, int], generator: torch.Generator, gain: float = 1.0) -> Packed:
    """Return weights [count, out, in] with a mean of 0 and a standard deviation of about gain * in ** -0.5."""
    count, rows, columns = shape
    device, deviation = generator.device, gain * columns**-0.5
    shapes = {name: (count, *each) for name, each in format.shapes(rows, columns).items()}

    def around(middle: float, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).uniform_(0.8 * middle, 1.2 * middle, generator=generator)

    # All parts come from one generator, so a change to the order of the draws changes the weights of every seed.
    match format.kind:
        case "dense":
            values = torch.empty(shapes["codes"], dtype=torch.bfloat16, device=device)
            return Packed(format, values.normal_(0.0, deviation, generator=generator))
        case "fp8":
            codes = _bytes(shapes["codes"], generator).bitwise_and_(0x9F).bitwise_or_(0x40)
            return Packed(format, codes, around(deviation / _FP8_RMS, shapes["scales"], torch.float32))
        case "nvfp4":
            codes = _bytes(shapes["codes"], generator)
            scales = _bytes(shapes["scales"], generator).bitwise_and_(0x07).bitwise_or_(0x70)
            factor = around(deviation / (_E2M1_RMS * _NVFP4_SCALE_RMS), shapes["factor"], torch.float32)
            return Packed(format, codes, scales, factor=factor)
        case "int4":
            codes = _bytes(shapes["codes"], generator)
            zeros = _bytes(shapes["zeros"], generator).bitwise_and_(1).add_(7)
            return Packed(format, codes, around(deviation / _INT4_RMS, shapes["scales"], torch.float16), zeros)
        case "blocks":
            return Packed(
                format, fill_scales(_bytes(shapes["codes"], generator), format.block_type, deviation, generator)
            )


def _bytes(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw eight bytes at a time, which is several times faster than one."""
    size = math.prod(shape)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:size].view(shape)
