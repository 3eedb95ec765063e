import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

from flashover.bench import chart, run, workloads
from flashover.bench.rates import check_routing, experts_in_use, steady_rates
from flashover.bench.results import Figure, Hardware, Results
from flashover.checkpoint.opening import open_checkpoint
from flashover.cli import app
from flashover.plan import planner
from flashover.plan.description import expected_devices
from flashover.spec.cards import read_cards
from flashover.spec.config import ExpertsConfig
from flashover.spec.errors import EngineError, SettingsError
from flashover.spec.settings import Settings
from flashover.wire.reports import Report
from flashover.wire.steps import Limits
from tests.oracle import random_model, randomise
from tools.demo.mtp import Mtp, add_to_checkpoint

SMALL = {  # sequences, prompt and answer
    "decode-1k": (1, 40, 30),
    "decode-64k": (1, 4000, 30),
    "decode-32": (3, 8, 30),
    "http-32": (1, 8, 30),  # on a busy machine, one stream could end before another had connected
    "round": (1, 40, 30),
    "speculate-usual": (1, 100, 100),
    "speculate-hard": (1, 100, 100),
    "speculate-copy": (1, 100, 100),
    "prefill-8k": (1, 100, 1),
    "flow-4x64k": (3, 200, 10),
    "turn": (1, 300, 800),
    "agents": (2, 200, 2),
    "resume-host": (1, 1400, 600),
    "resume-disk": (1, 1400, 600),
}
RATES = ["decode-1k", "decode-32", "http-32", "round", "prefill-8k"]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on a model of two layers, with works to match."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads that spin for each other crawl on a busy machine
    sizes = {key: dict(zip(("sequences", "prompt", "answer"), each, strict=True)) for key, each in SMALL.items()}
    small = [
        replace(workload, large=False, **sizes[workload.key])
        for workload in workloads.WORKLOADS
        if workload.key in SMALL
    ]
    monkeypatch.setattr(workloads, "WORKLOADS", small)
    monkeypatch.setattr(run.rates, "_TRACED_STEPS", 2)

    def bench(*flags, router=None):
        layers = ["linear_attention", "full_attention"]
        model = random_model(num_hidden_layers=2, layer_types=layers, ple_layer_ids=[1], max_position_embeddings=2048)
        if router is not None:
            model.model.layers[1].mlp.gate.weight.data.fill_(router)
        model.save_pretrained(tmp_path / "model")
        add_to_checkpoint(tmp_path / "model", randomise(Mtp(model.config)))
        return CliRunner().invoke(app, ["bench", str(tmp_path / "model"), "--device", "cpu", *map(str, flags)])

    return bench


@pytest.mark.slow
def test_every_kind_of_work_is_measured_and_written(bench, tmp_path):
    done = bench("--breakdown", "--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg")
    assert done.exception is None
    found = json.loads((tmp_path / "a.json").read_text())
    figures, breakdowns = found["figures"], found["breakdowns"]
    assert (found["format"], found["random_weights"], found["hardware"]["device"]) == (1, False, "CPU")
    assert found["versions"]["torch"] == torch.__version__
    assert (sorted(figures), list(found["left_out"]), found["failures"]) == (sorted(RATES), ["decode-64k"], {})
    for figure in figures.values():
        assert figure["share"] == figure["rate"] / figure["roofline"] > 0
        assert figure["title"] in done.output
        assert figure["title"] in (tmp_path / "a.svg").read_text()
    assert figures["http-32"]["of_baseline"] == figures["http-32"]["rate"] / figures["decode-32"]["rate"]
    assert figures["decode-1k"]["step_bytes"] < figures["decode-32"]["step_bytes"]
    assert "decode-64k: left out. It needs a context of 4,030 tokens" in done.output
    cost, even = re.search(r"A round with 4 drafts .* (\S+) plain steps. It pays from (\S+) acc", done.output).groups()
    assert float(even) == pytest.approx(float(cost) - 1)

    assert sorted(breakdowns) == sorted(set(RATES) - {"http-32"})
    launches = {key: sum(kernel["launches"] for kernel in each["kernels"]) for key, each in breakdowns.items()}
    assert launches["round"] > launches["decode-1k"] > 0
    assert (breakdowns["decode-1k"]["steps"], breakdowns["prefill-8k"]["steps"]) == (2, 1)
    assert "aten::" in done.output

    usual, hard, copy = (found["speculation"][f"speculate-{text}"] for text in ("usual", "hard", "copy"))
    assert hard["tokens"] == 1 <= usual["tokens"] < 3 < copy["tokens"]
    assert 0 < hard["drafts"] <= usual["drafts"] < copy["drafts"]

    flow = found["flows"]["flow-4x64k"]
    assert flow["longest_gap"] > 0
    assert flow["prefill"] > 3 * 200 / flow["seconds"]
    assert found["turn"] > 0


