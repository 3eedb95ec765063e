"""Times the PLE worker's reading of a prompt's rows from a cold file, beside the disk's own rate. It needs no GPU."""

import argparse
import mmap
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from flashover.checkpoint.config.ngram_hash import primes_from
from flashover.ple.hashing import row_ids
from flashover.ple.service import TableService
from flashover.wire.ple import Exchange, Extent, FileTable, Hashing
from tools.page_cache import forget

ROW, HEADS, PAGE = 160, 16, 4096
PROCESSES, THREADS, SECONDS = 8, 32, 2


def read_at_random(path: Path) -> int:
    """Return how many random pages some threads read in SECONDS, without the page cache."""
    file, pages, end = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size // PAGE, time.monotonic() + SECONDS

    def one(_: int) -> int:
        buffer, draw, count = mmap.mmap(-1, PAGE), random.Random(), 0
        while time.monotonic() < end:
            count += os.preadv(file, [buffer], draw.randrange(pages) * PAGE) // PAGE
        return count

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(one, range(THREADS)))


def disk_rate(path: Path) -> float:
    with ProcessPoolExecutor(PROCESSES) as pool:
        return sum(pool.map(read_at_random, [path] * PROCESSES)) / SECONDS


def time_rows(path: Path, steps: int, tokens: int, step_seconds: float) -> float:
    """Return the seconds that all the steps take. Each waits for its rows, and then computes for `step_seconds`."""
    rng, rows = np.random.default_rng(), path.stat().st_size // ROW
    size = next(primes_from(rows // HEADS * 99 // 100))
    hashing = Hashing(rng.integers(1 << 40, size=3).tolist(), [size] * HEADS, list(range(0, HEADS * size, size)), 0)
    table = FileTable(0, ROW, 0, tokens, hashing, [Extent(str(path), 0, rows)])
    prompt = rng.integers(1, 200_000, steps * tokens)
    ids = row_ids(hashing, prompt)
    forget([path])
    service, exchange = TableService(table, [], lambda: None), Exchange(os.memfd_create("rows"), table)
    began = time.perf_counter()
    service.prefetch(prompt)
    for step, own in enumerate(np.split(ids, steps)):
        time.sleep(step_seconds if step else 0)
        exchange.ids[:] = own.flatten()
        service.answer(exchange, tokens)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.time_cold_rows", description=__doc__)
    parser.add_argument("file", type=Path, help="any file of some gigabytes on that disk, such as a shard")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8192, help="in a step")
    parser.add_argument("--step-seconds", type=float, default=0.38, help="that the card is taken to compute")
    options = parser.parse_args()
    own, rows = disk_rate(options.file), options.steps * options.tokens * HEADS
    rate = rows / time_rows(options.file, options.steps, options.tokens, options.step_seconds)
    print(f"{rate:,.0f} rows a second, with the steps between them. That is {rate / own:.0%} of the disk's {own:,.0f}.")


if __name__ == "__main__":
    main()
