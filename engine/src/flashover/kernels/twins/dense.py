"""Products with dense weights, [out, in]."""

import torch
from torch import Tensor

from flashover.kernels.int8 import Matrix
from flashover.weights.stepped import Stepped

UNWANTED = -1e4  # a logit that is never drawn. One that is not finite would fail its request
_ROWS_AT_ONCE = 4096  # a float32 copy of a whole head takes a CPU ten times as long as the product


def linear(x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T`, in the type of `out` if it is given, and otherwise in that of `x`."""
    if len(weight) <= _ROWS_AT_ONCE or (isinstance(weight, Stepped) and weight.plain is not None):
        product = x.float() @ weight.float().T
    else:
        parts = (weight[first : first + _ROWS_AT_ONCE] for first in range(0, len(weight), _ROWS_AT_ONCE))
        product = torch.cat([part.float() @ x.float().T for part in parts]).T.contiguous()
    return product.to(x.dtype) if out is None else out.copy_(product)


def linear_parts(x: Tensor, weight: Matrix) -> Tensor:
    """Return `x @ weight.T` in float32 parts."""
    return (x.float() @ weight.float().T)[None]


def linear_where(x: Tensor, weight: Matrix, wanted: Tensor, out: Tensor) -> None:
    """Fill float32 `out` with `x @ weight.T` in the few places that are `wanted`, and with UNWANTED in the rest."""
    linear(x, weight, out).masked_fill_(~wanted, UNWANTED)
