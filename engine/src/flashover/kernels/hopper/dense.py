"""Dense products and hyper-connections.

For a few tokens, these kernels load all their weights into registers while the one before them runs. They need next to
no shared memory, and gain most when their neighbours need none either.
"""

from math import prod

import torch
from torch import Tensor

from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu import dense, streams
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.sizes import cdiv, power_of_2
from flashover.kernels.hopper.sources import FEW, SOURCES
from flashover.kernels.int8 import Int8, Matrix, stored
from flashover.weights.stepped import Stepped

_TILES = (8, 256), (8, 320), (5, 128)  # a block's warps, and each one's columns
_SMALL, _LARGE = 1 << 23, 1 << 26  # weights. Past the first Triton takes the split products, and past the second all
_MOST_PARTS, _HIGHEST_RANK = 5, 320  # that a thread's registers hold
_MIXING_WARPS = 5


def linear(card: Card, launch: Launch, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
    tile = _tile(x, weight, _LARGE)
    if tile is None or prod(tile) < x.shape[1] or isinstance(weight, Stepped):
        return dense.linear(card, x, weight, out)
    return _product(launch, tile, x, weight, x.new_empty(len(x), len(weight)) if out is None else out)


def linear_parts(card: Card, launch: Launch, x: Tensor, weight: Matrix) -> Tensor:
    tile = _tile(x, weight, _SMALL)
    if tile is None or isinstance(weight, Stepped):
        return dense.linear_parts(card, x, weight)
    out = x.new_empty(x.shape[1] // prod(tile), len(x), len(weight), dtype=torch.float32)
    return _product(launch, tile, x, weight, out)


def mix_streams(card: Card, launch: Launch, normed: Tensor, lowered: Tensor, up: Matrix) -> tuple[Tensor, Tensor]:
    (tokens, count, width), rank = normed.shape, up.shape[1]
    if normed.dtype == torch.bfloat16 and count == 4 and rank % 64 == 0 and rank <= _HIGHEST_RANK:
        few = tokens <= FEW and len(lowered) <= _MOST_PARTS and width % (4 * _MIXING_WARPS) == 0
        if few and not isinstance(up, Stepped):
            return _mix_few(launch, normed, lowered, up)
        if tokens > 256 and width % 32 == 0:
            wide = up if isinstance(up, Tensor) else dense.widen(card, up, normed.dtype)
            return _mix_many(card, launch, normed, lowered, wide)
    return streams.mix_streams(card, normed, lowered, up)


def _tile(x: Tensor, weight: Matrix, largest: int) -> tuple[int, int] | None:
    if not 1 < len(x) <= FEW or x.dtype != torch.bfloat16 or prod(weight.shape) > largest:
        return None
    return next((tile for tile in _TILES if x.shape[1] % prod(tile) == 0), None)


def _stored_type(weight: Tensor | Int8) -> str:
    return "u8" if isinstance(weight, Int8) else "bf16"


def _product(launch: Launch, tile: tuple[int, int], x: Tensor, weight: Tensor | Int8, out: Tensor) -> Tensor:
    (warps, span), (rows, columns) = tile, weight.shape
    program = SOURCES.program(
        "few_dense", 32 * warps, N=rows, K=columns, SPAN=span, RESIDENT=1 if rows * columns <= _SMALL else 2,
        Stored=_stored_type(weight), Out="float" if out.dtype == torch.float32 else "bf16",
    )  # fmt: skip
    launch(program, (cdiv(rows, 16), columns // (warps * span)), x, *stored(weight), out, len(x))
    return out


def _mix_few(launch: Launch, normed: Tensor, lowered: Tensor, up: Tensor | Int8) -> tuple[Tensor, Tensor]:
    (tokens, _, width), rank = normed.shape, up.shape[1]
    out, gate = normed.new_empty(tokens, width), lowered.new_empty(tokens, lowered.shape[2] - rank)
    program = SOURCES.program(
        "few_mix", 32 * _MIXING_WARPS, HIDDEN=width, RANK=rank, GATES=gate.shape[1], PARTS=len(lowered),
        TOKENS=power_of_2(tokens), Stored=_stored_type(up),
    )  # fmt: skip
    launch(program, (width // (4 * _MIXING_WARPS),), normed, lowered, *stored(up), out, gate, tokens)
    return out, gate


def _mix_many(card: Card, launch: Launch, normed: Tensor, lowered: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, _, width), rank = normed.shape, up.shape[1]
    hidden, gate = streams.activate(card, normed, lowered, rank, in_fragments=True)
    out, groups = normed.new_empty(tokens, width), width // 32
    # Two blocks share a processor. Each needs several tiles to pay for its weights, so they come in few whole waves.
    turns = min(cdiv(tokens, 64), max(1, (1 if tokens <= 4096 else 4) * 2 * card.processors // groups))
    program = SOURCES.program("many_mix", 128, HIDDEN=width, RANK=rank, RESIDENT=2, SHARED=128 * rank * up.itemsize)
    launch(program, (groups, turns), normed, hidden, up, out, tokens)
    return out, gate
