"""Dense products of a few tokens, which only stream the weights. Larger ones go to the BLAS library."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, await_products, begin, dot, prefetch, scaled, unscaled
from flashover.kernels.gpu.matrices import load_steps, numbers_of, placed, programs_for, stepped_sums, tensors_of
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.int8 import Int8, Matrix
from flashover.kernels.twins.dense import UNWANTED
from flashover.plan.sizes import WIDENED_AT_ONCE
from flashover.weights.stepped import Stepped


class Tile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    parts: int = 1


@triton.jit
def _product_of_rows(
    CARD: constexpr, x: Ptr, weight: Ptr, scales: Ptr, steps: Ptr, order: Ptr, out: Ptr, tokens: Val, block: Val,
    COUNT: constexpr, N: constexpr, K: constexpr, SPAN: constexpr, TOKENS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    rows = block * ROWS + tl.arange(0, ROWS)
    first, own, real = tl.program_id(1) * SPAN, tl.minimum(rows, COUNT - 1).to(tl.int64), rows < COUNT
    weight += own[:, None] * K
    out += tl.program_id(1) * tokens * N
    depth, places = tl.arange(0, DEPTH)[None, :], placed(order, rows, real)
    whole: constexpr = K % SPAN == 0
    if TOKENS == 1:
        if weight.dtype.element_ty.primitive_bitwidth == 8:
            # A thread takes as many codes as inputs, so that neither moves between threads.
            depth = tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]
        w = tl.load(weight + first + depth, whole | (first + depth < K), 0)
        if steps is not None:
            own_steps = load_steps(steps, own, first, K, K, DEPTH, 8)
        begin(CARD)
        total = tl.zeros((ROWS, DEPTH if steps is None else DEPTH // 8), tl.float32)
        for step in tl.static_range(0, SPAN, DEPTH):
            k = first + step + depth
            if step > 0:
                w = tl.load(weight + k, whole | (k < K), 0)
                if steps is not None:
                    own_steps = load_steps(steps, own, first + step, K, K, DEPTH, 8)
            inputs = tl.load(x + k, whole | (k < K), 0.0).to(tl.float32)
            if steps is None:
                total += unscaled(CARD, w, tl.float32) * inputs
            else:
                total += stepped_sums(CARD, w, own_steps, inputs)
        tl.store(out + places, scaled(tl.sum(total, 1), scales, rows, real), real)
    else:
        line: constexpr = 128 if weight.dtype.element_ty.primitive_bitwidth == 8 else 64
        prefetch(CARD, weight + tl.minimum(first + line * tl.arange(0, 4)[None, :], K - 1))
        begin(CARD)
        token = tl.arange(0, TOKENS)
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(0, SPAN, DEPTH):
            k = first + step + depth
            inputs = tl.load(x + token[:, None] * K + k, (token[:, None] < tokens) & (whole | (k < K)), 0.0)
            w = tl.load(weight + k, whole | (k < K), 0)
            total = dot(CARD, numbers_of(CARD, w, steps, own, first + step, K, 32, inputs.dtype), inputs.T, total)
            if line == 128:
                await_products(CARD, TOKENS)
        total = scaled(total, scales, rows[:, None], real[:, None])
        tl.store(out + token[None, :] * N + places[:, None], total, (token[None, :] < tokens) & real[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _product(
    CARD: constexpr, x: Ptr, weight: Ptr, scales: Ptr, steps: Ptr, plain: Ptr, order: Ptr, out: Ptr, tokens: Val,
    OWN: constexpr, N: constexpr, K: constexpr, SPAN: constexpr, TOKENS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    later = block - triton.cdiv(OWN, ROWS)
    if plain is not None and later >= 0:
        _product_of_rows(
            CARD, x, plain, None, None, order + OWN, out, tokens, later, N - OWN, N, K, SPAN, TOKENS, ROWS, DEPTH
        )
    else:
        _product_of_rows(
            CARD, x, weight, scales, steps, order, out, tokens, block, OWN, N, K, SPAN, TOKENS, ROWS, DEPTH
        )


@triton.jit(do_not_specialize=["count"])
def _widen(
    CARD: constexpr, codes: Ptr, scales: Ptr, steps: Ptr, order: Ptr, out: Ptr, count: Val, K: constexpr,
    ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    rows, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    own, k = tl.minimum(rows, count - 1), first + tl.arange(0, DEPTH)[None, :]
    begin(CARD)  # the kernel before may still read the memory of `out`
    values = numbers_of(CARD, tl.load(codes + own[:, None] * K + k, k < K), steps, own, first, K, 8, tl.float32)
    values = scaled(values, scales, own[:, None], True)
    tl.store(out + placed(order, own, True)[:, None] * K + k, values, (rows < count)[:, None] & (k < K))


@triton.jit
def _product_where(
    CARD: constexpr, x: Ptr, weight: Ptr, scales: Ptr, steps: Ptr, wanted: Ptr, out: Ptr, N: constexpr, K: constexpr,
    ROWS: constexpr, OTHER: constexpr,
) -> None:  # fmt: skip
    """Most programs find none of their rows wanted, and read no weights."""
    token, rows = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, triton.next_power_of_2(K))[None, :]
    begin(CARD)
    chosen = tl.load(wanted + token * N + rows, rows < N, 0) != 0
    totals, row = tl.zeros((ROWS,), tl.float32), tl.min(tl.where(chosen, rows, N))
    while row < N:
        own = row + tl.zeros((1,), tl.int64)
        w = numbers_of(CARD, tl.load(weight + own[:, None] * K + k, k < K, 0), steps, own, 0, K, 8, tl.float32)
        totals = tl.where(rows == row, tl.sum(w * tl.load(x + token * K + k, k < K, 0.0).to(tl.float32)), totals)
        row = tl.min(tl.where(chosen & (rows > row), rows, N))
    tl.store(out + token * N + rows, tl.where(chosen, scaled(totals, scales, rows, chosen), OTHER), rows < N)


def linear(card: Card, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), len(weight)) if out is None else out
    tile = choose_tile(card, x, weight, may_split=False)
    if tile is not None:
        _launch(card, tile, x, weight, out)
    elif not isinstance(weight, Tensor):
        _by_widening(card, x, weight, out)
    elif out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif _widens(x.device, x.dtype):
        torch.mm(x, weight.T, out.dtype, out=out)
    else:
        out.copy_(x.float() @ weight.float().T)
    return out


def widen(card: Card, weight: Int8 | Stepped, dtype: torch.dtype, spare: int = 0) -> Tensor:
    """Return a copy in the tokens' type, with `spare` rows of zeros below it."""
    (rows, columns), (codes, scales, steps, plain, order) = weight.shape, tensors_of(weight)
    wide = codes.new_empty(rows + spare, columns, dtype=dtype)
    grid = cdiv(len(codes), 16), cdiv(columns, 256)
    card.launch(_widen, grid, codes, scales, steps, order, wide, len(codes), columns, 16, 256)
    if plain is not None and order is not None:
        wide[order[len(codes) :]] = plain
    if spare:
        wide[rows:] = 0
    return wide


