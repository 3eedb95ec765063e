"""Hopper's CUDA kernels against their twins, at the real geometry. Each test says which of them must have run."""

from dataclasses import replace

import pytest
import torch

from flashover.kernels.gpu.card import Card
from flashover.kernels.hopper.kernel_set import hopper_kernels
from flashover.kernels.int8 import Int8
from flashover.offload.pinned import HostMemory, map_bytes
from flashover.offload.records import RecordLayout, new_records, place_of
from flashover.spec.formats import NVFP4, ExpertFormats
from tests.kernels import test_drafts
from tests.kernels.cases import CONFIG, DEVICE, GPU, TWINS, assert_close, randn
from tests.kernels.test_attention import compare_attention
from tests.kernels.test_deltanet import compare as compare_deltanet
from tests.kernels.test_experts import random_parts, random_stack, routed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(GPU and Card.of(DEVICE).sm != 90, reason="needs an H100 or an H200"),
]

BF16, HIDDEN, WIDTH = torch.bfloat16, CONFIG.hidden, CONFIG.experts.width
EXPERTS = replace(CONFIG.experts, count=24)
STORED = pytest.mark.parametrize("stored", [torch.clone, Int8.of], ids=["whole", "int8"])


@pytest.fixture(scope="module")
def launcher():
    from flashover.kernels.cuda.nvrtc import Compiler, Launcher

    return Launcher(Compiler(90, None), early=True)


@pytest.fixture
def ran():
    return set()


@pytest.fixture
def hopper(launcher, ran):
    return hopper_kernels(Card.of(DEVICE), lambda program, *rest: (ran.add(program.name), launcher(program, *rest)))


@STORED
@pytest.mark.parametrize("rows, columns", [(324, 10240), (1793, 2560), (2560, 640), (16480, 2560)])
def test_products(hopper, ran, rows, columns, stored):
    weight = stored(randn(rows, columns, dtype=BF16, scale=0.1))
    for tokens in 2, 5, 8:
        x = randn(tokens, columns, dtype=BF16)
        assert_close(hopper.linear_parts(x, weight).sum(0), TWINS.linear_parts(x, weight)[0], torch.float32)
        assert_close(hopper.linear(x, weight), TWINS.linear(x, weight), BF16)
    assert ran == {"few_dense"}


@STORED
@pytest.mark.parametrize("gates", [4, 0])
@pytest.mark.parametrize("tokens", [2, 3, 8, 257, 4100])
def test_mixing(hopper, ran, tokens, gates, stored):
    normed, up = randn(tokens, 4, HIDDEN, dtype=BF16), stored(randn(4 * HIDDEN, 320, dtype=BF16, scale=320**-0.5))
    lowered = (
        randn(5, tokens, 320 + gates, scale=3) if tokens <= 8 else randn(1, tokens, 328, scale=6)[..., : 320 + gates]
    )
    (x, gate), (expected, expected_gate) = (each.mix_streams(normed, lowered, up) for each in (hopper, TWINS))
    assert_close(x, expected, BF16)
    torch.testing.assert_close(gate, expected_gate)
    assert ran == {"few_mix" if tokens <= 8 else "many_mix"}


@pytest.mark.parametrize("runs", [[(0, 700)], [(0, 50), (2041, 99), (3, 2), (81_921, 33), (5000, 80)]])
def test_attending(hopper, ran, runs):
    compare_attention(hopper, BF16, runs)
    assert ran == {"many_attend"}


@pytest.mark.parametrize("runs", [[(0, 700)], [(5, 63), (9, 1), (0, 2), (1, 64), (70, 257)]])
def test_deltanet_over_chunks(hopper, ran, runs):
    compare_deltanet(hopper, BF16, runs)
    assert ran == {"many_deltanet"}


@pytest.mark.parametrize("gate", ["sigmoid", "silu"])
@pytest.mark.parametrize("kept", [[1, 2, 2], [4, 1, 2], [5, 1, 3], [8, 7, 1]])
def test_trying_drafts(hopper, ran, kept, gate, monkeypatch):
    monkeypatch.setattr(test_drafts, "C", replace(CONFIG.deltanet, gate=gate))
    test_drafts.test_trying_and_keeping_is_running_the_kept_tokens_alone(hopper, BF16, kept)
    assert ran == {"few_deltanet"}


