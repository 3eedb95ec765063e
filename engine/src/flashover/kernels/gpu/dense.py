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
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, prefetch, scaled, unscaled
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.int8 import Int8, Rows, stored
from flashover.kernels.twins.dense import UNWANTED
from flashover.plan.sizes import WIDENED_AT_ONCE


class Tile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    parts: int = 1


@triton.jit(do_not_specialize=["tokens"])
def _product(
    CARD: constexpr, x: Ptr, weight: Ptr, scales: Ptr, out: Ptr, tokens: Val, N: constexpr, K: constexpr,
    SPAN: constexpr, TOKENS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * SPAN
    weight += tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K
    out += tl.program_id(1) * tokens * N
    depth = tl.arange(0, DEPTH)[None, :]
    whole: constexpr = K % SPAN == 0
    if TOKENS == 1:
        if scales is not None:  # a thread takes as many codes as inputs, so that neither moves between threads
            depth = tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]
        w = tl.load(weight + first + depth, whole | (first + depth < K), 0)
        begin(CARD)
        total = tl.zeros((ROWS, DEPTH), tl.float32)
        for step in tl.static_range(0, SPAN, DEPTH):
            k = first + step + depth
            if step > 0:
                w = tl.load(weight + k, whole | (k < K), 0)
            total += unscaled(CARD, w, tl.float32) * tl.load(x + k, whole | (k < K), 0.0).to(tl.float32)
        tl.store(out + rows, scaled(tl.sum(total, 1), scales, rows, rows < N), rows < N)
    else:
        line: constexpr = 64 if scales is None else 128
        prefetch(CARD, weight + tl.minimum(first + line * tl.arange(0, 4)[None, :], K - 1))
        begin(CARD)
        token = tl.arange(0, TOKENS)
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(0, SPAN, DEPTH):
            k = first + step + depth
            inputs = tl.load(x + token[:, None] * K + k, (token[:, None] < tokens) & (whole | (k < K)), 0.0)
            total = dot(CARD, unscaled(CARD, tl.load(weight + k, whole | (k < K), 0), inputs.dtype), inputs.T, total)
        total = scaled(total, scales, rows[:, None], rows[:, None] < N)
        tl.store(out + token[None, :] * N + rows[:, None], total, (token[None, :] < tokens) & (rows[:, None] < N))


@triton.jit(do_not_specialize=["count"])
def _widen(
    CARD: constexpr, codes: Ptr, scales: Ptr, out: Ptr, count: Val, K: constexpr, ROWS: constexpr, DEPTH: constexpr
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[None, :]
    inside = (rows < count) & (k < K)
    begin(CARD)  # the kernel before may have padded these codes
    values = scaled(unscaled(CARD, tl.load(codes + rows * K + k, inside), tl.float32), scales, rows, rows < count)
    tl.store(out + rows * K + k, values, inside)


@triton.jit
def _product_where(
    CARD: constexpr, x: Ptr, weight: Ptr, scales: Ptr, wanted: Ptr, out: Ptr, N: constexpr, K: constexpr,
    ROWS: constexpr, OTHER: constexpr,
) -> None:  # fmt: skip
    """Most programs find none of their rows wanted, and read no weights."""
    token, rows = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, triton.next_power_of_2(K))
    begin(CARD)
    chosen = tl.load(wanted + token * N + rows, rows < N, 0) != 0
    totals, row = tl.zeros((ROWS,), tl.float32), tl.min(tl.where(chosen, rows, N))
    while row < N:
        w = unscaled(CARD, tl.load(weight + row.to(tl.int64) * K + k, k < K, 0), tl.float32)
        totals = tl.where(rows == row, tl.sum(w * tl.load(x + token * K + k, k < K, 0.0).to(tl.float32)), totals)
        row = tl.min(tl.where(chosen & (rows > row), rows, N))
    tl.store(out + token * N + rows, tl.where(chosen, scaled(totals, scales, rows, chosen), OTHER), rows < N)


def linear(card: Card, x: Tensor, weight: Rows, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), len(weight)) if out is None else out
    tile = choose_tile(card, x, weight, may_split=False)
    if tile is not None:
        _launch(card, tile, x, weight, out)
    elif isinstance(weight, Int8):
        _by_widening(card, x, weight, out)
    elif out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif _widens(x.device, x.dtype):
        torch.mm(x, weight.T, out.dtype, out=out)
    else:
        out.copy_(x.float() @ weight.float().T)
    return out