def _by_widening(card: Card, x: Tensor, weight: Int8 | Stepped, out: Tensor) -> None:
    """Many tokens are bound by their products, so BLAS gets a copy of the weights in the tokens' type."""
    most = WIDENED_AT_ONCE // weight.shape[1] // 16 * 16  # every piece is aligned alike, and so takes the same kernel
    if len(weight) <= most or (isinstance(weight, Stepped) and weight.plain is not None):
        linear(card, x, widen(card, weight, x.dtype), out)
        return
    for first in range(0, len(weight), most):
        wide = widen(card, weight[first : first + most], x.dtype)
        out[:, first : first + most] = linear(card, x, wide, out.new_empty(len(x), len(wide)))
        del wide  # before the next one is allocated


def linear_where(card: Card, x: Tensor, weight: Matrix, wanted: Tensor, out: Tensor) -> None:
    """Only the output head comes here, and it is joined with nothing."""
    rows, columns = weight.shape
    grid = cdiv(rows, 64), len(x)
    card.launch(_product_where, grid, x, *tensors_of(weight)[:3], wanted, out, rows, columns, 64, UNWANTED)


@cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can give a 16-bit product in float32 here. Some ROCm builds cannot."""
    x = torch.zeros(16, 16, dtype=dtype, device=device)
    try:
        torch.mm(x, x, torch.float32, out=x.float())
    except RuntimeError:
        return False
    return True


def linear_parts(card: Card, x: Tensor, weight: Matrix) -> Tensor:
    tile = choose_tile(card, x, weight, may_split=True)
    if tile is None:
        return _in_one_part(card, x, weight)
    out = x.new_empty(tile.parts, len(x), len(weight), dtype=torch.float32)
    _launch(card, tile, x, weight, out)
    return out


def _in_one_part(card: Card, x: Tensor, weight: Matrix) -> Tensor:
    """cuBLAS is up to six times slower unless the rows are a multiple of 8. With many tokens, that pays for a copy."""
    tokens, rows = x.shape[0], weight.shape[0]
    spare = -rows % 8 if tokens > 256 else 0
    if spare:
        weight = _padded(weight, spare) if isinstance(weight, Tensor) else widen(card, weight, x.dtype, spare)
    out = linear(card, x, weight, x.new_empty(tokens, rows + spare, dtype=torch.float32))[None]
    return out[..., :rows]


def _padded(weight: Tensor, spare: int) -> Tensor:
    """The spare rows' products are dropped, so whatever follows the matrix in its own memory will do."""
    rows, columns = len(weight) + spare, weight.shape[1]
    if (weight.storage_offset() + rows * columns) * weight.itemsize <= weight.untyped_storage().nbytes():
        return weight.as_strided((rows, columns), (columns, 1))
    return pad(weight, (0, 0, 0, spare))


