"""Gated DeltaNet: one kernel for decoding and for trying drafts, and two between Triton's for the chunked form."""

from functools import partial

import torch
from torch import Tensor

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu import deltanet as portable
from flashover.kernels.gpu import drafts
from flashover.kernels.gpu.card import Card
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights
from flashover.kernels.v100.sources import SOURCES

_WIDEST = 128  # of a head, whose state must fit the registers


def deltanet(
    card: Card, launch: Launch, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch
) -> Tensor:
    if not _suits(projected, weights):
        return portable.deltanet(card, projected, weights, state, batch)
    if batch.decoding:
        return _step(launch, projected, weights, state, None, batch)
    return portable.deltanet(card, projected, weights, state, batch, partial(_through_chunks, launch))


def try_deltanet(
    card: Card, launch: Launch, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor,
    batch: Batch,
) -> Tensor:  # fmt: skip
    if not _suits(projected, weights):
        return drafts.try_deltanet(card, projected, weights, state, corrections, batch)
    return _step(launch, projected, weights, state, corrections, batch)


def _suits(projected: Tensor, weights: DeltaNetWeights) -> bool:
    return projected.dtype == torch.float16 and max(weights.config.key_width, weights.config.value_width) <= _WIDEST


def _step(
    launch: Launch, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor | None,
    batch: Batch,
) -> Tensor:  # fmt: skip
    config, rows = weights.config, len(batch.rows)
    out = projected.new_empty(len(projected), config.values)
    most, width = (1, 0) if corrections is None else corrections.shape[1::2]
    # With two blocks to a processor, one's state moves while the other computes. Drafts need twice the registers.
    threads = 512 if corrections is None else 256
    program = SOURCES.program(
        "step", min(threads, config.key_width * config.value_width // 4), KEY_WIDTH=config.key_width,
        VALUE_WIDTH=config.value_width, TAPS=config.taps, SILU=config.gate == "silu", EPSILON=float(weights.epsilon),
        COUNT=len(projected) // rows, MOST=most, TRYING=corrections is not None, RESIDENT=2,
    )  # fmt: skip
    launch(
        program, (config.value_heads, rows), projected, state.ring, state.memory, corrections, weights.taps,
        weights.rate, weights.bias, weights.norm, out, batch.slots, batch.positions, config.key_heads,
        state.ring.shape[1], width,
    )  # fmt: skip
    return out


def _through_chunks(
    launch: Launch, card: Card, projected: Tensor, mixed: Tensor, weights: DeltaNetWeights, state: DeltaNetState,
    batch: Batch, out: Tensor,
) -> None:  # fmt: skip
    config, tokens = weights.config, len(mixed)
    heads, values = config.value_heads, min(32, config.value_width)
    readers, writers = mixed.new_empty(tokens, heads, CHUNK), mixed.new_empty(tokens, heads, config.key_width)
    decays = mixed.new_empty(tokens, heads, dtype=torch.float32)
    sizes = {"CHUNK": CHUNK, "KEY_WIDTH": config.key_width, "VALUE_WIDTH": config.value_width}
    launch(
        SOURCES.program("within_chunks", max(128, CHUNK + config.key_width), **sizes), (heads, len(batch.chunks)),
        projected, mixed, weights.rate, weights.bias, batch.chunks, readers, writers, decays, config.key_heads,
    )  # fmt: skip
    launch(
        SOURCES.program("across_chunks", 8 * values, **sizes, VALUES=values),
        (config.value_width // values, heads, len(batch.rows)), mixed, readers, writers, decays, state.memory, out,
        batch.rows, batch.slots, batch.positions, config.key_heads,
    )  # fmt: skip
