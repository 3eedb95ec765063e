import json

import pytest
from typer.testing import CliRunner

from flashover.cli import app
from flashover.spec.errors import CheckpointError
from tests.oracle import random_model
from tests.quantise import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    def experts(layer, part):
        return "awq-32" if (layer, part) == (2, "down") else "nvfp4"

    write_checkpoint(random_model(), tmp_path / "[bold]", experts=experts, table="fp8", wrapper=True, files=2)
    return tmp_path / "[bold]"


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], env={"COLUMNS": "200"})


def test_the_table_says_what_the_checkpoint_is(folder):
    result = inspect(folder)
    assert result.exit_code == 0
    for fact in (
        str(folder),
        "4: 3 DeltaNet, 1 sparse attention",
        "layers 0-1, 3: nvfp4",
        "layer 2: gate and up nvfp4, down int4 in groups of 32",
        "420 rows of 16, float8_e4m3fn",
        "vision tower",
        "The text model is whole",  # its tower is only a few stray tensors
    ):
        assert fact in result.stdout
    assert "Whole" in inspect("demo").stdout


def test_json_accounts_for_every_byte(folder):
    report = json.loads(inspect(folder, "--json", "--hf-overrides", '{"num_hidden_layers": 2}').stdout)
    assert report["ok"] and report["vision_fault"] and report["config"]["layers"] == 2
    assert report["experts"] == [{"layers": [0, 1], "gate_up": "nvfp4", "down": "nvfp4"}]
    files = [file.read_bytes() for file in folder.glob("*.safetensors")]
    data = sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in files)
    storage = report["storage"]
    assert storage["bytes"] == sum(storage["loaded"].values()) + sum(storage["skipped"].values()) == data
    assert storage["skipped"]["further layers"] > 0


def test_a_broken_checkpoint_fails_with_the_culprit_in_both_forms(folder):
    (folder / "model-00002-of-00002.safetensors").unlink()
    plain, data = inspect(folder), inspect(folder, "--json")
    assert isinstance(plain.exception, CheckpointError) and "model-00002-of-00002" in str(plain.exception)
    assert data.exit_code == 1
    assert json.loads(data.stdout) == {"ok": False, "name": str(folder), "error": str(plain.exception)}


def test_overrides_that_are_not_json():
    result = inspect("demo", "--json", "--hf-overrides", "{layers: 2}")
    assert result.exit_code == 1 and "--hf-overrides" in json.loads(result.stdout)["error"]


def test_the_demo_is_the_default_and_synthetic_has_no_files():
    assert json.loads(inspect("--json").stdout)["name"] == "demo"
    assert "320,001,536 rows of 160" in inspect("synthetic:nvfp4").stdout
    assert json.loads(inspect("synthetic:nvfp4", "--json").stdout)["storage"] is None
