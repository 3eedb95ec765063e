"""Reading a dense matrix, whichever of its three kinds it is: a tensor, `Int8` or `Stepped`.

A kernel takes five tensors for it. `Stepped` may have plain rows, which the last programs of a grid take.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.common import Ptr, Val, decode_e4m3, unscaled
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.int8 import Matrix, stored
from flashover.weights.stepped import Stepped


def tensors_of(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Return its values or codes, the scales of `Int8`, and the steps, the plain rows and the order of `Stepped`."""
    if isinstance(matrix, Stepped):
        return matrix.codes, None, matrix.steps, matrix.plain, matrix.order
    return *stored(matrix), None, None, None


def programs_for(matrix: Matrix, rows: int, plain_rows: int = 0) -> tuple[int, int]:
    """Return how many programs of so many rows it takes, and how many of its rows are not its plain ones."""
    own = len(matrix.codes if isinstance(matrix, Stepped) else matrix)
    return cdiv(own, rows) + cdiv(len(matrix) - own, plain_rows or rows), own


@triton.jit
def placed(order: Ptr, rows: Val, mask: Val) -> Val:
    """Return where stored rows belong in the matrix."""
    if order is not None:
        rows = tl.load(order + rows, mask, 0)
    return rows


@triton.jit
def load_steps(steps: Ptr, rows: Val, first: Val, stop: Val, K: constexpr, DEPTH: constexpr, EACH: constexpr) -> Val:
    """Return a step for each EACH of the DEPTH columns from `first` on, and zero from the column `stop` on."""
    if EACH == 32:
        group = tl.multiple_of(first // 32 + tl.arange(0, DEPTH // 32), DEPTH // 32)[None, :]
    else:
        # Triton lays threads along the axis that it takes for contiguous, and these must lie as those of the codes do.
        # No load is widened, since nothing is known to be aligned.
        group = first + EACH * tl.arange(0, DEPTH // EACH)[None, :] >> 5
        group = tl.max_contiguous(tl.multiple_of(group, [1, 1]), [1, 2])
    return tl.load(steps + rows[:, None] * (K // 32) + group, group < stop // 32, 0)


@triton.jit
def _in_groups(CARD: constexpr, codes: Val, steps: Val) -> tuple[Val, Val, Val]:
    """Return a tile's numbers as [rows, steps, columns of each], and the steps and offsets, all in float32.

    The tile starts at a multiple of 32 columns.
    """
    numbers = decode_e4m3(codes) if codes.dtype == tl.int8 else unscaled(CARD, codes, tl.float32)
    if steps.dtype == tl.int64:
        a, b = steps.to(tl.int32), (steps >> 32).to(tl.int32)
        if codes.shape[1] == 32 * steps.shape[1]:
            own, a, b = tl.interleave(a, b), tl.interleave(a, a), tl.interleave(b, b)
        else:
            first = codes.shape[1] // steps.shape[1] * tl.arange(0, steps.shape[1])[None, :]
            own = tl.where(first & 16 == 0, a, b)
        shifted = b & 1 != 0
        step = tl.where(shifted, a & ~31, own).to(tl.float32, bitcast=True)
        offset = tl.where(shifted, (b & ~31).to(tl.float32, bitcast=True) * (own >> 1 & 15).to(tl.float32), 0.0)
    else:
        step, offset = steps.to(tl.float32), tl.zeros(steps.shape, tl.float32)
    return tl.reshape(numbers, (codes.shape[0], step.shape[1], codes.shape[1] // step.shape[1])), step, offset


@triton.jit
def stepped_sums(CARD: constexpr, codes: Val, steps: Val, x: Val) -> Val:
    """Return the products of a tile with float32 `x`, [1, columns], summed over the columns of each step."""
    numbers, step, offset = _in_groups(CARD, codes, steps)
    x = tl.reshape(x, (1, numbers.shape[1], numbers.shape[2]))
    sums = tl.sum(numbers * x, 2) * step
    return sums + offset * tl.sum(x, 2) if steps.dtype == tl.int64 else sums


@triton.jit
def numbers_of(
    CARD: constexpr, tile: Val, steps: Ptr, rows: Val, first: Val, K: constexpr, EACH: constexpr, DTYPE: constexpr
) -> Val:
    """Turn a loaded tile into numbers. Those of `Int8` still lack their row's scale.

    A thread has EACH neighbouring columns. For a tensor core's tile, 32 has each step loaded only once.
    """
    if steps is None:
        numbers = unscaled(CARD, tile, DTYPE)
    else:
        numbers, step, offset = _in_groups(CARD, tile, load_steps(steps, rows, first, K, K, tile.shape[1], EACH))
        numbers *= step[:, :, None]
        if steps.dtype.element_ty == tl.int64:
            numbers += offset[:, :, None]
        numbers = tl.reshape(numbers, tile.shape).to(DTYPE)
    return numbers
