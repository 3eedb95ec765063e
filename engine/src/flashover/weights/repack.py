"""Turns each tool's tensors into the one in-memory form of their format, a whole stack at a time."""

import torch
from torch import Tensor

from flashover.checkpoint.recognise import Layout
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.formats import Format
from flashover.weights.blocks import decode_scales
from flashover.weights.packed import Packed


def repack(layout: Layout, parts: list[Tensor]) -> Packed:
    """`parts` are in the layout's order, each [count, *its stored shape]."""
    format, codes, count = layout.format, parts[0], len(parts[0])
    match layout.spelling:
        case "plain":
            return Packed(format, codes)
        case "fp8":
            return Packed(format, codes, parts[1].float().view(count, *format.shapes(*codes.shape[1:])["scales"]))
        case "modelopt nvfp4":
            return Packed(format, codes, parts[1], factor=parts[2].float().view(count))
        case "compressed-tensors nvfp4":
            return Packed(format, codes, parts[1], factor=parts[2].float().view(count).reciprocal())
        case "compressed-tensors int4":
            # Codes and zeros are both stored with 8 added, and a little-endian word of codes is already our bytes.
            scales = parts[1]
            if len(parts) == 2:
                return Packed(format, codes.view(torch.uint8), scales, torch.full_like(scales, 8, dtype=torch.uint8))
            zeros = _nibbles(parts[2]).transpose(2, 3).flatten(1, 2)[:, : scales.shape[1]]
            return Packed(format, codes.view(torch.uint8), scales, zeros.contiguous())
        case "mxfp8":
            scales = decode_scales(parts[1], "e8m0")
            return Packed(format, codes, scales.view(count, *format.shapes(*codes.shape[1:])["scales"]))
        case "mxfp4":
            return _in_blocks(format, codes, parts[1])
        case "int8":
            return _in_blocks(format, codes ^ 128, parts[1].float(), *(zeros ^ 128 for zeros in parts[2:]))
        case "compressed-tensors int8":  # codes and zeros are stored with 128 added
            others = (_transposed(each).mT[:, : codes.shape[1]] for each in parts[2:])
            return _in_blocks(format, codes.view(torch.uint8), parts[1].float(), *others)
        case "gptq" | "gptq_v2":
            return _from_gptq(format, parts, lessened=layout.spelling == "gptq")
        case "gguf":
            return _from_gguf(
                format, codes, parts[1].float().view(count) if parts[1:] else codes.new_ones(count).float()
            )
        case "autoawq":
            scales, zeros = (part.mT.contiguous() for part in (parts[1], _awq_nibbles(parts[2])))
            return Packed(format, _awq_codes(codes), scales, zeros)


def _in_blocks(format: Format, codes: Tensor, *others: Tensor) -> Packed:
    """Put each group's bytes of codes, and then those of its other parts, one after another."""
    shape = *codes.shape[:2], others[0].shape[2], -1
    parts = [part.contiguous().flatten().view(torch.uint8).view(shape) for part in (codes, *others)]
    return Packed(format, torch.cat(parts, -1).flatten(2))


def _from_gptq(format: Format, parts: list[Tensor], lessened: bool) -> Packed:
    """One is added to whole words, since a packer that lessened a zero of 0 borrowed from the next in its word."""
    codes, scales, zeros = _transposed(parts[0]), parts[1].mT.contiguous(), parts[2]
    rows = codes.shape[1]  # which need not fill the last word of zeros
    if format.kind == "int4":
        zeros = _nibbles(zeros + lessened * 0x11111111).flatten(2)
        return Packed(format, codes, scales, zeros.mT[:, :rows].contiguous())
    return _in_blocks(format, codes, scales.float(), (zeros + lessened * 0x01010101).view(torch.uint8).mT[:, :rows])


def _transposed(words: Tensor) -> Tensor:
    """Return the bytes of each column of int32 words as a row."""
    return words.mT.contiguous().flatten().view(torch.uint8).view(len(words), words.shape[2], -1)


def _from_gguf(format: Format, codes: Tensor, factor: Tensor) -> Packed:
    if format.kind == "fp8":
        return Packed(format, codes, factor.view(-1, 1, 1))
    if format.kind == "nvfp4":
        # A block is four scales, and eight bytes for each. Those have columns 0 to 7 low, and columns 8 to 15 high.
        blocks = codes.unflatten(-1, (-1, GGUF_TYPES["NVFP4"].bytes))
        words = blocks[..., 4:].flatten(2).contiguous().view(torch.int64)
        paired = _gather_nibbles(words).bitwise_or_(_gather_nibbles(words >> 4).bitwise_left_shift_(32))
        return Packed(format, paired.view(torch.uint8), blocks[..., :4].flatten(2).contiguous(), factor=factor)
    return Packed(format, codes)


def _gather_nibbles(words: Tensor) -> Tensor:
    """Move the low nibbles of each int64's bytes into its lower half, in order."""
    words = words & 0x0F0F0F0F0F0F0F0F
    for distance, mask in (4, 0x00FF00FF00FF00FF), (8, 0x0000FFFF0000FFFF), (16, 0xFFFFFFFF):
        words.bitwise_or_(words >> distance).bitwise_and_(mask)
    return words


def _awq_codes(words: Tensor) -> Tensor:
    """Turn int32 [count, in, out / 8] into uint8 [count, out, in / 2]. Inputs are paired while still in whole words."""
    even, odd, low = words[:, 0::2], words[:, 1::2], 0x0F0F0F0F
    pairs = torch.stack(((even & low) | (odd & low) << 4, (even >> 4 & low) | (odd & ~low)))
    # Output 4 a + 2 b + c of a word is in its byte 2 c + a, in the high nibble if b is 1.
    return pairs.view(torch.uint8).unflatten(-1, (-1, 2, 2)).permute(1, 3, 5, 0, 4, 2).contiguous().flatten(1, 4)


def _nibbles(words: Tensor) -> Tensor:
    """Split int32 [...] into uint8 [..., 8], lowest first."""
    octets = words.view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).view(*words.shape, 8)


def _awq_nibbles(words: Tensor) -> Tensor:
    """Split int32 [..., out / 8] into uint8 [..., out]. A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return _nibbles(words).unflatten(-1, (2, 4)).mT.flatten(-3)
