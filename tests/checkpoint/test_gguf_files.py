"""Finding a GGUF model among a user's files, and what is said when they are wrong."""

import os
import random
import struct
import time

import gguf
import numpy as np
import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from flashover.checkpoint.gguf.finding import choose_model
from flashover.checkpoint.hub import Repository
from flashover.checkpoint.opening import DEMO, open_checkpoint, open_files, reopen_checkpoint
from flashover.checkpoint.summary import summarise
from flashover.cli import app
from flashover.frontend.template import ChatTemplate
from flashover.frontend.tokenizer import Tokenizer
from flashover.spec.errors import CheckpointError
from tests import gguf_files, mock_hub
from tests.mock_hub import NAME


@pytest.fixture(scope="module")
def model():
    return gguf_files.small_model(hidden_size=64, ple_embed_dim=128, moe_intermediate_size=32)


@pytest.fixture(scope="module")
def tensors(model):
    return gguf_files.quantised(model, gguf_files.mixed(["Q4_0", "Q8_0"]))[0]


@pytest.fixture
def write(model, tensors, tmp_path):
    def write(name="model.gguf", keys=None, changes=None, mtp=None, **options):
        own = {name: x for name, x in (tensors | (changes or {})).items() if x is not None}
        own = {name: x for name, x in own.items() if mtp is None or name.startswith("blk.4.") == mtp}
        every = {name: value for name, value in (gguf_files.keys_of(model) | (keys or {})).items() if value is not None}
        return gguf_files.write(tmp_path / name, every, own, **options)

    return write


def refusal(model):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(str(model))
    return str(caught.value)


def test_a_file_its_parts_and_its_folder_are_one_model(write, tmp_path):
    whole = open_checkpoint(str(write("whole/model.gguf")))
    first = write("parts/my model-Q4_0.gguf", split_max_tensors=50, small_first_shard=True)
    last = max(first.parent.iterdir())
    (first.parent / "config.json").write_text("{}")  # some repositories have one beside their quants
    (first.parent / "._my model-Q4_0.gguf").write_text("macOS")
    for name in first, last, first.parent, f"{first.parent}:q4_0", os.path.relpath(first):
        found = open_checkpoint(str(name))
        assert found.census == whole.census == reopen_checkpoint(found.location, found.raw_config).census
    storage = summarise(whole)["storage"]
    assert sum(storage["loaded"].values()) == pytest.approx(storage["bytes"], rel=0.01)  # apart from padding


