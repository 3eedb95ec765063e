"""A checkpoint that is damaged, or that means something else, is refused by the name of the culprit."""

import json
import os
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashover.checkpoint.opening import open_checkpoint
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import Format
from tests.checkpoint.header_files import SMALL_CONFIG, entries_of, write_file, write_headers
from tests.oracle import random_model
from tests.quantise import quantise
from tools.sparse_checkpoint import write_header

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
EXPERTS = "model.layers.2.mlp.experts"
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
LINEAR = "model.layers.0.linear_attn.out_proj"  # [64, 96]


@cache
def _entries(experts):
    return entries_of(quantise(random_model(), experts=experts, table="fp8")[0])


def entries(experts="nvfp4"):
    return dict(_entries(experts))


def refusal(model, overrides=None):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(str(model), overrides)
    return str(caught.value)


@pytest.fixture
def folder(tmp_path):
    write_headers(tmp_path, entries())
    return tmp_path


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_file(indexed, folder):
    if not indexed:
        (folder / INDEX).unlink()
        assert len(open_checkpoint(str(folder)).inventory.files) == 2
    (folder / SECOND).unlink()
    assert f"missing 1 of its 2 weight files: {SECOND}" in refusal(folder)


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file(size, folder):
    os.truncate(folder / SECOND, size % (folder / SECOND).stat().st_size)
    assert f"{SECOND} is truncated" in refusal(folder)


@pytest.mark.parametrize(
    "content, reason",
    [
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "corrupt"),
        (bytes(4096), "corrupt"),
    ],
)
def test_a_file_that_is_not_safetensors(content, reason, folder):
    (folder / FIRST).write_bytes(content)
    assert FIRST in refusal(folder) and reason in refusal(folder)


@pytest.mark.parametrize(
    "tensors, data_bytes, reason",
    [
        ([("a", "U8", [4], [0, 4])], 9, "accounts for"),
        ([("a", "F32", [4], [0, 4])], 4, "a has 4 bytes, which does not suit F32 [4]"),
        ([("a", "U7", [4], [0, 4])], 4, "does not suit U7"),
        ([("a", "U8", [-2, -2], [0, 4])], 4, "does not suit U8 [-2, -2]"),
        ([("a", "U8", [4], [0, 4]), ("b", "U8", [4], [2, 6])], 6, "b does not start where"),
        ([("a", "U8", [4], [0, 4]), ("a", "U8", [4], [4, 8])], 8, "the tensor a is repeated"),
        ([("a", "U8", [4], [4, 8]), ("a", "U8", [4], [0, 4])], 8, "the tensor a is repeated"),
        ([("a", "U8", "wide", [0, 4])], 4, "the entry of a"),
    ],
)
def test_a_corrupt_header(tensors, data_bytes, reason, folder):
    fields = [f'"{name}": {json.dumps({"dtype": d, "shape": s, "data_offsets": o})}' for name, d, s, o in tensors]
    write_header(folder / FIRST, ("{" + ", ".join(fields) + "}").encode(), data_bytes)
    assert f"header of {FIRST} is corrupt" in refusal(folder) and reason in refusal(folder)


def test_a_tensor_in_two_files(tmp_path):
    write_headers(tmp_path, entries(), files=1)
    (tmp_path / INDEX).unlink()
    write_file(tmp_path / "stale.safetensors", {"lm_head.weight": ("BF16", [200, 64])})
    assert "lm_head.weight is in both model-00001-of-00001.safetensors and stale.safetensors" in refusal(tmp_path)


def test_a_checkpoint_saved_over_another(folder):
    write_file(folder / "model.safetensors", entries())
    assert f"is in both {FIRST} and model.safetensors" in refusal(folder)
    for name in FIRST, SECOND:
        (folder / name).unlink()
    assert list(open_checkpoint(str(folder)).inventory.files) == ["model.safetensors"]


def test_files_outside_the_index_are_left_alone(folder):
    (folder / "stale.safetensors").write_bytes(b"junk")
    assert sorted(open_checkpoint(str(folder)).inventory.files) == [FIRST, SECOND]


@pytest.mark.parametrize(
    "index, reason",
    [
        ({"weight_map": {"ghost.weight": FIRST}}, f"ghost.weight is missing from {FIRST}"),
        ({"weight_map": {"a": "../other.safetensors"}}, "outside the checkpoint"),
        ({"weight_map": {"a": 3}}, "no weight_map"),
        ({}, "no weight_map"),
        ([], "not a valid JSON object"),
    ],
)
def test_a_wrong_index(index, reason, folder):
    (folder / INDEX).write_text(json.dumps(index))
    assert reason in refusal(folder)


