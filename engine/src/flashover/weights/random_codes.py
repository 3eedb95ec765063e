"""Random weights drawn directly as codes and scales, with no float copy to quantise."""

import math

import torch
from torch import Tensor

from flashover.spec.formats import Format
from flashover.weights.packed import Packed

# Root mean squares of the values that the draws below give.
_E2M1_RMS = 2.926  # all 16 codes
_NVFP4_SCALE_RMS = 187.6  # e4m3 codes 0x70 to 0x77: 128 to 240
_FP8_RMS = 13.51  # exponents 8 to 11: 2 to 30, with either sign
_INT4_RMS = 4.637  # all 16 codes, less a zero of 7 or 8


def random_packed(format: Format, shape: tuple[int, int, int], generator: torch.Generator) -> Packed:
    """Return weights [count, out, in] with a mean of 0 and a standard deviation of about in ** -0.5."""
    count, rows, columns = shape
    device, deviation = generator.device, columns**-0.5
    grid = count, -(-rows // format.block[0]), -(-columns // format.block[1])

    def around(middle: float, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).uniform_(0.8 * middle, 1.2 * middle, generator=generator)

    if format.kind == "dense":
        values = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return Packed(format, values.normal_(0.0, deviation, generator=generator))
    if format.kind == "fp8":
        codes = _bytes(shape, generator).bitwise_and_(0x9F).bitwise_or_(0x40)
        return Packed(format, codes, around(deviation / _FP8_RMS, grid, torch.float32))
    codes = _bytes((count, rows, columns // 2), generator)
    if format.kind == "nvfp4":
        scales = _bytes(grid, generator).bitwise_and_(0x07).bitwise_or_(0x70)
        factor = around(deviation / (_E2M1_RMS * _NVFP4_SCALE_RMS), (count,), torch.float32)
        return Packed(format, codes, scales, factor=factor)
    zeros = _bytes(grid, generator).bitwise_and_(1).add_(7)
    return Packed(format, codes, around(deviation / _INT4_RMS, grid, torch.float16), zeros)


def _bytes(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw eight bytes at a time, which is several times faster than one."""
    size = math.prod(shape)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:size].view(shape)
