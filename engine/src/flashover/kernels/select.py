"""Chooses the set of kernels for a device, once."""

import torch

from flashover.kernels.compile_cache import CompileCache
from flashover.kernels.kernel_set import Kernels
from flashover.spec.census import Census
from flashover.spec.settings import Settings


def kernels_for(
    device: torch.device, census: Census, settings: Settings | None = None, cache: CompileCache | None = None
) -> Kernels:
    """With `cache`, all that this process compiles from now on is kept there."""
    if device.type == "cpu":
        return Kernels()
    from flashover.kernels.card_sets import card_kernels  # Triton is not installed beside a CPU build of torch
    from flashover.kernels.cuda.program import Launch
    from flashover.kernels.gpu.cache import keep_triton_in
    from flashover.kernels.gpu.card import Card
    from flashover.kernels.gpu.kernel_set import check_geometry

    check_geometry(census)
    card = Card.of(device)
    if cache is not None:
        keep_triton_in(cache)
    # Otherwise cuBLAS may add the parts of a split product in 16 bits, which rounds them and in float16 can overflow.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def launcher(early: bool) -> Launch:
        from flashover.kernels.cuda.nvrtc import Compiler, Launcher  # ROCm has no cuda-bindings

        return Launcher(Compiler(card.sm, cache), early=early)

    return card_kernels(card, settings, launcher)
