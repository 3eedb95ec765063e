"""One rank's part of the prefixes on disk: a file for each entry, in a folder that only its owner can enter.

The folder's name is a digest of all that the values depend on. A file is written once, under a name that is never used
again, so nothing that happens during a write can harm another. Whatever does not prove whole is a miss.
"""

import logging
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np

from flashover.spec.errors import SettingsError
from flashover.spec.naming import setting
from flashover.wire.copies import Entry, EraseEntry, Filed, FileOrder, ReadEntry, WriteEntry

log = logging.getLogger("flashover")

FORMAT = 1
_MAGIC = b"FLASHPFX"
_LEAD = struct.Struct("<8sIIII")  # the magic, the format, the header's length, and the CRC-32s of it and of the cells
_FOLDER, _FILE = re.compile(r"prefixes-[0-9a-f]{32}"), re.compile(r"([0-9a-f]{32})\.([0-9]+)")
_READERS = 8  # threads, which keep an SSD's queue full and share the checksums


class _Header(msgspec.Struct, frozen=True):
    identity: str
    rank: int
    cells: int
    entry: Entry


class _Orphan(Exception):
    """No restart could use the entry."""


class PrefixFiles:
    """`cells` is the rank's host memory for prefixes, [cells, bytes]."""

    def __init__(self, folder: Path, identity: str, rank: int, cells: np.ndarray) -> None:
        self.folder, self._identity, self._rank, self._cells = folder / f"prefixes-{identity}", identity, rank, cells
        self._writer, self._readers = (
            ThreadPoolExecutor(1, "prefix-writer"),
            ThreadPoolExecutor(_READERS, "prefix-reader"),
        )
        self._strangers: list[tuple[float, int, Path]] = []  # files of other models or layouts, the oldest last
        self._limit = self._foreign = 0
        self._warned: set[object] = set()  # kinds of failure
        try:
            self._make_folder()
            if self.folder.is_symlink() or self.folder.stat().st_uid != os.geteuid():
                raise PermissionError(0, f"{self.folder.name} in it belongs to another user")
            self.folder.chmod(0o700)
        except OSError as error:
            raise SettingsError(
                f"Cannot keep prefixes in {folder}: {error.strerror}. "
                f"Give {setting('prefix_cache_dir')} a folder that this user can write."
            ) from None

    def scan(self) -> list[Entry]:
        """Return the rank's entries, the longest unused first, and erase those that were cut short."""
        found = []
        for path, rank in _files(self.folder):
            if rank == self._rank:
                try:
                    with _opened(path, os.O_RDONLY) as file:
                        found.append((os.fstat(file).st_mtime_ns, self._header(file, path)[0].entry))
                except (OSError, ValueError):
                    _erase(path)
        return [entry for _, entry in sorted(found, key=lambda each: each[0])]

    def share_with_strangers(self, limit: int, fill: float) -> None:
        """Have what other models and layouts have left count towards the limit, and go first. One rank does this."""
        with suppress(OSError):
            for folder in self.folder.parent.iterdir():
                if _FOLDER.fullmatch(folder.name) and folder != self.folder and not folder.is_symlink():
                    for path, _ in _files(folder):
                        with suppress(OSError):
                            self._strangers.append((-(facts := path.stat()).st_mtime, facts.st_size, path))
        self._strangers.sort()
        self._limit, self._foreign = limit, sum(size for _, size, _ in self._strangers)
        self._make_room(fill)

    def begin(self, order: FileOrder, answer: Callable[[Filed], None]) -> None:
        """Writes and erasures happen in their order. Other threads call `answer`."""
        match order:
            case WriteEntry():
                self._writer.submit(self._attempt, order.entry.name, lambda: self._write(order), answer)
            case ReadEntry():
                self._readers.submit(self._attempt, order.name, lambda: self._read(order), answer)
            case EraseEntry():
                self._writer.submit(_erase, self._path(order.name))

    def _attempt(self, name: bytes, work: Callable[[], None], answer: Callable[[Filed], None]) -> None:
        """The scheduler waits for an answer, whatever has gone wrong."""
        try:
            work()
        except _Orphan:
            answer(Filed(name, ok=False, orphan=True))
        except Exception as error:
            if (kind := getattr(error, "errno", type(error))) not in self._warned:
                log.warning(
                    "A prefix in %s is lost, and will be computed again if it is needed: %s", self.folder, error
                )
            self._warned.add(kind)
            _erase(self._path(name))
            answer(Filed(name, ok=False))
        else:
            answer(Filed(name, ok=True))

    def _write(self, order: WriteEntry) -> None:
        if order.entry.parent and not self._path(order.entry.parent).exists():
            raise _Orphan
        self._make_room(order.fill)
        header = msgspec.msgpack.encode(_Header(self._identity, self._rank, len(order.cells), order.entry))
        checksum = 0
        for cell in order.cells:
            checksum = zlib.crc32(self._cells[cell].data, checksum)
        self._make_folder()  # the cache may be cleared at any time
        with _opened(self._path(order.entry.name), os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            with open(file, "wb", closefd=False) as stream:
                stream.write(_LEAD.pack(_MAGIC, FORMAT, len(header), zlib.crc32(header), checksum) + header)
                stream.writelines(self._cells[cell].data for cell in order.cells)
            os.fsync(file)
            _leave_page_cache(file)

    def _read(self, order: ReadEntry) -> None:
        with _opened(path := self._path(order.name), os.O_RDONLY) as file:
            header, expected = self._header(file, path)
            checksum = 0
            with open(file, "rb", closefd=False) as stream:
                for cell in order.cells:
                    stream.readinto(self._cells[cell].data)
                    checksum = zlib.crc32(self._cells[cell].data, checksum)
            if checksum != expected or header.cells != len(order.cells):
                raise ValueError(f"{path.name} is damaged.")
            with suppress(OSError):
                os.utime(file)
            _leave_page_cache(file)

    def _header(self, file: int, path: Path) -> tuple[_Header, int]:
        """Return it, with the cells' checksum, or raise `ValueError`."""
        magic, form, length, own, checksum = _LEAD.unpack(os.read(file, _LEAD.size).ljust(_LEAD.size))
        raw = os.read(file, min(length, 1 << 16))
        if (magic, form, own) == (_MAGIC, FORMAT, zlib.crc32(raw)):
            header = msgspec.msgpack.decode(raw, type=_Header)
            whole = os.fstat(file).st_size == _LEAD.size + length + header.cells * self._cells.shape[1]
            if whole and (header.identity, header.rank, self._path(header.entry.name)) == (
                self._identity,
                self._rank,
                path,
            ):
                return header, checksum
        raise ValueError(f"{path.name} is damaged, or was not written here.")

    def _make_folder(self) -> None:
        for folder in self.folder.parent, self.folder:  # parents that are made on the way do not get the mode
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def _make_room(self, fill: float) -> None:
        while self._strangers and self._foreign > self._limit * (1 - fill):
            _, size, path = self._strangers.pop()
            self._foreign -= size
            _erase(path)

    def _path(self, name: bytes) -> Path:
        return self.folder / f"{name.hex()}.{self._rank}"


def _files(folder: Path) -> Iterator[tuple[Path, int]]:
    """Yield entries' files, with their ranks. Nothing else in a folder is ever touched."""
    with suppress(OSError):
        yield from ((path, int(named[2])) for path in folder.iterdir() if (named := _FILE.fullmatch(path.name)))


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)


def _erase(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _leave_page_cache(file: int) -> None:
    """The cells have these bytes already, and tables in files need the cache."""
    if hasattr(os, "posix_fadvise"):  # macOS lacks it
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
