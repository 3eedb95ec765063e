"""A draft's logits: all of them from a `Coarse` copy of the head, and then the highest again from the head itself."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashover.kernels.coarse import Coarse, rotate
from flashover.kernels.int8 import Matrix
from flashover.weights.stepped import Stepped

# Rows are dealt into hands, as cards are, which parts neighbours such as the digits. A hand needs no word from another
# to choose its best, and seldom has more than BEST of the 20 highest.
HANDS, BEST = 127, 4
_ROWS_AT_ONCE = 4096


def linear_coarse(x: Tensor, weight: Coarse, out: Tensor) -> Tensor:
    """Fill float32 `out` with `x @ weight.T`. The inputs are spread, rotated and rounded to their type again."""
    inputs, shifts = rotate(x * weight.spread).to(x.dtype).float(), x.float() @ weight.centre[:, None]
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        out[:, rows] = inputs @ weight.levels(rows).T * weight.scales[rows] + shifts
    return out


def rescore(logits: Tensor, x: Tensor, weight: Matrix) -> None:
    """Replace the BEST highest logits of each hand by those of `x @ weight.T`. Ties go to the lower row."""
    count = len(weight)
    dealt = pad(logits, (0, -count % HANDS), value=-torch.inf).unflatten(1, (-1, HANDS))
    places = dealt.argsort(dim=1, descending=True, stable=True)[:, :BEST]
    for own, inputs, rows in zip(logits, x, places * HANDS + torch.arange(HANDS, device=x.device), strict=True):
        rows = rows[rows < count]
        own[rows] = (weight.take(0, rows) if isinstance(weight, Stepped) else weight[rows]).float() @ inputs.float()
