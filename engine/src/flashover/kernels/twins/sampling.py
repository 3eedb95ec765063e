"""Drawing tokens. The noise is a hash of the seed, the position and the token, so no draw depends on the batch."""

import torch
from torch import Tensor

from flashover.kernels.operands import SamplingState, Sequences

# SplitMix64's constants, as signed integers.
STRIDE, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def sample(
    logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState, drafted: Sequences | None = None
) -> Tensor:
    """Return a token for each row of float32 logits, or -1 where they are not finite, and count it as seen.

    The order is bias, penalties, mask, temperature, top-k, top-p, min-p. Tokens that tie with a filter's last one are
    kept. With `drafted`, a slot's drafts up to the row's position count as generated, and the new token is not counted.
    """
    tokens = torch.full_like(slots, -1)
    for row, slot in enumerate(slots.tolist()):
        if not logits[row].isfinite().all():
            continue
        temperature, top_k, top_p, min_p, presence, frequency, repetition = state.knobs[slot]
        z, seen, earlier = logits[row] + state.bias[slot], state.seen[slot], slots[:0]
        if drafted is not None:
            earlier = drafted.history[slot, drafted.lengths[slot] + 1 : positions[row] + 1]
            seen = seen.index_add(0, earlier, torch.full_like(earlier, 2))
        z = torch.where(seen > 0, torch.where(z > 0, z / repetition, z * repetition), z)
        z = (z - presence * (seen > 1) - frequency * (seen >> 1)).nan_to_num()
        if state.allowed is not None:
            token = torch.arange(len(z), device=z.device)
            z = torch.where(state.allowed[slot, len(earlier)][token >> 5] >> (token & 31) & 1 > 0, z, -torch.inf)
        if temperature > 0:
            z = (z - z.max()) / temperature
            z = torch.where(z >= _cutoff(z, int(top_k), top_p, min_p), z, -torch.inf)
            z = z + _gumbel(state.seeds[slot], positions[row], len(z))
        tokens[row] = z.argmax()
        seen[tokens[row]] += 2
    return tokens


def _cutoff(z: Tensor, top_k: int, top_p: Tensor, min_p: Tensor) -> Tensor:
    ranked = z.sort(descending=True).values
    if 0 < top_k < len(z):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = ranked.exp().cumsum(0)
        ranked = ranked[: int((mass < top_p * mass[-1]).sum()) + 1]
    return torch.maximum(ranked[-1], min_p.log())


def _gumbel(seed: Tensor, position: Tensor, count: int) -> Tensor:
    key = _scramble(_scramble(seed) + position.long() * STRIDE)
    bits = _scramble(key + torch.arange(count, device=seed.device) * STRIDE)
    # The largest noise comes from the smallest fractions, where float32 is finest, so rare tokens keep their share.
    fraction = ((_shift(bits, 1).float() + 0.5) * 2.0**-63).clamp(max=1 - 2.0**-24)
    return -(-torch.log1p(-fraction)).log()


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * FIRST_MIX
    x = (x ^ _shift(x, 27)) * SECOND_MIX
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)