def test_the_tokenizer_the_template_and_the_defaults_come_from_the_file(write):
    checkpoint = open_checkpoint(str(write(keys={"general.sampling.top_p": 0.95, "general.sampling.top_k": 20})))
    theirs, messages = AutoTokenizer.from_pretrained(DEMO), [{"role": "user", "content": "It's 47 + 38, नमस्ते"}]
    text = ChatTemplate(checkpoint.texts).render(messages, None, {})
    assert text == theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert Tokenizer(checkpoint.texts).encode(text) == theirs.encode(text)
    assert checkpoint.stop_tokens == set(theirs.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    assert (checkpoint.generation["top_p"], checkpoint.generation["top_k"]) == (0.95, 20)


def test_a_converter_that_wrote_no_ratio_means_the_published_one(write):
    file = write(keys={"qwen4exp.attention.compress_ratios": [0] * 5})
    assert open_checkpoint(str(file)).config.attention.block == open_checkpoint("synthetic:q4_0").config.attention.block


def test_an_mtp_file_beside_the_model_is_used_and_a_faulty_one_stops_nothing(write, tmp_path):
    file = write("UD-Q4_K_XL/model-UD-Q4_K_XL.gguf", mtp=False)
    write("mtp-another-Q8_0.gguf", architecture="llama")
    assert not open_checkpoint(str(file)).has_mtp and not open_checkpoint(str(file)).census.mtp_fault
    side = write("MTP/mtp-model-Q4_0.gguf", mtp=True)
    for name in file, file.parent, f"{file.parent}:Q4_K_XL", f"{tmp_path}:Q4_K_XL":
        found = open_checkpoint(str(name))
        assert found.has_mtp and reopen_checkpoint(found.location, found.raw_config).has_mtp
    assert "name the model's own file" in refusal(side)
    os.truncate(side, side.stat().st_size - 100)
    assert "mtp-model-Q4_0.gguf is truncated" in open_checkpoint(str(file)).census.mtp_fault
    shown = " ".join(CliRunner().invoke(app, ["inspect", str(file)]).output.split())
    assert "mtp-model-Q4_0.gguf is truncated" in shown and "every tensor is there" not in shown


@pytest.mark.parametrize(
    "address, name",
    [
        ("hf.co/org/m-GGUF:Q4_0", "org/m-GGUF:Q4_0"),
        ("hf://org/m/Q4_0/m.gguf", "org/m:Q4_0/m.gguf"),
        ("https://huggingface.co/org/m/tree/main", "org/m"),
        ("https://huggingface.co/org/m/resolve/main/Q4_0/m.gguf?download=true", "org/m:Q4_0/m.gguf"),
    ],
)
def test_an_address_on_the_hub_is_answered_with_the_model_s_name(address, name):
    assert refusal(address).endswith(f"name it as {name}.")


PUBLISHED = [
    "BF16/Qwen3.8-BF16-00001-of-00008.gguf",
    "IQ4_XS/Qwen3.8-IQ4_XS-00002-of-00002.gguf",
    "UD-IQ4_XS/Qwen3.8-UD-IQ4_XS-00001-of-00003.gguf",
    "UD-Q4_K_XL/Qwen3.8-UD-Q4_K_XL-00001-of-00004.gguf",
    "Qwen3.8.F16.gguf",
    "mmproj-Q8_0.gguf",
    "mtp-Qwen3.8-Q8_0.gguf",
    "imatrix.gguf",
]


@pytest.mark.parametrize(
    "quant, start",
    [("bf16", "BF16/"), ("F16", "Qwen3.8.F16"), ("IQ4_XS", "IQ4_XS/Qwen3.8-IQ4_XS-00001"), ("Q4_K_XL", "UD-Q4_K_XL/")],
)
def test_a_quant_is_named_as_in_llama_cpp(quant, start):
    assert choose_model(Repository(NAME, "main", dict.fromkeys(PUBLISHED, 1)), quant).startswith(start)


@pytest.mark.parametrize(
    "quant, problem", [("", "has 5 GGUF models"), ("Q8_0", "has no quant Q8_0"), ("Q4", "no quant")]
)
def test_a_quant_that_is_not_named_or_not_there_gets_the_choices(quant, problem):
    with pytest.raises(CheckpointError, match=f"{problem}.*BF16, IQ4_XS, F16, UD-IQ4_XS, UD-Q4_K_XL."):
        choose_model(Repository(NAME, "main", dict.fromkeys(PUBLISHED, 1)), quant)


def test_only_that_quant_is_downloaded_and_it_then_opens_without_the_hub(write, tmp_path, monkeypatch):
    write("published/Q4_0/model-Q4_0.gguf", mtp=False, split_max_tensors=70)
    write("published/model-Q8_0.gguf", mtp=False)
    write("published/mtp-model-Q8_0.gguf", mtp=True)
    (tmp_path / "published/config.json").write_text("{}")
    with mock_hub.serving(tmp_path / "published") as hub:
        mock_hub.use(hub, tmp_path / "cache", monkeypatch)
        remote = open_checkpoint(f"{NAME}:Q4_0", download=False)
        assert not list(tmp_path.glob("cache/**/*.gguf"))
        checkpoint = open_checkpoint(f"{NAME}:Q4_0")
    fetched = sorted(str(file.relative_to(checkpoint.folder)) for file in checkpoint.folder.rglob("*.*"))
    assert fetched == [*(f"Q4_0/model-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)), "mtp-model-Q8_0.gguf"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_checkpoint(f"{NAME}:Q4_0").census == checkpoint.census == remote.census
    assert open_checkpoint(str(checkpoint.folder / fetched[0])).has_mtp  # by its link in the cache
    assert "Unset HF_HUB_OFFLINE" in refusal(f"{NAME}:Q8_0")


def test_a_model_far_down_a_repository_opens_whole_from_its_download(write, tmp_path, monkeypatch):
    write("published/gguf/small/Q4_0/model-Q4_0.gguf", mtp=False)
    write("published/gguf/small/mtp-model-Q8_0.gguf", mtp=True)
    with mock_hub.serving(tmp_path / "published") as hub:
        mock_hub.use(hub, tmp_path / "cache", monkeypatch)
        remote, fetched = (open_checkpoint(f"{NAME}:Q4_0", download=download) for download in (False, True))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    offline, by_folder = open_checkpoint(f"{NAME}:Q4_0"), open_checkpoint(str(fetched.folder))  # as a pod names it
    assert remote.has_mtp and remote.census == fetched.census == offline.census == by_folder.census


def test_files_far_down_do_not_disturb_a_model_that_is_near(write, tmp_path):
    write("model-Q4_0.gguf", mtp=False)
    write("others/tuned/model-Q8_0.gguf", mtp=False)
    write("others/tuned/mtp-model-Q8_0.gguf", mtp=True)
    near, far = open_checkpoint(str(tmp_path)), open_checkpoint(f"{tmp_path}:Q8_0")
    assert (near.location, near.has_mtp, far.has_mtp) == (str(tmp_path / "model-Q4_0.gguf"), False, True)


def test_a_truncated_file_and_a_missing_or_renamed_part(write):
    first = write(split_max_tensors=50)
    second, last = sorted(first.parent.iterdir())[1], max(first.parent.iterdir())
    os.truncate(last, last.stat().st_size - 100)
    assert f"{last.name} is truncated" in refusal(first)
    second.unlink()
    assert f"such as {second.name}" in refusal(first)
    assert "Give the parts their first names again" in refusal(first.rename(first.with_name("renamed.gguf")))


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"architecture": "qwen3next"}, "the architecture 'qwen3next'"),
        ({"changes": {"output.weight": (np.zeros((1024, 66), np.uint8), gguf.GGMLQuantizationType.TQ2_0)}}, "TQ2_0"),
        ({"changes": {"blk.2.ssm_a": None}}, "blk.2.ssm_a is missing"),
        ({"changes": {"blk.0.ssm_out.bias": np.zeros(64, np.float32)}}, "no place for the tensor blk.0.ssm_out.bias"),
        ({"changes": {"blk.0.ffn_up_exps.weight": np.zeros((3, 32, 64), np.float16)}}, "quantises the two alike"),
        ({"keys": {"qwen4exp.expert_count": 4}}, "blk.0.ffn_gate_inp.weight in model.gguf is F32 [3, 64]"),
        ({"keys": {"qwen4exp.ssm.state_size": None}}, "qwen4exp.ssm.state_size of model.gguf is missing"),
        ({"changes": {"per_layer_token_embd.weight": np.zeros((9, 32), np.float32)}}, "the file's has 9"),
    ],
)
def test_a_file_that_is_not_this_model(write, options, reason):
    assert reason in refusal(write(**options))


