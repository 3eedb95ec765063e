"""What a card can do, settled once. Every kernel gets it as a compile-time constant."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from flashover.kernels.gpu import launcher

_AMD_SHARED_MEMORY = 64 << 10  # the least of any that ROCm supports; torch does not report it for these
_RTX_SHARED_MEMORY = 99 << 10  # of every gaming card from the RTX 30 series on


@dataclass(frozen=True)
class Card:
    """The defaults ask nothing of the hardware, and so suit Triton's interpreter.

    Its `repr` is part of every Triton kernel's key in the compile cache, so that leaves out what only the host reads.
    """

    processors: int = field(repr=False)
    shared_memory: int = field(repr=False)  # bytes a block
    tensor_cores: bool = False  # whether tl.dot reaches them; on sm_70 and sm_75 it does not
    ptx: bool = False  # inline assembly for sm_80, and copies that overlap computing
    fp8: bool = False  # converts e4m3 in hardware
    chains: bool = False  # a kernel may start before the one before it ends
    overlaps: bool = False  # a product runs on while its warps go further, as on Hopper
    sm: int = field(default=0, repr=False)  # 0 unless it is NVIDIA's
    instead: Callable[..., None] | None = field(default=None, repr=False, compare=False)  # called in place of a launch

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        found: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return cls.amd(found.multi_processor_count)
        return cls.nvidia(
            10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
        )

    @classmethod
    def nvidia(cls, sm: int, processors: int, shared_memory: int) -> "Card":
        return cls(
            processors, shared_memory, sm >= 80, ptx=sm >= 80, fp8=sm >= 89, chains=sm >= 90, overlaps=sm == 90, sm=sm
        )

    @classmethod
    def amd(cls, processors: int) -> "Card":
        return cls(processors, _AMD_SHARED_MEMORY, tensor_cores=True)

    def as_rtx(self) -> "Card":
        """Use no more of this card than an RTX 3090 has."""
        return replace(self, shared_memory=min(self.shared_memory, _RTX_SHARED_MEMORY), fp8=False, chains=False)

    def roomy(self, dtype: torch.dtype) -> bool:
        """Whether large tiles fit. Without tensor cores, and in float32, they would spill out of the registers."""
        return self.tensor_cores and dtype != torch.float32

    def stages(self, wanted: int, stage_bytes: int) -> int:
        """How many tiles of a loop to keep in flight."""
        return max(1, min(wanted, (self.shared_memory - (24 << 10)) // stage_bytes)) if self.ptx else 1

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 1, registers: int = 0,
        early: bool = True, own_shared: int = 0,
    ) -> None:  # fmt: skip
        """The kernel's first parameter is the card, and it calls `begin` before it touches what others write.

        Unless it is granted `registers`, NVIDIA's assembler saves them by making loads wait for one another.
        One that starts `early` takes whatever room the one before it leaves, which can crowd a few processors.
        `own_shared` is the bytes of shared memory that its own assembly declares.
        """
        options: dict[str, int] = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        if self.chains and early:
            options["launch_pdl"] = True
        if registers and self.sm:
            options["maxnreg"] = registers
        if self.instead is not None:
            self.instead(kernel, self, *arguments, **options)
        elif self.sm:
            launcher.launch(kernel, grid, (self, *arguments), options, own_shared)
        else:
            kernel[grid](self, *arguments, **options)
