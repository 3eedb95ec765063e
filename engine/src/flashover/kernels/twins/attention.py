"""Sparse attention: filling the pages, choosing blocks, and attending to them.

`projected` holds each token's (query, gate) for every head, then its keys, values, index queries and index key.
"""

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import AttentionState, AttentionWeights
from flashover.kernels.twins.common import each_row, earlier, normalise, remember
from flashover.spec.config import AttentionConfig

_QUERIES_AT_ONCE = 64  # bounds the memory of the gathered keys


def store_keys(
    projected: Tensor, weights: AttentionWeights, state: AttentionState, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Store the keys, the values and each finished block's index key. Return the queries and the index queries."""
    config, dtype = weights.config, projected.dtype
    queries, keys, values, index_queries, index_key = _split(projected, config)

    def turned(x: Tensor, norm: Tensor, whose: int = 0) -> Tensor:
        return _rotate(normalise(x, norm, weights.epsilon), batch.rotation[:, whose]).to(dtype)

    places = _places(batch, batch.slots, batch.positions)
    state.keys[places] = turned(keys, weights.key_norm)
    state.values[places] = values

    mean = torch.stack([earlier(index_key, state.ring, batch, back) for back in range(config.block)]).mean(0)
    closes = (batch.positions + 1) % config.block == 0
    state.blocks[places[closes] // config.block] = turned(mean[:, None], weights.index_key_norm, 1)[closes, 0]
    remember(index_key, state.ring, batch)
    return turned(queries[..., : config.width], weights.query_norm), turned(index_queries, weights.index_query_norm)


def choose_blocks(index_queries: Tensor, state: AttentionState, config: AttentionConfig, batch: Batch) -> Tensor:
    """Return where the blocks that each query sees are stored, int32 [tokens, blocks + 1].

    The chosen complete blocks come first, oldest first, then the open block if it has a token. Later entries mean
    nothing. Equal scores go to the lower block.
    """
    device = index_queries.device
    visible = torch.zeros(len(index_queries), config.blocks + 1, dtype=torch.int32, device=device)
    for tokens, slot, _ in each_row(batch):
        complete = ((batch.positions[tokens, None] + 1) // config.block).long()
        blocks = torch.arange(int(batch.positions[tokens][-1]) // config.block + 1, device=device)
        places = (_places(batch, slot, blocks * config.block) // config.block).int()
        keys = state.blocks[places].float()
        scores = torch.zeros(len(complete), len(blocks), device=device)
        for head in index_queries[tokens].unbind(1):
            scores += (head.float() @ keys.T).relu()
        ranked = scores.masked_fill(blocks >= complete, -1).sort(descending=True, stable=True).indices
        chosen = ranked[:, : config.blocks].sort().values
        visible[tokens, : chosen.shape[1]] = places[chosen]
        visible[tokens].scatter_(1, complete.clamp(max=config.blocks), places[complete.clamp(max=len(blocks) - 1)])
    return visible


def attend(
    queries: Tensor, projected: Tensor, visible: Tensor, state: AttentionState, config: AttentionConfig, batch: Batch
) -> Tensor:
    """Return the gated attention output, [tokens, heads * width]."""
    complete, tail = (batch.positions + 1) // config.block, (batch.positions + 1) % config.block
    counts = complete.clamp(max=config.blocks) * config.block + tail
    entries = torch.arange(int(counts.max()), device=queries.device)
    outputs = []
    for q, blocks, count in zip(*(x.split(_QUERIES_AT_ONCE) for x in (queries, visible, counts)), strict=True):
        seen = entries < count[:, None]
        places = blocks[:, entries // config.block] * config.block + entries % config.block
        places = torch.where(seen, places, places[:, :1])  # never a stale key, which may not be finite
        q = q.float().unflatten(1, (config.key_heads, -1))
        scores = torch.einsum("tkgd,tnkd->tkgn", q, state.keys[places].float()) * config.width**-0.5
        attention = scores.masked_fill(~seen[:, None, None], -torch.inf).softmax(-1)
        outputs.append(torch.einsum("tkgn,tnkd->tkgd", attention, state.values[places].float()).flatten(1))
    gate = _split(projected, config)[0][..., config.width :].flatten(1)
    return (torch.cat(outputs) * torch.sigmoid(gate.float())).to(queries.dtype)


def _split(projected: Tensor, config: AttentionConfig) -> tuple[Tensor, ...]:
    shapes = [(config.heads, 2 * config.width), *[(config.key_heads, config.width)] * 2]
    shapes.append((config.index_heads, config.index_width))
    *heads, index_key = projected.split([count * width for count, width in shapes] + [config.index_width], -1)
    return *(x.unflatten(-1, shape) for x, shape in zip(heads, shapes, strict=True)), index_key


def _places(batch: Batch, slots: Tensor | int, positions: Tensor) -> Tensor:
    return batch.page_table[slots, positions // batch.page_size] * batch.page_size + positions % batch.page_size


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, 0, None], rotation[:, 1, None]
    pairs = cos.shape[-1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)
