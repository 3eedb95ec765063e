"""The products of sparse attention and of its indexer."""

import torch
from torch import Tensor

from flashover.kernels.batch import CHUNK, Batch
from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu import attention, indexer
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.int8 import stored
from flashover.kernels.operands import AttentionState
from flashover.kernels.v100.sources import SOURCES, stored_type
from flashover.spec.config import AttentionConfig

_WIDEST = 128  # of an index head, whose two tiles must fit 48 KiB


def attend(
    card: Card,
    launch: Launch,
    queries: Tensor,
    projected: Tensor,
    visible: Tensor,
    state: AttentionState,
    config: AttentionConfig,
    batch: Batch,
) -> Tensor:
    tokens, group = len(queries), config.heads // config.key_heads
    if queries.dtype != torch.float16 or group > 16:
        return attention.attend(card, queries, projected, visible, state, config, batch)
    program = SOURCES.program(
        "attend", 128, WIDTH=config.width, KEY_HEADS=config.key_heads, BLOCK=config.block, BLOCKS=config.blocks,
        Stored=stored_type(state.keys),
    )  # fmt: skip
    # Verifying drafts brings up to a few hundred tokens, which are still too few to fill the card evenly.
    span = 64 if tokens <= 4 else 256 if tokens <= 256 else config.budget + config.block
    with attention.in_pieces(card, projected, config, batch, span) as (out, count, pieces, masses):
        launch(
            program, (tokens, config.key_heads, count), queries, projected, visible, *stored(state.keys),
            *stored(state.values), batch.positions, out, pieces, masses, group, projected.shape[1], span,
        )  # fmt: skip
    return out


def score_blocks(
    launch: Launch, card: Card, queries: Tensor, blocks: Tensor, scores: Tensor, config: AttentionConfig, batch: Batch,
    chunks: range,
) -> None:  # fmt: skip
    if queries.dtype != torch.float16 or config.index_heads > 64 or config.index_width > _WIDEST:
        return indexer.score_blocks(card, queries, blocks, scores, config, batch, chunks)
    size, stride = 1 if batch.decoding else CHUNK, scores.shape[1]
    tiles = cdiv(size, 64 // config.index_heads)
    working = min(len(chunks), len(batch.rows)) if batch.decoding else len(chunks) * tiles
    program = SOURCES.program(
        "score", 128, HEADS=config.index_heads, WIDTH=config.index_width, BLOCK=config.block, BLOCKS=config.blocks,
        PAGE_BLOCKS=batch.page_size // config.block,
    )  # fmt: skip
    launch(
        program, (min(stride // 64, cdiv(4 * card.processors, working)), tiles, len(chunks)), queries, blocks, scores,
        batch.chunks, batch.slots, batch.positions, batch.page_table, batch.page_table.shape[1], chunks.start, stride,
        size,
    )  # fmt: skip
