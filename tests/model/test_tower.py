"""The vision tower against transformers' processor and tower."""

import numpy as np
import pytest
import torch
from torch.nn.functional import linear
from transformers import Qwen4ExpVisionConfig, Qwen4ExpVisionModel

from flashover.checkpoint.config.vision import parse_vision
from flashover.media.images import decode_image
from flashover.model import tower as tower_module
from flashover.model.tower import Tower, View
from flashover.plan import tower as sizes
from flashover.wire.media import Sizes
from tests.oracle import randomise
from tests.pictures import TOWER, noise, processor, saved

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Weights:
    device = DEVICE

    def __init__(self, model):
        self.tensors = model.state_dict(prefix="visual.")

    def tensor(self, name, dtype):
        return self.tensors[name].to(DEVICE, dtype)

    def expect(self, order):
        pass


def oracle(geometry, width):
    with DEVICE:
        model = randomise(Qwen4ExpVisionModel(Qwen4ExpVisionConfig(**geometry, out_hidden_size=width)))
    (patches := model.requires_grad_(False).patch_embed.proj).weight.normal_(0.0, 0.05)
    if DEVICE.type == "cuda":  # cuDNN would round this product to TF32, and without cuDNN it takes a minute
        model.patch_embed.forward = lambda x: linear(x.to(patches.weight), patches.weight.flatten(1), patches.bias)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight += 1
    return model


def ours(model, geometry, dtype=torch.float32, on_card=True):
    config = parse_vision({"vision_config": geometry})
    return Tower(config, model.config.out_hidden_size, Weights(model), dtype, on_card)


def rows(tower, image, stops=()):
    decoded, (pixels,) = decode_image(saved(image), Sizes(32, (65536, 16777216), (1, 1)))
    shape = 1, 1, 32 * decoded.rows, 32 * decoded.columns, 3
    view = View(torch.tensor(np.frombuffer(pixels, np.uint8).reshape(shape), device=DEVICE))
    for stop in *stops, tower.config.parts:
        tower.advance(view, stop)
    return tower.rows(view, 0, len(view.x))


def expected_rows(model, image):
    given = processor()(image, return_tensors="pt").to(DEVICE)
    return model(given.pixel_values, given.image_grid_thw).pooler_output.float()


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("size", [(333, 517), (37, 21), (1500, 40), (256, 256)])
@pytest.mark.parametrize("on_card", [True, False])
def test_the_rows_are_transformers_own(size, on_card, monkeypatch):
    monkeypatch.setattr(tower_module, "PATCHES_AT_ONCE", 100)
    model, image = oracle(TOWER, 40), noise(*size)
    found = rows(ours(model, TOWER, on_card=on_card), image, stops=(1, 3))
    torch.testing.assert_close(found, expected_rows(model, image), atol=1e-4, rtol=0)


def test_float16_survives_activations_that_it_cannot_hold():
    model, image = oracle(TOWER, 40), noise(300, 200)
    model.blocks[1].mlp.linear_fc1.weight *= 30
    model.blocks[1].mlp.linear_fc2.weight[5] *= 20_000
    expected = expected_rows(model, image)
    assert error(rows(ours(model, TOWER, torch.float16), image), expected) < 0.005
    assert not expected_rows(model.half(), image).isfinite().all()


def with_weights_in(dtype, model):
    """As loading does. `model.to` would also round the rotary frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_at_the_real_geometry_the_error_is_no_more_than_transformers_own(dtype):
    model, image = with_weights_in(torch.float32, with_weights_in(dtype, oracle({}, 2560))), noise(1111, 777)
    expected, found = expected_rows(model, image), rows(ours(model, {}, dtype, on_card=False), image)
    own = error(expected_rows(with_weights_in(dtype, model), image), expected)
    print(f"{dtype}: {error(found, expected):.2%}, and transformers {own:.2%}")
    assert error(found, expected) <= own


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(2048, 2048), (1920, 1080), (256, 256)])
def test_the_plan_s_bytes_are_enough(size):
    tower = ours(oracle({}, 2560), {}, torch.float16, on_card=False)
    rows(tower, noise(64, 64))  # the libraries' own memory is counted elsewhere
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    largest = tower.config, 2560, len(rows(tower, noise(*size))), 2
    peak, planned = torch.cuda.max_memory_allocated() - before, sizes.passing_bytes(*largest, False)
    print(f"{size}: {peak >> 20} MiB of {planned + sizes.lasting_bytes(*largest) >> 20}")
    assert peak <= planned + sizes.lasting_bytes(*largest)
