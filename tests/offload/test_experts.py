"""The whole runner with its experts in every tier, against the same steps with all of them on the device."""

import math
import os
import random
import signal
from dataclasses import replace

import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.offload.expert_files import ExpertFiles
from flashover.plan import experts, planner
from flashover.plan.types import ExpertSplit
from flashover.runner.device import choose_device, survey
from flashover.spec.errors import CheckpointError, EngineError
from flashover.wire.steps import Sampling
from tests import gguf_files
from tests.driver import DEFAULTS, Driver
from tests.kernels.cases import v100_set
from tests.local import Local, prompt
from tests.mtp import save_with_mtp
from tests.oracle import SMALL, random_model
from tests.paces import fix_pace
from tests.quantise import WIDE, write_checkpoint

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
SETS = [("cpu", "auto"), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("auto", "v100"))]
LIMITS = {"max_model_len": 512, "max_num_batched_tokens": 128}
SCORED = Sampling(3.0, seed=1, logprobs=3)
# The model has 4 layers of 8 experts. Its pages have room for about as many again.
SPLITS = {
    "a small cache": ExpertSplit(berths=7, pinned=8),
    "no cache": ExpertSplit(berths=0, pinned=8),
    "streamed": ExpertSplit(berths=7, pinned=8, staging=4),
    "some never leave": ExpertSplit(berths=14, pinned=5, borrows=True, workspace=4, staging=2),
    "all fit while idle": ExpertSplit(berths=6, pinned=8, borrows=True, workspace=9, staging=3),
    "files": ExpertSplit(berths=3, pinned=3, in_files=True, borrows=True, workspace=2, staging=2),
}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(experts, "SMALL_STEP", 16)
    monkeypatch.setattr(experts, "STREAMED_STEP", 48)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("model"))[0]


def planned(model, split, hf_overrides=None, **settings):
    """Return the arguments of a `Driver` whose experts are divided by `split`."""
    own = replace(DEFAULTS, **LIMITS | settings)
    census = open_checkpoint(str(model), hf_overrides).census
    plan = planner.plan(census, [survey(choose_device(own.device))], own)
    capacity = replace(plan.capacity, pages=12, host_snapshots=0, snapshots=2)
    plan = replace(plan, stages=(replace(plan.stages[0], experts=split),), capacity=capacity)
    return LIMITS | settings | {"plan": plan, "hf_overrides": hf_overrides}


def on_set(model, split, device, kernels, **settings):
    arguments = planned(model, split, device=device, dtype="float32" if device == "cpu" else "float16", **settings)
    return Local(model, kernels=v100_set() if kernels == "v100" else None, **arguments)


def audit(cache):
    """Each expert is at home or in the berth that it owns, and the host's counts are the device's."""
    directory = cache.store.directory
    owners, berths = directory.owners.tolist(), directory.berths.tolist()
    places, homes = directory.places.tolist(), directory.homes.tolist()
    where = {owner: berth for owner, berth in zip(owners, berths, strict=True) if owner < directory.vacant}
    assert len(where) == sum(owner < directory.vacant for owner in owners)
    for layer in range(directory.layers):
        for expert in range(layer * directory.lanes, layer * directory.lanes + len(directory.held)):
            assert places[expert] == where.get(expert, homes[expert]) != -1
    assert cache.size == sum(owner != directory.lent for owner in owners)
    assert not cache.complete or len(where) == cache.store.count
    return len(where)


def converse(engine, haul_tokens):
    """Long and short prompts together, a turn that resumes, and then a short request alone."""
    rng = random.Random(0)
    prompts = [rng.choices(range(200), k=length) for length in (330, 70, 30)]
    fix_pace(engine.scheduler, 64, haul_tokens, short=40)
    answers = engine.updates(*(engine.request(each, 9, SCORED) for each in prompts))
    answers += engine.updates(engine.request([*prompts[0], 1, 2, 3], 6, SCORED))
    assert answers[-1][0].cached == 329
    prefixes = engine.scheduler._prefixes
    for snapshot in list(prefixes.tree.snapshots.values()):
        prefixes.tiers.drop(snapshot)
    answers += engine.updates(engine.request(prompts[2][:5], 6, SCORED))
    return [[(update.tokens, update.scores) for update in updates] for updates in answers]


@pytest.fixture(scope="module", params=[0, 128], ids=["chunks", "hauls"])
def haul_tokens(request):
    return request.param


@pytest.fixture(scope="module", params=["cpu", CUDA])
def reference(request, folder, haul_tokens):
    return request.param, converse(Local(folder, **planned(folder, None, device=request.param)), haul_tokens)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in SPLITS])
