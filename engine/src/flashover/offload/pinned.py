"""Host memory of an exact size that the device can read. torch's pinned allocator would round 47.7 GiB up to 64."""

import ctypes
import mmap
import os
import resource
import weakref
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flashover.spec.errors import SettingsError
from flashover.spec.units import gib

_PORTABLE_AND_MAPPED = 1 | 2
_CLOSE_ON_EXEC = 1


def new_memfd(name: str) -> int:
    """Goes to the C library, since conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def map_bytes(size: int, descriptor: int | None = None) -> Tensor:
    """Return private memory, or that of a memfd which other processes map too."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8)
    if descriptor is None:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    else:
        mapping = mmap.mmap(descriptor, size)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # huge pages fill and pin faster, but a kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


class HostMemory:
    """Once pinned, the bytes stay so for as long as this object lives."""

    def __init__(self, data: Tensor, device: torch.device) -> None:
        self.data, self._device = data, device
        self._address = None if device.type == "cuda" and data.nbytes else data.data_ptr()

    def pin(self) -> int:
        """Return the address as the device sees it. Memory that is already filled pins several times faster."""
        if self._address is None:
            runtime = torch.cuda.cudart()
            status = runtime.cudaHostRegister(self.data.data_ptr(), self.data.nbytes, _PORTABLE_AND_MAPPED)
            if int(status) != 0:
                raise _refusal(self.data.nbytes, runtime.cudaGetErrorString(status))
            weakref.finalize(self, _unpin, self.data, self._device).atexit = False
            self._address = _device_address(self.data)
        return self._address


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int32) -> Tensor:
    """Copy to the device without waiting for the work queued on it."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def finish_work(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _device_address(data: Tensor) -> int:
    """Ask the driver, since a card may see registered memory at another address than the host, as on WSL2 and ROCm.

    Registering has made the card's context current in this thread, which NVIDIA's call needs.
    """
    if torch.version.hip:  # going through torch's own library finds the runtime that it loaded
        library, name = torch._C.__file__, "hipHostGetDevicePointer"
    else:
        library, name = "libcuda.so.1", "cuMemHostGetDevicePointer_v2"
    address = ctypes.c_void_p()
    status = getattr(ctypes.CDLL(library), name)(ctypes.byref(address), ctypes.c_void_p(data.data_ptr()), 0)
    if status or not address.value:
        raise _refusal(data.nbytes, f"{name} gave error {status}")
    return address.value


def _unpin(data: Tensor, device: torch.device) -> None:
    finish_work(device)
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())


def _refusal(size: int, reason: str) -> SettingsError:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or limit >= size:
        remedy = "Free that much memory"
    else:
        remedy = (
            f"This process may lock only {limit / 2**20:,.0f} MiB. Lift the limit with `ulimit -l unlimited` or, for a "
            "container, `--ulimit memlock=-1`"
        )
    return SettingsError(
        f"The driver refused to pin {gib(size)} of host memory ({reason}). {remedy}, or lower "
        "--expert-host-memory or --ple-host-memory, so that more is read from the files, or --snapshot-host-memory."
    )
