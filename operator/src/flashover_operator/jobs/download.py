"""Downloads one commit into a folder. It can be stopped at any byte, and goes on from there.

A file gets its own name only when it is whole, on the disk, and matches its origin's checksum.
"""

import errno
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Protocol

from flashover.checkpoint import hub
from flashover.checkpoint.files import Files
from flashover.checkpoint.gguf.finding import choose_model
from flashover.checkpoint.opening import open_files
from flashover.checkpoint.safetensors import read_headers
from flashover.spec.errors import CheckpointError
from flashover.spec.sockets import listening
from flashover.spec.units import in_units
from flashover_operator.jobs import checksums
from flashover_operator.jobs.receipt import Entry, Receipt

_AT_ONCE = 4  # files
_CHUNK = 1 << 20  # bytes


class Origin(Files, Protocol):
    """The Hub, a bucket or another node."""

    @property
    def revision(self) -> str: ...

    @property
    def checksums(self) -> dict[str, str]:
        """By name, in a form that `checksums.Digest` takes. A file may have none."""

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]: ...


class DiskFull(CheckpointError):
    pass


class Download:
    def __init__(self, repository: Origin, folder: Path, quant: str = "") -> None:
        self._repository, self._folder, self._checksums = repository, folder, repository.checksums
        self._sizes = {name: repository.size(name) or 0 for name in needed_files(repository, quant)}
        self.total = sum(self._sizes.values())

    @property
    def done(self) -> int:
        return sum(_size(self._folder / name) or _size(self._partial(name)) for name in self._sizes)

    def run(self) -> None:
        try:
            if self.total - self.done > shutil.disk_usage(self._folder).free:
                raise OSError(errno.ENOSPC, "")
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                sums = dict(zip(self._sizes, pool.map(self._fetch, self._sizes), strict=True))
            entries = {name: Entry(self._sizes[name], sha256) for name, sha256 in sums.items() if sha256}
            if damaged := sorted(sums.keys() - entries.keys()):
                raise CheckpointError(
                    f"{damaged[0]} of {self._repository.origin} does not match its checksum, and will be fetched "
                    f"again. {getattr(self._repository, 'advice', 'Check the mirror.')}"
                )
            Receipt(revision=self._repository.revision, files=entries).write(self._folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise CheckpointError(
                    f"The volume cannot be written: {error}. Check its owner and its storage."
                ) from None
            needed, free = self.total - self.done, shutil.disk_usage(self._folder).free
            raise DiskFull(
                f"The disk is full: {needed:,} more bytes ({in_units(needed)}) are needed, and {in_units(free)} is "
                "free. Make room or enlarge the claim, and the download will go on."
            ) from None

    def report(self, host: str, port: int) -> ThreadingHTTPServer:
        """Answer /health as a loading engine does."""
        download = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                body = json.dumps({"status": "loading", "done": download.done, "total": download.total}).encode()
                self.send_response(503)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer((host, port), Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listening(host, port)
        server.server_port = server.socket.getsockname()[1]
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return server

    def _fetch(self, name: str) -> str | None:
        """Return the file's SHA-256 sum, or None if it came damaged. That is no reason to stop the other files."""
        target, partial, size = self._folder / name, self._partial(name), self._sizes[name]
        expected = self._checksums.get(name)
        if target.exists() and _size(target) == size:
            if expected and checksums.is_sha256(expected):
                return expected
            with target.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        target.parent.mkdir(parents=True, exist_ok=True)
        digest = checksums.Digest(expected)
        with partial.open("a+b") as file:
            file.seek(0)
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
            for chunk in self._repository.stream(name, file.tell(), size - file.tell()):
                file.write(chunk)
                digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())
        if _size(partial) > size or not digest.matches:
            partial.unlink()
            return None
        partial.replace(target)
        return digest.sha256

    def _partial(self, name: str) -> Path:
        return self._folder / f"{name}.partial"


def needed_files(files: Files, quant: str) -> list[str]:
    """A GGUF model's files are its parts, and those beside it that the engine would use."""
    inventory = open_files(files.origin, files, quant).inventory if choose_model(files, quant) else None
    return hub.needed(files, inventory.files if inventory else read_headers(files)[1])


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
