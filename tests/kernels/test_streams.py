import pytest
import torch

from flashover.kernels.operands import Update
from tests.kernels.cases import CONFIG, TWINS, assert_close, randn

SIZES = [(1, 4, CONFIG.hidden, CONFIG.stream_rank), (70, 4, CONFIG.hidden, CONFIG.stream_rank), (3, 3, 72, 12)]


@pytest.mark.parametrize("tokens, count, hidden, _", SIZES)
def test_injecting_and_norming(kernels, dtype, tokens, count, hidden, _):
    streams, weight = randn(tokens, count, hidden, scale=1e5), 1 + randn(count, hidden, scale=0.3)
    update = Update(randn(tokens, count), randn(3, tokens, hidden, scale=1e5))
    ours = streams.clone()
    for each in (update, None):
        expected = TWINS.inject_and_norm(streams, each, weight, 1e-6, dtype)
        assert_close(kernels.inject_and_norm(ours, each, weight, 1e-6, dtype), expected, dtype)
    TWINS.inject(streams, update)
    kernels.inject(ours, update)
    assert_close(ours, streams, torch.float32)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("tokens, count, hidden, rank", SIZES)
def test_mixing(either_set, dtype, tokens, count, hidden, rank, gated):
    normed, up = randn(tokens, count, hidden, dtype=dtype), randn(count * hidden, rank, dtype=dtype, scale=rank**-0.5)
    lowered = randn(2, tokens, rank + gated * count, scale=4)
    (x, gate), (expected, expected_gate) = (each.mix_streams(normed, lowered, up) for each in (either_set, TWINS))
    assert_close(x, expected, dtype)
    torch.testing.assert_close(gate, expected_gate)
