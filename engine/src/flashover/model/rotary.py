"""Rotary angles for positions on three axes. Text has the same position on each."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flashover.kernels.operands import Rotary
from flashover.spec.config import AttentionConfig, RotaryConfig, Yarn
from flashover.wire.pictures import Picture


def rotary_of(attention: AttentionConfig, device: torch.device) -> Rotary:
    config = attention.rotary
    frequencies = 1.0 / config.base ** (torch.arange(0, config.features, 2).float() / config.features)
    if config.yarn is not None:
        frequencies = _stretch(frequencies, config, config.yarn)
    amplitude = 1.0 if config.yarn is None else config.yarn.attention_factor
    # Pairs take the axes in turn, until height's and width's sections run out and time takes the rest.
    axes = [pair % 3 if pair // 3 < config.sections[pair % 3] else 0 for pair in range(len(frequencies))]
    return Rotary(frequencies.to(device), torch.tensor(axes, device=device), amplitude, attention.block)


def coordinates(pictures: Sequence[Picture]) -> tuple[np.ndarray, int]:
    """Return a prompt's rotary positions, [tokens, 3], to its last picture's end, and how far the later ones lag.

    A span's tokens count its rows and columns from where it starts, and text goes on after the longer of the two.
    """
    found = np.arange(pictures[-1].end if pictures else 0, dtype=np.int32)[:, None].repeat(3, 1)
    saved = done = 0
    for picture in pictures:
        within = np.indices((1, picture.rows, picture.columns)).reshape(3, -1).T
        for start in picture.starts:
            found[done:start] -= saved
            found[start : (done := start + picture.span)] = start - saved + within
            saved += picture.span - max(picture.rows, picture.columns)
    return found, saved


def _stretch(frequencies: Tensor, config: RotaryConfig, yarn: Yarn) -> Tensor:
    """Slow the pairs that turn few times over the original context, keep the fast ones, and blend between them."""

    def pair_that_turns(times: float) -> float:
        return config.features / 2 * math.log(yarn.original_positions / (2 * math.pi * times), config.base)

    fast, slow = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, config.features - 1)
    slowed = ((torch.arange(len(frequencies)) - fast) / ((slow - fast) or 0.001)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / yarn.factor, slowed)