@pytest.mark.parametrize("format", ["stacked", "bf16", "fp8-block", "nvfp4", "nvfp4-compressed", "awq-32"])
@pytest.mark.slow
def test_whichever_tensor_is_missing_is_named(format, tmp_path):
    whole = entries(format)
    samples = ("layers.0.mlp.experts.0.", "layers.3.mlp.experts.7.", "layers.3.mlp.experts.gate", "experts.down")
    for name in whole:
        wanted = any(sample in name for sample in samples) if ".experts." in name else format == "stacked"
        if wanted and "input_" not in name.rpartition(".")[2]:
            rest = {other: entry for other, entry in whole.items() if other != name}
            assert f"{name} is missing" in refusal(write_headers(tmp_path, rest))


@pytest.mark.parametrize("expert", [0, 5])
def test_an_expert_without_its_zero_points_is_not_taken_for_symmetric(expert, tmp_path):
    tensors, name = entries("int4-zeros-32"), f"{EXPERTS}.{expert}.up_proj.weight_zero_point"
    del tensors[name]
    assert f"{name} is missing" in refusal(write_headers(tmp_path, tensors))


def test_zero_points_that_the_settings_promise_must_be_there(tmp_path):
    groups = {"config_groups": {"group_0": {"weights": {"type": "int", "symmetric": False}}}}
    model = write_headers(tmp_path, entries("int4-32"), SMALL_CONFIG | {"quantization_config": groups})
    assert "weight_zero_point is missing" in refusal(model)


@pytest.mark.parametrize(
    "format, name, entry",
    [
        ("stacked", f"{EXPERTS}.down_proj", ("BF16", [7, 64, 32])),
        ("stacked", f"{EXPERTS}.down_proj", ("BF16", [8, 32, 64])),
        ("stacked", f"{EXPERTS}.down_proj", ("F8_E4M3", [8, 64, 32])),
        ("stacked", "model.embed_tokens.weight", ("BF16", [199, 64])),
        ("stacked", "model.layers.0.linear_attn.A_log", ("I32", [6])),
        ("stacked", "model.layers.1.ple.ple_embedding.layer_multipliers", ("F32", [3])),
        ("stacked", f"{LINEAR}.weight", ("BF16", [96, 64])),
        ("stacked", f"{TABLE}.shard_3.weight", ("BF16", [35, 16])),
        ("stacked", f"{TABLE}.shard_3.weight", ("F8_E4M3", [35, 8])),
        ("stacked", f"{TABLE}.shard_3.weight", ("F8_E4M3", [20, 16])),
        ("stacked", f"{TABLE}.shard_0.weight", ("U8", [35, 8])),
        ("stacked", f"{TABLE}.weight_scale", ("BF16", [420])),
        ("nvfp4", f"{EXPERTS}.6.down_proj.weight", ("BF16", [64, 32])),
        ("nvfp4", f"{EXPERTS}.0.down_proj.weight_scale", ("F8_E4M3", [64, 1])),
        ("nvfp4", f"{EXPERTS}.0.down_proj.weight_scale_2", ("F32", [64])),
        ("fp8-block-16", f"{EXPERTS}.0.down_proj.weight_scale_inv", ("BF16", [2, 4])),
        ("fp8-block-16", f"{EXPERTS}.0.down_proj.weight_scale_inv", ("BF16", [3, 2])),
        ("awq-32", f"{EXPERTS}.0.gate_proj.qzeros", ("I32", [1, 4])),
    ],
)
def test_a_wrong_type_or_shape(format, name, entry, tmp_path):
    assert name in refusal(write_headers(tmp_path, entries(format) | {name: entry}))


AWQ = {"qweight": ("I32", [96, 8]), "qzeros": ("I32", [3, 8]), "scales": ("F16", [3, 64])}
INT4 = {"weight_packed": ("I32", [64, 12]), "weight_scale": ("BF16", [64, 3])}
FP4 = {"weight": ("U8", [64, 48]), "weight_scale": ("F8_E4M3", [64, 6]), "weight_scale_2": ("F32", [])}


def with_linear(parts):
    tensors = entries()
    del tensors[f"{LINEAR}.weight"]
    return tensors | {f"{LINEAR}.{part}": entry for part, entry in parts.items()}


