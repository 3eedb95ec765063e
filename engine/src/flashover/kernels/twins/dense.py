"""Products with dense weights, [out, in]."""

from torch import Tensor

from flashover.kernels.int8 import Rows

UNWANTED = -1e4  # a logit that is never drawn. One that is not finite would fail its request


def linear(x: Tensor, weight: Rows, out: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T`, in the type of `out` if it is given, and otherwise in that of `x`."""
    product = x.float() @ weight.float().T
    return product.to(x.dtype) if out is None else out.copy_(product)


def linear_parts(x: Tensor, weight: Rows) -> Tensor:
    """Return `x @ weight.T` in float32 parts."""
    return (x.float() @ weight.float().T)[None]


def linear_where(x: Tensor, weight: Rows, wanted: Tensor, out: Tensor) -> None:
    """Fill float32 `out` with `x @ weight.T` in the few places that are `wanted`, and with UNWANTED in the rest."""
    linear(x, weight, out).masked_fill_(~wanted, UNWANTED)
