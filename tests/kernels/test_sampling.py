from dataclasses import replace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from flashover.kernels.gpu.sampling import find_bounds
from flashover.kernels.operands import SamplingState, Sequences
from tests.kernels.cases import CONFIG, DEVICE, GPU, TWINS, clone, randn

pytestmark = pytest.mark.slow

VOCABULARY = CONFIG.vocabulary if GPU else 4500
# temperature, top-k, top-p, min-p, presence, frequency, repetition
KNOBS = [
    (0, 0, 1, 0, 0, 0, 1),
    (0, 5, 0.5, 0, 1.5, 0.5, 1.3),
    (1, 20, 0.95, 0, 0, 0, 1),
    (5, 3, 1, 0, 0, 0, 1),
    (3, 3000, 0.3, 0, -1, -0.5, 0.8),
    (0.7, 0, 0.8, 0, 0, 0, 1),
    (2, 0, 1, 0.3, 0, 0, 1),
    (1.5, 0, 1, 0, 0, 0, 1),
    (9, 1, 1e-9, 1, 0, 0, 1),
]


def make_state(knobs, vocabulary):
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(knobs),), device=DEVICE)
    seen = torch.zeros(len(knobs), vocabulary, dtype=torch.int32, device=DEVICE)
    slots = torch.arange(len(knobs), dtype=torch.int32, device=DEVICE).flip(0)
    allowed = seen.new_full((len(knobs), 3, -(-vocabulary // 32)), -1)
    knobs = torch.tensor(knobs, dtype=torch.float32, device=DEVICE)
    return SamplingState(knobs, seeds, seen, seen.float(), allowed), slots


def with_drafts(slots, drafts):
    """Return each row's position and the sequences, in which two drafts follow a length of the slot's own number."""
    lengths = torch.arange(len(slots), dtype=torch.int32, device=DEVICE)
    history = lengths.new_zeros(len(slots), len(slots) + 2)
    history[slots, slots + 1], history[slots, slots + 2] = drafts.clamp(min=0).T
    return slots + (drafts >= 0).sum(1, dtype=torch.int32), Sequences(history, lengths, lengths)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("whole_numbers", [False, True], ids=["distinct", "tied"])
def test_the_kernel_draws_the_tokens_of_its_twin(kernels, whole_numbers):
    state, slots = make_state(KNOBS, VOCABULARY)
    state.seen.random_(6).mul_(torch.rand(state.seen.shape, device=DEVICE) < 0.5)
    ours = clone(state)
    for position in range(20 if GPU else 2):
        logits = randn(len(slots), VOCABULARY, scale=3) - 20 * (position % 2)
        arguments = logits.round() if whole_numbers else logits, slots, slots + position
        assert torch.equal(kernels.sample(*arguments, ours), TWINS.sample(*arguments, state))
    assert torch.equal(ours.seen, state.seen)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("likeliest", ["apart", "together", "tied", "alone"])
def test_the_cutoff_keeps_the_tokens_that_transformers_keeps(card, likeliest):
    """A trained model's likeliest tokens are often neighbours, so that many lie above the other groups' maxima."""
    filters = [(1, 1), (20, 0.95), (20, 1), (40, 0.5), (64, 0.99), (65, 0.9), (200, 0.9)]
    groups = 2048 if GPU else 256
    state, slots = make_state([(1.5, top_k, top_p, 0, 0, 0, 1) for top_k, top_p in filters], 1)
    logits = randn(len(slots), 128 * groups)
    if likeliest == "together":
        logits[:, :300] += 5
    elif likeliest == "tied":
        logits = logits.clamp(max=2)
    elif likeliest == "alone":
        logits[:, 7:] = -torch.inf
    bounds = find_bounds(card, slots, state.knobs, logits, logits.view(-1, groups, 128).amax(2), logits.shape[1])
    for (top_k, top_p), row, (peak, cut) in zip(filters[::-1], logits, bounds, strict=True):
        kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, row[None].double() / 1.5))[0] > -torch.inf
        assert peak == row.max()
        assert torch.equal(row >= cut, row >= row[kept].min())  # where transformers parts equal logits, all stay


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("masked", [True, False])
def test_biases_masks_and_drafts(kernels, masked):
    state, slots = make_state(KNOBS, VOCABULARY)
    state.bias.normal_(0, 2)
    state.allowed.random_(-(2**31), 2**31)
    state.allowed[2:4] = 0
    state.allowed[2:4, :, 3] = torch.tensor([1, 2, 4], device=DEVICE) | -(2**31)  # fewer tokens than top-k
    logits = randn(len(slots), VOCABULARY, scale=3)
    drafts = (logits + state.bias[slots]).topk(2).indices.int()
    drafts[::3], drafts[1::3, 1] = -1, -1
    positions, sequences = with_drafts(slots, drafts)
    arguments = logits, slots, positions, state if masked else replace(state, allowed=None), sequences
    tokens = kernels.sample(*arguments)
    assert torch.equal(tokens, TWINS.sample(*arguments))
    assert not state.seen.any()
    bits = state.allowed[slots, (drafts >= 0).sum(1), tokens >> 5] >> (tokens & 31) & 1
    assert bool(bits.all()) == masked


def test_drafts_are_penalised_like_generated_tokens(kernels):
    state, slots = make_state([(0, 0, 1, 0, 0.5, 0.25, 1)] * 3, 3)
    logits = torch.tensor([[2.0, 1.1, 0.2]] * 3, device=DEVICE)
    drafts = torch.tensor([[-1, -1], [0, -1], [0, 0]], dtype=torch.int32, device=DEVICE)
    positions, sequences = with_drafts(slots, drafts)
    for each in (kernels, TWINS):
        assert each.sample(logits, slots, positions, state, sequences).tolist() == [0, 0, 1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_fail_their_row_alone(kernels):
    state, slots = make_state([KNOBS[2], KNOBS[0]] * 2, VOCABULARY)
    logits = randn(4, VOCABULARY)
    logits[0, 77], logits[1], logits[2, -1], logits[3, 9] = torch.nan, torch.nan, torch.inf, 50
    for each in (kernels, TWINS):
        assert each.sample(logits, slots, slots, clone(state)).tolist() == [-1, -1, -1, 9]


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution_that_transformers_defines(varying):
    draws, logits, prompt = 3000, randn(1, 30, scale=2), torch.arange(0, 30, 3, device=DEVICE)[None]
    state, slots = make_state([(1.3, 12, 0.9, 0.1, 0, 0, 1.4)] * draws, 30)
    state.seen[:, prompt[0]] = 1
    positions = torch.zeros_like(slots)
    if varying == "position":
        state.seeds.fill_(1)
        positions = slots
    counts = TWINS.sample(logits.expand(draws, -1), slots, positions, state).bincount(minlength=30)

    steps = TemperatureLogitsWarper(1.3), TopKLogitsWarper(12), TopPLogitsWarper(0.9), MinPLogitsWarper(0.1)
    for step in (RepetitionPenaltyLogitsProcessor(1.4), *steps):
        logits = step(prompt, logits)
    expected = logits.softmax(-1)[0] * draws
    assert torch.equal(counts > 0, expected > 0)
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 31  # chi-squared's 0.999 point, 11 degrees


def test_presence_and_frequency_count_only_generated_tokens():
    state, slots = make_state([(0, 0, 1, 0, 0.5, 0.25, 1)], 3)
    state.seen[0, 0] = 1
    logits = torch.tensor([[2.0, 1.1, 0.2]], device=DEVICE)
    # Token 0 falls to 1.25 and then 1.0; token 1 wins once and falls to 0.35.
    assert [int(TWINS.sample(logits, slots, slots, state)) for _ in range(7)] == [0, 0, 1, 0, 0, 0, 1]
