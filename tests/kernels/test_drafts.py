import pytest
import torch

from flashover.kernels.operands import DeltaNetState, DeltaNetWeights
from flashover.plan.layout import Capacity
from flashover.plan.sizes import correction_width, ring_length
from flashover.runner.slots import Slots
from flashover.wire.steps import Row
from tests.kernels.cases import CONFIG, DEVICE, TWINS, assert_close, clone, randn

C = CONFIG.deltanet
STARTS = {2: 1, 0: 77, 1: 6}  # by slot


def batch_of(counts, chunk):
    slots = Slots(CONFIG, Capacity(4, 1, 64, 128, 0), DEVICE)
    for slot, start in STARTS.items():
        slots.lengths[slot] = start
    return slots.batch(slots.layout([Row(slot, count) for slot, count in zip(STARTS, counts, strict=True)], chunk), 128)


@pytest.mark.parametrize("kept", [[1, 2, 2], [5, 1, 3]])
def test_trying_and_keeping_is_running_the_kept_tokens_alone(kernels, dtype, kept):
    width, rate = max(kept), torch.logspace(-3, 1, C.value_heads, device=DEVICE)
    weights = DeltaNetWeights(
        C, 1e-6, randn(C.taps, C.channels, scale=0.5), rate, randn(C.value_heads), 1 + randn(C.value_width, scale=0.3)
    )
    state = DeltaNetState(
        randn(3, ring_length(C.taps - 1, 4), C.channels, dtype=dtype),
        randn(3, C.value_heads, C.key_width, C.value_width, scale=0.1),
    )
    projected = randn(3 * width, C.channels + C.values + 2 * C.value_heads, dtype=dtype)
    batch, counts = batch_of([width] * 3, 1), torch.tensor(kept, dtype=torch.int32, device=DEVICE)
    whole, plain = clone(state), clone(state)
    expected = TWINS.deltanet(projected, weights, whole, batch)
    TWINS.deltanet(projected[batch.before < counts.repeat_interleave(width)], weights, plain, batch_of(kept, 64))

    for each in (kernels, TWINS):
        ours, corrections = clone(state), randn(3, 5, C.value_heads, correction_width(C)) * torch.nan
        assert_close(each.try_deltanet(projected, weights, ours, corrections, batch), expected, dtype)
        assert torch.equal(ours.memory, state.memory)
        assert torch.equal(ours.ring, whole.ring)
        each.keep_deltanet(ours.memory, corrections, batch.slots[::width].contiguous(), counts)
        assert_close(ours.memory, plain.memory, dtype)