def test_the_same_steps_give_the_same_bits(folder, reference, haul_tokens, name):
    device, expected = reference
    engine = Local(folder, **planned(folder, SPLITS[name], device=device))
    cache, seen = engine.runner.stage.expert_cache, []
    engine.after_launch = lambda plan: seen.append((audit(cache), cache.size, cache.complete))
    idle = audit(cache)
    assert converse(engine, haul_tokens) == expected
    assert idle == min(32, len(cache.store.directory.owners))
    if SPLITS[name].borrows:
        assert min(size for _, size, _ in seen) < seen[-1][1] - 16
    if name == "all fit while idle":
        assert seen[-1][2] and not all(complete for *_, complete in seen)
    else:
        assert engine.runner.report().experts.choices > 0


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_experts_get_an_idle_prefix_s_pages_and_the_prefix_comes_back_whole(folder, device, monkeypatch):
    arguments = planned(folder, ExpertSplit(berths=4, pinned=8, borrows=True), device=device)
    arguments["plan"] = replace(arguments["plan"], capacity=replace(arguments["plan"].capacity, host_snapshots=20))
    given, found = prompt(330), []
    for idle in 0.0, math.inf:
        monkeypatch.setattr("flashover.scheduler.prefixes._IDLE", idle)
        engine = Local(folder, **arguments)
        engine.generate([given], 1), engine.generate([[1, 2, 3]], 3)
        berths = engine.runner.stage.expert_cache.size
        (updates,) = engine.updates(engine.request([*given, 1, 2, 3], 4, SCORED))
        found.append((berths, engine.scheduler.load.fetched_tokens, updates))
    (more, fetched, moved), (fewer, none, stayed) = found
    assert more > fewer and (fetched, none) == (320, 0) and moved == stayed and moved[0].cached == 329


@pytest.fixture(scope="module", params=["cpu", CUDA])
def unlike(request, tmp_path_factory, haul_tokens):
    """A GGUF whose layers' experts have three sizes, and its answers with all of them on the device."""
    model = gguf_files.small_model(hidden_size=64, ple_embed_dim=128, moe_intermediate_size=64, num_experts=8)
    types = "Q4_0", "Q8_0", "IQ4_NL", "F16", "Q4_0"
    tensors, _ = gguf_files.quantised(model, lambda name, _: "exps" in name and types[int(name.split(".")[1])])
    file = gguf_files.write(tmp_path_factory.mktemp("unlike") / "model.gguf", gguf_files.keys_of(model), tensors)
    return file, request.param, converse(Local(file, **planned(file, None, device=request.param)), haul_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["some never leave", "all fit while idle", "files"])
