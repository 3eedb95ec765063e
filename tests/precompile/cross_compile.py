"""Takes the real runner through its warm-up without a GPU. It is a program, since Triton settles on import whether it
interprets.

    cross_compile.py fill ARCH FOLDER DTYPE FORMATS WIDTH...           compile into a cache, and print the counts
    cross_compile.py refill ARCH FOLDER DTYPE FORMATS WIDTH...         the same, with nothing from earlier runs
    cross_compile.py surprise ARCH FOLDER DTYPE FORMATS DRAFTS [int8]  print the kernels that the warm-up missed
    cross_compile.py peaks ARCH FOLDER DTYPE FORMATS TOKENS            print the memory that a prefill takes

FORMATS is `demo`, or those of the real geometry's experts, such as `nvfp4,fp8`.
"""

import json
import random
import sys
from dataclasses import replace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.jit import JITFunction

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.compile_cache import CompileCache
from flashover.plan.capacity import largest_capacity
from flashover.plan.depth import depths
from flashover.precompile import warmup
from flashover.precompile.stand_ins import META
from flashover.precompile.targets import compiling_kernels
from flashover.spec.settings import Settings
from flashover.wire.steps import Leg, Row
from tests import store
from tests.precompile.peaks import prefill_peaks

LAYERS = {"num_hidden_layers": 4, "ple_layer_ids": [1, 2]}
SAVINGS = {"dense_dtype": "int8", "kv_cache_dtype": "int8", "draft_vocabulary": 512}


def model_of(formats):
    """The layers take the formats in turn. The two PLE tables have the types that the first and the last bring."""
    if formats == "demo":
        return open_checkpoint("demo")
    each = [open_checkpoint(f"synthetic:{form}", LAYERS) for form in formats.split(",")]
    experts = tuple(checkpoint.census.experts[0] for checkpoint in (each * 4)[:4])
    tables = {0: each[0].census.ple_tables[0], 1: each[-1].census.ple_tables[1]}
    return replace(each[0], census=replace(each[0].census, experts=experts, ple_tables=tables))


def warmed_up(checkpoint, kernels, dtype, width=1, slots=16, drafts=4, cached=False, **more):
    """Return the lanes of a stage's first rank. Its first PLE table is read through the worker."""
    settings = Settings(max_num_seqs=slots, speculative_tokens=drafts, **more)
    capacity = largest_capacity(checkpoint.config, settings)
    in_files = {min(checkpoint.census.ple_tables)}
    return warmup.rehearse(checkpoint.census, kernels, dtype, width, capacity, in_files, settings, cached)


def streams_of(lanes, tokens):
    return torch.empty(tokens, lanes.stage.config.streams, lanes.stage.config.hidden, device=META)


def fill(*arguments):
    store.stand_behind_compile_caches()
    return refill(*arguments)


def refill(architecture, folder, dtype, formats, *widths):
    checkpoint, cache = model_of(formats), CompileCache(folder)
    kernels = compiling_kernels(architecture, checkpoint.census, cache)
    for width in widths:
        warmed_up(checkpoint, kernels, dtype, int(width))
        warmed_up(checkpoint, kernels, dtype, int(width), **SAVINGS)
    # The V100's kernels are read for spills, which each format could have. Elsewhere one format stands for all.
    # Its tables are a GGUF's, which a kernel of their own unpacks.
    in_tiers = checkpoint if architecture == "sm70" else model_of(formats.split(",")[0])
    in_tiers = replace(in_tiers, census=replace(in_tiers.census, ple_tables=model_of("iq4_xs").census.ple_tables))
    warmed_up(in_tiers, kernels, dtype, 4 if "4" in widths else int(widths[0]), cached=True)
    if architecture == "sm70":  # only NVRTC 12 knows it, and that reads some CUDA otherwise than the emulator's g++
        warmed_up(model_of("iq4_xs"), kernels, dtype, 4, slots=2, drafts=0, max_num_batched_tokens=16)
    return {"compiled": cache.compiled, "reused": cache.reused}


