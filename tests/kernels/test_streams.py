from dataclasses import replace
from functools import partial

import pytest
import torch

from flashover.kernels.int8 import Int8
from flashover.kernels.operands import BlockOutput, StreamWeights
from tests.kernels.cases import CONFIG, DEVICE, TWINS, assert_close, randn

pytestmark = pytest.mark.slow

SIZES = [*((tokens, 4, CONFIG.hidden, CONFIG.stream_rank) for tokens in (1, 20, 40, 70)), (3, 3, 72, 12)]


@pytest.mark.parametrize("tokens, count, hidden, _", SIZES)
def test_injecting_and_norming(kernels, dtype, tokens, count, hidden, _):
    streams, weight = randn(tokens, count, hidden, scale=1e5), 1 + randn(count, hidden, scale=0.3)
    update = BlockOutput(randn(tokens, count), randn(3, tokens, hidden, scale=1e5))
    ours = streams.clone()
    for each in (update, None):
        expected = TWINS.inject_and_norm(streams, each, weight, 1e-6, dtype)
        assert_close(kernels.inject_and_norm(ours, each, weight, 1e-6, dtype), expected, dtype)
    TWINS.inject(streams, update)
    kernels.inject(ours, update)
    assert_close(ours, streams, torch.float32)


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_deferred_update_is_stored_with_the_next(kernels, tokens):
    streams, weight = randn(tokens, 4, 72), 1 + randn(4, 72, scale=0.3)
    first, second = (BlockOutput(randn(tokens, 4), randn(parts, tokens, 72)) for parts in (1, 3))
    for each in kernels, TWINS:
        at_once, later = streams.clone(), streams.clone()
        norm = partial(each.inject_and_norm, weight=weight, epsilon=1e-6, dtype=torch.float32)
        assert torch.equal(norm(later, replace(first, deferred=True)), norm(at_once, first))
        assert torch.equal(later, streams)
        assert torch.equal(norm(later, replace(second, earlier=first)), norm(at_once, second))
        assert torch.equal(later, at_once)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("tokens, count, hidden, rank", SIZES)
def test_mixing(either_set, dtype, tokens, count, hidden, rank, gated):
    normed, up = randn(tokens, count, hidden, dtype=dtype), randn(count * hidden, rank, dtype=dtype, scale=rank**-0.5)
    lowered = randn(2, tokens, rank + gated * count, scale=4)
    (x, gate), (expected, expected_gate) = (each.mix_streams(normed, lowered, up) for each in (either_set, TWINS))
    assert_close(x, expected, dtype)
    torch.testing.assert_close(gate, expected_gate)


@pytest.mark.parametrize("stored", [torch.clone, Int8.of], ids=["whole", "int8"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("count, hidden, rank", [SIZES[0][1:], (3, 600, 12)])
def test_reading_one_token(kernels, dtype, count, hidden, rank, gated, stored):
    down = randn(rank + gated * count, count * hidden, dtype=dtype, scale=hidden**-0.5)
    up = randn(count * hidden, rank, dtype=dtype, scale=rank**-0.5)
    weights = StreamWeights(1e-6, 1 + randn(count, hidden, scale=0.3), stored(down), stored(up))
    streams = randn(1, count, hidden) * torch.logspace(5, 0, count, device=DEVICE)[:, None]
    ours, update = streams.clone(), BlockOutput(randn(1, count), randn(3, 1, hidden)) if gated else None
    (x, gate), (expected, expected_gate) = (
        kernels.read_token(ours, update, weights),
        TWINS.read_token(streams, update, weights),
    )
    assert_close(x, expected, dtype)
    assert_close(ours[0], streams[0], torch.float32)
    assert gate.shape == expected_gate.shape
    if gated:
        assert_close(gate, expected_gate, dtype)
