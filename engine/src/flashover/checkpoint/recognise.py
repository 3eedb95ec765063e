"""Recognises how one linear module is stored, from the names, types and shapes of its tensors."""

import math
from dataclasses import dataclass
from typing import Literal

from flashover.checkpoint.config.quantisation import KNOWN, Declared
from flashover.checkpoint.ledger import FLOATS, Ledger, mismatch, missing
from flashover.checkpoint.safetensors import Stored
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE, NVFP4, Format

Spelling = Literal[
    "plain", "fp8", "mxfp8", "mxfp4", "modelopt nvfp4", "compressed-tensors nvfp4", "compressed-tensors int4",
    "compressed-tensors int8", "int8", "autoawq", "gptq", "gptq_v2", "gguf",
]  # fmt: skip
TRANSPOSED = ("autoawq", "gptq", "gptq_v2")  # store everything as [in, out]
Pair = tuple[int, int]

_EXPONENTS = ("U8", "F8_E8M0")  # the types of a scale that is a power of two
_FOREIGN_PARTS = {
    "weight_g_idx": "INT4 with reordered groups (act-order)",
    "pre_quant_scale": "ModelOpt's AWQ, which rescales activations",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "biases": "MLX",
    "trellis": "EXL3",
}


@dataclass(frozen=True)
class Layout:
    spelling: Spelling
    format: Format
    parts: tuple[str, ...]  # the tensors under the module that hold its value: codes, then scales, then the rest