@pytest.mark.parametrize(
    "parts, found",
    [
        (INT4 | {"weight_g_idx": ("I32", [96])}, "act-order"),
        (INT4 | {"weight_packed": ("I32", [64, 18])}, "6-bit integers"),
        (FP4 | {"pre_quant_scale": ("BF16", [96])}, "rescales activations"),
        ({"weight": ("U8", [32, 96]), "weight_scale": ("F32", [64, 3])}, "packed bytes with F32 scales"),
        ({"weight": ("I8", [64, 96]), "weight_scale": ("BF16", [64, 6])}, "groups of 16"),
        ({"weight": ("F8_E5M2", [64, 96]), "weight_scale": ("F32", [])}, "F8_E5M2"),
        ({"weight": ("U8", [3072, 1]), "weight.absmax": ("F32", [96])}, "bitsandbytes"),
    ],
)
def test_an_unknown_format(parts, found, tmp_path):
    message = refusal(write_headers(tmp_path, with_linear(parts)))
    assert LINEAR in message and "unknown format" in message and found in message


@pytest.mark.parametrize(
    "quantisation, reason",
    [
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq', an unknown format"),
        ({"quant_method": "gptq", "desc_act": True}, "without act-order"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "rotates activations"),
        ({"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}, "rotates activations"),
    ],
)
def test_settings_that_change_what_familiar_tensors_mean(quantisation, reason, tmp_path):
    model = write_headers(tmp_path, with_linear(AWQ), SMALL_CONFIG | {"quantization_config": quantisation})
    assert reason in refusal(model)


@pytest.mark.parametrize("part", [{"qweight": ("I32", [12, 64])}, {"g_idx": ("I32", [96])}])
def test_gptq_whose_settings_are_missing(part, tmp_path):
    assert "how its zeros are stored" in refusal(write_headers(tmp_path, with_linear(AWQ | part)))


def test_the_settings_decide_a_block_that_shapes_leave_open(tmp_path):
    tensors = with_linear({"weight": ("F8_E4M3", [64, 96]), "weight_scale_inv": ("F32", [1, 2])})
    for declared, block in ((None, (64, 48)), ([64, 64], (64, 64))):
        config = SMALL_CONFIG | {"quantization_config": {"weight_block_size": declared}}
        linears = open_checkpoint(write_headers(tmp_path, tensors, config)).inventory.linears
        assert linears["layers.0.linear_attn.out_proj.weight"].layout.format == Format("fp8", block)


def test_gate_and_up_must_share_a_format(tmp_path):
    tensors = {name: entry for name, entry in entries().items() if "up_proj" not in name}
    tensors |= {name: entry for name, entry in entries("bf16").items() if "up_proj" in name}
    assert "gate_proj as nvfp4" in refusal(write_headers(tmp_path, tensors))


@pytest.mark.parametrize(
    "name",
    [
        f"{LINEAR}.bias",
        f"{LINEAR}.weight_scale",
        f"{EXPERTS}.8.down_proj.weight",
        f"{TABLE}.shard_13.weight",
        "model.layers.4.mlp.gate.weight",
        "model.norm.weight",
    ],
)
def test_an_unexpected_tensor(name, tmp_path):
    assert f"no place for the tensor {name}" in refusal(write_headers(tmp_path, entries() | {name: ("F32", [64])}))


def test_scales_of_activations_and_keys_are_skipped(tmp_path):
    extra = {f"{LINEAR}.input_scale": ("F32", []), "model.layers.3.self_attn.k_proj.k_scale": ("F32", [])}
    assert open_checkpoint(write_headers(tmp_path, entries("bf16") | extra)).inventory.skipped == {"unused": 8}


def test_a_configuration_that_is_too_short_for_its_weights(tmp_path):
    model = write_headers(tmp_path, entries(), SMALL_CONFIG | {"num_hidden_layers": 3})
    assert "model.layers.3." in refusal(model)


@pytest.mark.slow
@settings(max_examples=150)
@given(data=st.data())
def test_any_change_to_one_tensor_gives_a_clear_error_or_none(data, tmp_path):
    tensors = entries(data.draw(st.sampled_from(["stacked", "fp8-row", "nvfp4", "awq-32", "int4-zeros-32"])))
    name = data.draw(st.sampled_from([name for name in tensors if "1.mlp.experts.0." in name or TABLE in name]))
    dtype = data.draw(st.sampled_from([tensors[name][0], "U8", "I32", "BF16", "F8_E4M3"]))
    tensors[name] = dtype, data.draw(st.lists(st.sampled_from([0, 1, 2, 4, 16, 32, 64]), max_size=4))
    try:
        checkpoint = open_checkpoint(write_headers(tmp_path, tensors))
    except CheckpointError as error:
        assert "model.layers.1." in str(error)
    else:
        assert checkpoint.census.ple_tables[1].rows >= 420
