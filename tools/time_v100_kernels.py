"""Time the V100's kernel set on this card: packed experts beside plain float16 products, and decode steps beside the
card's own set.

Run it from the repository's root: python -m tools.time_v100_kernels
"""

import argparse
import gc
from functools import partial

import torch

from flashover.kernels.kernel_set import Kernels
from tests.driver import Driver
from tests.kernels.cases import CONFIG, DEVICE, GPU, randn, v100_set
from tests.kernels.test_experts import FORMATS, random_parts, random_stack, routed
from tools.timing import seconds

HALF = torch.float16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", type=int, default=8192, help="tokens")
    parser.add_argument("--experts", type=int, default=CONFIG.experts.count, help="held by this rank")
    parser.add_argument("--layers", type=int, default=12, help="in a decode step")
    options = parser.parse_args()
    if min(options.prefill, options.experts) < 1 or options.experts > CONFIG.experts.count or options.layers < 4:
        parser.error(f"give at least 1 token, from 1 to {CONFIG.experts.count} experts, and at least 4 layers")
    if not GPU:
        parser.error("torch sees no GPU")
    print(torch.cuda.get_device_name())
    time_experts(options.prefill, range(options.experts))
    time_steps(options.layers)


def time_experts(tokens: int, held: range) -> None:
    """The plain WMMA product is the same kernel on float16 weights. cuBLAS gets even groups and gathers nothing."""
    kernels, config, hidden = v100_set(), CONFIG.experts, CONFIG.hidden
    x, routing = randn(tokens, hidden, dtype=HALF), routed(kernels, random_parts(tokens, config), config, HALF)
    out, pairs = torch.empty(config.active, tokens, hidden, device=DEVICE), int(routing.counts[: len(held)].sum())
    shapes = (2 * len(held), config.width, hidden), (len(held), hidden, config.width)

    times = {}
    for name in ("dense", "block fp8", "nvfp4", "int4 by 32"):
        stacks = [kernels.arrange_experts(random_stack(FORMATS[name], *shape, HALF), HALF) for shape in shapes]
        times[name] = seconds(partial(kernels.run_experts, x, routing, held, *stacks, out))
    inputs = randn(len(held), max(1, pairs // len(held)), hidden, dtype=HALF)
    gate_up, down = randn(len(held), 2 * config.width, hidden, dtype=HALF), randn(*shapes[1], dtype=HALF)
    times["cuBLAS"] = seconds(lambda: (inputs @ gate_up.mT)[..., : config.width] @ down.mT)

    print(f"{f'{len(held)} experts, {tokens} tokens':<28}{'ms':>10}{'TFLOP/s':>10}{'of dense':>10}")
    for name, each in times.items():
        rate = 6 * pairs * hidden * config.width / each / 1e12
        print(f"{name:<28}{1e3 * each:>10.2f}{rate:>10.1f}{times['dense'] / each:>10.0%}")


def time_steps(layers: int) -> None:
    native, ours = (step_seconds(kernels, layers) for kernels in (None, v100_set()))
    print(f"{f'Decode step, {layers} layers':<28}{'own, ms':>10}{'V100, ms':>10}{'speed':>10}")
    for count in native:
        row = f"{1e3 * native[count]:>10.2f}{1e3 * ours[count]:>10.2f}{native[count] / ours[count]:>10.0%}"
        print(f"{f'{count} sequences':<28}{row}")


def step_seconds(kernels: Kernels | None, layers: int) -> dict[int, float]:
    gc.collect()
    torch.cuda.empty_cache()
    changes = {"num_hidden_layers": layers, "ngram_vocab_size_base": 5000}
    limits = {"max_model_len": 4096, "max_num_seqs": 32, "max_num_batched_tokens": 1024, "speculative_tokens": 0}
    driver = Driver("synthetic:nvfp4", kernels, changes, device=DEVICE.type, dtype="float16", **limits)
    for slot in range(32):
        driver.admit(slot, torch.randint(driver.vocabulary, (1024,)).tolist())
        driver.step({slot: 1024})
    return {count: seconds(partial(driver.launch, dict.fromkeys(range(count), 1)), 50) for count in (1, 8, 32)}


if __name__ == "__main__":
    main()
