import json
import re
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from flashover.cli import app

DOCS = Path(__file__).parents[2] / "docs"


def plan(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "flashover", "plan", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_plan_as_data_needs_no_torch():
    run = plan("synthetic:awq", "--gpus", "4xv100-32gb", "--host-memory", "64Gi", "--max-num-seqs", "16", "--json")
    found = json.loads(run.stdout)
    assert found["context_tokens"] >= 550_000
    assert found["stages"][0]["peak_memory"] <= 31.7 * 2**30
    assert found["ple"] == {"device": 0, "pinned": 51_200_245_760, "file": 0}
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_each_card_gets_a_bar():
    host = "--host-memory", "30Gi", "--ple-device-memory", "0"
    lines = plan("synthetic:nvfp4", "--gpus", "2xrtx8000,2xv100-32gb", *host).stdout.splitlines()
    bars = [line.split("[")[1].split("]")[0] for line in lines if line.startswith("  card")]
    assert [len(bar) for bar in bars] == [64] * 4
    assert "." in bars[0]
    assert "." not in bars[3]
    assert any(line.endswith("0.00 GiB pinned, 47.68 GiB in files") for line in lines)
    assert sum("for replicated weights" in line and " sums and 1 " in line for line in lines) == 2
    assert "with the exchanges, assuming 10 us each" in lines[-1]


def test_a_model_that_does_not_fit_says_what_would():
    run = plan("synthetic:nvfp4", "--gpus", "2xv100-32gb", "--expert-device-memory", "40Gi")
    assert run.returncode == 1
    assert "It would fit with no --expert-device-memory, or with 1 more v100-32gb." in run.stderr


def test_the_manual_shows_what_plan_prints():
    shown = re.findall(r"^\$ flashover plan (.+)\n((?:.*\n)*?)```", (DOCS / "planning.md").read_text(), re.M)
    assert len(shown) >= 2
    for command, text in shown:
        assert CliRunner().invoke(app, ["plan", *command.split()]).stdout == text


def test_the_manual_has_the_contexts_that_8_bits_give():
    weights, keys = ["--dense-dtype", "int8"], ["--kv-cache-dtype", "int8"]
    for row, flags in ("Neither", []), ("8-bit dense weights", weights), ("8-bit keys", keys), ("Both", weights + keys):
        commands = (
            ["plan", "synthetic:nvfp4", "--gpus", cards, "--expert-device-memory", "64Gi", "--json", *flags]
            for cards in ("1xh100", "4xv100-32gb")
        )
        one, four = (json.loads(CliRunner().invoke(app, each).stdout)["context_tokens"] for each in commands)
        assert f"| {row} | {one:,} | {four:,} |" in (DOCS / "precision.md").read_text()
