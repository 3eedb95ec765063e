from dataclasses import replace

import pytest
import torch

from flashover.kernels.batch import CHUNK
from flashover.kernels.gpu import indexer, neighbours
from flashover.kernels.operands import AttentionState, AttentionWeights
from flashover.plan.depth import most_drafts
from tests.kernels.cases import CONFIG, GPU, TWINS, assert_close, clone, make_batch, randn

pytestmark = pytest.mark.slow

C = CONFIG.attention
DECODE = [(0, 1), (3, 1), (C.budget + 2, 1), (C.budget + 3, 1), (5 * C.budget + 1, 1)]
PREFILL = [(0, 9), (C.budget - 5, 67 if GPU else 14), (3 * C.budget + 2, 1), (2 * C.budget + 1, 3)]
LANES = pytest.mark.parametrize("runs", [DECODE, PREFILL], ids=["decode", "prefill"])


def width_of(config):
    return (2 * config.heads + 2 * config.key_heads) * config.width + (config.index_heads + 1) * config.index_width


def random_state(capacity, dtype, config=C):
    tokens = capacity.pages * capacity.page_size
    keys, values = randn(2, tokens, config.key_heads, config.width, dtype=dtype)
    blocks, ring = randn(tokens // config.block, config.index_width), randn(capacity.slots, 4, config.index_width)
    return AttentionState(keys, values, blocks.to(dtype), ring.to(dtype))


def meaningful(visible, batch, config):
    length = batch.positions + 1
    count = (length // config.block).clamp(max=config.blocks) + (length % config.block > 0)
    return visible.masked_fill(torch.arange(config.blocks + 1, device=visible.device) >= count[:, None], -1)


@LANES
def test_storing_keys(kernels, dtype, runs):
    batch, capacity = make_batch(runs)
    norms = (1 + randn(width, scale=0.3) for width in (C.width, C.width, C.index_width, C.index_width))
    weights, state = AttentionWeights(C, 1e-6, *norms), random_state(capacity, dtype)
    projected, ours = randn(len(batch.slots), width_of(C), dtype=dtype), clone(state)
    found = *kernels.store_keys(projected, weights, ours, batch), *vars(ours).values()
    expected = *TWINS.store_keys(projected, weights, state, batch), *vars(state).values()
    for each, twin in zip(found, expected, strict=True):
        assert_close(each, twin, dtype)


def compare_choices(kernels, dtype, runs, spread, config=C, chunk=CHUNK):
    """Small integers make every score exact in every type, and make ties at the cut common."""
    batch, capacity = make_batch(runs, chunk=chunk)
    state = random_state(capacity, dtype, config)
    state.blocks.mul_(spread).round_()
    queries = randn(len(batch.slots), config.index_heads, config.index_width, scale=spread).round().to(dtype)
    found, expected = (each.choose_blocks(queries, state, config, batch) for each in (kernels, TWINS))
    assert torch.equal(meaningful(found, batch, config), meaningful(expected, batch, config))


@LANES
@pytest.mark.parametrize("spread", [0, 0.4, 20], ids=["all tied", "many tied", "few tied"])
def test_choosing_blocks(either_set, dtype, runs, spread):
    compare_choices(either_set, dtype, runs, spread)


@pytest.mark.parametrize("runs", [[(262_143, 1), (40_001, 1)], [(65_000, 130)]] if GPU else [[(8300, 2), (70, 1)]])
def test_choosing_among_more_blocks_than_fit_at_once(either_set, runs, monkeypatch):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 1)
    compare_choices(either_set, torch.float16, runs, 0.4)


def test_ties_go_to_the_lower_blocks():
    batch, capacity = make_batch([(3 * C.budget, 1)])
    queries = randn(1, C.index_heads, C.index_width, scale=0)
    visible = TWINS.choose_blocks(queries, random_state(capacity, torch.float32), C, batch)
    assert visible[0, : C.blocks].tolist() == [int(batch.page_table[0, b // 16]) * 16 + b % 16 for b in range(C.blocks)]


def compare_attention(kernels, dtype, runs, config=C, stored=clone):
    batch, capacity = make_batch(runs)
    state, tokens = random_state(capacity, dtype, config), len(batch.slots)
    for (start, count), slot in zip(runs, reversed(range(len(runs))), strict=True):
        stale = torch.arange(start + count, capacity.max_model_len, device=batch.slots.device)
        places = batch.page_table[slot, stale // batch.page_size] * batch.page_size + stale % batch.page_size
        state.keys[places], state.values[places] = torch.nan, torch.nan
    state = stored(state)
    visible = TWINS.choose_blocks(
        randn(tokens, config.index_heads, config.index_width, dtype=dtype), state, config, batch
    )
    queries = randn(tokens, config.heads, config.width, dtype=dtype, scale=2)
    projected = randn(tokens, width_of(config), dtype=dtype)
    found, expected = (each.attend(queries, projected, visible, state, config, batch) for each in (kernels, TWINS))
    assert_close(found, expected, dtype)


@pytest.mark.parametrize("runs", [DECODE[:4], DECODE, [(C.budget - 5, 66)]], ids=["few", "more", "prefill"])
def test_attending(either_set, dtype, runs):
    compare_attention(either_set, dtype, runs)


def test_neighbours_attend_together_or_alone(kernels, dtype):
    """Parties near a sequence's start see the same keys, and those far from it share too few."""
    config = C if GPU else replace(C, budget=64)
    runs = [(0, 50), (config.budget - 7, 99), (3, 2), (40 * config.budget + 1, 33)]
    compare_attention(kernels, dtype, runs, config)


def test_a_token_with_its_drafts_is_no_party(kernels):
    """In one product, a draft's NaN would spoil the tokens before it."""
    batch, capacity = make_batch([(C.budget, most_drafts(1) + 1)])
    state = random_state(capacity, torch.float16)
    visible = TWINS.choose_blocks(randn(len(batch.slots), C.index_heads, C.index_width), state, C, batch)
    assert not neighbours.unite(kernels.attend.args[0], visible, len(state.keys), C, batch, gain=1).lengths.any()


def test_a_party_lists_exactly_what_its_tokens_see(kernels):
    config = C if GPU else replace(C, budget=64)
    batch, capacity = make_batch([(2 * config.budget + 1, 40), (40 * config.budget, 32)])
    state = random_state(capacity, torch.float16)
    visible = TWINS.choose_blocks(randn(72, C.index_heads, C.index_width), state, config, batch)
    lists = neighbours.unite(kernels.attend.args[0], visible, len(state.keys), config, batch, gain=5)
    assert (lists.lengths > 0).tolist() == [True] * 32 + [False] * 40  # 8 tokens are too few, and the others too far
    places, seers = (each[0, : lists.lengths[0]] for each in lists[1:])
    for token in range(32):
        keys = (visible[token, :, None] * C.block + torch.arange(C.block, device=visible.device)).flatten()
        count = config.budget + (batch.positions[token] + 1) % C.block
        assert places[seers >> token & 1 == 1].tolist() == keys[:count].tolist()
