"""Takes the real runner through its warm-up without a GPU. It is a program, since Triton settles on import whether it
interprets.

    cross_compile.py fill ARCH FOLDER DTYPE FORMATS WIDTH...    compile into a cache, and print the counts of kernels
    cross_compile.py surprise ARCH FOLDER DTYPE FORMATS DRAFTS  print what random steps need and the warm-up missed

FORMATS is `demo`, or those of the real geometry's experts, such as `nvfp4,fp8`.
"""

import json
import random
import sys
from dataclasses import replace
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from flashover.kernels.ahead import META, compiling_kernels
from flashover.plan.capacity import largest_capacity
from flashover.runner.rehearsal import rehearse
from flashover.spec.checkpoint import open_checkpoint
from flashover.spec.compile_cache import CompileCache
from flashover.spec.settings import Settings
from flashover.wire.steps import Row

LAYERS = {"num_hidden_layers": 4, "ple_layer_ids": [1, 2]}


def model_of(formats):
    """The layers take the formats in turn. The two PLE tables have the types that the first and the last bring."""
    if formats == "demo":
        return open_checkpoint("demo")
    each = [open_checkpoint(f"synthetic:{form}", LAYERS) for form in formats.split(",")]
    experts = tuple(checkpoint.census.experts[0] for checkpoint in (each * 4)[:4])
    tables = {0: each[0].census.ple_tables[0], 1: each[-1].census.ple_tables[1]}
    return replace(each[0], census=replace(each[0].census, experts=experts, ple_tables=tables))


def warmed_up(checkpoint, kernels, dtype, width=1, slots=16, drafts=4):
    """Return the lanes of a stage's first rank. Its first PLE table is read through the worker."""
    capacity = largest_capacity(checkpoint.config, Settings(max_num_seqs=slots, speculative_tokens=drafts))
    return rehearse(checkpoint.census, kernels, dtype, width, capacity, {min(checkpoint.census.ple_tables)})


def streams_of(lanes, tokens):
    return torch.empty(tokens, lanes.stage.config.streams, lanes.stage.config.hidden, device=META)


def fill(architecture, folder, dtype, formats, *widths):
    checkpoint, cache = model_of(formats), CompileCache(folder)
    kernels = compiling_kernels(architecture, checkpoint.census, cache)
    for width in widths:
        warmed_up(checkpoint, kernels, dtype, int(width))
    return {"compiled": cache.compiled, "reused": cache.reused}


def surprise(architecture, folder, dtype, formats, drafts):
    """Triton itself decides what is a new kernel, and only the compiling is left out."""
    checkpoint, wanted, rng = model_of(formats), set(), random.Random(0)
    mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, *_: wanted.add((kernel.__name__, key))).start()
    if architecture.startswith("sm7"):
        mock.patch("flashover.kernels.v100.nvrtc.Compiler.binary", lambda _, program: wanted.add(program)).start()
    kernels = compiling_kernels(architecture, checkpoint.census, CompileCache(folder))
    lanes = warmed_up(checkpoint, kernels, dtype, slots=4, drafts=int(drafts))
    known, limits = set(wanted), largest_capacity(checkpoint.config, Settings())
    for tokens in [*range(1, 19), *(int(limits.step_tokens ** rng.uniform(0.3, 1)) for _ in range(30))]:
        cuts = sorted(rng.sample(range(1, tokens), rng.randrange(min(tokens, 4))))
        counts = [stop - start for start, stop in zip([0, *cuts], [*cuts, tokens], strict=True)]
        rows = [Row(slot, count, sample=rng.random() < 0.5) for slot, count in enumerate(counts)]
        longest = limits.page_size * int((limits.max_model_len // limits.page_size) ** rng.random())
        lanes.prefill.run(rows, streams_of(lanes, 0), longest)
        lanes.stage.logits(streams_of(lanes, 100)[rng.randrange(36) :][: min(tokens, 64)])  # as in scoring a prompt
    return {"known": len(known), "missed": sorted(map(str, wanted - known))}


if __name__ == "__main__":
    if sys.argv[2].startswith("gfx"):
        sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "nvidia"]))  # importing these now fails
    print(json.dumps({"fill": fill, "surprise": surprise}[sys.argv[1]](*sys.argv[2:])))
