"""Has files decoded in other processes, each once, and remembers the results. Any thread may call it.

`media/process.py` is the other half. What a file turned out to be is remembered for far longer than its pixels, so an
old image in a history costs only a hash.
"""

import hashlib
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec

from flashover.spec.errors import EngineError
from flashover.wire.media import SECONDS, Decode, Decoded, Kind, Sizes, Unusable, read_frame, write_frames

_PROCESSES: dict[Kind, int] = {"image": 4, "video": 2}  # apart, so that no image waits behind a video
_KNOWN_FILES, _PIXEL_BYTES = 32_768, 256 << 20
_VERSION = b"2"  # cached prefixes outlive the server, so this changes if a file's pixels would
# glibc would give an image's buffers back to the system, and new pages for them take a quarter of a screenshot's time.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(96 << 20), "MALLOC_ARENA_MAX": "1"}

Result = tuple[Decoded | Unusable, list[bytes]]  # with the pixels of each picture


@dataclass(frozen=True, eq=False)
class File:
    order: Decode
    data: str | bytes
    tenant: str  # no tenant can tell from the time that a request takes what another has sent

    @property
    def content(self) -> bytes:
        return self.data.encode() if isinstance(self.data, str) else self.data

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(_VERSION + msgspec.msgpack.encode((self.order, self.tenant)))
        digest.update(self.content)
        return digest.digest()


class Decoders:
    """The processes start when they are first needed."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.decoded = 0  # how often a file has been
        self._threads = {kind: ThreadPoolExecutor(count, f"{kind}-decoder") for kind, count in _PROCESSES.items()}
        self._known = OrderedDict[bytes, Decoded | Unusable]()
        self._pixels, self._pixel_bytes = OrderedDict[bytes, Result](), 0
        self._coming: dict[bytes, Future[Result]] = {}
        self._idle: list[subprocess.Popen[bytes]] = []
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._lock, self._closed = threading.Lock(), False

    def start_one(self) -> None:
        """Spare the first file the start of a process, which takes longer than a screenshot does."""
        process = self._take(fresh=False)
        with self._lock:
            self._idle.append(process)

    def known(self, file: File) -> Decoded | Unusable | None:
        digest = file.digest
        with self._lock:
            if found := self._known.get(digest):
                self._known.move_to_end(digest)
            return found

    def decode(self, file: File) -> Future[Result]:
        """It never blocks."""
        with self._lock:
            if self._closed:
                raise EngineError("The engine was shut down.")
            if result := self._pixels.get(file.digest):
                self._pixels.move_to_end(file.digest)
                (done := Future[Result]()).set_result(result)
                return done
            if file.digest not in self._coming:
                self._coming[file.digest] = self._threads[file.order.kind].submit(self._decode, file)
            return self._coming[file.digest]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes:
                process.kill()
        for threads in self._threads.values():
            threads.shutdown()
        for process in list(self._processes):
            self._end(process)

    def _decode(self, file: File) -> Result:
        try:
            result = self._exchange(file)
        except BaseException:
            with self._lock:
                del self._coming[file.digest]
            raise
        with self._lock:
            del self._coming[file.digest]
            self.decoded += 1
            self._known[file.digest] = result[0]
            if len(self._known) > _KNOWN_FILES:
                self._known.popitem(last=False)
            if result[1]:
                self._pixels[file.digest] = result
                self._pixel_bytes += sum(map(len, result[1]))
            while self._pixel_bytes > _PIXEL_BYTES:
                self._pixel_bytes -= sum(map(len, self._pixels.popitem(last=False)[1][1]))
        return result

    def _exchange(self, file: File) -> Result:
        """A process may die of something else than the file, so a new one gets a second try."""
        for fresh in False, True:
            process = self._take(fresh)
            assert process.stdin and process.stdout
            try:
                write_frames(process.stdin, msgspec.msgpack.encode(file.order), file.content)
                answer = msgspec.msgpack.decode(read_frame(process.stdout), type=Decoded | Unusable)
                pixels = [read_frame(process.stdout) for _ in (answer.spans if isinstance(answer, Decoded) else ())]
            except (OSError, EOFError):
                if (status := self._end(process)) == -signal.SIGALRM:
                    return Unusable(f"decoding it takes more than {SECONDS[file.order.kind]} seconds"), []
            else:
                with self._lock:
                    self._idle.append(process)
                return answer, pixels
        if self._closed or status > 0:
            raise EngineError("The process that decodes images and videos has ended. The server's log may say why.")
        return Unusable("it crashes the decoder"), []

    def _take(self, fresh: bool) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise EngineError("The engine was shut down.")
            if self._idle and not fresh:
                return self._idle.pop()
        path = os.pathsep.join(filter(None, sys.path))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "flashover.media.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=1 << 20,
            env=os.environ | _ALLOCATOR | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is for the parent alone
        )
        with self._lock:
            self._processes.add(process)
        return process

    def _end(self, process: subprocess.Popen[bytes]) -> int:
        with self._lock:
            self._processes.discard(process)
        with suppress(OSError), process:  # closes the pipes, and waits
            pass
        return process.wait()
