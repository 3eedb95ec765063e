"""A batch's positions and rotation in one launch, where torch takes over a dozen."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.common import Ptr, Val, begin
from flashover.kernels.operands import Rotary


@triton.jit(do_not_specialize=["back", "reach"])
def _place(
    CARD: constexpr, starts: Ptr, slots: Ptr, before: Ptr, coordinates: Ptr, frequencies: Ptr, axes: Ptr,
    rotation: Ptr, positions: Ptr, back: Val, reach: Val, AMPLITUDE: constexpr, BLOCK: constexpr, PAIRS: constexpr,
) -> None:  # fmt: skip
    """A `reach` of 0 stands for no coordinates, so that one kernel serves with and without the vision tower."""
    begin(CARD)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.maximum(tl.load(starts + slot) + tl.load(before + token) - back, 0)
    tl.store(positions + token, position)
    of_block, pair = tl.arange(0, 2)[:, None], tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    own, real = position - of_block * (position % BLOCK), (pair < PAIRS) & (of_block < 2)
    laid_out = tl.load(coordinates + (slot * reach + own) * 3 + tl.load(axes + pair, pair < PAIRS, 0), reach > 0, 0)
    angles = tl.where(reach > 0, laid_out, own).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    rotation += (2 * token + of_block) * 2 * PAIRS + pair
    tl.store(rotation, tl.cos(angles) * AMPLITUDE, real)
    tl.store(rotation + PAIRS, tl.sin(angles) * AMPLITUDE, real)


def place_tokens(
    card: Card, starts: Tensor, slots: Tensor, before: Tensor, back: int, rotary: Rotary, coordinates: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, pairs = len(slots), len(rotary.frequencies)
    rotation, positions = rotary.frequencies.new_empty(tokens, 2, 2, pairs), slots.new_empty(tokens)
    laid_out, reach = (starts, 0) if coordinates is None else (coordinates, coordinates.shape[1])
    card.launch(
        _place, (tokens,), starts, slots, before, laid_out, rotary.frequencies, rotary.axes, rotation,
        positions, back, reach, rotary.amplitude, rotary.block, pairs, warps=2,
    )  # fmt: skip
    return rotation, positions
