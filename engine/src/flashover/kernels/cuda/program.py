"""A CUDA kernel with its compile-time constants, and the arguments of a launch."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

Constant = int | float | str  # a string names a type
Argument = Tensor | int | None
Launch = Callable[..., object]  # takes a Program, a grid, and then the kernel's arguments


class Sources(NamedTuple):
    """A folder with a file for each kernel, and their headers."""

    folder: Path

    def program(self, name: str, threads: int, **constants: Constant) -> "Program":
        """The compiler leaves registers for RESIDENT blocks on a processor. Each may ask for SHARED bytes."""
        return Program(self, name, threads, tuple({"THREADS": threads, "RESIDENT": 1, **constants}.items()))


class Program(NamedTuple):
    sources: Sources
    name: str  # of the kernel and of its file
    threads: int
    constants: tuple[tuple[str, Constant], ...]

    def source(self) -> str:
        lines = [_declare(*constant) for constant in self.constants]
        text = (self.sources.folder / f"{self.name}.cu").read_text()
        return "\n".join([*lines, f'#line 1 "{self.name}.cu"', text])


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, str):
        return f"#define {name} {value}"
    return f"constexpr float {name} = {value!r};" if isinstance(value, float) else f"constexpr int {name} = {value:d};"


@cache
def headers(sources: Sources) -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(sources.folder.glob("*.cuh"))}


def parameters(arguments: Sequence[Argument]) -> tuple[tuple[int, ...], tuple[type, ...]]:
    """Return the values and their C types. Every kernel takes only pointers and `int`s."""
    values = tuple(each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in arguments)
    return values, tuple(ctypes.c_int if isinstance(each, int) else ctypes.c_void_p for each in arguments)
