"""Dense products and hyper-connections. One token goes to Triton, which only streams weights, and many to cuBLAS."""

import torch
from torch import Tensor

from flashover.kernels.cuda.program import Constant, Launch
from flashover.kernels.gpu import dense, streams
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.matrices import tensors_of
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.int8 import Matrix
from flashover.kernels.v100.sources import SOURCES

_MOST_TOKENS, _DEPTH = 64, 128
# The number of parts is a constant of the kernels that add them, so it follows the V100 and not the card at hand.
_PROCESSORS, _MOST_PARTS = 80, 16


def linear(card: Card, launch: Launch, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
    if not _suits(x, weight):
        return dense.linear(card, x, weight, out)
    out = x.new_empty(len(x), len(weight)) if out is None else out
    _product(launch, x, weight, out, 1)
    return out


def linear_parts(card: Card, launch: Launch, x: Tensor, weight: Matrix) -> Tensor:
    if not _suits(x, weight):
        return dense.linear_parts(card, x, weight)
    steps, most = cdiv(x.shape[1], _DEPTH), min(_MOST_PARTS, cdiv(2 * _PROCESSORS, cdiv(len(weight), 64)))
    out = x.new_empty(cdiv(steps, cdiv(steps, most)), len(x), len(weight), dtype=torch.float32)
    _product(launch, x, weight, out, len(out))
    return out


def mix_streams(card: Card, launch: Launch, normed: Tensor, lowered: Tensor, up: Matrix) -> tuple[Tensor, Tensor]:
    (tokens, count, width), rank = normed.shape, up.shape[1]
    if normed.dtype != torch.float16 or rank % 8 or count > 8:
        return streams.mix_streams(card, normed, lowered, up)
    hidden, gate = streams.activate(card, normed, lowered, rank)
    out, columns = normed.new_empty(tokens, width), 16 if tokens <= 128 else 32
    own = tensors_of(up)[:3]
    tile = _token_tile(tokens) | {"ROWS": count * columns, "DEPTH": 64}
    program = SOURCES.program("mix", 32 * count, **tile, STREAMS=count, HIDDEN=width, RANK=rank, **_types(*own))
    launch(program, (cdiv(width, columns), cdiv(tokens, tile["TOKENS"])), normed, hidden, *own, out, tokens)
    return out, gate


def _suits(x: Tensor, weight: Matrix) -> bool:
    return 1 < len(x) <= _MOST_TOKENS and x.dtype == torch.float16 and weight.shape[1] % 8 == 0


def _token_tile(tokens: int) -> dict[str, int]:
    """Fewer tokens leave the registers to more tiles in flight."""
    size, ahead = (16, 3) if tokens <= 16 else (32, 2) if tokens <= 32 else (_MOST_TOKENS, 1)
    return {"TOKENS": size, "AHEAD": ahead}


def _types(values: Tensor, scales: Tensor | None, steps: Tensor | None) -> dict[str, Constant]:
    """What matrix.cuh takes."""
    step = "void" if steps is None else {2: "half", 4: "float", 8: "i64"}[steps.itemsize]
    return {"Stored": "u8" if values.itemsize == 1 else "half", "Step": step, "E4M3": values.dtype == torch.int8}


def _product(launch: Launch, x: Tensor, weight: Matrix, out: Tensor, parts: int) -> None:
    values, scales, steps, plain, order = tensors_of(weight)
    _product_of_rows(launch, x, (values, scales, steps), order, out, parts)
    if plain is not None and order is not None:
        _product_of_rows(launch, x, (plain, None, None), order[len(values) :], out, parts)


def _product_of_rows(
    launch: Launch, x: Tensor, own: tuple[Tensor, Tensor | None, Tensor | None], order: Tensor | None, out: Tensor,
    parts: int,
) -> None:  # fmt: skip
    rows, columns = own[0].shape
    enough = 3 * _PROCESSORS if len(x) <= 32 else _PROCESSORS * 3 // 4  # blocks, each of which reads all the tokens
    tall = 64 if cdiv(rows, 64) * parts >= enough else 32
    program = SOURCES.program(
        "dense", 2 * tall, **_token_tile(len(x)), ROWS=tall, DEPTH=_DEPTH,
        Out="half" if out.dtype == torch.float16 else "float", **_types(*own),
    )  # fmt: skip
    span = cdiv(columns, _DEPTH * parts) * _DEPTH
    launch(program, (cdiv(rows, tall), parts), x, *own, order, out, len(x), rows, out.shape[-1], columns, span)
