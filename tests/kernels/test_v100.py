"""The V100's CUDA kernels at the real widths, which the other tests reach only on a GPU, and at float16's limits."""

from dataclasses import replace

import pytest
import torch

from flashover.kernels.gpu import indexer
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.kernels.graphs import collector_paused
from flashover.kernels.v100.kernel_set import takes_v100_kernels, v100_kernels
from flashover.plan.sharding import shard
from flashover.plan.sizes import correction_width
from flashover.spec.errors import SettingsError
from flashover.spec.formats import NVFP4
from flashover.spec.settings import Settings
from tests.kernels import test_attention, test_deltanet, test_experts
from tests.kernels.cases import DEVICE, REAL, TWINS, assert_close, clone, make_batch, randn, v100_set

pytestmark = pytest.mark.slow

HALF = torch.float16
RANK = shard(REAL.config, 4)
DELTA = replace(RANK.deltanet, key_heads=2, value_heads=4)


@pytest.fixture
def kernels():
    return v100_set()


@pytest.mark.parametrize("tokens, count", [(2, 3), (6, 3), (70, 2)], ids=["single", "few", "many"])
@pytest.mark.parametrize("form, hidden, width", [("nvfp4", 2560, 64), ("int4 by 32", 64, 640), ("block fp8", 256, 256)])
def test_experts_of_the_real_depths(kernels, form, hidden, width, tokens, count):
    """Gate and up have 2,560 columns, and down has 640. Many tokens give an expert two groups."""
    config = replace(RANK.experts, count=count, active=2, width=width, shared_width=8)
    test_experts.compare(kernels, HALF, test_experts.FORMATS[form], tokens, hidden, config)


def test_single_experts_deeper_than_the_registers(kernels):
    config = replace(RANK.experts, count=2, active=2, width=16, shared_width=8)
    test_experts.compare(kernels, HALF, test_experts.FORMATS["dense"], 1, 2560, config)


def test_finding_the_groups_among_512_experts(kernels):
    config = replace(RANK.experts, width=16, shared_width=8)
    test_experts.compare(kernels, HALF, NVFP4, 9, 64, config, range(128, 500))


@pytest.mark.parametrize("tokens", [2, 20])
def test_an_experts_hidden_values_may_pass_the_range_of_float16(kernels, tokens):
    config = replace(RANK.experts, count=3, active=2, width=64, shared_width=8)
    stacks = test_experts.random_stack(NVFP4, 6, 64, 128, HALF), test_experts.random_stack(NVFP4, 3, 128, 64, HALF)
    x, parts, outputs = randn(tokens, 128, dtype=HALF), test_experts.random_parts(tokens, config), []
    gate, up = (x.float() @ stacks[0].unpack().mT).unflatten(0, (3, 2)).unbind(1)
    x *= (5e5 / (gate.relu() * up).abs().max()).sqrt()
    for each, dtype in ((kernels, HALF), (TWINS, torch.float32), (TWINS, HALF)):
        outputs.append(torch.empty(2, tokens, 128, device=DEVICE))
        arranged = (each.arrange_experts(stack, dtype) for stack in stacks)
        each.run_experts(x.to(dtype), test_experts.routed(each, parts, config, dtype), range(3), *arranged, outputs[-1])
    assert not outputs[2].isfinite().all()
    assert_close(outputs[0].flatten(0, 1), outputs[1].flatten(0, 1), HALF)


@pytest.mark.parametrize("tokens, rows, columns", [(5, 324, 10240), (40, 3850, 160), (17, 40, 2560)])
def test_dense_products_beyond_the_range_of_float16(kernels, tokens, rows, columns):
    x, weight = randn(tokens, columns, dtype=HALF, scale=3000), randn(rows, columns, dtype=HALF, scale=10)
    assert_close(kernels.linear_parts(x, weight).sum(0), TWINS.linear_parts(x, weight)[0], torch.float32)


@pytest.mark.parametrize("tokens", [9, 20, 130])
def test_mixing_at_the_real_rank(kernels, tokens):
    normed, up = randn(tokens, 4, 72, dtype=HALF), randn(4 * 72, 320, dtype=HALF, scale=320**-0.5)
    lowered = randn(2, tokens, 324, scale=4)
    assert_close(kernels.mix_streams(normed, lowered, up)[0], TWINS.mix_streams(normed, lowered, up)[0], HALF)