@pytest.mark.parametrize(
    "start, reason",
    [
        (b"", "truncated"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "over 64 MiB"),
    ],
)
def test_a_file_that_is_no_gguf(start, reason, tmp_path):
    (tmp_path / "model.gguf").write_bytes(start)
    assert reason in refusal(tmp_path / "model.gguf")


class InMemory:
    origin = "memory"

    def __init__(self, data):
        self.data = data

    def paths(self, depth=0):
        return ["model.gguf"]

    names = paths

    def size(self, name):
        return len(self.data) if name == "model.gguf" else None

    def read(self, name, start, length):
        return bytes(self.data[start : start + length])


@pytest.mark.slow
def test_a_damaged_header_is_refused_quickly_or_stays_within_the_file(write):
    few = {
        "tokenizer.ggml.tokens": ["a", "b", "ab"],
        "tokenizer.ggml.token_type": [1, 1, 1],
        "tokenizer.ggml.merges": ["a b"],
    }
    file = write(keys=few | {"tokenizer.chat_template": "x"})
    clean, end, draw, refused = file.read_bytes(), gguf.GGUFReader(file).data_offset, random.Random(0), 0
    keys_end = clean.index(b"tokenizer.chat_template")
    for _ in range(1000):
        data = bytearray(clean)
        for at in (draw.randrange(draw.choice((keys_end, end))) for _ in range(draw.choice((1, 1, 3)))):
            new = draw.choice((draw.randbytes(1), bytes([draw.randrange(14)]), b"\xff" * 4, b"\xff" * 8, bytes(4)))
            data[at : at + len(new)] = new
        del data[draw.choice((draw.randrange(end), *[len(data)] * 19)) :]
        began = time.process_time()
        try:
            checkpoint = open_files("model", InMemory(data))
            Tokenizer(checkpoint.texts)
        except CheckpointError:
            refused += 1
        else:
            stored = [each for stack in checkpoint.inventory.linears.values() for each in stack.parts[0]]
            assert all(each.start + each.bytes <= len(data) for each in stored)
        assert time.process_time() - began < 2
    assert refused > 500
