"""Files from llama.cpp's own converter and quantiser. LLAMA_CPP names a built checkout, as the page on tests says."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from flashover.checkpoint.gguf.header import TYPES
from flashover.checkpoint.opening import DEMO, open_checkpoint
from flashover.frontend.tokenizer import Tokenizer
from flashover.spec.blocks import GGUF_TYPES
from tests import gguf_files
from tests.driver import Driver
from tests.quantise import config_of, quantise
from tests.weights.test_gguf import PROMPT, assert_agrees, assert_drafts_agree

SOURCE = Path(os.environ.get("LLAMA_CPP", "/nonexistent"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE.exists(), reason="needs LLAMA_CPP, a built llama.cpp")]

# The converter knows tokenizers by a hash, and the demo's is not among them. It would also have transformers
# rename the kinds of layers, and then not know them.
CONVERT = """
import json, runpy
from conversion.base import ModelBase, TextModel
ModelBase.load_hparams = staticmethod(lambda folder, *_: json.loads((folder / "config.json").read_text()))
TextModel.get_vocab_base_pre = lambda *_: "qwen35"
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""
# The checkout's own `gguf` is newer than the released one, and its library unpacks what neither does.
UNPACK = """
import ctypes, gguf, numpy, pickle, sys
found = {}
for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
    if tensor.tensor_type.name == "Q2_0":
        values = numpy.empty(tensor.shape[::-1], numpy.float32)
        pointers = (ctypes.c_void_p(each.ctypes.data) for each in (tensor.data, values))
        ctypes.CDLL("build/bin/libggml-base.so").dequantize_row_q2_0(*pointers, ctypes.c_int64(values.size))
    else:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
    found[tensor.name] = tensor.tensor_type.name, numpy.array(values)
pickle.dump(found, sys.stdout.buffer)
"""


def run(*command):
    paths = {"PYTHONPATH": str(SOURCE / "gguf-py"), "LD_LIBRARY_PATH": str(SOURCE / "build/bin")}
    done = subprocess.run(list(map(str, command)), cwd=SOURCE, env=os.environ | paths, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done.stdout


def convert(model, folder, *options, tensors=None, quantisation=None):
    folder.mkdir(exist_ok=True)
    if tensors is None:
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        table = next(name for name in tensors if name.endswith("ngram_embedding.weight"))
        for number, shard in enumerate(tensors.pop(table).chunk(model.config.split_ngram_parts)):
            tensors[table.replace(".weight", f".shard_{number}.weight")] = shard.clone()
    config = config_of(model) | {"architectures": ["Qwen4ExpForCausalLM"], "mtp_num_hidden_layers": 1}
    config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]  # as Qwen spells it
    (folder / "config.json").write_text(json.dumps(config | (quantisation or {})))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json":
        shutil.copy(DEMO / name, folder)
    file = folder.with_name(f"{folder.name}.gguf")
    run(sys.executable, "-c", CONVERT, folder, "--outfile", file, *options)
    return file


def unpacked(file):
    found = pickle.loads(run(sys.executable, "-c", UNPACK, file))
    return {name: type for name, (type, _) in found.items()}, {name: values for name, (_, values) in found.items()}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    program = tmp_path_factory.mktemp("program") / "calls"
    source = Path(__file__).with_name("llama_calls.cpp")
    run("g++", "-w", source, "-Iinclude", "-Iggml/include", "-Lbuild/bin", "-lllama", "-o", program)
    return program


@pytest.fixture(scope="module")
def model():
    return gguf_files.small_model(num_hidden_layers=12)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return convert(model, tmp_path_factory.mktemp("whole") / "model", "--outtype", "f32")


def their_logits(calls, file):
    run(calls, "logits", file, out := file.with_suffix(".logits"), *PROMPT.tolist())
    return torch.from_numpy(np.fromfile(out, np.float32)).view(len(PROMPT), -1)


def test_our_test_files_are_laid_out_as_the_converters(model, whole):
    ours, (_, theirs) = gguf_files.converted(model, joined=True), unpacked(whole)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name].squeeze(), values.squeeze(), rtol=1e-6, err_msg=name)