def _by_widening(card: Card, x: Tensor, weight: Int8, out: Tensor) -> None:
    """Many tokens are bound by their products, so BLAS gets a copy of the weights in the tokens' type."""
    columns = weight.shape[1]
    most = WIDENED_AT_ONCE // columns // 16 * 16  # every piece is aligned alike, and so takes the same kernel
    for first in range(0, len(weight), most):
        piece = weight[first : first + most]
        wide, grid = x.new_empty(piece.shape), (cdiv(len(piece), 16), cdiv(columns, 256))
        card.launch(_widen, grid, piece.codes, piece.scales, wide, len(piece), columns, 16, 256)
        if len(piece) == len(weight):
            linear(card, x, wide, out)
        else:
            out[:, first : first + most] = linear(card, x, wide, out.new_empty(len(x), len(piece)))
        del wide  # before the next one is allocated


def linear_where(card: Card, x: Tensor, weight: Rows, wanted: Tensor, out: Tensor) -> None:
    rows, columns = weight.shape
    grid = cdiv(rows, 64), len(x)
    card.launch(_product_where, grid, x, *stored(weight), wanted, out, rows, columns, 64, UNWANTED)


@cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can give a 16-bit product in float32 here. Some ROCm builds cannot."""
    x = torch.zeros(16, 16, dtype=dtype, device=device)
    try:
        torch.mm(x, x, torch.float32, out=x.float())
    except RuntimeError:
        return False
    return True


def linear_parts(card: Card, x: Tensor, weight: Rows) -> Tensor:
    tile = choose_tile(card, x, weight, may_split=True)
    if tile is None:
        return _in_one_part(card, x, weight)
    out = x.new_empty(tile.parts, len(x), len(weight), dtype=torch.float32)
    _launch(card, tile, x, weight, out)
    return out


def _in_one_part(card: Card, x: Tensor, weight: Rows) -> Tensor:
    """cuBLAS is up to six times slower unless the rows are a multiple of 8. With many tokens, that pays for copies."""
    tokens, rows = x.shape[0], weight.shape[0]
    spare = -rows % 8 if tokens > 256 else 0
    if spare:
        values, scales = stored(weight)
        values = pad(values, (0, 0, 0, spare))
        weight = values if scales is None else Int8(values, pad(scales, (0, spare)))
    out = linear(card, x, weight, x.new_empty(tokens, rows + spare, dtype=torch.float32))[None]
    return out[..., :rows].contiguous() if spare else out


def choose_tile(card: Card, x: Tensor, weight: Rows, may_split: bool) -> Tile | None:
    tokens, (rows, columns) = len(x), weight.shape
    if tokens == 1:  # 8 values of a row to a thread, and two steps a program where it may split
        if may_split:
            return Tile(1, 4, 512, 2, 1, cdiv(columns, 1024))
        if isinstance(weight, Int8):
            return Tile(1, 4, 256, 1, 1)
        return Tile(1, 2, 512, 2, 1) if columns >= 1024 else Tile(1, 2, 256, 1, 1)
    if card.roomy(x.dtype) and tokens <= 64:
        tile = Tile(max(8, power_of_2(tokens)), 64, 128, 4, 8 if may_split else 6)
    elif not card.roomy(x.dtype) and tokens <= 8:
        tile = Tile(8, 32, 32, 4, 2)
    else:
        return None
    steps = cdiv(columns, tile.depth)
    most = max(1, card.processors // cdiv(rows, tile.rows)) if may_split else 1
    return tile._replace(parts=max(parts for parts in range(1, min(most, 20) + 1) if steps % parts == 0))


def _launch(card: Card, tile: Tile, x: Tensor, weight: Rows, out: Tensor) -> None:
    rows, columns = weight.shape
    span = cdiv(columns, tile.depth * tile.parts) * tile.depth
    stages = card.stages(tile.stages, (tile.tokens + tile.rows) * tile.depth * x.itemsize)
    card.launch(
        _product, (cdiv(rows, tile.rows), tile.parts), x, *stored(weight), out, len(x), rows, columns, span,
        tile.tokens, tile.rows, tile.depth, warps=tile.warps, stages=stages,
    )  # fmt: skip
