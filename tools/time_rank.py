"""Time one rank of four V100s on this card, with the V100's kernels and no collectives, beside that rank's roofline.

Run it from the repository's root: python -m tools.time_rank
"""

import argparse
import sys
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch
from rich.console import Console

from flashover.bench.rates import check_routing
from flashover.checkpoint.opening import open_checkpoint
from flashover.cli.bench import kernel_table
from flashover.cli.options import read_overrides
from flashover.comm.group import Group
from flashover.kernels.compile_cache import CompileCache
from flashover.kernels.select import kernels_for
from flashover.plan import planner, roofline
from flashover.plan.description import expected_devices
from flashover.plan.memory import RankFootprint
from flashover.runner.device import choose_device, device_name
from flashover.spec.cards import read_cards
from flashover.spec.errors import EngineError, FlashoverError
from flashover.spec.settings import STORAGE_TYPES, Settings
from flashover.wire.reports import Trace
from flashover.wire.steps import Sampling
from tests.driver import Driver
from tests.plan.lone_rank import only_rank_0
from tools.timing import seconds

CARDS, WIDTH = "4xv100-32gb", 4
PROMPT, STEPS = 1024, 32  # the steps of one try
SMALL_TABLE = {"ngram_vocab_size_base": 5000}  # a step reads as many rows of it, and it loads at once


@dataclass(frozen=True)
class Step:
    seconds: float
    bytes: float
    experts: float  # that this rank read, in the mean layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="synthetic:nvfp4")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--dense-dtype", choices=STORAGE_TYPES, default="auto")
    parser.add_argument("--breakdown", action="store_true", help="also time each kernel of a step")
    parser.add_argument("--hf-overrides", metavar="JSON")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if not 1 <= min(options.sequences) <= max(options.sequences) <= 64:
        parser.error("give from 1 to 64 sequences")
    # A sum across ranks also adds each rank's own parts. Without it the next kernel does, as on one card.
    with only_rank_0(), mock.patch.object(Group, "sum", lambda _, parts: parts):
        driver, footprint = start(options)
        card, bandwidth = device_name(driver.runner.device), driver.runner.report(ceilings=True).copy_bandwidth
        print(f"Rank 0 of {WIDTH} on {card}, which copies {bandwidth / 1e9:,.0f} GB/s")
        print("".join(f"{title:>12}" for title in ("Sequences", "ms a step", "Roofline", "Share", "GB", "Experts")))
        for count in options.sequences:
            step = measure(driver, footprint, count)
            best = step.bytes / bandwidth
            figures = f"{1e3 * step.seconds:>12.3f}{1e3 * best:>12.3f}{best / step.seconds:>12.1%}"
            print(f"{count:>12}{figures}{step.bytes / 1e9:>12.2f}{step.experts:>12.2f}", flush=True)
        for count in options.sequences if options.breakdown else ():
            show_kernels(driver, count)


def start(options: argparse.Namespace) -> tuple[Driver, RankFootprint]:
    changes = read_overrides(options.hf_overrides) or {}
    changes = SMALL_TABLE | changes if options.model.startswith("synthetic:") else changes
    census, rank_devices = open_checkpoint(options.model, changes).census, expected_devices(read_cards(CARDS), None)
    chosen = {"device": options.device, "dtype": "float16", "dense_dtype": options.dense_dtype}
    settings = Settings(kernels="v100", speculative_tokens=0, max_num_seqs=max(options.sequences), **chosen)
    shape = {"tensor_parallel_size": WIDTH, "max_num_batched_tokens": PROMPT, "enable_prefix_caching": False}
    plan = planner.plan(census, rank_devices, replace(settings, device="auto", **shape))
    kernels = kernels_for(choose_device(options.device), census, settings, CompileCache())
    driver = Driver(options.model, kernels, changes, plan, **chosen)
    return driver, planner.footprint_of(census, rank_devices[0], settings, WIDTH, plan.stages[0].layers)


def measure(driver: Driver, footprint: RankFootprint, count: int) -> Step:
    """Without the other ranks' parts the logits mean nothing, so this checks that they are finite and route evenly."""
    driver.runner.report()
    prefill(driver, count)
    rows = dict.fromkeys(range(count), 1)
    each = seconds(partial(driver.launch, rows), STEPS)
    if any(row.failed for row in driver.step(rows).values()):
        raise EngineError("The logits were not finite, so the figures would mean nothing.")
    report = driver.runner.report()
    check_routing(report.expert_tokens, footprint.config.experts)
    read = [experts / report.decode_steps for experts in report.decode_experts_read]
    moved = roofline.step_bytes(footprint, count, (PROMPT + driver.lengths[0]) // 2, read)
    return Step(each, moved, sum(read) / len(read))


def show_kernels(driver: Driver, count: int) -> None:
    prefill(driver, count)
    driver.runner.report(trace=Trace(decoding=True, tokens=count, skip=0, steps=STEPS))
    for _ in range(STEPS):
        driver.launch(dict.fromkeys(range(count), 1))
    if (breakdown := driver.runner.report().breakdown) is None:
        raise EngineError("The profiler recorded no kernel.")
    print(f"\nSequences: {count}")
    Console(width=132, markup=False).print(kernel_table(breakdown))


def prefill(driver: Driver, count: int) -> None:
    for slot in range(count):
        sampling = Sampling(temperature=1.0, top_k=20, top_p=0.95, seed=slot)
        driver.admit(slot, torch.randint(driver.vocabulary, (PROMPT,)).tolist(), sampling)
        driver.step({slot: PROMPT})


if __name__ == "__main__":
    try:
        main()
    except FlashoverError as error:
        sys.exit(f"error: {error}")
