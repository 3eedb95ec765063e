"""Finds the bytes that hold some rows or columns of a stored matrix."""

from dataclasses import dataclass
from math import lcm, prod

from flashover.spec.headers import Stored
from flashover.spec.stacks import Stack


@dataclass(frozen=True)
class Window:
    covers: range  # what was asked for, widened to whole words and blocks of scales
    runs: list[list[Stored]]  # for each part of the format, its runs of bytes
    shapes: list[tuple[int, int]]  # and the shape that they make


def find_window(stack: Stack, axis: int, which: range) -> Window:
    size, parts = stack.shape[axis], [part[0] for part in stack.parts]
    along = 1 - axis if stack.layout.spelling == "autoawq" else axis  # it stores everything transposed
    shapes = [((*part.shape, 1)[0], prod(part.shape[1:])) for part in parts]
    extents = [shape[along] for shape in shapes if shape[along] > 1]  # one scale for the whole axis is simply kept
    ragged = size % stack.layout.format.block[axis] or any(size % extent for extent in extents)
    packed_zeros = len(parts) == 3 and stack.layout.format.kind == "int4"
    unit = (
        size if ragged or (packed_zeros and (size % 8 or size == 8)) else lcm(*(size // extent for extent in extents))
    )
    covers = range(which.start // unit * unit, -(-which.stop // unit) * unit)

    window = Window(covers, [], [])
    for part, (rows, columns) in zip(parts, shapes, strict=True):
        kept = [range(rows), range(columns)]
        if (extent := len(kept[along])) > 1:
            kept[along] = range(covers.start * extent // size, covers.stop * extent // size)
        starts, length = [row * columns + kept[1].start for row in kept[0]], len(kept[1])
        if length == columns:
            starts, length = starts[:1], len(starts) * columns
        each = part.bytes // (rows * columns)
        window.runs.append(
            [Stored(part.dtype, (length,), (0, length * each), part.file, part.start + at * each) for at in starts]
        )
        window.shapes.append((len(kept[0]), len(kept[1])))
    return window
