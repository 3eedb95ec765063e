import re
import subprocess
import sys

import pytest
import torch

from flashover import Engine
from flashover.launch import latency
from flashover.launch.benchmark import check_routing, experts_in_use
from flashover.spec.config import ExpertsConfig
from flashover.spec.errors import EngineError
from tests.oracle import random_model, randomise
from tools.demo.mtp import Mtp, add_to_checkpoint


def bench(model, folder):
    model.save_pretrained(folder)
    add_to_checkpoint(folder, randomise(Mtp(model.config)))
    command = [sys.executable, "-m", "flashover", "bench", str(folder), "--max-num-seqs", "1", "--device", "cpu"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def model():
    layers = ["linear_attention", "full_attention"]
    return random_model(num_hidden_layers=2, layer_types=layers, ple_layer_ids=[1], max_position_embeddings=2048)


@pytest.mark.slow
def test_a_figure_stands_beside_its_roofline(model, tmp_path):
    run = bench(model, tmp_path)
    assert run.returncode == 0, run.stderr
    row = re.search(r"Decode, 1 sequence, 1K context +([\d,]+) +\S+ +([\d,]+)", run.stdout)
    rate, roofline = (int(text.replace(",", "")) for text in row.groups())
    assert 0 < rate < roofline
    assert "Left out, since it does not fit this engine's limits: Prefill, 8K prompt" in run.stdout
    assert "Left out, since it does not fit this engine's limits: 4 x 64K" in run.stdout
    cost, even = re.search(r"A round with 4 drafts .* (\S+) plain steps. It pays from (\S+) acc", run.stdout).groups()
    assert float(even) == pytest.approx(float(cost) - 1)


@pytest.mark.slow
def test_gaps_and_turns_are_timed(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(latency, "_ANSWER", 20)
    with Engine(tmp_path, device="cpu", max_num_seqs=3) as engine:
        cell = latency.Cell(3, 1024)
        assert (cell.at_once(engine.limits), latency.CELLS[0].at_once(engine.limits)) == (2, 0)
        flow = latency.measure_flow(engine, cell)
        assert 0 < flow.longest_gap < flow.seconds
        assert flow.prefill > 3 * 1024 / flow.seconds
        before = engine._frontend.client.load.cached_tokens
        assert latency.measure_turn(engine, 1000) > 0
        assert engine._frontend.client.load.cached_tokens - before == 1000 + 1200 + 1400


@pytest.mark.slow
@pytest.mark.parametrize("value, message", [(0.0, "Routing collapsed: layer 1"), (torch.nan, "not finite")])
def test_a_broken_model_gives_no_figures(model, tmp_path, value, message):
    model.model.layers[1].mlp.gate.weight.data.fill_(value)
    run = bench(model, tmp_path)
    assert run.returncode == 1
    assert message in run.stderr
    assert "Tokens/s" not in run.stdout


def test_routing_is_judged_by_entropy():
    config = ExpertsConfig(count=512, active=10, width=640, shared_width=640, renormalise=True)
    assert experts_in_use([7] * 100 + [0] * 412) == pytest.approx(100)
    check_routing([[3] * 512], config)
    with pytest.raises(EngineError, match="layer 1"):
        check_routing([[3] * 512, [10_000] * 20 + [1] * 492], config)