@pytest.mark.slow
def test_the_works_on_prefix_reuse_go_through_the_host_and_the_disk(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "ONLOOKER", 640)
    page = 64 * (2 * 2 * 32 + 8) * 4
    done = bench("--only", "agents,resume", "--kv-cache-memory-bytes", 44 * page, "--json", tmp_path / "a.json")
    assert done.exception is None
    found = json.loads((tmp_path / "a.json").read_text())
    assert (found["left_out"], found["failures"]) == ({}, {})
    assert 0.95 < found["agents"]["reused"] <= 1 and found["agents"]["turns"] > 10
    assert found["from_disk"]["size"] > 1400 // 64 * page and min(found["from_host"].values()) > 0
    assert done.output.count("starts answering after") == 2


@pytest.mark.slow
@pytest.mark.parametrize("value, message", [(0.0, "Routing collapsed: layer 1"), (torch.nan, "not finite")])
def test_a_broken_model_gives_no_figures(bench, tmp_path, value, message):
    done = bench("--only", "decode-1k", "--json", tmp_path / "a.json", router=value)
    assert isinstance(done.exception, EngineError)
    assert message in str(done.exception)
    assert "Roofline" not in done.output
    assert not (tmp_path / "a.json").exists()


@pytest.fixture
def on_an_h100(monkeypatch):
    """Engines are planned but not started, and every figure is made up. Returns the works of each engine."""
    engines = []

    class Planned:
        def __init__(self, imposed, hf_overrides, **settings):
            census, machines = open_checkpoint(settings["model"]).census, expected_devices(read_cards("h100"), None)
            own = planner.plan(census, machines, Settings(**settings)).capacity
            sizes = own.slots - 1, own.pages - 1, own.page_size, own.max_model_len, own.step_tokens
            self.limits = Limits(*sizes, drafts=own.drafts)
            engines.append([])

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def _report(self, ceilings):
            return Report("H100", "bfloat16", {}, 3e12, 8e14, 0, 0, 0, [], [])

    def measure(engine, workload, *_):
        engines[-1].append(workload.key)
        return Figure(workload, [1.0], 2.0, "memory", 1, 500, 0, engine.limits)

    monkeypatch.setattr(run, "_ImposingEngine", Planned)
    monkeypatch.setattr(run.rates, "measure", measure)
    return engines


def measured(model, only, **settings):
    benchmark = run.Benchmark(Settings(model, **settings), None, lambda _: None)
    benchmark.run(workloads.choose(only))
    return benchmark.results


def test_one_h100_takes_every_rate_on_three_engines(on_an_h100):
    assert not measured("synthetic:nvfp4", "decode,http,round,prefill").left_out
    assert [len(keys) for keys in on_an_h100] == [6, 2, 1] and "decode-256k" in on_an_h100[0]


def test_where_no_expert_may_leave_the_longest_context_takes_a_fourth(on_an_h100):
    assert not measured("synthetic:nvfp4", "decode,http,round,prefill", expert_device_memory=1 << 40).left_out
    usual = ["decode-1k", "decode-64k", "decode-8", "prefill-8k", "prefill-64k"]
    assert on_an_h100 == [usual, ["decode-256k"], ["decode-32", "http-32"], ["round"]]


def test_small_works_share_the_engine_of_a_large_one(on_an_h100):
    measured("synthetic:nvfp4", "decode-1k, decode-8,decode-32")
    assert on_an_h100 == [["decode-1k", "decode-8", "decode-32"]]


def test_what_cannot_fit_is_left_out_with_its_reason(on_an_h100):
    results = measured("synthetic:awq", "decode", expert_device_memory=1 << 40)
    assert sorted(results.figures) == ["decode-1k", "decode-64k", "decode-8"]
    assert "The model does not fit" in results.left_out["decode-256k"]
    assert "It does not fit the engine's 32 sequences" in results.left_out["decode-32"]
    results = measured("synthetic:nvfp4", "decode,round", max_num_seqs=8, max_model_len=4096, speculative_tokens=0)
    assert sorted(results.figures) == ["decode-1k", "decode-8"]
    assert "--max-num-seqs is 8" in results.left_out["decode-32"]


