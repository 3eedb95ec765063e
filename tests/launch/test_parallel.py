"""Several ranks on one host, through `Engine`."""

import logging
import os
import signal
import time
from pathlib import Path

import pytest

from flashover import Engine, EngineError, SamplingParams, SettingsError
from tests.launch.impatience import IN_TIME, TOO_LONG
from tests.launch.running import all_gone, children_of, eventually
from tests.local import prompt
from tests.oracle import random_model

pytestmark = pytest.mark.slow

# The pages hold three or five times 64 tokens, and each answer grows to three of them.
TIGHT = {"max_model_len": 192, "max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 110_000}
PROMPTS = [prompt(length, length) for length in (60, 50, 3, 45, 100)]
GREEDY = [SamplingParams(max_tokens=135 - len(each), temperature=0, ignore_eos=True) for each in PROMPTS]
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    random_model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def one_device(model):
    with Engine(model, device="cpu", dtype="float32", max_model_len=192, max_num_seqs=8) as engine:
        return [output.token_ids for output in engine.generate(PROMPTS, GREEDY)]


@pytest.mark.parametrize(
    "layout, names, line",
    [
        pytest.param(
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            {"scheduler", "runner", "runner1", "runner2", "runner3"},
            "on 2 x CPU (ranks 2, 3)",
            id="TP2 with PP2",
        ),
        pytest.param(
            {"stage_layers": [1, 2, 1], "ple_host_memory": "4Ki"},
            {"scheduler", "runner", "runner1", "runner2", "ple"},
            "Stage 1: layers 1-2 on 1 x CPU (rank 1)",
            id="PP3, with file rows",
        ),
    ],
)
def test_a_plan_gives_one_device_s_tokens_through_evictions(model, one_device, caplog, layout, names, line):
    caplog.set_level(logging.INFO, "flashover")
    before = children_of(os.getpid()).items()
    with Engine(model, device="cpu", dtype="float32", **TIGHT, **layout) as engine:
        children = dict(children_of(os.getpid()).items() - before)
        engine._report()  # starts the counts
        assert [output.token_ids for output in engine.generate(PROMPTS, GREEDY)] == one_device
        assert engine._leader.client.load.evictions > 0
        assert all(map(sum, engine._report().expert_tokens))
    assert (set(children), line in caplog.text) == (names, True)
    assert all_gone(children)


HAULING = """
    from flashover.scheduler.scheduler import Scheduler
    from tests.paces import fix_pace
    start = Scheduler.__init__
    def start_hauling(self, limits):
        start(self, limits)
        fix_pace(self, 8, haul_tokens=16, leg_layers=lambda: open({file!r}, "a").write("."))  # which returns 1
    Scheduler.__init__ = start_hauling
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_ranks_haul_prompts_whose_rows_are_in_files(model, one_device, device, tmp_path, in_children):
    in_children(HAULING.format(file=str(legs := tmp_path / "a dot for each leg")), "scheduler")
    layout = {"tensor_parallel_size": 2, "ple_device_memory": "4Ki", "ple_host_memory": "4Ki"}
    with Engine(model, device=device, dtype="float32", **TIGHT, **layout) as engine:
        assert engine.limits.rows_in_files
        assert [output.token_ids for output in engine.generate(PROMPTS, GREEDY)] == one_device
    assert len(legs.read_text()) > 8


@pytest.mark.gpu
def test_four_ranks_and_the_worker_on_one_card_give_one_device_s_tokens(model, one_device):
    layout = {"tensor_parallel_size": 2, "stage_layers": (2, 2), "ple_device_memory": "4Ki", "ple_host_memory": "4Ki"}
    with Engine(model, device="cuda:0", dtype="float32", **TIGHT, **layout) as engine:
        engine._report()  # starts the counts
        assert [output.token_ids for output in engine.generate(PROMPTS, GREEDY)] == one_device
        assert all(map(sum, engine._report().expert_tokens))


def test_a_layout_that_the_model_forbids_leaves_no_process(model):
    before = children_of(os.getpid())
    with pytest.raises(SettingsError, match="layers"):
        Engine(model, device="cpu", stage_layers=(3, 3))
    assert children_of(os.getpid()) == before


def assert_fails_in_time(engine, fault, complaint):
    stream = engine.stream("a", ENDLESS)
    next(stream)
    children = engine._leader._node.children
    fault(children)
    began = time.monotonic()
    with pytest.raises(EngineError, match=complaint):
        list(stream)
    eventually(lambda: all(child.poll() is not None for child in children.values()))
    assert time.monotonic() - began < IN_TIME


def two_ranks(**more):
    return Engine(device="cpu", max_model_len=4096, max_num_seqs=2, tensor_parallel_size=2, **more)


@pytest.mark.clocked
@pytest.mark.parametrize(
    "name, number, complaint",
    [
        ("runner1", signal.SIGKILL, "^Rank 1: The runner process was killed by SIGKILL"),
        ("ple", signal.SIGSTOP, "^The ple process hung or was stopped"),
    ],
)
def test_the_first_cause_is_named(impatient, capfd, name, number, complaint):
    with two_ranks(ple_host_memory=0) as engine:
        assert_fails_in_time(engine, lambda children: children[name].send_signal(number), complaint)
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture
def sabotage(tmp_path, in_children):
    """Return a call that has rank 1 run a statement, once, in its next step."""
    code = f"""
        import ctypes, pathlib, time
        from flashover.model.stage import Stage
        advance, order = Stage.advance, pathlib.Path({str(tmp_path / "order")!r})
        def obey(*arguments):
            if order.exists():
                exec(order.rename(order.with_name("taken")).read_text())
            return advance(*arguments)
        Stage.advance = obey
    """
    in_children(code, "runner1")

    def give(statement):
        Path(tmp_path, "draft").write_text(statement)
        Path(tmp_path, "draft").rename(tmp_path / "order")

    return give


@pytest.mark.clocked
def test_a_long_step_is_no_hang_but_a_stuck_one_is(impatient, sabotage, tmp_path):
    with two_ranks() as engine:
        sabotage(f"end = time.monotonic() + {TOO_LONG}\nwhile time.monotonic() < end: pass")
        assert len(engine.generate("a", SamplingParams(max_tokens=2, ignore_eos=True)).token_ids) == 2
        assert (tmp_path / "taken").exists()
        assert_fails_in_time(engine, lambda _: sabotage("time.sleep(600)"), "^Rank 1: The runner hung: its step")


SPIN = "any(False for _ in itertools.count())"


@pytest.mark.parametrize(
    "device, layout, fault, complaint",
    [
        ("cpu", "tensor", f"Group.sum = lambda *_: {SPIN}", "first sum .* did not end"),
        ("cpu", "pipeline", f"Pipe.receive = lambda *_: {SPIN}", "first hop from stage 0 to stage 1 did not end"),
        ("cpu", "tensor", "Group.sum = lambda *given, real=Group.sum: 0 * real(*given)", "first sum .* wrong values"),
        pytest.param(
            "cuda:0",
            "tensor",
            "Group.sum = lambda _, parts: torch.cuda._sleep(10**11) or parts",  # a kernel that spins for a minute
            "first sum .* did not end",
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["a sum spins", "a hop spins", "a sum is wrong", "a kernel spins"],
)
def test_a_link_that_does_not_work_stops_the_start(device, layout, fault, complaint, in_children):
    limit = 3 if "did not end" in complaint else 120  # a sum that is only wrong must be given the time to end
    code = f"""
        import itertools, torch
        from flashover.comm.world import Group, Pipe
        sys.modules["flashover.comm.first_contact"].LIMIT = {limit}
        {fault}
    """
    in_children(code, "runner1")
    with pytest.raises(EngineError, match=f"^Rank 1: The {complaint}.*NCCL_P2P_DISABLE=1"):
        Engine(device=device, max_model_len=64, max_num_seqs=1, **{f"{layout}_parallel_size": 2})


@pytest.mark.clocked
def test_a_scheduler_in_an_endless_loop_is_a_hang(impatient, in_children):
    code = f"""
        import itertools
        from flashover.scheduler.scheduler import Scheduler
        Scheduler.add = lambda *_: {SPIN}
    """
    in_children(code, "scheduler")
    with Engine(device="cpu", max_model_len=64, max_num_seqs=1) as engine:
        began = time.monotonic()
        with pytest.raises(EngineError, match="The scheduler hung"):
            engine.generate("a")
        assert time.monotonic() - began < IN_TIME