def choose_tile(card: Card, x: Tensor, weight: Matrix, may_split: bool) -> Tile | None:
    tokens, (rows, columns) = len(x), weight.shape
    if tokens == 1:  # 8 values of a row to a thread, and two steps a program where it may split
        if may_split:
            return Tile(1, 4, 512, 2, 1, cdiv(columns, 1024))
        return Tile(1, 2, 512, 2, 1) if columns >= 1024 and isinstance(weight, Tensor) else Tile(1, 2, 256, 1, 1)
    if card.roomy(x.dtype) and tokens <= 64:
        tile = Tile(max(8, power_of_2(tokens)), 64, 128, 4, 8 if may_split else 6)
    elif not card.roomy(x.dtype) and tokens <= 8:
        tile = Tile(8, 32, 32, 4, 2)
    else:
        return None
    steps = cdiv(columns, tile.depth)
    most = max(1, card.processors // cdiv(rows, tile.rows)) if may_split else 1
    return tile._replace(parts=max(parts for parts in range(1, min(most, 20) + 1) if steps % parts == 0))


def _launch(card: Card, tile: Tile, x: Tensor, weight: Matrix, out: Tensor) -> None:
    rows, columns = weight.shape
    span = cdiv(columns, tile.depth * tile.parts) * tile.depth
    stages = card.stages(tile.stages, (tile.tokens + tile.rows) * tile.depth * x.itemsize)
    programs, own = programs_for(weight, tile.rows)
    card.launch(
        _product, (programs, tile.parts), x, *tensors_of(weight), out, len(x), own, rows, columns, span, tile.tokens,
        tile.rows, tile.depth, warps=tile.warps, stages=stages,
    )  # fmt: skip
