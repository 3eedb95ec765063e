"""Where Hopper's CUDA sources are, and the shape of the blocks that fill a processor."""

from pathlib import Path

from flashover.kernels.cuda.program import Constant, Program, Sources

SOURCES = Sources(Path(__file__).with_name("cuda"))
ALL_SHARED = 227 << 10  # bytes of shared memory that a block may have
FEW = 8  # tokens, which are the columns of one product


def whole_processor(name: str, **constants: Constant) -> Program:
    """Two warpgroups multiply and one copies."""
    return SOURCES.program(name, 3 * 128, SHARED=ALL_SHARED, **constants)