def test_layers_of_unlike_sizes_give_the_same_bits_and_take_only_their_own_bytes(unlike, haul_tokens, name):
    file, device, expected = unlike
    engine = Local(file, **planned(file, SPLITS[name], device=device))
    cache, seen = engine.runner.stage.expert_cache, []
    store, directory = cache.store, cache.store.directory

    def check(plan):
        owners = [(berth, owner) for berth, owner in enumerate(directory.owners.tolist()) if owner < directory.vacant]
        assert all(directory.size_of(berth) == store.sizes[owner // directory.lanes] for berth, owner in owners)
        seen.append(audit(cache))

    engine.after_launch = check
    assert converse(engine, haul_tokens) == expected
    assert min(seen) < max(seen)
    if device == "cpu":  # a card pads rows of 64 columns, which no real model has
        stacks = (stack for layer in open_checkpoint(str(file)).inventory.experts[:4] for stack in layer.values())
        one_of_each = sum(stack.parts[0][0].bytes for stack in stacks) + 3 * 64 * 64 * 2  # the F16 layer is widened
        assert len(set(store.sizes)) == 3 and store._host.data.nbytes == SPLITS[name].pinned * one_of_each


def test_no_expert_leaves_while_there_is_room_for_it(folder):
    split = ExpertSplit(berths=26, pinned=8, borrows=True, workspace=9, staging=3)
    engine = Local(folder, **planned(folder, split, speculative_tokens=0))
    cache, seen = engine.runner.stage.expert_cache, []
    engine.after_launch = lambda plan: seen.append((audit(cache), cache.size))
    engine.generate([range(200)], 3)
    assert {count for count, _ in seen} == {32} and len({size for _, size in seen}) > 1
    use = engine.runner.report().experts
    assert (use.choices, use.misses) == (2 * 4 * 3 + 4 * 3, 0)


def test_one_small_step_between_large_ones_fetches_nothing_for_their_workspace(folder):
    """The scheduler times such steps, and takes them for ones that only decode."""
    split = ExpertSplit(berths=22, pinned=8, borrows=True, workspace=9, staging=3)
    driver = Driver(folder, **planned(folder, split, speculative_tokens=0))
    cache, complete = driver.runner.stage.expert_cache, []
    driver.admit(0, range(100))
    driver.admit(1, [5])
    for counts in {1: 1}, {0: 50}, {1: 1}, {0: 50}, {1: 1}, {1: 1}:
        driver.step(counts)
        complete.append(cache.complete)
    assert complete == [True, False, False, False, False, True] and audit(cache) == 32


def test_the_least_used_experts_leave_when_berths_are_lent(folder):
    split = ExpertSplit(berths=20, pinned=8)
    cache = Driver(folder, **planned(folder, split, speculative_tokens=0)).runner.stage.expert_cache
    directory = cache.store.directory
    owners = directory.owners.clone()
    directory.recent[owners] = torch.randperm(20, generator=torch.Generator().manual_seed(0)).float()
    cache.lend(range(3, 10))
    assert audit(cache) == 13
    assert sorted(directory.recent[directory.owners[directory.owners < directory.vacant]].tolist()) == [*range(7, 20)]


@pytest.mark.parametrize("keys", ["auto", "int8"])
@pytest.mark.parametrize("device, kernels", SETS)
def test_bytes_that_experts_leave_in_pages_do_no_harm(folder, device, kernels, keys):
    """Bytes of all ones are NaN in every float type."""
    answers = []
    for byte in 0, 255:
        engine = on_set(folder, None, device, kernels, kv_cache_dtype=keys, speculative_tokens=2)
        for tensor in engine.runner.stage.paged_state():
            tensor.view(torch.uint8).fill_(byte)
        updates = (
            engine.updates(engine.request(range(61), 7, SCORED))[0] + engine.updates(engine.request([5], 3, SCORED))[0]
        )
        answers.append([(update.tokens, update.scores, update.finish) for update in updates])
    assert answers[0] == answers[1] and answers[0][-1][-1] == "length"


@pytest.mark.gpu
@pytest.mark.slow
def test_at_the_real_width_no_kernel_overtakes_the_copy_of_its_expert():
    """Only at this width does an H100 run its own kernels, which start beside that copy."""
    changes = {"num_hidden_layers": 4, "ngram_vocab_size_base": 5000, "vocab_size": 32768, "eos_token_id": 7}
    answers = []
    for split in None, ExpertSplit(berths=400, pinned=512):
        arguments = planned("synthetic:nvfp4", split, changes, device="cuda", dtype="bfloat16", max_num_seqs=4)
        engine = Local("synthetic:nvfp4", **arguments)
        requests = (engine.request(range(100 * n, 100 * n + 20), 40 * n, SCORED) for n in (1, 2, 4))
        answers.append([[(each.tokens, each.scores) for each in own] for own in engine.updates(*requests)])
    assert answers[0] == answers[1]
    assert sum(len(tokens) for tokens, _ in answers[0][-1]) == 160


def mixed_by_layer(layer, projection):
    return ["nvfp4", "fp8-block", "awq-32", "bf16"][(layer + (projection == "down")) % 4]


@pytest.mark.slow
@pytest.mark.parametrize("device, kernels", SETS)
def test_every_format_comes_from_the_checkpoint_s_own_files(tmp_path, device, kernels):
    write_checkpoint(random_model(**WIDE), tmp_path, experts=mixed_by_layer, files=3)
    answers = []
    for split in None, SPLITS["files"]:
        engine = on_set(tmp_path, split, device, kernels)
        (updates,) = engine.updates(engine.request(range(150), 8, SCORED))
        answers.append([(update.tokens, update.scores) for update in updates])
    assert answers[0] == answers[1]
    assert engine.runner.stage.expert_cache.store.files.pulse > 3 * 4


@pytest.mark.slow
def test_the_triton_kernels_take_synthetic_experts_from_files():
    """Without a GPU they run in the interpreter, which is what tries the wait for the reader."""
    gpu = torch.cuda.is_available()
    triton = triton_kernels(Card.of(torch.device("cuda")) if gpu else Card(4, 1 << 17))
    changes = {name: value for name, value in SMALL.items() if name != "rope_parameters"} | {"num_hidden_layers": 2}
    names, answers = ("admit_experts", "await_records", "move_records"), []
    kernels = triton if gpu else replace(type(triton)(), **{name: getattr(triton, name) for name in names})
    for split in None, replace(SPLITS["files"], borrows=False):
        arguments = planned("synthetic:nvfp4", split, changes, device="cuda" if gpu else "cpu", speculative_tokens=0)
        driver = Driver("synthetic:nvfp4", kernels, **arguments)
        answers.append(driver.logits([list(range(62))], [{0: 60}, {0: 1}, {0: 1}])[0])
    assert torch.equal(*answers)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("fault", ["killed", "stopped", "truncated", "overwritten"])
def test_a_reader_that_fails_gives_an_error_and_no_token(tmp_path, monkeypatch, device, fault):
    monkeypatch.setattr(ExpertFiles, "patience", 0.5)
    random_model().save_pretrained(tmp_path)
    driver = Driver(tmp_path, **planned(tmp_path, ExpertSplit(0, 0, in_files=True), device=device))
    reader = driver.runner.stage.expert_cache.store.files._reader
    file = tmp_path / "model.safetensors"
    if fault == "truncated":
        os.truncate(file, 100)
    elif fault == "overwritten":
        file.write_bytes(bytes(file.stat().st_size))
    else:
        reader.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    driver.admit(0, [1, 2, 3])
    error, words = {
        "killed": (EngineError, "The expert reader ended"),
        "stopped": (EngineError, "No expert came from the files"),
        "truncated": (CheckpointError, "was truncated"),
        "overwritten": (CheckpointError, "was written to"),
    }[fault]
    with pytest.raises(error, match=words):
        result = driver.step({0: 3})[0]
        assert result.failed and not result.tokens  # a card cannot raise, so there the next step does
        driver.step({0: 1})
    if fault != "stopped":
        with pytest.raises(error, match=words):
            driver.runner.stage.expert_cache.store.files.watch()