class HostTensors(TorchFunctionMode):
    """Notes the calls that copy from the host, which a graph cannot capture. Reading back fails on meta by itself."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_function__(self, call, types, args=(), kwargs=None):
        result, name = call(*args, **(kwargs or {})), call.__name__
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        if (
            name in ("tensor", "new_tensor", "as_tensor")
            or any(isinstance(each, list) for each in (index if isinstance(index, tuple) else [index]))
            or (name == "__setitem__" and not isinstance(args[2], torch.Tensor))
            or any(isinstance(each, torch.Tensor) and not each.is_meta for each in (*args, result))
        ):
            self.found.add(name)
        return result


def without_compiling(architecture):
    """Return a set that gains each kernel that is asked for. Triton itself decides what is a new one."""
    wanted = set()
    mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, *_: wanted.add((kernel.__name__, key))).start()
    if architecture.startswith("sm"):
        mock.patch("flashover.kernels.cuda.nvrtc.Compiler.binary", lambda _, program: wanted.add(program)).start()
    return wanted


def peaks(architecture, folder, dtype, formats, tokens):
    without_compiling(architecture)
    checkpoint = model_of(formats)
    kernels = compiling_kernels(architecture, checkpoint.census, CompileCache(folder))
    return prefill_peaks(warmed_up(checkpoint, kernels, dtype, slots=2), int(tokens))


def surprise(architecture, folder, dtype, formats, drafts, savings=""):
    checkpoint, wanted, rng = model_of(formats), without_compiling(architecture), random.Random(0)
    kernels = compiling_kernels(architecture, checkpoint.census, CompileCache(folder))
    lanes = warmed_up(
        checkpoint, kernels, dtype, slots=4, drafts=int(drafts), **(SAVINGS | {"cached": True} if savings else {})
    )
    known, limits = set(wanted), largest_capacity(checkpoint.config, Settings())
    for tokens in [*range(1, 19), *(int(limits.step_tokens ** rng.uniform(0.3, 1)) for _ in range(30))]:
        cuts = sorted(rng.sample(range(1, tokens), rng.randrange(min(tokens, 4))))
        counts = [stop - start for start, stop in zip([0, *cuts], [*cuts, tokens], strict=True)]
        rows = [Row(slot, count, sample=rng.random() < 0.5) for slot, count in enumerate(counts)]
        longest = limits.page_size * int((limits.max_model_len // limits.page_size) ** rng.random())
        lanes.prefill.run(rows, streams_of(lanes, 0), longest)
        lanes.stage.logits(streams_of(lanes, 100)[rng.randrange(36) :][: min(tokens, 64)])  # as in scoring a prompt
    for tokens in 40, 300, 3000:
        layers = len(lanes.stage.layers)
        for first in range(layers):
            rows = [Row(0, tokens, sample=False)] * (first == 0)
            lanes.prefill.run_leg(Leg(tokens, first, first + 1, first + 1 == layers, rows))
    for size, own in depths(4, limits.step_tokens, int(drafts)).items():  # drafts beside a prompt
        for depth in own[1:]:
            rows = [*(Row(slot, 1 + depth) for slot in range(min(size, 3))), Row(3, rng.randrange(1, 999))]
            lanes.prefill.run(rows, streams_of(lanes, 0), limits.max_model_len, verifying=len(rows) - 1)
    with HostTensors() as on_host:
        for work, *shape in lanes.works():
            work(*shape)
    missed = wanted - known
    warmed_up(checkpoint, kernels, dtype, 2, slots=4, drafts=int(drafts))
    of_first_rank, group = set(wanted), warmup._Unconnected(1, 2)
    with mock.patch.object(warmup, "_Unconnected", return_value=group):
        warmed_up(checkpoint, kernels, dtype, 2, slots=4, drafts=int(drafts))
    missed |= wanted - of_first_rank
    return {"known": len(known), "missed": sorted(map(str, missed)), "on_host": sorted(on_host.found)}


if __name__ == "__main__":
    if sys.argv[2].startswith("gfx"):
        sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "nvidia"]))  # importing these now fails
    jobs = {"fill": fill, "refill": refill, "surprise": surprise, "peaks": peaks}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
