"""GPTQ, AutoRound, INT8 and the MX formats: whole models that their own libraries packed, from files to logits."""

from functools import partial
from importlib import import_module

import pytest
import torch

from flashover import Engine, SamplingParams
from flashover.checkpoint.opening import open_checkpoint
from flashover.spec.dense import form_of
from flashover.weights import open_weights
from flashover.weights.source import Piece
from tests.oracle import random_model
from tests.quantise import FORMATS, config_of, quantise, save, write_checkpoint
from tests.weights.test_against_libraries import compressed_tensors, random_weight
from tests.weights.test_logits import PROMPT, assert_agrees

pytestmark = pytest.mark.slow

# Every matrix that is quantised is a multiple of 128 wide, and of 32 high.
GEOMETRY = {
    "vocab_size": 224,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "linear_num_value_heads": 16,
    "num_attention_heads": 4,
    "num_experts": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


def auto_round(weight, packer, bits, group, symmetric, settings):
    """The library's own forward pass says what its tensors hold."""
    pytest.importorskip("auto_round")
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym

    (rows, columns), linear = weight.shape, torch.nn.Linear(*weight.shape[::-1], bias=False)
    group = group or columns
    linear.weight.data, scales, zeros = (quant_tensor_sym if symmetric else quant_tensor_asym)(weight, bits, group)
    layer = import_module(f"auto_round_extension.torch.{packer}").QuantLinear(bits, group, columns, rows, False)
    layer.device = "cpu"
    layer.pack(linear, scales.view(rows, -1), zeros if symmetric else zeros.view(rows, -1), None, "cpu")
    parts = dict(layer.state_dict())
    if settings["quant_method"] == "gptq":
        parts["g_idx"] = torch.arange(columns, dtype=torch.int32) // group
    layer.scales = layer.scales.float()
    return parts, layer(torch.eye(columns)).T, settings | {"bits": bits, "group_size": group}


def rounding(packing):
    return {"quant_method": "auto-round", "packing_format": packing}


def integers(**arguments):
    return partial(compressed_tensors, type="int", num_bits=8, **arguments)


def microscaled(bits):
    arguments = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
    return partial(compressed_tensors, type="float", num_bits=bits, **arguments)


def gptq(packer, bits, group, symmetric, settings):
    return partial(auto_round, packer=packer, bits=bits, group=group, symmetric=symmetric, settings=settings)


PRODUCERS = {
    "auto-round 4": gptq("qlinear_torch_zp", 4, 128, True, rounding("auto_round:auto_gptq")),
    "auto-round 4 with zeros": gptq("qlinear_torch", 4, 32, False, rounding("auto_round")),
    "auto-round 8": gptq("qlinear_torch_zp", 8, 128, True, rounding("auto_round:auto_gptq")),
    "gptq 4 with zeros": gptq("qlinear_torch_zp", 4, 64, False, {"quant_method": "gptq", "desc_act": False}),
    "gptq 8 with zeros": gptq("qlinear_torch_zp", 8, 32, False, {"quant_method": "gptq"}),
    "gptq v2 by row": gptq("qlinear_torch", 4, 0, False, {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
    "int8 packed": integers(strategy="group", group_size=128),
    "int8 packed with zeros": integers(strategy="group", group_size=32, symmetric=False),
    "int8 by row": integers(strategy="channel", packed=False),
    "int8 by row with zeros": integers(strategy="channel", symmetric=False, packed=False),
    "mxfp8": microscaled(8),
    "mxfp4": microscaled(4),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_a_model_from_each_producer(name, tmp_path, monkeypatch):
    def pack(weight):
        parts, value, settings["quantization_config"] = PRODUCERS[name](weight.bfloat16().float())
        return parts, value.float()

    model, settings = random_model(**GEOMETRY), {}
    monkeypatch.setitem(FORMATS, name, pack)
    tensors, oracle = quantise(model, experts=name, dense=name)
    save(tmp_path, tensors, config_of(model) | settings)
    assert_agrees(tmp_path, oracle)

    checkpoint, matrix = open_checkpoint(str(tmp_path)), "layers.0.linear_attn.out_proj.weight"
    source, whole = open_weights(checkpoint, torch.device("cpu")), oracle.state_dict()[f"model.{matrix}"]
    form = form_of(checkpoint.inventory.linears[matrix].layout.format)
    for axis, which in (0, range(20, 70)), (1, range(128, 256)), (1, range(32, 96)):  # as ranks take it
        piece = source.stepped(Piece(matrix, axis, which), form, torch.float32)
        torch.testing.assert_close(piece.float(), whole.narrow(axis, which.start, len(which)), atol=1e-6, rtol=0)
        assert piece.nbytes <= piece.shape.numel() * 10 / 8


@pytest.mark.parametrize("bits, group", [(4, 32), (4, 96), (4, 256), (8, 32), (8, 256)])
@pytest.mark.parametrize(
    "module",
    ["mlp.shared_expert.down_proj", "linear_attn.in_proj_a", "mlp.shared_expert_gate"],
    ids=["128 rows", "4 rows", "1 row"],
)
def test_matrices_that_auto_round_padded_to_whole_groups_and_words(module, bits, group, tmp_path):
    """That is how it packs what transformers did not load, such as the MTP layer and a text model's vision tower."""
    pytest.importorskip("auto_round")
    from auto_round.utils.model_free_utils import quantize_weight_rtn

    model, module = random_model(**GEOMETRY | {"linear_num_value_heads": 4}), f"layers.0.{module}"
    tensors = quantise(model)[0]
    weight = tensors.pop(f"model.{module}.weight").float()
    parts = quantize_weight_rtn(weight, bits, group, packing="auto_round:auto_gptq")
    assert (len(parts[0]) * 32 // bits > weight.shape[1]) == (group > 32)
    tensors |= {f"model.{module}.{name}": x for name, x in zip(("qweight", "qzeros", "scales"), parts, strict=True)}
    settings = rounding("auto_round:auto_gptq") | {"bits": bits, "group_size": group}
    save(tmp_path, tensors, config_of(model) | {"quantization_config": settings})
    found = open_weights(open_checkpoint(str(tmp_path)), torch.device("cpu")).tensor(f"{module}.weight", torch.float32)
    assert (found - weight).abs().max() <= parts[2].abs().max() * 1.01  # a step, where the range is clipped
    assert (found - weight).norm() < weight.norm() / 6


def test_a_gptq_zero_of_0_does_not_spoil_its_neighbours(tmp_path):
    """GPTQModel takes one from each zero by subtracting from whole words, so a 0 borrows from the next zero."""
    weight = random_weight(128, 128).bfloat16().float()
    weight[::3] = weight[::3].abs()
    parts, expected, settings = auto_round(weight, "qlinear_torch", 4, 64, False, {"quant_method": "gptq"})
    assert (parts["qzeros"] & 15 == 0).any()
    parts["qzeros"] -= 0x11111111
    model, module = random_model(**GEOMETRY), "layers.0.mlp.shared_expert.up_proj"
    tensors = quantise(model)[0] | {f"model.{module}.{name}": part for name, part in parts.items()}
    del tensors[f"model.{module}.weight"]
    save(tmp_path, tensors, config_of(model) | {"quantization_config": settings})
    source = open_weights(open_checkpoint(str(tmp_path)), torch.device("cpu"))
    assert torch.equal(source.tensor(f"{module}.weight", torch.float32), expected)


@pytest.mark.parametrize("table", ["nvfp4", "nvfp4-compressed"])
def test_an_nvfp4_table_in_every_tier(table, tmp_path):
    oracle = write_checkpoint(random_model(**GEOMETRY), tmp_path, table=table)
    assert open_checkpoint(str(tmp_path)).census.ple_tables[0].row_bytes == 32 // 2 + 32 // 16
    with torch.no_grad():
        expected = oracle(PROMPT[None]).logits[0, -1].log_softmax(-1).max()
    with Engine(str(tmp_path), dtype="float32", ple_device_memory=2000, ple_host_memory=2000, max_num_seqs=1) as engine:
        output = engine.generate(PROMPT.tolist(), SamplingParams(temperature=0, max_tokens=1, logprobs=0))
    assert output.logprobs[0].logprob == pytest.approx(float(expected), abs=1e-4)


def test_a_pruned_model_whose_experts_are_no_power_of_two(tmp_path):
    model = random_model(num_experts=18, num_experts_per_tok=10)
    assert_agrees(tmp_path, write_checkpoint(model, tmp_path, experts="nvfp4"), expert_device_memory=1 << 17)
