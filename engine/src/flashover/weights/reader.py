"""Moves the bytes of tensors from files to memory.

Files are read with `preadv` and never mapped: a file that shrinks then gives an error instead of SIGBUS, and
the checkpoint's pages do not count as this process's memory.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from flashover.spec.errors import CheckpointError
from flashover.spec.files import unreadable
from flashover.spec.headers import Stored

THREADS = min(16, os.cpu_count() or 1)

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.uint8,  # older cards have no FP8 type, so the codes travel as bytes
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_STAGING = 32 << 20  # bytes; a power of two, which the pinned allocator does not round up
_AHEAD = 8  # staging buffers that are being read into
_TASK = 4 << 20  # the most bytes that one thread reads at a time
_SHORT = 64 << 10  # bytes; threads that share shorter reads spend their time passing the interpreter's lock around
_ALIGNMENT = 256

Groups = Sequence[Sequence[Stored]]
_Span = tuple[str, int, int, int]  # file, position in it, position in memory, length


@dataclass(frozen=True)
class _Window:
    """Bytes on their way from the files to a staging buffer."""

    reads: list[Future[None]]
    staging: Tensor
    target: Tensor
    completes: list[Tensor] | None  # the stacks, if this is their last window


class Reader:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        # Two pools, so that what the caller waits for does not queue behind what is read ahead.
        self._now, self._ahead = (ThreadPoolExecutor(THREADS, "flashover-read") for _ in range(2))
        self._spare: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()  # staging, and the end of its last copy

    def stacks(self, groups: Groups) -> list[Tensor]:
        """Return each group of like tensors as [count, *shape] on the device, by way of one buffer."""
        (stacks,) = self._stream([groups], self._now, 2)
        return stacks

    def stream(self, batches: Iterable[Groups]) -> Iterator[list[Tensor]]:
        """Start reading, and give the `stacks` of each batch. Later ones are read while the caller repacks this one."""
        return self._stream(batches, self._ahead, _AHEAD)

    def fill(self, tensors: Sequence[Stored], memory: Tensor, skip: int = 0) -> None:
        """Fill contiguous host bytes straight from tensors laid end to end, leaving out their first `skip` bytes."""
        places = itertools.accumulate((tensor.bytes for tensor in tensors), initial=0)
        spans = [(tensor.file, tensor.start, at, tensor.bytes) for tensor, at in zip(tensors, places, strict=False)]
        for read in self._read(_clip(spans, skip, skip + memory.nbytes), memory.view(-1), self._now):
            read.result()

    def on_host(self, tensor: Stored) -> Tensor:
        memory = torch.empty(tensor.bytes, dtype=torch.uint8)
        self.fill([tensor], memory)
        return memory.view(_DTYPES[tensor.dtype]).view(tensor.shape)

    def _stream(self, batches: Iterable[Groups], pool: Executor, depth: int) -> Iterator[list[Tensor]]:
        starting = (window for groups in batches for window in self._start(groups, pool))
        return self._finish(deque(itertools.islice(starting, depth)), starting)

    def _finish(self, windows: deque[_Window], starting: Iterator[_Window]) -> Iterator[list[Tensor]]:
        while windows:
            window = windows.popleft()
            for read in window.reads:
                read.result()
            window.target.copy_(window.staging[: len(window.target)], non_blocking=True)
            copied = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            self._spare.append((window.staging, copied))
            windows += itertools.islice(starting, 1)
            if window.completes is not None:
                yield window.completes

    def _start(self, groups: Groups, pool: Executor) -> Iterator[_Window]:
        """Start the reading of each window as it is asked for."""
        spans: list[_Span] = []
        places, end = [], 0
        for group in groups:
            start, size = -(-end // _ALIGNMENT) * _ALIGNMENT, group[0].bytes
            spans += [(tensor.file, tensor.start, start + index * size, size) for index, tensor in enumerate(group)]
            end = start + len(group) * size
            places.append(slice(start, end))
        buffer = torch.empty(end, dtype=torch.uint8, device=self._device)
        stacks = [
            buffer[place].view(_DTYPES[group[0].dtype]).view(len(group), *group[0].shape)
            for group, place in zip(groups, places, strict=True)
        ]
        for start in range(0, max(end, 1), _STAGING):
            stop, staging = min(start + _STAGING, end), self._staging()
            reads = self._read(spans if end <= _STAGING else _clip(spans, start, stop), staging, pool)
            yield _Window(reads, staging, buffer[start:stop], stacks if stop == end else None)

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
        for name, group in itertools.groupby(spans, key=lambda span: span[0]):
            path = self._folder / name
            try:
                file = os.open(path, os.O_RDONLY)
                try:
                    for _, position, at, length in group:
                        while length:
                            count = os.preadv(file, [memory[at : at + length]], position)
                            if count == 0:
                                raise CheckpointError(f"{path} was truncated while it was loading. Download it again.")
                            position, at, length = position + count, at + count, length - count
                finally:
                    os.close(file)
            except OSError as error:
                raise unreadable(path, error) from None


def _clip(spans: list[_Span], start: int, end: int) -> list[_Span]:
    """Return what falls in [start, end) of memory, counted from `start`."""
    bounds = ((file, position - at, max(at, start), min(at + length, end)) for file, position, at, length in spans)
    return [(file, base + first, first - start, last - first) for file, base, first, last in bounds if first < last]


def _tasks(spans: list[_Span], threads: int) -> Iterator[list[_Span]]:
    """Cut and gather the spans into even shares, for at least so many threads. One more gets all the short ones."""
    long = [span for span in spans if span[3] >= _SHORT]
    share = min(_TASK, max(4 * _SHORT, -(-sum(span[3] for span in long) // threads)))
    if len(long) < len(spans):
        yield [span for span in spans if span[3] < _SHORT]
    task: list[_Span] = []
    size = 0
    for file, position, at, length in long:
        for done in range(0, length, share):
            task.append((file, position + done, at + done, min(share, length - done)))
            size += task[-1][3]
            if size >= share:
                yield task
                task, size = [], 0
    if task:
        yield task
