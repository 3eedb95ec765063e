import pytest
import torch

from flashover.kernels.operands import DeltaNetState, DeltaNetWeights, RoundUpdates
from flashover.plan.sizes import correction_width, ring_length
from flashover.plan.types import Capacity
from flashover.runner.slots import Slots
from flashover.wire.steps import Row
from tests.kernels.cases import CONFIG, DEVICE, TWINS, assert_close, clone, randn

pytestmark = pytest.mark.slow

C = CONFIG.deltanet
STARTS = {2: 1, 0: 77, 1: 6}  # by slot
FAULTS = {
    "query": (0, torch.inf),
    "key": (C.keys, -torch.inf),
    "value": (2 * C.keys, torch.inf),
    "beta": (-C.value_heads - 1, torch.nan),
    "decay": (-1, torch.nan),
}


def batch_of(counts, chunk):
    slots = Slots(CONFIG, Capacity(4, 1, 64, 128, 0), DEVICE, TWINS)
    for slot, start in STARTS.items():
        slots.lengths[slot] = start
    return slots.batch(slots.layout([Row(slot, count) for slot, count in zip(STARTS, counts, strict=True)], chunk), 128)


def operands(width, dtype):
    rate = torch.logspace(-3, 1, C.value_heads, device=DEVICE)
    weights = DeltaNetWeights(
        C, 1e-6, randn(C.taps, C.channels, scale=0.5), rate, randn(C.value_heads), 1 + randn(C.value_width, scale=0.3)
    )
    state = DeltaNetState(
        randn(3, ring_length(C.taps - 1, 12), C.channels, dtype=dtype),
        randn(3, C.value_heads, C.key_width, C.value_width, scale=0.1),
    )
    return randn(3 * width, C.channels + C.values + 2 * C.value_heads, dtype=dtype), weights, state


@pytest.mark.parametrize("kept", [[1, 2, 2], [5, 1, 3], [8, 7, 1], [9, 13, 12]])
def test_trying_and_keeping_is_running_the_kept_tokens_alone(kernels, dtype, kept):
    width = max(kept)
    projected, weights, state = operands(width, dtype)
    batch, counts = batch_of([width] * 3, 1), torch.tensor(kept, dtype=torch.int32, device=DEVICE)
    whole, plain = clone(state), clone(state)
    expected = TWINS.deltanet(projected, weights, whole, batch)
    TWINS.deltanet(projected[batch.before < counts.repeat_interleave(width)], weights, plain, batch_of(kept, 64))

    for each in (kernels, TWINS):
        ours, corrections = clone(state), randn(3, 13, C.value_heads, correction_width(C)) * torch.nan
        assert_close(each.try_deltanet(projected, weights, ours, corrections, batch), expected, dtype)
        assert torch.equal(ours.memory, state.memory)
        assert torch.equal(ours.ring, whole.ring)
        each.keep_deltanet(RoundUpdates.of([ours.memory], [corrections]), batch.slots[::width].contiguous(), counts)
        assert_close(ours.memory, plain.memory, dtype)


def test_one_call_keeps_the_tokens_of_every_layer(kernels):
    slots, counts = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([2, 0], [3, 1]))
    memories = [randn(3, C.value_heads, C.key_width, C.value_width) for _ in range(3)]
    corrections = [randn(3, 4, C.value_heads, correction_width(C)) for _ in memories]
    ours = [memory.clone() for memory in memories]
    kernels.keep_deltanet(RoundUpdates.of(ours, corrections), slots, counts)
    for found, memory, own in zip(ours, memories, corrections, strict=True):
        TWINS.keep_deltanet(RoundUpdates.of([memory], [own]), slots, counts)
        assert_close(found, memory, torch.float32)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_draft_that_is_not_finite_fails_and_spares_the_tokens_before_it(either_set, dtype, fault):
    column, value = FAULTS[fault]
    projected, weights, state = operands(5, dtype)
    batch, counts = batch_of([5] * 3, 1), torch.tensor([1, 3, 4], dtype=torch.int32, device=DEVICE)
    place, slots = batch.before - counts.repeat_interleave(5), batch.slots[::5].contiguous()
    spoiled, results = projected.clone(), []
    spoiled[place == 0, column] = value
    for each, inputs in (TWINS, projected), (either_set, spoiled):
        ours, corrections = clone(state), randn(3, 5, C.value_heads, correction_width(C))
        results.append((each.try_deltanet(inputs, weights, ours, corrections, batch), ours.memory))
        each.keep_deltanet(RoundUpdates.of([ours.memory], [corrections]), slots, counts)
    (expected, expected_memory), (found, memory) = results
    assert_close(found[place < 0], expected[place < 0], dtype)
    assert_close(memory, expected_memory, dtype)
    assert not found[place == 0].isfinite().all(1).any()
