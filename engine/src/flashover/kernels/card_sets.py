"""Which of the three sets of kernels a card runs. A boot and `flashover compile` must agree on that."""

from collections.abc import Callable

from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.kernels.hopper.kernel_set import hopper_kernels, takes_hopper_kernels
from flashover.kernels.kernel_set import Kernels
from flashover.kernels.v100.kernel_set import takes_v100_kernels, v100_kernels
from flashover.spec.settings import Settings


def card_kernels(card: Card, settings: Settings | None, launcher: Callable[[bool], Launch]) -> Kernels:
    """Only a set with CUDA kernels calls `launcher`, with whether they may start early."""
    if takes_v100_kernels(card, settings):
        return v100_kernels(card, launcher(False))
    if takes_hopper_kernels(card, settings):
        return hopper_kernels(card, launcher(True))
    return triton_kernels(card, settings)