def recognise(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Layout:
    """Return the layout of the weight [out, in] under `module`, having checked each of its tensors."""
    for part, name in _FOREIGN_PARTS.items():
        if f"{module}.{part}" in ledger:
            raise unknown_format(f"{module}.{part}", name)
    if codes := ledger.unclaimed.get(f"{module}.qweight"):
        awq = codes.shape[1:] != shape[:1] and f"{module}.g_idx" not in ledger
        return _autoawq(ledger, module, shape, declared) if awq else _gptq(ledger, module, shape, declared)
    if packed := ledger.unclaimed.get(f"{module}.weight_packed"):
        if packed.dtype == "I32":
            return _compressed_integers(ledger, module, shape, declared)
        return _nvfp4(ledger, module, shape, "compressed-tensors nvfp4", "weight_packed", "weight_global_scale")
    weight = ledger.unclaimed.get(f"{module}.weight")
    if weight is None:
        raise missing(f"{module}.{_likely_codes(ledger, module)}")
    if weight.dtype in FLOATS:
        ledger.look(f"{module}.weight", FLOATS, shape)
        return Layout("plain", DENSE, ("weight",))
    if weight.dtype == "F8_E4M3":
        return _fp8(ledger, module, shape, declared)
    if weight.dtype == "I8":
        return _int8(ledger, module, shape, declared)
    if weight.dtype == "U8":
        return _nvfp4(ledger, module, shape, "modelopt nvfp4", "weight", "weight_scale_2")
    raise unknown_format(f"{module}.weight", weight.describe())


def has_weight(ledger: Ledger, module: str) -> bool:
    return any(f"{module}.{codes}" in ledger for codes in ("weight", "weight_packed", "qweight"))


def unknown_format(name: str, found: str) -> CheckpointError:
    return CheckpointError(f"The tensor {name} is in an unknown format: {found}. Use a checkpoint in {KNOWN}.")


def _likely_codes(ledger: Ledger, module: str) -> str:
    if f"{module}.qzeros" in ledger:
        return "qweight"
    compressed = f"{module}.weight_shape" in ledger or f"{module}.weight_global_scale" in ledger
    return "weight_packed" if compressed else "weight"


def _fp8(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Layout:
    ledger.look(f"{module}.weight", ("F8_E4M3",), shape)
    part = "weight_scale" if f"{module}.weight_scale" in ledger else "weight_scale_inv"
    name = f"{module}.{part}"
    if name not in ledger:
        raise missing(name, ", and so is weight_scale, so the FP8 weight beside it has no scale")
    scale = ledger.unclaimed[name]
    if scale.dtype not in (*FLOATS, *_EXPONENTS):
        raise unknown_format(name, f"FP8 with {scale.dtype} scales")
    match scale.shape:
        case () | (1,):
            grid = 1, 1
        case (rows,) if rows == shape[0]:
            grid = rows, 1
        case (rows, columns) | (rows, 1, columns, 1):
            grid = rows, columns
        case _:
            grid = 0, 0
    format = Format("fp8", _block(ledger, name, shape, grid, declared))
    return Layout("fp8" if scale.dtype in FLOATS else "mxfp8", format, ("weight", part))


def _nvfp4(ledger: Ledger, module: str, shape: Pair, spelling: Spelling, codes: str, factor: str) -> Layout:
    columns, shapes = shape[1], NVFP4.shapes(*shape)
    scale = ledger.unclaimed.get(f"{module}.weight_scale")
    if scale is not None and scale.dtype in _EXPONENTS and columns % 32 == 0 and f"{module}.{factor}" not in ledger:
        ledger.look(f"{module}.{codes}", ("U8",), shapes["codes"])
        ledger.look(f"{module}.weight_scale", _EXPONENTS, (shape[0], columns // 32))
        return Layout("mxfp4", Format.of_blocks("mxfp4"), (codes, "weight_scale"))
    if scale is not None and scale.dtype != "F8_E4M3":
        raise unknown_format(f"{module}.weight_scale", f"packed bytes with {scale.dtype} scales")
    if columns % 16:
        raise unknown_format(f"{module}.{codes}", f"NVFP4 over {columns} columns, which is not a multiple of 16")
    ledger.look(f"{module}.{codes}", ("U8",), shapes["codes"])
    ledger.look(f"{module}.weight_scale", ("F8_E4M3",), shapes["scales"])
    overall = ledger.look(f"{module}.{factor}", FLOATS)
    if math.prod(overall.shape) != 1:
        raise mismatch(f"{module}.{factor}", overall, "one number")
    return Layout(spelling, NVFP4, (codes, "weight_scale", factor))


def _autoawq(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Layout:
    rows, columns = shape
    if rows % 8 or columns % 2:
        raise unknown_format(f"{module}.qweight", f"AWQ for a weight of {list(shape)}, which does not fill its words")
    ledger.look(f"{module}.qweight", ("I32",), (columns, rows // 8))
    groups = (*ledger.look(f"{module}.scales", FLOATS).shape, 0)[0]
    ledger.look(f"{module}.scales", FLOATS, (groups, rows))
    ledger.look(f"{module}.qzeros", ("I32",), (groups, rows // 8))
    block = _block(ledger, f"{module}.scales", shape, (rows, groups), declared)
    return Layout("autoawq", Format("int4", block), ("qweight", "scales", "qzeros"))


def _gptq(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Layout:
    """Its `g_idx` is passed over, since the configuration has said that the groups are in order."""
    (rows, columns), name = shape, f"{module}.qweight"
    if declared.gptq is None:
        raise CheckpointError(
            f"The tensor {name} is packed as GPTQ, and config.json has no quantization_config that says how its zeros "
            "are stored. Copy quantize_config.json into config.json under that name."
        )
    groups = (*ledger.look(f"{module}.scales", FLOATS).shape, 0)[0]
    zeros = ledger.look(f"{module}.qzeros", ("I32",))
    stored = _padded_columns(ledger.unclaimed[name], zeros, shape, groups, declared)
    each = 32 // _bits(ledger, name, stored, axis=0)
    if columns % each:
        raise unknown_format(name, f"GPTQ for a weight of {list(shape)}, which does not fill its words")
    ledger.look(name, ("I32",), (stored // each, rows))
    ledger.look(f"{module}.scales", FLOATS, (groups, rows))
    ledger.look(f"{module}.qzeros", ("I32",), (groups, -(-rows // each)))
    block = _block(ledger, f"{module}.scales", (rows, stored), (rows, groups), declared)
    block = block[0], min(block[1], columns)
    format = Format("int4", block) if each == 8 else _int8_format(name, columns, block, zeros=True)
    return Layout(declared.gptq, format, ("qweight", "scales", "qzeros"))


def _padded_columns(codes: Stored, zeros: Stored, shape: Pair, groups: int, declared: Declared) -> int:
    """AutoRound pads a matrix to whole groups if it quantises it outside the model, as it does the MTP layer's.

    Codes that were padded to twice their width look like codes of twice the bits. The zeros tell them apart, unless
    one word holds those of all the rows.
    """
    rows, columns = shape
    match codes.shape, zeros.shape:
        case (words, _), (_, zero_words) if groups:
            for each in (32 // bits for bits in (2, 4, 8) if bits in declared.bits):
                group, rest = divmod(stored := words * each, groups)
                padded = not rest and 0 < stored - columns < group and (1, group) in declared.blocks
                if padded and zero_words == -(-rows // each):
                    return stored
    return columns


def without_padding(layout: Layout, shape: Pair, codes: Stored) -> Stored:
    """The padding of GPTQ's codes is their last words, and is never read."""
    if layout.spelling not in ("gptq", "gptq_v2"):
        return codes
    words = shape[1] // (8 if layout.format.kind == "int4" else 4)
    return Stored(codes.dtype, (words, shape[0]), (0, 4 * words * shape[0]), codes.file, codes.start)


def _compressed_integers(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Layout:
    (rows, columns), name = shape, f"{module}.weight_packed"
    each = 32 // _bits(ledger, name, columns, axis=1)
    ledger.look(name, ("I32",), (rows, columns // each))
    block, groups, rest = _group_parts(ledger, module, shape, declared)
    if zeros := len(rest) == 2:
        ledger.look(f"{module}.weight_zero_point", ("I32",), (-(-rows // each), groups))
    if each == 8:
        return Layout("compressed-tensors int4", Format("int4", block), ("weight_packed", *rest))
    return Layout("compressed-tensors int8", _int8_format(name, columns, block, zeros), ("weight_packed", *rest))


def _int8(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Layout:
    ledger.look(f"{module}.weight", ("I8",), shape)
    block, groups, rest = _group_parts(ledger, module, shape, declared)
    if zeros := len(rest) == 2:
        ledger.look(f"{module}.weight_zero_point", ("I8",), (shape[0], groups))
    return Layout("int8", _int8_format(f"{module}.weight", shape[1], block, zeros), ("weight", *rest))


def _group_parts(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> tuple[Pair, int, tuple[str, ...]]:
    """Return the block, the number of groups in a row, and the parts besides the codes."""
    groups = (0, *ledger.look(f"{module}.weight_scale", FLOATS).shape)[-1]
    ledger.look(f"{module}.weight_scale", FLOATS, (shape[0], groups))
    zeros = declared.zero_points or f"{module}.weight_zero_point" in ledger
    block = _block(ledger, f"{module}.weight_scale", shape, (shape[0], groups), declared)
    return block, groups, ("weight_scale", "weight_zero_point")[: 1 + zeros]


def _bits(ledger: Ledger, name: str, columns: int, axis: int) -> int:
    """Return the bits of an integer code, from the words that a row of them fills."""
    words = ledger.unclaimed[name].shape[axis : axis + 1]
    bits = next((bits for bits in (4, 8, 2, 3, 5, 6) if words == (columns * bits // 32,)), 4)
    if bits not in (4, 8):
        raise unknown_format(name, f"{bits}-bit integers")
    if columns * bits % 32:
        raise unknown_format(name, f"INT{bits} over {columns} columns, which is not a multiple of {32 // bits}")
    return bits


def _int8_format(name: str, columns: int, block: Pair, zeros: bool) -> Format:
    if block[1] % 32 or columns % block[1]:
        raise unknown_format(name, f"INT8 over {columns} columns in groups of {block[1]}, which are not whole 32s")
    return Format.of_blocks("int8 with zeros" if zeros else "int8", block[1])


def _block(ledger: Ledger, name: str, shape: Pair, grid: Pair, declared: Declared) -> Pair:
    """Return the (rows, columns) of a weight that share each scale of a grid. No side is longer than the weight's."""
    candidates = [*declared.blocks, (128, 128)]
    even = max(shape[0] // max(grid[0], 1), 1), max(shape[1] // max(grid[1], 1), 1)
    if even[0] in (1, even[1]) or 1 in grid:  # no tool writes other oblongs, but a transposed grid looks like one
        candidates.append(even)
    for rows, columns in candidates:
        if (-(-shape[0] // rows), -(-shape[1] // columns)) == grid:
            return min(rows, shape[0]), min(columns, shape[1])
    raise mismatch(name, ledger.unclaimed[name], f"one scale for each block of a weight of {list(shape)}")
