"""Compiling for a card that is not there. A model is built on torch's meta device, whose tensors have only shapes, and
takes its usual steps with kernels that compile instead of running. That finds exactly the kernels that a boot needs.
"""

from dataclasses import dataclass, replace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from flashover.kernels.card_sets import card_kernels
from flashover.kernels.compile_cache import CompileCache
from flashover.kernels.cuda.program import Launch
from flashover.kernels.gpu.cache import keep_triton_in
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import check_geometry
from flashover.kernels.kernel_set import Kernels
from flashover.spec.cards import why_too_old
from flashover.spec.census import Census
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings

# From sm_80 on, and on AMD's cards, the number of processors decides how a few products are split. These are those of
# the V100, RTX 8000, A100, A40, L40S, H100 SXM, B200, RTX PRO 6000, DGX Spark, MI210, MI300X, RX 7900 XTX, Strix Halo
# and RX 9070 XT. For the last three, torch counts pairs of compute units.
CARDS = {
    **{
        f"sm{sm}": Card.nvidia(sm, processors, kib << 10)
        for sm, processors, kib in (
            (70, 80, 96), (75, 72, 64), (80, 108, 163), (86, 84, 99), (89, 142, 99), (90, 132, 227), (100, 148, 227),
            (120, 188, 99), (121, 48, 99),
        )
    },
    "gfx90a": Card.amd(104),
    "gfx942": Card.amd(304),
    "gfx1100": Card.amd(48),
    "gfx1151": Card.amd(20),
    "gfx1201": Card.amd(32),
}  # fmt: skip


def card_for(architecture: str) -> Card:
    if reason := why_too_old("The target", architecture):
        raise SettingsError(f"{reason} Name one of {', '.join(CARDS)}.")
    if (card := CARDS.get(_plain(architecture))) is None:
        raise SettingsError(f"{architecture!r} is not a known architecture. Name one of {', '.join(CARDS)}.")
    return card


def _plain(architecture: str) -> str:
    return architecture.lower().replace("_", "")


def compiling_card(architecture: str) -> Card:
    return replace(
        card_for(architecture), instead=lambda kernel, *given, **options: kernel.warmup(*given, grid=(1,), **options)
    )


def compiling_kernels(
    architecture: str, census: Census, cache: CompileCache, settings: Settings | None = None
) -> Kernels:
    """From here on, this process's Triton serves only this architecture, and can launch nothing."""
    card, name = compiling_card(architecture), _plain(architecture)
    if triton.knobs.runtime.interpret:
        raise SettingsError("Triton compiles nothing while TRITON_INTERPRET is set. Unset it.")
    check_geometry(census)
    keep_triton_in(cache)
    wave = 64 if name.startswith("gfx9") else 32  # threads that run together
    triton.runtime.driver.set_active(_Absent(GPUTarget(*(("cuda", card.sm) if card.sm else ("hip", name)), wave)))

    def launcher(early: bool) -> Launch:
        from flashover.kernels.cuda.nvrtc import Compiler  # ROCm has no cuda-bindings

        compiler = Compiler(card.sm, cache)
        return lambda program, *_: compiler.binary(program)

    return card_kernels(card, settings, launcher)


@dataclass(frozen=True)
class _Absent:
    """As much of a driver as Triton asks for while it compiles."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> Any:
        return self.target  # Triton only files its kernels under this

    def get_current_stream(self, device: Any) -> None:
        return None
