"""DeltaNet over a token and its drafts, with the update of the state put off until some are accepted.

`corrections`, float32 [slots, tokens, value heads, width], holds each token's key, the correction that it writes and
its decay. That is a hundredth of the size of a state for each draft.
"""

from dataclasses import replace

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.operands import DeltaNetState, DeltaNetWeights, RoundUpdates
from flashover.kernels.twins.deltanet import recur


def try_deltanet(
    projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor, batch: Batch
) -> Tensor:
    """Return what `deltanet` would, but leave the memory as it is and record what each token would do to it."""
    out, written = recur(projected, weights, replace(state, memory=state.memory.clone()), batch)
    corrections[batch.slots, batch.before, :, : written.shape[-1]] = written
    return out


def keep_deltanet(updates: RoundUpdates, slots: Tensor, counts: Tensor) -> None:
    """Apply the first `counts` of each slot's recorded updates. A sequence's first token is never one of them."""
    for memory, corrections in zip(updates.memories, updates.corrections, strict=True):
        widths = [*memory.shape[2:], 1]
        for slot, count in zip(slots.tolist(), counts.tolist(), strict=True):
            for written in corrections[slot, :count]:
                key, correction, decay = torch.split(written[:, : sum(widths)], widths, -1)
                memory[slot] *= decay[:, :, None]
                memory[slot] += key[:, :, None] * correction[:, None]
