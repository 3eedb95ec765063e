"""Times the loading of one rank's layers from a checkpoint's files, beside a plain reading of as many of their bytes.

With `--device meta` nothing is copied or repacked, which times the host's part of loading on a machine without a GPU.
The tables are left out: they are read straight into their own memory.
"""

import argparse
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from flashover.checkpoint.opening import Checkpoint, open_checkpoint
from flashover.comm.group import Group
from flashover.kernels.kernel_set import Kernels
from flashover.kernels.select import kernels_for
from flashover.model.loading import Loader
from flashover.model.stage import Stage
from flashover.plan.types import Capacity
from flashover.weights import open_weights
from flashover.weights.reader import THREADS, Reader
from tools.page_cache import forget

_PIECE = 4 << 20


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    return sorted(checkpoint.folder / name for name in checkpoint.inventory.files)


def load(checkpoint: Checkpoint, device: torch.device, ranks: int) -> tuple[float, int]:
    """Return the seconds taken and the bytes read."""
    census, counts, run = checkpoint.census, [], Reader._run
    kernels = kernels_for(device, census) if device.type == "cuda" else Kernels()

    def counting(reader: Reader, spans: list, memory: memoryview) -> None:
        counts.append(sum(span[3] for span in spans))
        run(reader, spans, memory)

    # The constants of PLE's hash are zeros in a sparse file.
    with mock.patch.object(Reader, "_run", counting), mock.patch("flashover.weights.from_files.check_hash_bounds"):
        start = time.perf_counter()
        loader = Loader(
            census, open_weights(checkpoint, device), torch.float16, kernels, mock.MagicMock(), Group(0, ranks)
        )
        Stage(loader, range(census.config.layers), Capacity(1, 1, 64, 64, 64, 4 if census.mtp else 0), lambda *_: None)
        if device.type == "cuda":
            torch.cuda.synchronize()
    return time.perf_counter() - start, sum(counts)


def read(paths: list[Path], size: int) -> float:
    """Return the seconds that the same threads take for the files' first bytes, in large pieces and in order."""
    local = threading.local()
    pieces = [(path, at) for path in paths for at in range(0, path.stat().st_size - _PIECE, _PIECE)][: size // _PIECE]

    def one(piece: tuple[Path, int]) -> None:
        local.buffer = getattr(local, "buffer", None) or bytearray(_PIECE)
        with piece[0].open("rb", buffering=0) as file:
            os.preadv(file.fileno(), [local.buffer], piece[1])

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(one, pieces))
    return (time.perf_counter() - start) * size / (len(pieces) * _PIECE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.time_loading", description=__doc__)
    parser.add_argument("model", help="a folder or a .gguf file")
    parser.add_argument("--device", default="cuda", help="cuda, cpu or meta")
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[1, 4], help="widths of the stage whose first rank loads"
    )
    options = parser.parse_args()
    torch.zeros(1, device=options.device) + 1  # a device's first operation takes seconds, which are not the loader's
    start = time.perf_counter()
    checkpoint = open_checkpoint(options.model)
    print(f"Headers: {time.perf_counter() - start:.1f} s")
    for ranks in options.ranks:
        forget(paths := weight_files(checkpoint))
        loading, size = load(checkpoint, torch.device(options.device), ranks)
        forget(paths)
        reading = read(paths, size)
        print(
            f"One rank of {ranks}: {size / 1e9:.1f} GB loaded in {loading:.1f} s and read in {reading:.1f} s, "
            f"{reading / loading:.0%} of the speed",
            flush=True,
        )


if __name__ == "__main__":
    main()
