"""A table's rows, read from mapped files: from memory when the kernel has them cached, and from disk otherwise."""

import mmap
import os
import resource
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from flashover.checkpoint.files import unreadable
from flashover.checkpoint.held import HeldFile
from flashover.spec.errors import CheckpointError
from flashover.wire.ple import FileTable

Ids = NDArray[np.int64]


class MappedRows:
    """Any thread may read. numpy releases the interpreter's lock while it copies more than 500 rows."""

    def __init__(self, table: FileTable, unnamed: Sequence[int]) -> None:
        extents, self.row_bytes = table.extents, table.row_bytes
        needed = {extent.path: 0 for extent in extents}
        for extent in extents:
            needed[extent.path] = max(needed[extent.path], extent.start + extent.rows * self.row_bytes)
        self._held = [HeldFile(Path(path)) if path else None for path in needed]
        self._maps = [
            _map(path, size, held.descriptor if held else unnamed[0])
            for (path, size), held in zip(needed.items(), self._held, strict=True)
        ]
        counts = np.array([extent.rows for extent in extents])
        self._ends = table.first_row + counts.cumsum()
        self._files = np.array([list(needed).index(extent.path) for extent in extents])
        # Where row 0 would lie in each extent's file, if the extent reached back that far.
        self._origins = np.array([extent.start for extent in extents]) - (self._ends - counts) * self.row_bytes

        # One array spans all the mappings, with a row starting at every byte, so that one indexing gathers from
        # hundreds of shards. Only `read` may touch it, since it also spans whatever lies between them.
        firsts = [np.ndarray(1, f"V{self.row_bytes}", each) for each in self._maps]
        addresses = np.array([first.ctypes.data for first in firsts])
        self._bases = addresses - addresses.min()
        span = int((self._bases + list(needed.values())).max()) - self.row_bytes + 1
        self._span = np.lib.stride_tricks.as_strided(firsts[addresses.argmin()], (span,), (1,), writeable=False)

    def read(self, ids: Ids, announce: bool = False) -> NDArray[np.void]:
        """`announce` starts all the reads from disk at once, for the price of a system call a row."""
        extents = self._ends.searchsorted(ids, "right")
        files, places = self._files[extents], self._origins[extents] + ids * self.row_bytes
        for file in set(files.tolist()):
            if held := self._held[file]:
                held.check()  # first, since a read past the end would be a SIGBUS
        if announce:
            for file, place in zip(files.tolist(), places.tolist(), strict=True):
                within = place % mmap.PAGESIZE
                self._maps[file].madvise(mmap.MADV_WILLNEED, place - within, within + self.row_bytes)
        return self._span[self._bases[files] + places]


class JoinedRows:
    """Rows whose ends lie apart from the rest, as an NVFP4 table's scales do. Each costs two reads."""

    def __init__(self, table: FileTable) -> None:
        self._type = f"V{table.row_bytes}"
        self._parts = [
            MappedRows(replace(table, extents=extents, row_bytes=size), ())
            for extents, size in ((table.extents, table.row_bytes - table.tail_bytes), (table.tails, table.tail_bytes))
        ]

    def read(self, ids: Ids, announce: bool = False) -> NDArray[np.void]:
        parts = [part.read(ids, announce).view(np.uint8).reshape(-1, part.row_bytes) for part in self._parts]
        return np.concatenate(parts, axis=1).view(self._type)[:, 0]


def disk_reads() -> int:
    """A count that grows whenever this process has to read from a disk."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def _map(path: str, size: int, descriptor: int) -> mmap.mmap:
    try:
        if os.fstat(descriptor).st_size < size:
            raise CheckpointError(f"{path} was truncated before the PLE table was read from it. Download it again.")
        mapping = mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    except OSError as error:
        raise unreadable(Path(path), error) from None
    mapping.madvise(mmap.MADV_RANDOM)  # or each row of 160 bytes would bring 128 KiB with it
    return mapping
