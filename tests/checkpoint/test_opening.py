import json
import subprocess
import sys

import pytest

from flashover.checkpoint.opening import open_checkpoint, reopen_checkpoint
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import Format
from tests.oracle import random_model
from tests.quantise import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(random_model(), tmp_path / "model", wrapper=True, files=2)
    return tmp_path / "model"


def test_the_demo_is_whole():
    checkpoint = open_checkpoint("demo")
    assert checkpoint.name == "demo" and (checkpoint.folder / "tokenizer.json").is_file()
    assert checkpoint.stop_tokens and checkpoint.has_vision


def test_opening_needs_no_tensor_library():
    program = (
        "import sys; from flashover.checkpoint.opening import open_checkpoint;"
        "open_checkpoint('demo'); open_checkpoint('synthetic:awq');"
        "print({'torch', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("model", ["model", "synthetic:fp8"])
def test_another_process_reopens_the_same_model(model, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    first = open_checkpoint(model, lambda raw: raw["text_config"].update(num_hidden_layers=2))
    monkeypatch.chdir("/")
    second = reopen_checkpoint(first.location, json.loads(json.dumps(first.raw_config)))
    assert first.census == second.census and second.config.layers == 2


def test_a_stray_tensor_is_no_tower_and_no_mtp_layer(folder):
    checkpoint = open_checkpoint(str(folder))
    assert not checkpoint.has_vision and "patch_embed.proj.weight is missing" in checkpoint.census.vision_fault
    assert not checkpoint.has_mtp and not checkpoint.census.mtp_fault


@pytest.mark.parametrize(
    "generation, tokens",
    [(None, {7}), ({"top_k": 3}, {7}), ({"eos_token_id": 9}, {9}), ({"eos_token_id": [9, 7]}, {7, 9})],
)
def test_stop_tokens(generation, tokens, folder):
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.generation, checkpoint.stop_tokens) == (generation or {}, tokens)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, folder):
    expected = open_checkpoint(str(folder)).census
    for file in folder.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    assert open_checkpoint(str(folder)).census == expected


def test_python_may_have_written_infinity_in_a_field_that_is_not_used(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"limit": float("inf")}))
    assert open_checkpoint(str(folder)).config.hidden == 64


def test_links_are_followed_and_a_broken_one_is_named(folder, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    for file in folder.iterdir():
        (links / file.name).symlink_to(f"../model/{file.name}")
    assert open_checkpoint(str(links)).census == open_checkpoint(str(folder)).census
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"model-00002-of-00002\.safetensors is a link"):
        open_checkpoint(str(links))


@pytest.mark.parametrize(
    "name, content, reason",
    [
        ("config.json", '{\n"a": 1,\n}', r"config\.json .* not a valid JSON object .*line"),
        ("generation_config.json", "", r"generation_config\.json .* not a valid JSON object"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', r"In generation_config\.json, eos_token_id"),
    ],
)
def test_a_bad_json_file_is_named(name, content, reason, folder):
    (folder / name).write_text(content)
    with pytest.raises(CheckpointError, match=reason):
        open_checkpoint(str(folder))


@pytest.mark.parametrize(
    "model, reason",
    [
        ("", "no folder"),
        ("qwen", "no folder 'qwen'"),
        ("./a/b", "no folder"),
        ("model/config.json", "is a file"),
        (".", "has no config.json"),
        ("synthetic:int3", "synthetic:nvfp4, synthetic:awq"),
    ],
)
def test_a_name_that_is_no_checkpoint(model, reason, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(CheckpointError, match=reason):
        open_checkpoint(model)


def test_a_folder_without_safetensors(folder):
    for file in folder.glob("model*"):
        file.unlink()
    with pytest.raises(CheckpointError, match=r"no \.safetensors or \.gguf file"):
        open_checkpoint(str(folder))


def test_synthetic_has_the_real_table_and_can_shrink():
    census = open_checkpoint("synthetic:awq").census
    assert round(census.ple_tables[1].bytes / 2**30, 1) == 47.7
    assert census.experts[47].down == Format("int4", (1, 32))
    small = open_checkpoint("synthetic:bf16", {"num_hidden_layers": 4, "ngram_vocab_size_base": 1000}).census
    assert (len(small.experts), small.ple_tables[1].rows, small.ple_tables[1].dtype) == (4, 16_896, "bfloat16")
    with pytest.raises(CheckpointError, match="groups of 32"):
        open_checkpoint("synthetic:awq", {"moe_intermediate_size": 48})
