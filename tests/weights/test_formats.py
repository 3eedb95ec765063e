"""Everything that allocates packed weights, and the plan that counts them, agrees with `spec/formats.py`."""

from dataclasses import replace
from typing import get_args
from unittest.mock import Mock

import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.comm.group import Group
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.model.loading import Loader
from flashover.plan.sizes import expert_bytes
from flashover.precompile.stand_ins import ShapeWeights
from flashover.spec.formats import ANY_FLOAT, DENSE, NVFP4, ExpertFormats, Format, Kind
from flashover.spec.shapes import expert_shapes
from flashover.weights import open_weights
from flashover.weights.synthetic import SyntheticWeights
from tests.oracle import random_model
from tests.quantise import EXPERT_FORMATS, write_checkpoint

CPU = torch.device("cpu")
KERNELS = triton_kernels(Card(processors=4, shared_memory=1 << 17, tensor_cores=True))  # the V100's set arranges alike
COUNT = 3
# Three groups of 128 leave the last word of INT4's scales and of its zeros partly empty.
GEOMETRY = {"hidden_size": 384, "moe_intermediate_size": 128, "num_experts": COUNT, "num_experts_per_tok": 2}
EXAMPLES = {
    "dense": [DENSE],
    "fp8": [Format("fp8", (128, 128)), Format("fp8", (48, 256))],  # the second overhangs both ways
    "nvfp4": [NVFP4],
    "int4": [Format("int4", (1, 32)), Format("int4", (1, 128))],
    "blocks": [Format.of_blocks("Q5_1"), Format.of_blocks("int8 with zeros", 128)],
}
EVERY_FORMAT = [pytest.param(format, id=format.label) for kind in get_args(Kind) for format in EXAMPLES[kind]]


@pytest.fixture(scope="module")
def model():
    return random_model(**GEOMETRY, num_hidden_layers=1, ple_layer_ids=[])


def assert_as_declared(source, census):
    for projection, shape in expert_shapes(census.config).items():
        packed, format = source.experts(0, projection, range(COUNT)), census.experts[0].of(projection)
        assert packed.format == format
        held = {name: tensor for name, tensor in vars(packed).items() if isinstance(tensor, torch.Tensor)}
        assert {name: tensor.shape for name, tensor in held.items()} == {
            name: (COUNT, *each) for name, each in format.shapes(*shape).items()
        }
        for part in format.parts:
            dtype = held[part.name].dtype
            assert dtype.is_floating_point if part.dtype == ANY_FLOAT else dtype == getattr(torch, part.dtype)


def assert_as_planned(source, census):
    for dtype in torch.float16, torch.float32:
        stacks = Loader(census, source, dtype, KERNELS, Mock(), Group(0, 1)).experts(0)
        tensors = [tensor for stack in stacks for tensor in stack.tensors() if tensor is not None]
        allocated = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        assert allocated == COUNT * expert_bytes(census.config, census.experts[0], dtype.itemsize)


@pytest.mark.parametrize("written", EXPERT_FORMATS)
def test_weights_from_files_are_as_declared_and_planned(written, model, tmp_path):
    write_checkpoint(model, tmp_path, experts=written)
    checkpoint = open_checkpoint(str(tmp_path))
    assert_as_declared(open_weights(checkpoint, CPU), checkpoint.census)
    assert_as_planned(open_weights(checkpoint, CPU), checkpoint.census)


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_random_weights_and_stand_ins_are_as_declared_and_planned(format):
    checkpoint = open_checkpoint("synthetic:bf16", GEOMETRY)
    for formats in ExpertFormats(format, DENSE), ExpertFormats(DENSE, format):
        census = replace(checkpoint.census, experts=(formats,) * checkpoint.config.layers)
        for source in SyntheticWeights(replace(checkpoint, census=census), CPU), ShapeWeights(census):
            assert_as_declared(source, census)
            assert_as_planned(source, census)
