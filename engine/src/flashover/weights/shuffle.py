"""Does in one pass on the CPU what a function of torch does to the bits of rows, which takes it dozens of passes.

The function may move bits, invert them, and join them by exclusive or. What it does to a row of zeros and to each bit
alone then says what it does to any row, so no layout is written down a second time.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flashover.spec import c_compiler
from flashover.spec.errors import SettingsError

_PROBES = 1024  # rows that are tried at a time


class Shuffle:
    def __init__(self, function: Callable[[Tensor], Tensor], row_bytes: int, bands: Sequence[int]) -> None:
        """`function` turns uint8 [rows, row_bytes] into int32 [rows, words].

        `bands` divides those words. The result has the first band of every row, then the second, and so on.
        """
        self._row_bytes, self._run = row_bytes, _compiled()
        flips = _bits(function(torch.zeros(1, row_bytes, dtype=torch.uint8)))[0]
        targets, sources = _dependencies(function, row_bytes, flips)
        # Bits that go as far, from one word to one word, make one term.
        shape = len(flips), row_bytes // 4 + 1, 64
        places = np.ravel_multi_index((targets // 32, sources // 32, 32 + targets % 32 - sources % 32), shape)
        places, term_of = np.unique(places, return_inverse=True)
        masks = np.bincount(term_of, 1 << targets % 32)
        words, origins, shifts = np.unravel_index(places, shape)
        before = np.repeat(np.cumsum(bands) - bands, bands)
        counts, columns = np.bincount(words, minlength=len(flips)), np.arange(len(flips)) - before
        self._words = np.stack((counts, flips, before, np.repeat(bands, bands), columns), 1).astype(np.uint32)
        self._terms = np.stack((origins, (shifts - 32).clip(0), (32 - shifts).clip(0), masks), 1).astype(np.uint32)
        self._tables = self._words.ctypes.data, len(self._words), self._terms.ctypes.data

    def __call__(self, source: Tensor, target: np.ndarray) -> None:
        """Fill `target`, which is bytes, from one matrix. Other threads run meanwhile."""
        rows = source.nbytes // self._row_bytes
        assert source.is_contiguous() and source.shape[-1] == self._row_bytes
        assert target.flags.c_contiguous and target.nbytes == 4 * rows * len(self._words)
        self._run(source.data_ptr(), target.ctypes.data, rows, self._row_bytes, *self._tables)


def _dependencies(function: Callable[[Tensor], Tensor], row_bytes: int, flips: np.ndarray) -> np.ndarray:
    """Return [2, pairs]: a bit of the result, and a bit of the row that inverts it."""
    found = []
    for bits in np.array_split(np.arange(8 * row_bytes), -(-8 * row_bytes // _PROBES)):
        rows = np.zeros((len(bits), row_bytes), np.uint8)
        rows[np.arange(len(bits)), bits // 8] = 1 << bits % 8
        changes = _bits(function(torch.from_numpy(rows))) ^ flips
        probes, words = changes.nonzero()
        which, places = (changes[probes, words, None] >> np.arange(32) & 1).nonzero()
        found.append((32 * words[which] + places, bits[probes[which]]))
    return np.concatenate(found, 1)


def _bits(words: Tensor) -> np.ndarray:
    return words.numpy().view(np.uint32)


@cache
def _compiled() -> Callable[..., None]:
    """It is built for this very processor, and so is never kept."""
    with tempfile.TemporaryDirectory(prefix="flashover-") as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "shuffle.so")
        compiler = c_compiler.find() or os.environ.get("CC", "gcc")
        command = [compiler, "-O3", "-march=native", "-shared", "-fPIC", str(source), "-o", str(library)]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=True)
            run = ctypes.CDLL(str(library)).shuffle
        except (OSError, subprocess.CalledProcessError) as error:
            said = " ".join(getattr(error, "stderr", str(error)).split())[:300]
            raise SettingsError(
                f"Experts that stay in files need a C compiler, and {compiler} fails ({said}). Set CC to gcc or "
                "clang, or raise --expert-host-memory."
            ) from None
    address, size = ctypes.c_void_p, ctypes.c_size_t
    run.argtypes, run.restype = (address, address, size, size, address, size, address), None
    return run
