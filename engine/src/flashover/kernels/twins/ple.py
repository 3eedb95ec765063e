"""Rows from tables, and what PLE does with them."""

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import NgramHash, PleWeights
from flashover.kernels.twins.common import convolve, normalise
from flashover.offload.table import HostTable
from flashover.weights.packed import table_values


def embed(table: HostTable, streams: int, batch: Batch) -> Tensor:
    """Return each token's embedding in every stream, float32 [tokens, streams, hidden]."""
    return _read(table, batch.history[batch.slots, batch.positions])[:, None].repeat(1, streams, 1)


def request_rows(table: HostTable, hashing: NgramHash, batch: Batch) -> None:
    """Ask the worker, if the table has file rows, for those that `gather_ngrams` will need for the same batch."""
    if table.mailbox is not None:
        table.mailbox.ask(row_ids(hashing, batch))


def gather_ngrams(table: HostTable, hashing: NgramHash, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Return the rows of each token's n-grams, joined: [tokens, heads * row width]."""
    return _read(table, row_ids(hashing, batch)).flatten(1).to(dtype)


def row_ids(hashing: NgramHash, batch: Batch) -> Tensor:
    """Return int64 [tokens, heads]."""
    mixed = batch.history[batch.slots, batch.positions].long() * hashing.multipliers[0]
    ended = torch.zeros_like(mixed, dtype=torch.bool)
    hashes = []
    for back, multiplier in enumerate(hashing.multipliers[1:], 1):
        token = batch.history[batch.slots, (batch.positions - back).clamp(min=0)].long()
        ended |= (batch.positions < back) | (token == hashing.boundary)
        mixed = mixed ^ token.masked_fill(ended, hashing.boundary) * multiplier
        hashes.append(mixed)
    each_head = torch.stack(hashes, 1).repeat_interleave(len(hashing.sizes) // len(hashes), 1)
    return each_head % hashing.sizes + hashing.offsets


def add_ngrams(streams: Tensor, projected: Tensor, weights: PleWeights, ring: Tensor, batch: Batch) -> None:
    """Add PLE's output to the streams. `projected` holds a key for each stream, then the value."""
    hidden, epsilon = streams.shape[2], weights.epsilon
    keys, value = projected[:, :-hidden].unflatten(1, (-1, hidden)), projected[:, None, -hidden:]
    match = normalise(keys, weights.key_norm, epsilon) * normalise(streams, weights.query_norm, epsilon)
    match = match.sum(-1, keepdim=True) * hidden**-0.5
    gated = torch.sigmoid(match.sign() * match.abs().clamp(min=1e-6).sqrt()) * value
    normed = normalise(gated, weights.conv_norm, epsilon).flatten(1).to(ring.dtype)
    streams += gated + convolve(normed, ring, weights.taps, weights.dilation, batch).view_as(streams)


def _read(table: HostTable, ids: Tensor) -> Tensor:
    wanted, (first_pinned, first_in_file) = ids.flatten().cpu(), table.tiers[:2].tolist()
    on_device, in_file = wanted < first_pinned, wanted >= first_in_file
    pinned = ~(on_device | in_file)
    rows = torch.empty(len(wanted), table.shape.row_bytes, dtype=torch.uint8)
    rows[on_device] = table.device_rows[wanted[on_device]].cpu()
    rows[pinned] = table.rows[wanted[pinned] - first_pinned]
    if table.mailbox is not None:
        rows[in_file] = table.mailbox.collect()[: len(wanted)][in_file]
    return table_values(rows, table.shape).view(*ids.shape, -1).to(ids.device) * table.scale
