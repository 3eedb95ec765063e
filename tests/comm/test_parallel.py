"""Stages and ranks against transformers, each rank in its own process."""

import pytest
import torch

from tests import gguf_files
from tests.comm.processes import run_processes
from tests.comm.rank import ANSWER, PROMPTS
from tests.oracle import random_model
from tests.quantise import write_checkpoint

pytestmark = pytest.mark.slow

# 2 key heads, 11 experts and 203 tokens divide badly on purpose.
GEOMETRY = {
    "vocab_size": 203,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "num_experts": 11,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
FORMATS = {
    "plain": {},
    "nvfp4": {"experts": "nvfp4", "table": "fp8"},
    "fp8": {"experts": "fp8-block", "dense": "fp8-row"},
    "awq by 32": {"experts": "awq-32"},
    "int4 by 128": {"experts": "int4-zeros-128"},
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in FORMATS}
    model = gguf_files.small_model(**GEOMETRY | {"eos_token_id": 7, "ple_embed_dim": 128})
    tensors, oracle = gguf_files.quantised(model, gguf_files.mixed(["Q8_0", "Q4_K", "IQ4_NL", "Q5_1", "IQ3_S"]))
    keys = {name: value for name, value in gguf_files.keys_of(model).items() if "tokenizer" not in name}
    return {"gguf": (gguf_files.write(tmp_path_factory.mktemp("model") / "model.gguf", keys, tensors), oracle)} | {
        name: (folder, write_checkpoint(random_model(**GEOMETRY), folder, **FORMATS[name]))
        for name, folder in folders.items()
    }


@pytest.fixture
def run_ranks(tmp_path_factory, checkpoints):
    def run(stages, names, dtype="float32", device="cpu", report=False):
        """`stages` lists (layers, width). Return each model's results, by rank."""
        folder, models = tmp_path_factory.mktemp("r"), [str(checkpoints[name][0]) for name in names]
        for index in range(len(models)):
            (folder / str(index)).mkdir()
        job = {"stages": stages, "models": models, "dtype": dtype, "device": device, "report": report}
        results = run_processes("rank", sum(width for _, width in stages), job, folder)
        return dict(zip(names, zip(*results, strict=True), strict=True))

    return run


def assert_the_oracles_answers(model, result):
    for prompt, tokens, logprobs in zip(PROMPTS, result["tokens"], result["logprobs"], strict=True):
        with torch.no_grad():
            best = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("width", [2, 4, 8])
def test_tensor_parallelism_in_every_format(run_ranks, checkpoints, width):
    for name, results in run_ranks([(4, width)], list(checkpoints)).items():
        assert_the_oracles_answers(checkpoints[name][1], results[0])
        assert len({result["streams"] for result in results}) == 1


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([(1, 1), (3, 1)], id="PP2, with PLE on the second stage"),
        pytest.param([(2, 1), (1, 1), (1, 1)], id="PP3"),
        pytest.param([(3, 2), (1, 2)], id="TP2 with PP2"),
        pytest.param([(1, 1), (2, 2), (1, 1)], id="unlike widths"),
    ],
)
def test_pipelines(run_ranks, checkpoints, stages):
    results = run_ranks(stages, ["plain"], report=True)["plain"]
    assert_the_oracles_answers(checkpoints["plain"][1], results[0])
    assert results[-1]["routed"] == [3 * sum(len(prompt) + ANSWER - 1 for prompt in PROMPTS)] * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_stages_ranks_hold_the_same_bits_in_float16(run_ranks, device):
    results = run_ranks([(2, 2), (2, 2)], ["nvfp4"], "float16", device)["nvfp4"]
    a, b, c, d = (result["streams"] for result in results)
    assert a == b != c == d
    assert all(result["graphs"] == (device != "cpu") for result in results)


@pytest.mark.gpu
def test_tp2_with_pp2_over_nccl_and_graphs(run_ranks, checkpoints):
    results = run_ranks([(2, 2), (2, 2)], ["nvfp4"], device="cuda:0")["nvfp4"]
    assert all(result["graphs"] for result in results)
    assert all("us by peer memory" in result["sums"] for result in results), results[0]["sums"]
    assert_the_oracles_answers(checkpoints["nvfp4"][1], results[0])