def test_a_converted_model_agrees_with_transformers_and_with_llama_cpp(model, whole, calls):
    logits = assert_agrees(whole, model)
    assert_drafts_agree(whole, model)
    torch.testing.assert_close(logits, their_logits(calls, whole), atol=2e-3, rtol=0)


def test_the_tokenizer_and_the_defaults_come_from_the_file(whole):
    checkpoint, original = open_checkpoint(str(whole)), open_checkpoint("demo")
    text = "<|im_start|>user\nIt's 47 + 38, नमस्ते  世界<think>\n\n<|im_end|>"
    assert Tokenizer(checkpoint.texts).encode(text) == AutoTokenizer.from_pretrained(DEMO).encode(text)
    assert checkpoint.stop_tokens == original.stop_tokens
    shared = {"temperature", "top_k", "top_p"} & original.generation.keys()
    assert shared and all(checkpoint.generation[name] == original.generation[name] for name in shared)


def test_every_type_from_the_quantiser(model, whole, calls, tmp_path):
    _, places = unpacked(convert(gguf_files.numbered(model), tmp_path / "numbered", "--outtype", "f32"))
    numbers, wanted = {name: number for number, name in TYPES.items()}, {}
    types = [name for name in GGUF_TYPES if name != "NVFP4"] + ["F16", "BF16"]  # only the converter writes NVFP4
    experts, others = (iter(types * 20) for _ in range(2))
    for name, values in sorted(places.items()):
        if values.ndim > 1 and not any(word in name for word in ("conv1d", "gate_inp", "indexer")):
            if "up_exps" in name:
                wanted[name] = wanted[name.replace("up_exps", "gate_exps")]
            elif values.shape[-1] % 256 == 0:
                wanted[name] = next(experts if "exps" in name else others)
    wanted |= {"per_layer_token_embd.weight": "IQ4_NL", "token_embd.weight": "IQ3_S", "output.weight": "Q6_K"}
    words = [(name, numbers[type], places[name].shape[-1], 3 if "exps" in name else 1) for name, type in wanted.items()]
    run(calls, "quantise", whole, file := tmp_path / "mixed.gguf", *(word for each in words for word in each))

    found, values = unpacked(file)
    for kind in ("exps", "blk"):  # the quantiser falls back to other types without a word
        assert {type for name, type in found.items() if ("exps" if "exps" in name else "blk") == kind} >= set(types)
    logits = assert_agrees(file, oracle := gguf_files.with_values(model, places, values))
    assert_drafts_agree(file, oracle)

    # llama.cpp rounds activations to 8 bits, which now and then gives a token other experts. So the typical token is
    # compared, and it must be far closer to llama.cpp on this file than the model was before it was quantised.
    theirs, before = their_logits(calls, file), Driver(whole).logits([PROMPT.tolist()])[0]
    error, effect = ((each - theirs).norm(dim=1).median() / theirs.norm(dim=1).median() for each in (logits, before))
    print(f"Beside llama.cpp, a token's logits differ by {error:.1%}, and by {effect:.1%} without the quantising.")
    assert error < effect / 4


def test_nvfp4_experts_and_an_fp8_table_from_the_converter(tmp_path):
    model = gguf_files.small_model()
    del model.mtp
    tensors, oracle = quantise(model, experts="nvfp4", table="fp8")
    settings = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    file = convert(model, tmp_path / "model", "--no-mtp", tensors=tensors, quantisation=settings)
    census = open_checkpoint(str(file)).census
    assert {each.down.kind for each in census.experts} == {"nvfp4"}
    assert census.ple_tables[1].dtype == "float8_e4m3fn"
    assert_agrees(file, oracle)


def test_split_files_and_an_mtp_file_from_the_converter(tmp_path):
    model = gguf_files.small_model()
    splitting = "--split-max-tensors", "40", "--no-tensor-first-split"
    convert(model, tmp_path / "model", "--outtype", "f32", "--no-mtp", *splitting)
    convert(model, tmp_path / "mtp-model", "--outtype", "f32", "--mtp")
    assert len(list(tmp_path.glob("model-0*.gguf"))) > 2
    assert_agrees(tmp_path, model)
    assert_drafts_agree(tmp_path, model)
