from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from flashover.plan.sizes import expert_bytes
from flashover.spec.formats import DENSE, NVFP4, ExpertFormats, Format
from flashover.weights.packed import Packed
from flashover.weights.random_codes import random_packed
from tests.kernels.cases import CONFIG, DEVICE, GPU, TWINS, assert_close, randn

pytestmark = pytest.mark.slow

FORMATS = {
    "dense": DENSE,
    "block fp8": Format("fp8", (128, 128)),
    "small-block fp8": Format("fp8", (16, 16)),
    "nvfp4": NVFP4,
    "int4 by 16": Format("int4", (1, 16)),
    "int4 by 32": Format("int4", (1, 32)),
    "int4 by 128": Format("int4", (1, 128)),
}


def random_bytes(high, *shape):
    return torch.randint(high, shape, dtype=torch.uint8, device=DEVICE)


def random_stack(form, count, rows, columns, dtype):
    """Every code occurs, subnormal scales among them."""
    if form.kind == "blocks":
        return random_packed(form, (count, rows, columns), torch.Generator(DEVICE).manual_seed(rows))
    shapes = {name: (count, *shape) for name, shape in form.shapes(rows, columns).items()}
    blocks = shapes.get("scales")
    size = (0.5 + torch.rand(blocks if form.kind in ("fp8", "int4") else count, device=DEVICE)) * columns**-0.5
    if form.kind == "dense":
        return Packed(form, randn(count, rows, columns, dtype=dtype, scale=columns**-0.5))
    if form.kind == "fp8":
        return Packed(
            form, random_bytes(127, count, rows, columns) | random_bytes(2, count, rows, columns) << 7, size / 100
        )
    codes = random_bytes(256, *shapes["codes"])
    if form.kind == "nvfp4":
        return Packed(form, codes, random_bytes(127, *blocks), factor=size / 300)
    return Packed(form, codes, (size / 6).half(), random_bytes(16, *blocks))


def routed(kernels, parts, config, dtype):
    return kernels.route(parts, config, torch.zeros(config.count, dtype=torch.int32, device=DEVICE), dtype)


def random_parts(tokens, config):
    return randn(2, tokens, config.count + 2 * config.shared_width + 1)


