"""Where a step's tokens stand in their sequences, and how that turns their heads."""

import torch
from torch import Tensor

from flashover.kernels.operands import Rotary


def place_tokens(
    lengths: Tensor, slots: Tensor, before: Tensor, ahead: Tensor | None, back: int, rotary: Rotary,
    coordinates: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return a batch's rotation and positions. A row starts at its slot's length, plus `ahead` and less `back`.

    `coordinates`, [slots, positions, 3], are the rotary positions. Without them, each axis has the token's position.
    """
    start = lengths[slots] - back if ahead is None else lengths[slots] - back + ahead[slots]
    positions = (start + before).clamp_(min=0)  # the spare slot is empty
    own_and_block = torch.stack((positions, positions - positions % rotary.block), 1)
    if coordinates is None:
        turns = own_and_block[..., None]
    else:
        turns = coordinates[slots[:, None], own_and_block].index_select(-1, rotary.axes)
    angles = turns * rotary.frequencies
    return torch.stack((angles.cos(), angles.sin()), -2) * rotary.amplitude, positions
