"""Where a step's tokens stand in their sequences, and how that turns their heads."""

import torch
from torch import Tensor

from flashover.kernels.operands import Rotary


def place_tokens(
    starts: Tensor, slots: Tensor, before: Tensor, back: int, rotary: Rotary, coordinates: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a batch's rotation and positions. A row starts at its slot's entry in `starts`, less `back`.

    `coordinates`, [slots, positions, 3], are the rotary positions. Without them, each axis has the token's position.
    """
    positions = (starts[slots] - back + before).clamp_(min=0)  # the spare slot is empty
    own_and_block = torch.stack((positions, positions - positions % rotary.block), 1)
    if coordinates is None:
        turns = own_and_block[..., None]
    else:
        turns = coordinates[slots[:, None], own_and_block].index_select(-1, rotary.axes)
    angles = turns * rotary.frequencies
    return torch.stack((angles.cos(), angles.sin()), -2) * rotary.amplitude, positions
