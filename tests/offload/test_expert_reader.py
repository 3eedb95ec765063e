"""The records that the reader makes for a GPU, against those that loading makes. Neither needs a GPU."""

import shutil

import pytest
import torch

from flashover.checkpoint.opening import DEMO, open_checkpoint
from flashover.kernels.gpu.planes import arrange_blocks, shuffle_of
from flashover.kernels.gpu.unpack import arrange_experts
from flashover.offload.pinned import new_memfd
from flashover.offload.records import PROJECTIONS, RecordLayout
from flashover.runner.expert_reader import ExpertReader
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.errors import SettingsError
from flashover.spec.formats import Format
from flashover.weights import open_weights, shuffle
from flashover.weights.packed import Packed
from flashover.wire.experts import Landing, ReaderOrder
from tests import gguf_files

CPU = torch.device("cpu")
OF_SAFETENSORS = ("int8", 32), ("int8", 768), ("int8 with zeros", 768), ("mxfp4", 32)


@pytest.mark.parametrize("name, group", [*((name, 0) for name in GGUF_TYPES), *OF_SAFETENSORS])
def test_a_shuffle_gives_the_bytes_that_torch_does(name, group):
    """Neither the rows nor the columns fill their last tile and span, and some rows end inside a word."""
    format, generator = Format.of_blocks(name, group), torch.Generator().manual_seed(0)
    columns = 768 if format.block[1] > 32 else 160
    blocks = torch.randint(256, (1, 70, format.block_type.row_bytes(columns)), generator=generator, dtype=torch.uint8)
    expected = arrange_blocks(Packed(format, blocks)).codes.view(-1).view(torch.uint8)
    found = torch.full((len(expected) + 256,), 77, dtype=torch.uint8)
    shuffle_of(format, columns)(blocks, found.numpy()[:-256])
    assert torch.equal(found[:-256], expected) and (found[-256:] == 77).all()


def test_the_reader_makes_the_records_that_loading_does(tmp_path):
    model = gguf_files.small_model(hidden_size=256, moe_intermediate_size=64)
    types = ("IQ3_S", "IQ4_NL"), ("Q4_K", "Q5_1"), ("NVFP4", "Q8_0"), ("F16", "MXFP4"), ("Q4_0", "Q4_0")

    def type_of(name, _):
        return "exps" in name and types[int(name.split(".")[1])]["down" in name]

    tensors, _ = gguf_files.quantised(model, type_of)
    checkpoint = open_checkpoint(str(gguf_files.write(tmp_path / "model.gguf", gguf_files.keys_of(model), tensors)))
    source, shared, layers, size = open_weights(checkpoint, CPU), new_memfd("landing"), [1, 2, 3], 1 << 17
    reader = ExpertReader(
        ReaderOrder(checkpoint.location, checkpoint.raw_config, "bfloat16", True, layers, 1, 2, size, shared, None)
    )
    landed = torch.from_numpy(Landing(shared, 2, size).records)
    for place, layer in enumerate(layers):
        layout = RecordLayout.of(checkpoint.config, checkpoint.census.experts[layer], arrange_experts, torch.bfloat16)
        expected = landed.zero_().clone()
        for name in PROJECTIONS:
            arranged = arrange_experts(source.experts(layer, name, range(2, 3)), torch.bfloat16)
            layout.write(expected[place % 2, 1:], name, arranged)
            reader._convert(place, 1, name)
        assert expected.any() and torch.equal(landed, expected)


def test_a_file_that_is_replaced_while_serving_gives_the_old_records(tmp_path):
    checkpoint, shared, size = open_checkpoint(shutil.copytree(DEMO, tmp_path / "demo")), new_memfd("landing"), 1 << 17
    reader = ExpertReader(
        ReaderOrder(checkpoint.location, checkpoint.raw_config, "float32", False, [0], 0, 1, size, shared, None)
    )
    landed, file = torch.from_numpy(Landing(shared, 1, size).records), checkpoint.folder / "model.safetensors"
    reader._convert(0, 0, "down_proj")
    expected = landed.clone()
    file.write_bytes(bytes(file.rename(tmp_path / "old").stat().st_size))
    landed.zero_()
    reader._convert(0, 0, "down_proj")
    assert expected.any() and torch.equal(landed, expected)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_compiler_that_fails_is_named(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(SettingsError, match=f"need a C compiler, and .*{compiler} fails"):
        shuffle._compiled.__wrapped__()