def test_a_failure_costs_no_other_figure(on_an_h100, monkeypatch, tmp_path):
    def measure(engine, workload, *rest, measure=run.rates.measure):
        if workload.key == "decode-8":
            raise EngineError("The card fell off the bus.")
        return measure(engine, workload, *rest)

    monkeypatch.setattr(run.rates, "measure", measure)
    flags = "--only", "decode-1k,decode-8,round", "--json", str(tmp_path / "a.json")
    done = CliRunner().invoke(app, ["bench", "synthetic:nvfp4", *flags])
    assert str(done.exception) == "decode-8: failed. The card fell off the bus."
    assert "random weights" in done.output
    found = json.loads((tmp_path / "a.json").read_text())
    assert (sorted(found["figures"]), list(found["failures"])) == (["decode-1k", "round"], ["decode-8"])


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--only decode-2k", "'decode-2k', which is no work. Choose among decode-1k"),
        ("--only decode,", "'', which is no work"),
        ("--json missing/a.json", "Cannot write missing/a.json: No such file"),
        ("--json new.json --chart .", "Cannot write .: Is a directory"),
        ("--json old --chart ./old", "both name old"),
        ("--json old --only turn --chart new.svg", "--only names none"),
        ("--json old --only decode-64k", "No work could run"),
    ],
)
def test_bad_flags_are_refused_before_any_engine_starts(on_an_h100, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("kept")
    error = CliRunner().invoke(app, ["bench", *flags.split()]).exception
    assert isinstance(error, SettingsError)
    assert message in str(error)
    assert (on_an_h100, {file.name: file.read_text() for file in tmp_path.iterdir()}) == ([], {"old": "kept"})


@pytest.mark.parametrize("kernels, note", [("v100", "the V100's kernels"), ("rtx", "an RTX card's kernels")])
def test_a_kernel_set_is_named_only_where_a_card_ran_it(kernels, note):
    for device, notes in ("NVIDIA H100", [note]), ("CPU", []):
        results = Results(Settings(kernels=kernels), None, "", {}, Hardware(device, "float16", 1e9, 1e9))
        assert results.conditions == ["float16", *notes]


def test_the_chart_is_well_formed_whatever_the_model_is_called():
    results = Results(Settings('</text><script a="&\x00\udcff'), None, "", {}, Hardware("CPU", "float32", 1e9, 1e9))
    for workload, rate in zip(workloads.WORKLOADS, (25.0, 300.0), strict=False):
        results.figures[workload.key] = Figure(workload, [rate], 100.0, "memory", 1, 8, 0, Limits(1, 1, 1, 1, 1))
    root = ElementTree.fromstring(chart.draw(results).encode())
    assert root.find("{*}title").text == '</text><script a="&?? on CPU'
    roofs, rates = ([float(x.get("width")) for x in root.findall(f"*[@class='{name}']")] for name in ("roof", "rate"))
    assert rates == [roofs[0] / 4, roofs[1]]


def test_rates_count_only_while_every_sequence_decodes():
    early, late = [0, 50, 100, 101, 102, 104, 106, 110, 114], [100, 101, 102, 104, 106, 110, 114, 114.1]
    assert steady_rates([early, late]) == [2, 1, 0.5]
    with pytest.raises(EngineError, match="never decoded together"):
        steady_rates([[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]])


def test_routing_is_judged_by_entropy():
    config = ExpertsConfig(count=512, active=10, width=640, shared_width=640, renormalise=True)
    assert experts_in_use([7] * 100 + [0] * 412) == pytest.approx(100)
    assert check_routing([[3] * 512], config) == pytest.approx(512)
    with pytest.raises(EngineError, match="layer 1"):
        check_routing([[3] * 512, [10_000] * 20 + [1] * 492], config)


@pytest.mark.slow
def test_a_trained_model_that_loops_does_not_make_hard_text_look_like_a_copy(monkeypatch, tmp_path):
    (hard,) = (each for each in workloads.WORKLOADS if each.key == "speculate-hard")
    monkeypatch.setattr(workloads, "WORKLOADS", [replace(hard, answer=200)])
    flags = "--device", "cpu", "--max-num-seqs", "1", "--json", str(tmp_path / "a.json")
    assert CliRunner().invoke(app, ["bench", "demo", *flags]).exception is None
    assert json.loads((tmp_path / "a.json").read_text())["speculation"]["speculate-hard"]["drafts"] < 1
