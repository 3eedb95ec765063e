"""Dense products of a few tokens, which only stream the weights. Larger ones go to the BLAS library."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin, dot, prefetch


class Tile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    parts: int = 1


@triton.jit(do_not_specialize=["tokens"])
def _product(
    CARD: constexpr, x: Ptr, weight: Ptr, out: Ptr, tokens: Val, N: constexpr, K: constexpr, SPAN: constexpr,
    TOKENS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * SPAN
    weight += tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K
    out += tl.program_id(1) * tokens * N
    depth = tl.arange(0, DEPTH)[None, :]
    whole: constexpr = K % SPAN == 0
    if TOKENS == 1:
        w = tl.load(weight + first + depth, whole | (first + depth < K), 0.0)
        begin(CARD)
        total = tl.zeros((ROWS, DEPTH), tl.float32)
        for step in tl.static_range(0, SPAN, DEPTH):
            k = first + step + depth
            if step > 0:
                w = tl.load(weight + k, whole | (k < K), 0.0)
            total += w.to(tl.float32) * tl.load(x + k, whole | (k < K), 0.0).to(tl.float32)
        tl.store(out + rows, tl.sum(total, 1), rows < N)
    else:
        prefetch(CARD, weight + tl.minimum(first + 64 * tl.arange(0, 8)[None, :], K - 1))
        begin(CARD)
        token = tl.arange(0, TOKENS)
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(0, SPAN, DEPTH):
            k = first + step + depth
            inputs = tl.load(x + token[:, None] * K + k, (token[:, None] < tokens) & (whole | (k < K)), 0.0)
            total = dot(CARD, tl.load(weight + k, whole | (k < K), 0.0), inputs.T, total)
        tl.store(out + token[None, :] * N + rows[:, None], total, (token[None, :] < tokens) & (rows[:, None] < N))


def linear(card: Card, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), len(weight)) if out is None else out
    tile = choose_tile(card, x, weight, may_split=False)
    if tile is not None:
        _launch(card, tile, x, weight, out)
    elif out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif _widens(x.device, x.dtype):
        torch.mm(x, weight.T, out.dtype, out=out)
    else:
        out.copy_(x.float() @ weight.float().T)
    return out


@cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can give a 16-bit product in float32 here. Some ROCm builds cannot."""
    x = torch.zeros(16, 16, dtype=dtype, device=device)
    try:
        torch.mm(x, x, torch.float32, out=x.float())
    except RuntimeError:
        return False
    return True


def linear_parts(card: Card, x: Tensor, weight: Tensor) -> Tensor:
    tile = choose_tile(card, x, weight, may_split=True)
    out = x.new_empty(tile.parts if tile else 1, len(x), len(weight), dtype=torch.float32)
    if tile is None:
        linear(card, x, weight, out[0])
    else:
        _launch(card, tile, x, weight, out)
    return out


def choose_tile(card: Card, x: Tensor, weight: Tensor, may_split: bool) -> Tile | None:
    tokens, (rows, columns) = len(x), weight.shape
    if tokens == 1:  # 16 bytes a thread, and two steps a program where it may split
        if may_split:
            return Tile(1, 4, 512, 2, 1, triton.cdiv(columns, 1024))
        return Tile(1, 2, 512, 2, 1) if columns >= 1024 else Tile(1, 2, 256, 1, 1)
    if card.roomy(x.dtype) and tokens <= 64:
        tile = Tile(max(8, triton.next_power_of_2(tokens)), 64, 128, 4, 8 if may_split else 5)
    elif not card.roomy(x.dtype) and tokens <= 8:
        tile = Tile(8, 32, 32, 4, 2)
    else:
        return None
    steps = triton.cdiv(columns, tile.depth)
    most = max(1, card.processors // triton.cdiv(rows, tile.rows)) if may_split else 1
    return tile._replace(parts=max(parts for parts in range(1, min(most, 20) + 1) if steps % parts == 0))


def _launch(card: Card, tile: Tile, x: Tensor, weight: Tensor, out: Tensor) -> None:
    rows, columns = weight.shape
    span = triton.cdiv(columns, tile.depth * tile.parts) * tile.depth
    stages = card.stages(tile.stages, (tile.tokens + tile.rows) * tile.depth * x.itemsize)
    card.launch(
        _product, (triton.cdiv(rows, tile.rows), tile.parts), x, weight, out, len(x), rows, columns, span,
        tile.tokens, tile.rows, tile.depth, warps=tile.warps, stages=stages,
    )  # fmt: skip
