"""Each format is packed by the library that defines it, and must unpack to what that library says it holds."""

from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from flashover.checkpoint.opening import open_checkpoint
from flashover.weights import open_weights
from tests.oracle import random_model
from tests.quantise import config_of, quantise, save

MODULE = "layers.0.mlp.shared_expert.gate_proj"


@pytest.fixture
def through_flashover(tmp_path):
    """Put one module's tensors in a checkpoint, and return the weight that the loader makes of them."""

    def load(parts, shape, settings=None):
        sizes = {"shared_expert_intermediate_size": shape[0], "hidden_size": shape[1], "num_experts": 3}
        model = random_model(num_hidden_layers=1, ple_layer_ids=[], **sizes)
        tensors, _ = quantise(model)
        del tensors[f"model.{MODULE}.weight"]
        tensors |= {f"model.{MODULE}.{name}": part for name, part in parts.items()}
        save(tmp_path, tensors, config_of(model) | {"quantization_config": settings})
        source = open_weights(open_checkpoint(str(tmp_path)), torch.device("cpu"))
        return source.tensor(f"{MODULE}.weight", torch.float32)

    return load


def random_weight(rows, columns):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    torch.manual_seed(0)
    return (torch.randn(rows, columns) + 0.3) * torch.rand(rows, 1).add(0.1) * torch.rand(columns).add(0.1)


@pytest.mark.parametrize("block", [(128, 128), (64, 128), None])
def test_fp8_as_transformers_writes_it(block, through_flashover):
    settings = FineGrainedFP8Config(weight_block_size=block)
    quantiser = SimpleNamespace(quantization_config=settings)
    parts = Fp8Quantize(quantiser).convert({"module.weight": [random_weight(256, 384)]})
    parts = {name.removeprefix("module."): part for name, part in parts.items()}
    expected = Fp8Dequantize(quantiser).convert(parts)["weight"]
    assert torch.equal(through_flashover(parts, (256, 384), settings.to_dict()), expected)


def compressed_tensors(weight, packed=True, **arguments):
    """Return a module's tensors, their value and the settings for config.json, all from compressed-tensors."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = quantization.QuantizationArgs(**arguments)
    block = args.block_structure or (1, args.group_size or weight.shape[1])
    block = weight.shape if args.strategy == "tensor" else block
    low, high = (sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    state, compressor = {"weight": weight}, compressors.FloatQuantizationCompressor
    if args.scale_dtype == torch.uint8:
        compressor = (
            compressors.MXFP4PackedCompressor if args.num_bits == 4 else compressors.MXFP8QuantizationCompressor
        )
    elif args.num_bits == 4 and args.type == "float":
        state["weight_global_scale"] = generate_gparam(weight.min()[None], weight.max()[None])
        compressor = compressors.NVFP4PackedCompressor
    elif args.type == "int":
        compressor = compressors.PackedQuantizationCompressor if packed else compressors.IntQuantizationCompressor
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme.model_dump(mode="json")}}
    return parts, compressor.decompress(parts, scheme)["weight"], settings


@pytest.mark.parametrize(
    "arguments",
    [
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": False},
        {"type": "int", "num_bits": 4, "strategy": "channel", "symmetric": False},
        {"type": "float", "num_bits": 8, "strategy": "channel"},
        {"type": "float", "num_bits": 8, "strategy": "tensor"},
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    ],
    ids=lambda arguments: "-".join(map(str, arguments.values())),
)
def test_int4_and_fp8_as_compressed_tensors_writes_them(arguments, through_flashover):
    shape = 204, 256  # 204 rows fill neither the last word of zero points nor the last block
    parts, expected, settings = compressed_tensors(random_weight(*shape), **arguments)
    assert torch.equal(through_flashover(parts, shape, settings), expected.float())


def test_nvfp4_as_compressed_tensors_writes_it(through_flashover):
    arguments = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    parts, expected, settings = compressed_tensors(random_weight(48, 64), **arguments, scale_dtype=torch.float8_e4m3fn)
    # The library answers in bfloat16, which holds 8 bits. Neighbouring codes and scales differ by 1 in 16 or more.
    torch.testing.assert_close(through_flashover(parts, (48, 64), settings), expected.float(), rtol=2**-8, atol=0)


def test_nvfp4_as_modelopt_writes_it(through_flashover):
    """The tensors are what ModelOpt 0.49's `NVFP4QTensor.quantize` makes of this weight, which it holds exactly."""
    levels = torch.tensor([6, 0.5, 1, 1.5, 2, 3, 4, 0, -0.5, -1, -1.5, -2, -3, -4, -6, 1])
    weight = torch.stack((torch.cat((levels * 448, levels.flip(0) * 24)), torch.cat((levels * -5, levels * 160)))) / 64
    codes = "17325406a9cbed2ff2debc9a60452371", "9fbadc0e214365a717325406a9cbed2f"
    parts = {
        "weight": torch.tensor([list(bytes.fromhex(row)) for row in codes], dtype=torch.uint8),
        "weight_scale": torch.tensor([[0x7E, 0x5C], [0x4A, 0x72]], dtype=torch.uint8).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1 / 64),
    }
    assert torch.equal(through_flashover(parts, (2, 32)), weight)


def test_int4_as_autoawq_writes_it(through_flashover):
    """The words are what AutoAWQ 0.2.6's `WQLinear_GEMM.from_linear` makes of this weight, in groups of 2."""
    output, column = torch.arange(32)[:, None], torch.arange(4)
    codes, zeros = (output + output // 16 + 5 * column) % 16, (3 * output + 7 * column[:2]) % 16
    scales = (1 + output + 16 * column[:2]) / 64
    weight = (codes - zeros[:, column // 2]) * scales[:, column // 2]
    qweight = [
        [0x75316420, 0xFDB9ECA8, 0x86427531, 0x0ECAFDB9],
        [0xCA86B975, 0x420E31FD, 0xDB97CA86, 0x531F420E],
        [0x1FDB0ECA, 0x97538642, 0x20EC1FDB, 0xA8649753],
        [0x6420531F, 0xECA8DB97, 0x75316420, 0xFDB9ECA8],
    ]
    qzeros = [[0x5F932C60, 0xD71BA4E8, 0x5F932C60, 0xD71BA4E8], [0xC60A93D7, 0x4E821B5F, 0xC60A93D7, 0x4E821B5F]]
    parts = {
        "qweight": torch.tensor(qweight, dtype=torch.uint32).view(torch.int32),
        "qzeros": torch.tensor(qzeros, dtype=torch.uint32).view(torch.int32),
        "scales": scales.T.half(),
    }
    assert torch.equal(through_flashover(parts, (32, 4), {"quant_method": "awq", "version": "gemm"}), weight)
