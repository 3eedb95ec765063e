"""Gated DeltaNet, a token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from flashover.kernels.batch import Batch
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights
from flashover.kernels.twins.common import convolve, each_row, normalise


def deltanet(projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch) -> Tensor:
    """Advance the state and return the normed, gated output, [tokens, values].

    `projected` holds each token's queries, keys, values, output gate, beta logits and decay logits, in that order.
    """
    return recur(projected, weights, state, batch)[0]


def recur(projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return also each token's key, correction and decay, side by side for each head."""
    config, heads = weights.config, weights.config.value_heads
    mixed, z, b, a = projected.split([config.channels, config.values, heads, heads], -1)
    q, k, v = convolve(mixed, state.ring, weights.taps, 1, batch).split([config.keys, config.keys, config.values], -1)
    q, k = (
        _unit(x.unflatten(-1, (config.key_heads, -1))).repeat_interleave(heads // config.key_heads, 1) for x in (q, k)
    )
    q, k, v = (x.to(projected.dtype).float() for x in (q, k, v.unflatten(-1, (heads, -1))))
    beta = torch.sigmoid(b.float())
    decay = torch.exp(-weights.rate * softplus(a.float() + weights.bias))

    out, correction = torch.empty_like(v), torch.empty_like(v)
    for tokens, slot, start in each_row(batch):
        memory = state.memory[slot] if start else state.memory[slot].zero_()
        for t in range(tokens.start, tokens.stop):
            memory *= decay[t, :, None, None]
            correction[t] = beta[t, :, None] * (v[t] - (k[t, :, None] @ memory)[:, 0])
            memory += k[t, :, :, None] * correction[t, :, None]
            out[t] = (q[t, :, None] @ memory)[:, 0]

    gate = torch.sigmoid(z.float()) if config.gate == "sigmoid" else silu(z.float())
    out = normalise(out * config.key_width**-0.5, weights.norm, weights.epsilon)
    return (out.flatten(1) * gate).to(projected.dtype), torch.cat((k, correction, decay[..., None]), -1)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
