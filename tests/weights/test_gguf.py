"""From GGUF files to logits: the engine agrees with transformers on the values that the `gguf` package unpacks."""

import gguf
import numpy as np
import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.twins.coarse import BEST, HANDS
from flashover.plan.memory import RankFootprint
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.dense import form_of
from flashover.spec.formats import Format
from flashover.weights.blocks import factors_of, write_field
from flashover.weights.packed import Packed
from flashover.weights.stepped import Stepped
from tests import gguf_files
from tests.driver import Driver, dense_matrices
from tests.local import Local
from tests.mtp import greedy_drafts
from tests.runner.test_speculation import drafts_after

PROMPT = torch.randint(1000, (45,), generator=torch.Generator().manual_seed(0))
RELEASED = [name for name in GGUF_TYPES if name != "Q2_0"]  # the package does not know that one yet
QUANTS = [name for name in RELEASED if name != "NVFP4"]


def assert_agrees(file, oracle, **options):
    with torch.no_grad():
        expected = oracle(PROMPT[None]).logits[0]
    [logits] = Driver(file, **options).logits([PROMPT.tolist()])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    return logits


def assert_drafts_agree(file, oracle):
    """The rows that are rescored are exact, and the others are as near as 4 bits allow."""
    (first, *_), logits = drafts_after(Local(file), PROMPT.tolist())
    expected = greedy_drafts(oracle, oracle.mtp, [*PROMPT.tolist(), first], 4)[1][-1]
    errors = (logits - expected).abs()
    assert errors[expected.topk(20).indices].max() < 1e-4
    assert errors.sort().values[: HANDS * BEST].max() < 1e-4
    assert errors.max() < 0.6 * expected.std()


def any_blocks(type, columns=512):
    """Every field is random, and every scale is finite."""
    torch.manual_seed(0)
    blocks = torch.randint(256, (16, type.row_bytes(columns)), dtype=torch.uint8)
    for field in filter(None, (type.scale, type.offset_scale)):
        bits = torch.randint(0x7C00, (16, columns // field.per)) | torch.randint(2, (16, 1)) << 15
        write_field(blocks, type, field, bits if field.bits == 16 else 20 + bits % 107)
    return blocks


@pytest.mark.parametrize("name", RELEASED)
def test_blocks_unpack_exactly_as_the_package_has_it(name):
    blocks = any_blocks(GGUF_TYPES[name])
    expected = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name])
    assert np.array_equal(factors_of(blocks, GGUF_TYPES[name]).values().numpy(), expected)


def test_q2_0_is_a_scale_and_two_bits_from_the_lowest_less_one():
    block = torch.tensor([[0x00, 0x38, 0b11_10_01_00, *[0b01_01_01_01] * 14, 0b00_00_00_11]], dtype=torch.uint8)
    expected = [-0.5, 0, 0.5, 1, *[0] * 56, 1, -0.5, -0.5, -0.5]
    assert factors_of(block, GGUF_TYPES["Q2_0"]).values().tolist() == [expected]


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_dense_matrix_is_not_rounded_again_and_takes_at_most_10_bits(name):
    packed = Packed(Format.of_blocks(name), any_blocks(GGUF_TYPES[name])[None])
    for form in {form_of(packed.format), "double"}:  # the second is its form when it is joined to a wider type
        stepped = Stepped.of(packed, form, (16, 512), torch.bfloat16)
        assert torch.equal(stepped.float(), packed.unpack()[0])
        assert stepped.nbytes <= 16 * 512 * 10 / 8


@pytest.fixture(scope="module")
def model():
    return gguf_files.small_model()


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, 1])
def test_every_type_mixed_by_layer(model, half, tmp_path):
    """One half has separate tensors, as the popular releases do, and the other has joined ones."""
    types = [*QUANTS[half::2], "BF16" if half else "F16"]
    tensors, oracle = gguf_files.quantised(model, gguf_files.mixed(types), joined=half, fused=half)
    file = gguf_files.write(tmp_path / "model.gguf", gguf_files.keys_of(model), tensors)
    assert len({each.down for each in open_checkpoint(str(file)).census.experts}) == 4
    assert_agrees(file, oracle)
    assert_drafts_agree(file, oracle)
    assert_agrees(file, oracle, expert_device_memory=1 << 20, expert_host_memory=1 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("dense_dtype", ["auto", "int8"])
def test_the_plan_counts_the_dense_bytes_that_are_loaded(model, dense_dtype, tmp_path):
    tensors, _ = gguf_files.quantised(model, gguf_files.mixed(["Q8_0", "Q4_K", "F16", "IQ4_NL", "F16"]))
    file = gguf_files.write(tmp_path / "model.gguf", gguf_files.keys_of(model), tensors)
    stage = Driver(file, speculative_tokens=1, dense_dtype=dense_dtype).runner.stage
    census = open_checkpoint(str(file)).census
    footprint = RankFootprint(census, range(4), 1, "float32", False, {}, 1, dense_dtype == "int8")
    assert sum(matrix.nbytes for matrix in dense_matrices(stage)) == footprint.dense_bytes


@pytest.mark.slow
def test_a_tied_head_and_the_first_layers_alone(tmp_path):
    model = gguf_files.small_model(num_hidden_layers=5, tie_word_embeddings=True)
    model.lm_head.weight.data /= 16  # logits of the usual size
    tensors = gguf_files.converted(model)
    tensors["token_embd.weight"], values = gguf_files.in_type(tensors["token_embd.weight"], "Q5_1")
    model.lm_head.weight.data.copy_(torch.from_numpy(values))
    file = gguf_files.write(tmp_path / "model.gguf", gguf_files.keys_of(model), tensors)
    del model.model.layers[4:]
    assert_agrees(file, model, hf_overrides={"num_hidden_layers": 4})
