"""The Triton kernels, with those replaced that cost an H100 the most."""

from dataclasses import replace
from functools import partial

from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu.attention import attend
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.deltanet import deltanet as advance
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.kernels.hopper import attention, deltanet, dense, experts
from flashover.kernels.kernel_set import Kernels, bind
from flashover.spec.settings import Settings


def takes_hopper_kernels(card: Card, settings: Settings | None) -> bool:
    return card.sm == 90 and (settings is None or settings.kernels == "auto")


def hopper_kernels(card: Card, launch: Launch) -> Kernels:
    """Types but bfloat16, other formats, and sizes that the CUDA kernels cannot tile still run in Triton."""
    return replace(
        triton_kernels(card),
        linear=bind(bind(dense.linear, card), launch),
        linear_parts=bind(bind(dense.linear_parts, card), launch),
        mix_streams=bind(bind(dense.mix_streams, card), launch),
        deltanet=partial(advance, card, through_chunks=bind(deltanet.through_chunks, launch)),
        try_deltanet=bind(bind(deltanet.try_deltanet, card), launch),
        attend=partial(attend, card, together=bind(attention.attend_together, launch)),
        run_experts=bind(bind(experts.run_experts, card), launch),
    )