@pytest.mark.parametrize("fault", test_drafts.FAULTS)
def test_a_draft_that_is_not_finite(hopper, ran, fault):
    test_drafts.test_a_draft_that_is_not_finite_fails_and_spares_the_tokens_before_it(hopper, BF16, fault)
    assert ran == {"few_deltanet"}


def stacks_for(count):
    return random_stack(NVFP4, 2 * count, WIDTH, HIDDEN, BF16), random_stack(NVFP4, count, HIDDEN, WIDTH, BF16)


def through_experts(kernels, x, parts, stacks, config=EXPERTS, held=None, **routing):
    out = x.new_full((config.active, *x.shape), torch.nan)
    stacks = stacks if "places" in routing else [kernels.arrange_experts(stack, BF16) for stack in stacks]
    own = replace(routed(kernels, parts, config, BF16), **routing)
    torch.cuda.synchronize()  # so that the routing is settled
    kernels.run_experts(x, own, held or range(config.count), *stacks, out)
    return out


@pytest.mark.parametrize("held", [range(24), range(5, 12)])
@pytest.mark.parametrize("tokens, settled", [(1, True), (2, False), (5, True), (8, True), (400, True)])
def test_experts(hopper, ran, tokens, settled, held):
    x, parts, stacks = randn(tokens, HIDDEN, dtype=BF16), random_parts(tokens, EXPERTS), stacks_for(len(held))
    found, expected = (through_experts(each, x, parts, stacks, held=held, settled=settled) for each in (hopper, TWINS))
    assert_close(found.flatten(0, 1), expected.flatten(0, 1), BF16)
    assert ran == {"few_experts" if tokens <= 8 else "many_experts"}


def test_each_group_takes_a_product_that_holds_it(hopper, ran):
    sizes = [0, *(16 * sixteens + more for sixteens in range(12) for more in (1, 16)), 0, 352, 353, 1500]
    chosen = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    config, tokens = replace(EXPERTS, count=len(sizes), active=1), len(chosen)
    x, parts, stacks = randn(tokens, HIDDEN, dtype=BF16), random_parts(tokens, config), stacks_for(len(sizes))
    parts[0, torch.randperm(tokens), chosen] += 30
    found, expected = (through_experts(each, x, parts, stacks, config)[0] for each in (hopper, TWINS))
    assert_close(found, expected, BF16)
    assert ran == {"many_experts"}


@pytest.mark.parametrize("tokens", [5, 400])
def test_a_token_that_is_not_finite_spoils_no_other(hopper, tokens):
    x, parts, stacks = randn(tokens, HIDDEN, dtype=BF16), random_parts(tokens, EXPERTS), stacks_for(EXPERTS.count)
    clean = through_experts(hopper, x, parts, stacks)
    x[0] = torch.nan
    spoilt = through_experts(hopper, x, parts, stacks)
    assert spoilt[:, 0].isnan().all()
    assert torch.equal(spoilt[:, 1:], clean[:, 1:])


@pytest.mark.parametrize("tokens", [1, 5, 400])
def test_records_give_the_same_bits_from_the_card_and_from_the_host(hopper, tokens):
    x, parts, stacks = randn(tokens, HIDDEN, dtype=BF16), random_parts(tokens, EXPERTS), stacks_for(EXPERTS.count)
    layout = RecordLayout.of(CONFIG, ExpertFormats(NVFP4, NVFP4), hopper.arrange_experts, BF16)
    records, (gate_up, down) = new_records(EXPERTS.count, layout.size, DEVICE), stacks
    for projection, stack in ("gate_proj", gate_up[::2]), ("up_proj", gate_up[1::2]), ("down_proj", down):
        layout.write(records, projection, hopper.arrange_experts(stack, BF16))
    host = HostMemory(map_bytes(records.nbytes).copy_(records.flatten()), DEVICE)
    starts = records.data_ptr(), host.pin()
    places = [place_of(starts[expert % 2] + expert * layout.size, records[0]) for expert in range(EXPERTS.count)]
    places = torch.tensor(places, device=DEVICE)
    found = through_experts(hopper, x, parts, layout.stacks(records[0]), places=places, sources=places, settled=True)
    assert torch.equal(found, through_experts(hopper, x, parts, stacks))
