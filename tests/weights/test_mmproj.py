"""The vision tower of a GGUF model."""

import json
import re
import sys

import gguf
import pytest
import torch

from flashover import Engine, SamplingParams
from flashover.checkpoint.opening import open_checkpoint
from flashover.checkpoint.summary import summarise
from flashover.spec.vision import tower_shapes
from flashover.weights import open_weights
from tests import gguf_files
from tests.pictures import TOWER, image_part, sighted_model
from tests.weights.test_llama_cpp import CONVERT, SOURCE, run

WIDE = {"hidden_size": 64}  # so that some matrices can be quantised, and others cannot


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sighted")
    return folder, sighted_model(folder, {"hidden_size": gguf_files.GEOMETRY["hidden_size"]}, WIDE).model.visual


@pytest.fixture
def folder(tmp_path):
    model = gguf_files.small_model()
    keys = gguf_files.keys_of(model) | gguf_files.demo_tokenizer_keys()
    gguf_files.write(tmp_path / "model-F32.gguf", keys, gguf_files.converted(model))
    return tmp_path


def write_mmproj(path, tower, width=gguf_files.GEOMETRY["hidden_size"], quantised=False, **more):
    """The names are those of the `gguf` package's own table, but for the few that llama.cpp's converter spells out."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, TOWER["depth"]), {}
    own = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for name, tensor in tower.state_dict().items():
        module, _, kind = name.rpartition(".")
        name = f"{own.get(module) or names.get_name(f'visual.{module}')}.{kind}"
        if tensor.ndim == 5:
            tensors[name], tensors[f"{name}.1"] = tensor.unbind(2)
        else:
            fits = quantised and tensor.ndim == 2 and tensor.shape[1] % 32 == 0
            tensors[name] = gguf_files.in_type(tensor.numpy(), "Q8_0")[0] if fits else tensor
    keys = {"block_count": TOWER["depth"], "embedding_length": 64, "attention.head_count": 2, "patch_size": 16}
    keys |= {"feed_forward_length": TOWER["intermediate_size"], "image_size": 80, "projection_dim": width}
    keys = {f"clip.vision.{key}": value for key, value in keys.items()} | {"clip.projector_type": "qwen3vl_merger"}
    gguf_files.write(path, keys | more, tensors, "clip")


def assert_holds(folder, tower, tolerance):
    checkpoint = open_checkpoint(folder)
    source = open_weights(checkpoint, torch.device("cpu"))
    found = {
        name: source.tensor(name, torch.float32)
        for name in tower_shapes(checkpoint.census.vision, checkpoint.config.hidden)
    }
    torch.testing.assert_close(found, dict(tower.state_dict(prefix="visual.")), atol=tolerance, rtol=0)
    storage = summarise(checkpoint)["storage"]
    assert storage["loaded"]["vision"] and storage["files"] == 2 and not checkpoint.census.dense


def test_the_tower_is_that_of_the_file_which_suits_and_is_not_quantised(folder, sighted):
    tower = sighted[1]
    write_mmproj(folder / "mmproj-F16.gguf", tower, width=4096)
    assert not open_checkpoint(folder).has_vision
    write_mmproj(folder / "mmproj-Q8_0.gguf", tower, quantised=True)
    assert_holds(folder, tower, 0.005)
    write_mmproj(folder / "Model.mmproj-f32.gguf", tower)
    assert_holds(folder, tower, 0)


def test_the_tower_of_another_model_that_is_as_wide_is_not_taken(folder, sighted):
    write_mmproj(folder / "mmproj-F16.gguf", sighted[1], **{"general.name": "Another model"})
    assert not open_checkpoint(folder).has_vision


def test_a_file_that_is_cut_off_leaves_the_text_model(folder, sighted):
    write_mmproj(file := folder / "mmproj-F32.gguf", sighted[1])
    file.write_bytes(file.read_bytes()[:-1000])
    census = open_checkpoint(folder).census
    assert census.vision is None and re.search(r"mmproj-F32\.gguf", census.vision_fault)


@pytest.mark.slow
def test_a_gguf_model_sees(folder, sighted):
    write_mmproj(folder / "mmproj-Q8_0.gguf", sighted[1], quantised=True)
    asked = ([{"role": "user", "content": [image_part(colour)]}] for colour in ("red", "blue"))
    with Engine(folder / "model-F32.gguf", device="cpu", max_num_seqs=1) as engine:
        red, blue = (engine.chat(messages, SamplingParams(max_tokens=1, logprobs=1)) for messages in asked)
    assert red.logprobs[0].top != blue.logprobs[0].top


@pytest.mark.slow
@pytest.mark.skipif(not SOURCE.exists(), reason="needs LLAMA_CPP, a built llama.cpp")
@pytest.mark.parametrize("type, tolerance", [("f16", 0.001), ("q8_0", 0.005)])
def test_a_file_from_llama_cpp_s_converter_gives_the_tower(folder, sighted, type, tolerance):
    config = json.loads((file := sighted[0] / "config.json").read_text())
    file.write_text(json.dumps(config | {"architectures": ["Qwen4ExpForConditionalGeneration"]}))
    run(sys.executable, "-c", CONVERT, sighted[0], "--mmproj", "--outtype", type, "--outfile", folder / "mmproj-a.gguf")
    assert_holds(folder, sighted[1], tolerance)
