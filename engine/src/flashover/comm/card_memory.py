"""Memory on a card that the other ranks of its stage can write, by CUDA's IPC. It lasts as long as the process."""

import ctypes
from typing import Any

import torch

from flashover.spec.errors import EngineError

HANDLE_BYTES = 64
_BLOCK = 2 << 20  # the driver packs smaller allocations together, and a handle would open them all


class CardMemory:
    """For the current device. It bypasses torch's allocator, whose expandable segments have no such handles."""

    def __init__(self) -> None:
        from cuda.bindings import driver  # type: ignore[import-untyped, import-not-found]

        self._driver = driver
        torch.cuda.current_stream().synchronize()  # makes torch's context current in this thread

    def allocate(self, words: int, fill: int) -> tuple[int, bytes]:
        """Return the address of `words` int32 values, and the handle that another process opens."""
        (address,) = self._call("cuMemAlloc", -(-4 * words // _BLOCK) * _BLOCK)
        self._call("cuMemsetD32", address, fill & 0xFFFFFFFF, words)
        self._call("cuCtxSynchronize")
        (handle,) = self._call("cuIpcGetMemHandle", address)
        return int(address), ctypes.string_at(handle.getPtr(), HANDLE_BYTES)

    def open(self, data: bytes) -> int:
        handle = self._driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), data, HANDLE_BYTES)
        flags = self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        return int(self._call("cuIpcOpenMemHandle", handle, flags)[0])

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            raise EngineError(f"{name} answered {status.name}")
        return results
