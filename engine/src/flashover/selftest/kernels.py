"""Runs each kernel beside its twin, and times it."""

from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor

from flashover.kernels.graphs import Graphs
from flashover.kernels.kernel_set import Kernels
from flashover.selftest.cases import Call, Case, Cases
from flashover.selftest.findings import Finding
from flashover.selftest.inputs import TOLERANCE, row_errors
from flashover.spec.config import ModelConfig

# Rows, tokens in each, and whether those are drafts.
STEPS = {
    "1 token": (1, 1, False),
    "8 tokens": (8, 1, False),
    "6 short rounds": (6, 3, True),
    "8 rounds": (8, 5, True),
    "2 long rounds": (2, 13, True),
    "prefill": (2, 300, False),
}

_LARGER_THAN_ANY_CACHE = 512 << 20
_BUSY = "Stop whatever else uses this card, and run the test again."
_REMEDY = "Do not serve from this card: its answers would be wrong. Please report this, with the whole of this output."


def check_kernels(
    kernels: Kernels,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    steps: dict[str, tuple[int, int, bool]] = STEPS,
) -> Iterator[Finding]:
    torch.manual_seed(0)
    for step, shape in steps.items():
        for case in Cases(config, device, dtype, *shape):
            name, call = f"{case.name}: {step}", case.bind(kernels)
            try:
                error = _error(case, call, case.bind(Kernels()))
                seconds = _time(call) if case.moved and device.type == "cuda" and step != "prefill" else None
            except Exception as failure:  # a compiler or a driver may raise anything
                remedy = _BUSY if isinstance(failure, torch.OutOfMemoryError) else _REMEDY
                yield Finding(str(device), name, False, f"{type(failure).__name__}: {failure}", remedy)
                continue
            most = 0.0 if case.exact else TOLERANCE[dtype]
            ok, bandwidth = error <= most, case.moved / seconds if seconds else None
            yield Finding(
                str(device),
                name,
                ok,
                f"off by {error:.1e}, of {most:.1e} allowed",
                "" if ok else _REMEDY,
                error,
                bandwidth,
            )


def _error(case: Case, ours: Call, twin: Call) -> float:
    found, expected = (case.read(call()) for call in (ours, twin))
    pairs = [(found, expected)] if isinstance(found, Tensor) else zip(found, expected, strict=True)
    return float(torch.cat([row_errors(*pair) for pair in pairs]).nan_to_num(torch.inf).max())


def _time(call: Call) -> float:
    """In a graph, as decoding runs it, and with the weights out of the cache."""
    graphs, filler = Graphs(), torch.empty(_LARGER_THAN_ANY_CACHE, dtype=torch.uint8, device="cuda")
    graphs.capture(call)
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        filler.view(torch.int32).max()  # reading leaves no dirty lines for the kernel to write back
        start.record()
        graphs.run(call)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return median(times)