@pytest.mark.parametrize("width, runs", [(1, [(3000, 1), (70, 1)]), (8, [(2047, 3), (0, 1), (300, 1)])])
def test_attending_with_the_real_heads(kernels, width, runs):
    test_attention.compare_attention(kernels, HALF, runs, shard(REAL.config, width).attention)


def test_attending_in_one_piece_over_several_tiles(kernels):
    config = replace(RANK.attention, heads=2, width=16, budget=136)
    test_attention.compare_attention(kernels, HALF, [(0, 258)], config)


@pytest.mark.parametrize("chunk", [64, 1], ids=["prefill", "drafts"])
@pytest.mark.parametrize("at_once", [1 << 26, 7 * 640])
def test_scoring_with_the_real_heads(kernels, chunk, at_once, monkeypatch):
    """Drafts are chunks of one token, which share their keys unless a tile's or a launch's end comes between them."""
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", at_once)
    runs = [(2300, 6), (2048, 6), (2494, 6)] if chunk == 1 else [(2040, 22), (2500, 3)]
    test_attention.compare_choices(kernels, HALF, runs, 3, RANK.attention, chunk)


@pytest.mark.parametrize("runs", [[(0, 1), (2, 1), (77, 1)], [(0, 70), (9, 3)]], ids=["decode", "prefill"])
def test_deltanet_with_the_real_heads(kernels, runs):
    test_deltanet.compare(kernels, HALF, runs, config=DELTA)


@pytest.mark.parametrize("config", [DELTA, test_deltanet.C], ids=["real", "other"])
def test_a_repeated_key_keeps_the_precision_of_float16(kernels, config):
    test_deltanet.compare(kernels, HALF, [(0, 128)], test_deltanet.repeat_one_key, config)


@pytest.mark.parametrize("width", [3, 8, 13])
def test_trying_drafts(kernels, width):
    batch, capacity = make_batch([(1, width), (77, width), (6, width)], chunk=1)
    weights, state = test_deltanet.random_layer(DELTA, capacity.slots, HALF, length=16)
    projected, results = test_deltanet.random_tokens(DELTA, 3 * width, HALF), []
    for each in (kernels, TWINS):
        ours, written = clone(state), state.memory.new_zeros(capacity.slots, 13, 4, correction_width(DELTA))
        results.append((each.try_deltanet(projected, weights, ours, written, batch), written.flatten(0, 2), ours.ring))
        assert torch.equal(ours.memory, state.memory)
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, HALF)


def test_the_set_is_chosen_by_the_card_or_by_name():
    def takes(sm, **settings):
        return takes_v100_kernels(Card.nvidia(sm, 80, 1 << 16) if sm else Card.amd(104), Settings(**settings))

    assert [takes(sm) for sm in (70, 75, 80, 90, 0)] == [True, True, False, False, False]
    assert takes(90, kernels="v100")
    for sm, settings, remedy in (
        (61, {}, "--device cpu"),
        (0, {"kernels": "v100"}, "Leave out --kernels"),
        (90, {"kernels": "v100", "dtype": "bfloat16"}, "--dtype float16"),
    ):
        with pytest.raises(SettingsError, match=remedy):
            takes(sm, **settings)


def test_a_large_card_lends_an_rtx_card_s_kernels_nothing():
    (card,) = triton_kernels(Card.nvidia(90, 132, 227 << 10), Settings(kernels="rtx")).route.args
    assert replace(card, sm=86, processors=82, overlaps=False) == Card.nvidia(86, 82, 99 << 10)


def test_a_newer_card_lends_the_set_nothing():
    (card,) = v100_kernels(Card.nvidia(90, 132, 227 << 10), None).route.args
    assert repr(card) == repr(Card.nvidia(70, 80, 96 << 10))


@pytest.mark.gpu
def test_a_graph_replays_the_cuda_kernels(kernels):
    x, weight = randn(40, 2560, dtype=HALF), randn(324, 2560, dtype=HALF)
    kernels.linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph):
        out = kernels.linear(x, weight)
    x.normal_()
    graph.replay()
    assert_close(out, TWINS.linear(x, weight), HALF)
