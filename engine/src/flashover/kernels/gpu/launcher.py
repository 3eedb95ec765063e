"""Launches a Triton kernel again in under half of Triton's own time. That time bounds a step of few prompt tokens."""

from typing import Any

from torch import Tensor
from triton.runtime import driver

_constant: dict[Any, list[bool]] = {}  # for each kernel's function, which of its parameters are constants
_UNASKED = 48 << 10  # bytes of shared memory that a block gets without asking the driver
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, int], own_shared: int = 0
) -> None:
    """The key tells apart all that Triton does on NVIDIA's cards: types, alignments, and integers that are 1."""
    if (constant := _constant.get(kernel.fn)) is None:
        constant = _constant[kernel.fn] = [parameter.is_constexpr for parameter in kernel.params]
    active = driver.active
    device = active.get_current_device()
    key, values = [kernel.fn, device, *options.items()], []
    for value, fixed in zip(arguments, constant, strict=True):
        if fixed or value is None:
            key.append(value)
        elif isinstance(value, Tensor):
            key.append(value.dtype)
            value = value.data_ptr()
            key.append(value % 16 == 0)
        else:
            key.append((type(value), value == 1, value % 16 == 0, -(2**31) <= value < 2**31))
        values.append(value)
    if (found := _compiled.get(known := tuple(key))) is None:
        if own_shared:
            _allow_shared_memory(kernel.warmup(*arguments, grid=grid, **options), own_shared)
        _compiled[known] = kernel[grid](*arguments, **options)
        return
    x, y, z = (*grid, 1, 1)[:3]
    stream = active.get_current_stream(device)
    found.run(x, y, z, stream, found.function, found.packed_metadata, None, None, None, *values)


def _allow_shared_memory(compiled: Any, own: int) -> None:
    """Triton asks the driver for more as it loads a kernel, but leaves out what the kernel's assembly declares."""
    if compiled.metadata.shared + own > _UNASKED:
        compiled.metadata = compiled.metadata._replace(shared=max(compiled.metadata.shared, _UNASKED + 1))
