from dataclasses import replace

import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.model.rotary import rotary_of
from tests.kernels.cases import DEVICE, TWINS


def integers(*shape, below):
    return torch.randint(below, shape, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("features, amplitude", [(64, 1.0), (24, 1.2)])
@pytest.mark.parametrize("pictures", [False, True])
@pytest.mark.parametrize("back", [0, 1])
def test_tokens_are_placed_and_turned_to_the_end_of_the_context(kernels, features, amplitude, pictures, back):
    config = open_checkpoint("synthetic:nvfp4").config.attention
    rotary = rotary_of(replace(config, rotary=replace(config.rotary, features=features)), DEVICE)
    lengths = torch.tensor([262_131, 0, 77], dtype=torch.int32, device=DEVICE)
    slots, before = torch.tensor([[2, 2, 2, 0, 0, 1], [0, 1, 2, 0, 1, 0]], dtype=torch.int32, device=DEVICE)
    coordinates = integers(3, 262_144, 3, below=262_144) if pictures else None
    arguments = lengths, slots, before.clone(), back, replace(rotary, amplitude=amplitude), coordinates
    (rotation, positions), (expected, own) = (each.place_tokens(*arguments) for each in (kernels, TWINS))
    assert torch.equal(positions, own)
    assert (rotation - expected).abs().max() < 1e-6
