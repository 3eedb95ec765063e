"""Finds the bytes that hold some rows or columns of a stored matrix."""

from dataclasses import dataclass
from math import lcm, prod

from flashover.checkpoint.recognise import TRANSPOSED
from flashover.checkpoint.safetensors import Stored
from flashover.checkpoint.stacks import Stack
from flashover.spec.dense import GROUP


class Columns(Stored, gc=False):
    """Some columns of a stored matrix. Each of their rows starts `stride` bytes after the one before."""

    stride: int = 0


@dataclass(frozen=True)
class Window:
    covers: range  # what was asked for, widened to whole words and blocks of scales
    parts: list[Stored]  # a matrix for each part of the format


def find_window(stack: Stack, axis: int, which: range) -> Window:
    size, parts = stack.shape[axis], [part[0] for part in stack.parts]
    if stack.layout.spelling == "gguf":  # a row is whole blocks, and any other part is one number
        return _rows_of_blocks(stack, which) if axis == 0 else Window(range(size), parts)
    along = 1 - axis if stack.layout.spelling in TRANSPOSED else axis
    shapes = [((*part.shape, 1)[0], prod(part.shape[1:])) for part in parts]
    extents = [shape[along] for shape in shapes if shape[along] > 1]  # one scale for the whole axis is simply kept
    ragged = size % stack.layout.format.block[axis] or any(size % extent for extent in extents)
    packed_zeros = len(parts) == 3 and stack.layout.format.kind != "nvfp4"
    unit = (
        size if ragged or (packed_zeros and (size % 8 or size == 8)) else lcm(*(size // extent for extent in extents))
    )
    if axis and stack.layout.format.kind != "dense":  # a stepped matrix has whole groups
        unit = lcm(unit, stack.layout.format.block[1] if stack.layout.format.kind == "blocks" else GROUP)
        unit = size if size % unit else unit
    covers = range(which.start // unit * unit, -(-which.stop // unit) * unit)

    window = Window(covers, [])
    for part, (rows, columns) in zip(parts, shapes, strict=True):
        kept = [range(rows), range(columns)]
        if (extent := len(kept[along])) > 1:
            kept[along] = range(covers.start * extent // size, covers.stop * extent // size)
        each, shape = part.bytes // (rows * columns), (len(kept[0]), len(kept[1]))
        start = part.start + (kept[0].start * columns + kept[1].start) * each
        place = part.dtype, shape, (0, prod(shape) * each), part.file, start
        window.parts.append(Stored(*place) if shape[1] == columns else Columns(*place, columns * each))
    return window


def _rows_of_blocks(stack: Stack, which: range) -> Window:
    whole, *others = (part[0] for part in stack.parts)
    row = whole.bytes // stack.shape[0]
    start = whole.start + which.start * row
    return Window(which, [Stored(whole.dtype, (len(which), row), (0, len(which) * row), whole.file, start), *others])
