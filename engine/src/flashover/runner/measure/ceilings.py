"""Times the rates from which a roofline is drawn."""

import time
from collections.abc import Callable
from math import isqrt

import torch


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Return the bytes a second of a copy (read plus written), and the operations a second of a large product."""
    gpu = device.type == "cuda"
    size = 1 << 26
    if gpu:  # a long context can leave little of the card
        torch.cuda.empty_cache()
        size = max(size, min(1 << 29, torch.cuda.mem_get_info(device)[0] // 3 >> 20 << 20))
    source = torch.randn(size // dtype.itemsize, dtype=dtype, device=device)
    target = torch.empty_like(source)
    side = min(8192, isqrt(len(source) // 2) // 256 * 256) if gpu else 512
    a, b, c = (x.view(side, side) for x in (*source.split(side * side)[:2], target[: side * side]))
    copy, product = _fastest(lambda: target.copy_(source), gpu), _fastest(lambda: torch.mm(a, b.T, out=c), gpu)
    return 2 * source.nbytes / copy, 2 * side**3 / product


def measure_link(device: torch.device) -> float:
    """Return the bytes a second that the copy engine brings from pinned host memory."""
    source = torch.ones(1 << 27, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=device)
    # An idle link drops to a slower generation, and takes some copies to come back.
    return source.nbytes / min(_fastest(lambda: target.copy_(source, non_blocking=True), gpu=True) for _ in range(3))


def _fastest(work: Callable[[], object], gpu: bool, repeats: int = 8) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
