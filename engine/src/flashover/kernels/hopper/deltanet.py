"""DeltaNet for a token and its drafts, and for the chunks of a prompt."""

import torch
from torch import Tensor

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu import deltanet, drafts
from flashover.kernels.gpu.card import Card
from flashover.kernels.hopper.sources import ALL_SHARED, FEW, SOURCES
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights


def try_deltanet(
    card: Card, launch: Launch, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor,
    batch: Batch,
) -> Tensor:  # fmt: skip
    config, rows = weights.config, len(batch.rows)
    aligned = projected.shape[1] % 4 == 0  # a thread loads four of a token's projections at once
    if not (_suits(projected, weights) and aligned and len(projected) <= FEW * rows):
        return drafts.try_deltanet(card, projected, weights, state, corrections, batch)
    out = projected.new_empty(len(projected), config.values)
    program = SOURCES.program(
        "few_deltanet", 32 * FEW, HEADS=config.value_heads, KEY_HEADS=config.key_heads, TAPS=config.taps,
        SILU=config.gate == "silu", EPSILON=float(weights.epsilon), LENGTH=state.ring.shape[1],
        COUNT=len(projected) // rows, MOST=corrections.shape[1], CORRECTION=corrections.shape[3],
    )  # fmt: skip
    launch(
        program, (config.value_heads, rows), projected, state.ring, state.memory, corrections, weights.taps,
        weights.rate, weights.bias, weights.norm, out, batch.slots, batch.positions,
    )  # fmt: skip
    return out


def through_chunks(
    launch: Launch, card: Card, projected: Tensor, mixed: Tensor, weights: DeltaNetWeights, state: DeltaNetState,
    batch: Batch, out: Tensor,
) -> None:  # fmt: skip
    if not _suits(projected, weights):
        return deltanet.through_chunks(card, projected, mixed, weights, state, batch, out)
    config, squares = weights.config, deltanet.within_chunks(card, projected, mixed, weights, batch)
    program = SOURCES.program(
        "many_deltanet", 2 * 128, SHARED=ALL_SHARED, CHUNK=CHUNK, HEADS=config.value_heads, KEY_HEADS=config.key_heads
    )
    grid = config.value_width // 64, config.value_heads, len(batch.rows)
    launch(program, grid, mixed, *squares, state.memory, out, batch.rows, batch.slots, batch.positions)


def _suits(projected: Tensor, weights: DeltaNetWeights) -> bool:
    return projected.dtype == torch.bfloat16 and weights.config.key_width == weights.config.value_width == 128
