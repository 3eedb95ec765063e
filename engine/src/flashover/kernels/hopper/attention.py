"""Attention for the parties of a prompt."""

import torch
from torch import Tensor

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu import attention
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.neighbours import PARTY, Lists
from flashover.kernels.hopper.sources import whole_processor
from flashover.kernels.operands import AttentionState
from flashover.spec.config import AttentionConfig


def attend_together(
    launch: Launch, card: Card, queries: Tensor, projected: Tensor, lists: Lists, state: AttentionState,
    config: AttentionConfig, batch: Batch, out: Tensor,
) -> None:  # fmt: skip
    keys, values, group = state.keys, state.values, config.heads // config.key_heads
    suits = queries.dtype == torch.bfloat16 and config.width == 256 and group % 4 == 0
    if not (suits and isinstance(keys, Tensor) and isinstance(values, Tensor)):
        return attention.attend_together(card, queries, projected, lists, state, config, batch, out)
    program = whole_processor(
        "many_attend", HEADS=config.heads, KEY_HEADS=config.key_heads, STRIDE=projected.shape[1], PARTY=PARTY.value,
        PARTIES=CHUNK // PARTY.value,
    )  # fmt: skip
    grid = group // 4, config.key_heads, len(lists.places)
    launch(program, grid, queries, projected, keys, values, batch.chunks, *lists, out, lists.places.shape[1])
