"""Where the V100's CUDA sources are, and the types that several of them take."""

from pathlib import Path

from flashover.kernels.cuda.program import Sources
from flashover.kernels.int8 import Int8, Rows

SOURCES = Sources(Path(__file__).with_name("cuda"))


def stored_type(rows: Rows) -> str:
    """The `Stored` that int8.cuh takes."""
    return "u8" if isinstance(rows, Int8) else "half"
