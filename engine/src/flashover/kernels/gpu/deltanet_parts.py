"""The steps of gated DeltaNet that decoding, prefill and the trial of drafts share."""

import triton
import triton.language as tl
from triton.language import constexpr

from flashover.kernels.gpu.common import Ptr, Val, earlier, inverse_rms, silu
from flashover.spec.config import DeltaNetConfig


@triton.constexpr_function
def token_stride(config: DeltaNetConfig) -> int:
    return config.channels + config.values + 2 * config.value_heads


@triton.jit
def convolved(
    own: Ptr, ring: Ptr, taps: Ptr, channels: Val, position: Val, before: Val, mask: Val, C: constexpr,
    LENGTH: constexpr,
) -> Val:  # fmt: skip
    total = tl.load(own + channels, mask, 0.0).to(tl.float32) * tl.load(taps + (C.taps - 1) * C.channels + channels)
    for back in tl.static_range(1, constexpr(C.taps)):
        x = earlier(own + channels, token_stride(C), ring + channels, position, before, back, mask, LENGTH, C.channels)
        total += x * tl.load(taps + (C.taps - 1 - back) * C.channels + channels)
    return silu(total)


@triton.jit
def from_ring(ring: Ptr, taps: Ptr, channels: Val, position: Val, C: constexpr, LENGTH: constexpr) -> tuple[Val, Val]:
    """Return the earlier tokens' share of the convolution, and the tap for the token itself."""
    back = 1 + tl.arange(0, triton.next_power_of_2(C.taps))[:, None]
    real, columns = (back < C.taps) & (back <= position), channels[None, :]
    x = tl.load(ring + (position - back & LENGTH - 1) * C.channels + columns, real, 0.0).to(tl.float32)
    total = tl.sum(x * tl.load(taps + (C.taps - 1 - back) * C.channels + columns, back < C.taps, 0.0), 0)
    return total, tl.load(taps + (C.taps - 1) * C.channels + channels)


@triton.jit
def unit(x: Val) -> Val:
    return x * inverse_rms(x, 1, 1e-6)


@triton.jit
def gates(own: Ptr, rate: Val, bias: Val, head: Val, mask: Val, C: constexpr) -> tuple[Val, Val]:
    """Return beta and the log of the decay. Both are 0 where masked, which leaves the state as it is."""
    logits = own + C.channels + C.values + head
    beta = tl.sigmoid(tl.load(logits, mask, 0.0).to(tl.float32))
    a = tl.load(logits + C.value_heads, mask, 0.0).to(tl.float32) + bias
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(mask, beta, 0.0), tl.where(mask, -rate * softplus, 0.0)


@triton.jit
def gated_norm(o: Val, z: Val, norm: Val, C: constexpr, EPSILON: constexpr) -> Val:
    z = z.to(tl.float32)
    return o * inverse_rms(o, C.value_width, EPSILON) * norm * (tl.sigmoid(z) if C.gate == "sigmoid" else silu(z))


@triton.jit
def head_state(memory: Ptr, slot: Val, head: Val, key: Val, value: Val, C: constexpr) -> Ptr:
    return memory + (((slot * C.value_heads + head) * C.key_width + key[:, None]) * C.value_width + value[None, :])


@triton.jit
def head_channels(head: Val, key: Val, value: Val, C: constexpr) -> tuple[Val, Val]:
    """Return the channels of a value head's queries and of its values. Its keys lie `C.keys` after the queries."""
    group: constexpr = C.value_heads // C.key_heads
    return head // group * C.key_width + key, 2 * C.keys + head * C.value_width + value


@triton.jit
def to_ring(
    ring: Ptr, position: Val, head: Val, queries: Val, values: Val, q: Val, k: Val, v: Val, C: constexpr,
    LENGTH: constexpr,
) -> None:  # fmt: skip
    """Keep a token's inputs to the convolution. Of the heads that share a query and a key, the first writes them."""
    group: constexpr = C.value_heads // C.key_heads
    newest = ring + (position & LENGTH - 1) * C.channels
    tl.store(newest + values, v)
    tl.store(newest + queries, q, head % group == 0)
    tl.store(newest + C.keys + queries, k, head % group == 0)
