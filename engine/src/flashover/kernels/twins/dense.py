"""Products with dense weights, [out, in]."""

from torch import Tensor


def linear(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T`, in the type of `out` if it is given, and otherwise in that of `x`."""
    product = x.float() @ weight.float().T
    return product.to(x.dtype) if out is None else out.copy_(product)


def linear_parts(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in float32 parts."""
    return (x.float() @ weight.float().T)[None]
