"""Times the process that reads experts from a checkpoint's files and lays them out for a GPU. It needs no GPU."""

import argparse
import random
import threading
import time
from statistics import median

import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.gpu.unpack import arrange_experts
from flashover.offload.pinned import new_memfd
from flashover.offload.records import RecordLayout
from flashover.runner.expert_reader import ExpertReader
from flashover.wire.experts import ANSWERED, ASKED, LAYER, Landing, ReaderOrder
from tools.page_cache import forget

_SINGLES, _TOGETHER = 16, 128  # experts


def ask(landing: Landing, layer: int, experts: list[int]) -> float:
    """Return the seconds until the reader has answered."""
    landing.wanted[:] = 0
    landing.wanted[experts], landing.header[LAYER], began = 1, layer, time.perf_counter()
    landing.header[ASKED] += 1
    while landing.header[ANSWERED] != landing.header[ASKED]:
        time.sleep(5e-4)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.time_expert_reader", description=__doc__)
    parser.add_argument("model", help="a folder or a .gguf file")
    checkpoint = open_checkpoint(parser.parse_args().model)
    if not (checkpoint.inventory and checkpoint.folder):
        parser.error("That model has no weights on this disk. Name a folder or a .gguf file.")
    torch.set_num_threads(1)
    config, kinds = checkpoint.config, checkpoint.census.experts
    sizes = {each: RecordLayout.of(config, each, arrange_experts, torch.bfloat16).size for each in kinds}
    count, record, shared = config.experts.count, max(sizes.values()), new_memfd("flashover-expert-landing")
    landing = Landing(shared, count, record)
    landing.memory[:] = 0
    layers, began = list(range(config.layers)), time.perf_counter()
    order = ReaderOrder(
        checkpoint.location, checkpoint.raw_config, "bfloat16", True, layers, 0, count, record, shared, None
    )
    threading.Thread(target=ExpertReader(order).serve, daemon=True).start()
    print(f"The reader was ready after {time.perf_counter() - began:.1f} s")
    for formats, size in sizes.items():
        layer, chosen = kinds.index(formats), random.sample(range(count), min(count, _SINGLES + _TOGETHER))
        singles, many = chosen[: min(_SINGLES, count // 2)], chosen[min(_SINGLES, count // 2) :]
        ask(landing, layer, many[:1])
        stacks = checkpoint.inventory.experts[layer].values()
        forget({checkpoint.folder / stored.file for stack in stacks for part in stack.parts for stored in part})
        for place in "the disk", "the page cache":
            one, spent = median(ask(landing, layer, [at]) for at in singles), time.process_time()
            seconds, spent = ask(landing, layer, many), time.process_time() - spent
            print(
                f"{formats.gate_up.label} and {formats.down.label}, from {place}: one expert takes {one * 1e3:.1f} ms. "
                f"Many come at {len(many) * size / seconds / 1e9:.2f} GB/s, for {spent / len(many) * 1e3:.1f} ms of "
                "processor time each."
            )


if __name__ == "__main__":
    main()
