"""The steps of gated DeltaNet that decoding, prefill and the trial of drafts share."""

import triton
import triton.language as tl
from triton.language import constexpr

from flashover.kernels.gpu.common import Ptr, Val, dot, earlier, inverse_rms, sigmoid, silu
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
def convolved_in_row(own: Ptr, taps: Ptr, channels: Val, mask: Val, C: constexpr) -> Val:
    """For tokens whose inputs all lie in their row. These are loaded first, since each tap passes a barrier."""
    inputs, weights = (), ()
    for back in tl.static_range(constexpr(C.taps)):
        inputs += (tl.load(own - back * token_stride(C) + channels, mask, 0.0),)  # type: ignore[assignment]
        weights += (tl.load(taps + (C.taps - 1 - back) * C.channels + channels),)  # type: ignore[assignment]
    total = 0.0
    for back in tl.static_range(constexpr(C.taps)):
        total += inputs[back].to(tl.float32) * weights[back]  # type: ignore[misc]
    return silu(total)


@triton.jit
def from_ring(ring: Ptr, taps: Ptr, channels: Val, start: Val, before: Val, C: constexpr, LENGTH: constexpr) -> Val:
    """The share of a token's convolution that comes from before its row's `start`, and so can be read early."""
    total = 0.0
    for back in tl.static_range(1, constexpr(C.taps)):
        position = start + before - back
        x = tl.load(ring + (position & LENGTH - 1) * C.channels + channels, (back > before) & (position >= 0), 0.0)
        total += x.to(tl.float32) * tl.load(taps + (C.taps - 1 - back) * C.channels + channels)
    return total


@triton.jit
def from_row(own: Ptr, taps: Ptr, channels: Val, before: Val, mask: Val, C: constexpr) -> Val:
    """The rest, from the token itself and the `before` others of its row."""
    total = 0.0
    for back in tl.static_range(constexpr(C.taps)):
        x = tl.load(own - back * token_stride(C) + channels, mask & (back <= before), 0.0)
        total += x.to(tl.float32) * tl.load(taps + (C.taps - 1 - back) * C.channels + channels)
    return total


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
    return o * inverse_rms(o, C.value_width, EPSILON) * norm * (sigmoid(z) if C.gate == "sigmoid" else silu(z))


@triton.jit
def head_state(memory: Ptr, slot: Val, head: Val, key: Val, value: Val, C: constexpr) -> Ptr:
    return memory + (((slot * C.value_heads + head) * C.key_width + key[:, None]) * C.value_width + value[None, :])


@triton.jit
def invert(CARD: constexpr, lower: Val, SIZE: constexpr) -> Val:
    """Return the inverse of the identity plus a strictly lower triangle, of which the first SIZE rows matter.

    It doubles the size of the inverted diagonal blocks. Unlike a power series, that stays well scaled when keys repeat.
    """
    row, column = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower.to(tl.float32), 0.0))
    for level in range(1, SIZE.bit_length() - 1):
        corner, known = tl.where((row ^ column) >> level == 1, lower, 0.0).to(lower.dtype), inverse.to(lower.dtype)
        inverse -= dot(CARD, dot(CARD, known, corner).to(lower.dtype), known)
    return inverse
