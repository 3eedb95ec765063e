"""The Triton kernels, with every product of more than a few rows replaced."""

from dataclasses import replace
from functools import partial

from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu import indexer
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.kernels.kernel_set import Kernels, bind
from flashover.kernels.v100 import attention, deltanet, dense, experts
from flashover.spec.cards import why_too_old
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings


def takes_v100_kernels(card: Card, settings: Settings | None) -> bool:
    if reason := why_too_old("This", f"sm_{card.sm}"):
        raise SettingsError(f"{reason} Pass --device cpu.")
    if settings is None or settings.kernels != "v100":
        return 70 <= card.sm < 80
    if not card.sm:
        raise SettingsError("The V100's kernels are CUDA, which this card cannot run. Leave out --kernels.")
    if settings.dtype == "bfloat16":
        raise SettingsError("The V100's kernels have no bfloat16. Pass --dtype float16, or leave out --kernels.")
    return True


def v100_kernels(card: Card, launch: Launch) -> Kernels:
    """Types but float16, and sizes that the CUDA kernels cannot tile, still run in Triton, without tensor cores."""
    card = replace(card, tensor_cores=False, ptx=False, fp8=False, chains=False, overlaps=False)
    return replace(
        triton_kernels(card),
        linear=bind(bind(dense.linear, card), launch),
        linear_parts=bind(bind(dense.linear_parts, card), launch),
        mix_streams=bind(bind(dense.mix_streams, card), launch),
        deltanet=bind(bind(deltanet.deltanet, card), launch),
        try_deltanet=bind(bind(deltanet.try_deltanet, card), launch),
        choose_blocks=partial(indexer.choose_blocks, card, score=bind(attention.score_blocks, launch)),
        attend=bind(bind(attention.attend, card), launch),
        run_experts=bind(bind(experts.run_experts, card), launch),
    )