@pytest.mark.parametrize("tokens", [1, 9, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("config", [CONFIG.experts, replace(CONFIG.experts, count=13, renormalise=False)])
def test_routing(kernels, dtype, tokens, config):
    parts = pad(random_parts(tokens, config), (0, 7), value=torch.nan)[..., :-7]
    parts[:, 0, : config.count].round_()  # ties
    found, expected = (routed(each, parts, config, dtype) for each in (kernels, TWINS))
    assert torch.equal(found.experts, expected.experts)
    assert torch.equal(found.counts, expected.counts)
    assert_close(found.weights, expected.weights, torch.float32)
    assert_close(found.shared, expected.shared, dtype)


def test_favoured_experts_are_chosen_and_keep_their_shares(kernels):
    config = replace(CONFIG.experts, count=40)
    parts, favoured = random_parts(3, config), randn(3, config.count).topk(config.active).indices.short()
    logits = parts.sum(0).gather(1, favoured.long()).sort(descending=True)
    for each in kernels, TWINS:
        routing = each.route(parts, config, parts.new_zeros(config.count, dtype=torch.int32), torch.float16, favoured)
        assert routing.experts.tolist() == favoured.gather(1, logits.indices).tolist()
        assert_close(routing.weights, logits.values.softmax(1), torch.float32)


def test_zeros_of_either_sign_tie(kernels):
    config = replace(CONFIG.experts, count=13)
    parts = random_parts(1, config).zero_()
    parts[..., ::2] *= -1
    assert routed(kernels, parts, config, torch.float16).experts[0].tolist() == list(range(config.active))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_token_that_is_not_finite_still_gets_real_experts(kernels, poison):
    config = replace(CONFIG.experts, count=13)
    experts = routed(kernels, random_parts(1, config).fill_(poison), config, torch.float16).experts[0].tolist()
    assert len(set(experts) & set(range(config.count))) == config.active


def compare(kernels, dtype, form, tokens, hidden, config, held=None, down_form=None, chosen=None):
    held = held or range(config.count)
    gate_up = random_stack(form, 2 * len(held), config.width, hidden, dtype)
    down = random_stack(down_form or form, len(held), hidden, config.width, dtype)
    x, parts, outputs = randn(tokens, hidden, dtype=dtype), random_parts(tokens, config), []
    if chosen is not None:
        parts[0, range(tokens), chosen] += 30
    for each in (kernels, TWINS):
        out = torch.full((config.active, tokens, hidden), torch.nan, device=DEVICE)
        stacks = (each.arrange_experts(stack, dtype) for stack in (gate_up, down))
        each.run_experts(x, routed(each, parts, config, dtype), held, *stacks, out)
        outputs.append(out.flatten(0, 1))
    assert_close(*outputs, dtype)


@pytest.mark.parametrize("tokens", [1, 6, 100])
@pytest.mark.parametrize("form", FORMATS)
def test_experts(either_set, dtype, form, tokens):
    if GPU:
        compare(either_set, dtype, FORMATS[form], tokens, CONFIG.hidden, replace(CONFIG.experts, count=14))
    else:
        compare(
            either_set, dtype, FORMATS[form], min(tokens, 20), 128, replace(CONFIG.experts, count=3, active=2, width=64)
        )


@pytest.mark.parametrize("sizes", [(16, 17, 32, 33, 64, 65, 0, 1), (32, 33, 64, 65, 128, 129, 160, 1)])
def test_each_group_takes_a_tile_that_holds_it(kernels, sizes):
    chosen = [expert for expert, size in enumerate(sizes) for _ in range(size)]
    config = replace(CONFIG.experts, count=len(sizes), active=1, width=64)
    compare(kernels, torch.float16, NVFP4, len(chosen), 128, config, chosen=chosen)


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("form", ["nvfp4", "int4 by 32"])
def test_rows_long_enough_to_be_spread_among_threads(kernels, form, tokens):
    compare(kernels, torch.float16, FORMATS[form], tokens, 512, replace(CONFIG.experts, count=8, active=1, width=128))


@pytest.mark.parametrize("form", FORMATS)
def test_sizes_that_fill_no_tile(either_set, form):
    compare(either_set, torch.float16, FORMATS[form], 5, 160, replace(CONFIG.experts, count=3, active=2, width=96))


@pytest.mark.parametrize("group", [32, 128, 192])
def test_rows_with_several_words_of_zeros(either_set, group):
    config = replace(CONFIG.experts, count=1, active=1, width=32)
    compare(either_set, torch.float16, Format("int4", (1, group)), 1, 11 * group, config)


@pytest.mark.parametrize("form", ["nvfp4", "int4 by 32", "int4 by 128", "block fp8"])
def test_experts_stay_packed_at_the_size_that_the_plan_counts(kernels, form):
    config = replace(CONFIG, hidden=256, experts=replace(CONFIG.experts, width=128))
    stacks = (random_stack(FORMATS[form], *shape, torch.float16) for shape in ((2, 128, 256), (1, 256, 128)))
    tensors = [part for stack in stacks for part in kernels.arrange_experts(stack, torch.float16).tensors()]
    planned = expert_bytes(config, ExpertFormats(FORMATS[form], FORMATS[form]), 2)
    assert sum(part.nbytes for part in tensors if part is not None) == planned < 0.55 * 3 * 128 * 256 * 2


@pytest.mark.parametrize("tokens", [3, 12])
def test_a_rank_runs_only_the_experts_that_it_holds(either_set, tokens):
    compare(
        either_set, torch.float16, NVFP4, tokens, 64, replace(CONFIG.experts, count=7, active=3, width=64), range(2, 5)
    )
