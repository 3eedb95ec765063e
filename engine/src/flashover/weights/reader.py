"""Moves the bytes of tensors from files to memory.

Files are read with `preadv` and never mapped: a file that shrinks then gives an error instead of SIGBUS, and
the checkpoint's pages do not count as this process's memory.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from flashover.checkpoint.files import unreadable
from flashover.checkpoint.held import HeldFile
from flashover.checkpoint.safetensors import Stored
from flashover.spec.errors import CheckpointError
from flashover.weights.window import Columns

THREADS = min(16, os.cpu_count() or 1)

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.uint8,  # older cards have no FP8 type, so the codes travel as bytes
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_STAGING = 32 << 20  # bytes; a power of two, which the pinned allocator does not round up
_AHEAD = 8  # staging buffers that are being read into
_TASK = 4 << 20  # the most bytes that one thread reads at a time
_SHORT = 64 << 10  # bytes; threads that share shorter reads spend their time passing the interpreter's lock around
_HINT = 128 << 10  # bytes; Linux cuts a hint to its read-ahead, which is this by default

Bundle = Sequence[Stored]  # tensors of one shape and type, which are read into one stack
Held = Mapping[str, HeldFile] | None  # by name. Without them, a file is opened for each read
_Span = tuple[Stored, int, int, int]  # a tensor, position in its bytes, position in memory, length
_Part = tuple[Bundle, int, int, int]  # the same for a bundle


@dataclass(frozen=True)
class _Load:
    """Bytes on their way from the files to a staging buffer."""

    parts: list[_Part]
    reads: list[Future[None]]
    staging: Tensor


class Reader:
    def __init__(self, folder: Path, device: torch.device, held: Held = None) -> None:
        self._folder, self._device, self._held = folder, device, held
        # Two pools, so that what the caller waits for does not queue behind what is read ahead.
        self._now, self._ahead = (ThreadPoolExecutor(THREADS, "flashover-read") for _ in range(2))
        self._spare: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()  # staging, and the end of its last copy

    def stacks(self, bundles: Iterable[Bundle]) -> list[Tensor]:
        """Return each bundle as [count, *shape] on the device."""
        bundles = list(bundles)
        if self._device.type != "cpu" or sum(tensor.bytes for bundle in bundles for tensor in bundle) > _TASK:
            return list(self._stream(bundles, self._now, 2))
        return [self._read_here(bundle) for bundle in bundles]

    def stream(self, bundles: Iterable[Bundle]) -> Iterator[Tensor]:
        """Start reading, and give the `stacks` one by one. Later ones are read while the caller repacks this one."""
        return self._stream(bundles, self._ahead, _AHEAD)

    def fill(self, tensors: Sequence[Stored], memory: Tensor, skip: int = 0) -> None:
        """Fill contiguous host bytes straight from tensors laid end to end, leaving out their first `skip` bytes."""
        for read in self._read(_spans(tensors, skip, 0, memory.nbytes), memory.view(-1), self._now):
            read.result()

    def on_host(self, tensor: Stored) -> Tensor:
        memory = torch.empty(tensor.bytes, dtype=torch.uint8)
        self.fill([tensor], memory)
        return memory.view(_DTYPES[tensor.dtype]).view(tensor.shape)

    def _read_here(self, bundle: Bundle) -> Tensor:
        """For so few bytes as one expert has, threads and staging would take longer than the reading."""
        stack = torch.empty(len(bundle), *bundle[0].shape, dtype=_DTYPES[bundle[0].dtype], device=self._device)
        self._run(_spans(bundle, 0, 0, stack.nbytes), stack.view(-1).view(torch.uint8).numpy().data)
        return stack

    def _stream(self, bundles: Iterable[Bundle], pool: Executor, depth: int) -> Iterator[Tensor]:
        starting = (self._start(parts, pool) for parts in _pack(bundles))
        return self._finish(deque(itertools.islice(starting, depth)), starting)

    def _start(self, parts: list[_Part], pool: Executor) -> _Load:
        staging = self._staging()
        return _Load(parts, self._read([span for part in parts for span in _spans(*part)], staging, pool), staging)

    def _finish(self, loads: deque[_Load], starting: Iterator[_Load]) -> Iterator[Tensor]:
        while loads:
            load, whole = loads.popleft(), deque[Tensor]()
            for read in load.reads:
                read.result()
            for bundle, position, at, length in load.parts:
                if position == 0:
                    stack = torch.empty(
                        len(bundle), *bundle[0].shape, dtype=_DTYPES[bundle[0].dtype], device=self._device
                    )
                    memory = stack.view(-1).view(torch.uint8)
                memory[position : position + length].copy_(load.staging[at : at + length], non_blocking=True)
                if position + length == len(memory):
                    whole.append(stack)
            copied = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            self._spare.append((load.staging, copied))
            loads += itertools.islice(starting, 1)
            while whole:
                yield whole.popleft()

    def _staging(self) -> Tensor:
        if len(self._spare) < 2:  # the latest is still being copied
            return torch.empty(_STAGING, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        staging, copied = self._spare.popleft()
        if copied is not None:
            copied.synchronize()
        return staging

    def _read(self, spans: list[_Span], memory: Tensor, pool: Executor) -> list[Future[None]]:
        view = memory.numpy().data
        return [pool.submit(self._run, task, view) for task in _tasks(spans, THREADS if pool is self._now else 1)]

    def _run(self, spans: list[_Span], memory: memoryview) -> None:
        for name, in_file in itertools.groupby(spans, key=lambda span: span[0].file):
            path = self._folder / name
            try:
                with self._open(name) as file:
                    for span in in_file:
                        if not _read_span(file, span, memory):
                            raise CheckpointError(f"{path} was truncated while it was loading. Download it again.")
            except OSError as error:
                raise unreadable(path, error) from None

    @contextmanager
    def _open(self, name: str) -> Iterator[int]:
        if self._held is None:
            with open(self._folder / name, "rb", buffering=0) as file:
                yield file.fileno()
            return
        try:
            yield self._held[name].descriptor
        finally:  # after the read, so that no byte of a changed file is used
            self._held[name].check()


def _read_span(file: int, span: _Span, memory: memoryview) -> bool:
    """Return whether the file held all of it."""
    tensor, position, at, length = span
    (width, stride), end = _runs(tensor), at + length
    if stride:
        # Linux reads nothing ahead of reads that skip, so each would wait for the disk. The host's other ranks want the
        # bytes between them anyway.
        first, last = position // width, (position + length - 1) // width
        for start in range(tensor.start + first * stride, tensor.start + last * stride + width, _HINT):
            os.posix_fadvise(file, start, _HINT, os.POSIX_FADV_WILLNEED)
    while at < end:
        run, inside = divmod(position, width)
        count = os.preadv(file, [memory[at : min(end, at + width - inside)]], tensor.start + run * stride + inside)
        if count == 0:
            return False
        position, at = position + count, at + count
    return True


def _runs(tensor: Stored) -> tuple[int, int]:
    """Return the length of each unbroken run of its bytes, and how far apart they start."""
    return (tensor.bytes // tensor.shape[0], tensor.stride) if isinstance(tensor, Columns) else (tensor.bytes, 0)


def _pack(bundles: Iterable[Bundle]) -> Iterator[list[_Part]]:
    """Lay the bundles end to end, and cut them into the loads of staging buffers."""
    parts: list[_Part] = []
    used = 0
    for bundle in bundles:
        position, size = 0, len(bundle) * bundle[0].bytes
        while True:
            length = min(size - position, _STAGING - used)
            parts.append((bundle, position, used, length))
            position, used = position + length, used + length
            if used == _STAGING:
                yield parts
                parts, used = [], 0
            if position == size:
                break
    if parts:
        yield parts


def _spans(tensors: Sequence[Stored], position: int, at: int, length: int) -> list[_Span]:
    """Take `length` bytes from `position` of tensors laid end to end, for memory from `at` on."""
    spans, start = [], -position
    for tensor in tensors:
        end = start + tensor.bytes
        if (first := max(start, 0)) < (last := min(end, length)):
            spans.append((tensor, first - start, at + first, last - first))
        start = end
    return spans


def _tasks(spans: list[_Span], threads: int) -> Iterator[list[_Span]]:
    """Cut and gather the spans into even shares, for at least so many threads. One more gets all the short reads."""
    short = [span for span in spans if _runs(span[0])[0] < _SHORT]
    long = [span for span in spans if _runs(span[0])[0] >= _SHORT]
    share = min(_TASK, max(4 * _SHORT, -(-sum(span[3] for span in long) // threads)))
    if short:
        yield short
    task: list[_Span] = []
    size = 0
    for tensor, position, at, length in long:
        for done in range(0, length, share):
            task.append((tensor, position + done, at + done, min(share, length - done)))
            size += task[-1][3]
            if size >= share:
                yield task
                task, size = [], 0
    if task:
        yield task
