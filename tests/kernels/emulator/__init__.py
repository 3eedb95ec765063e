"""Runs the V100's CUDA sources on a CPU, through the same wrappers. `device.cuh` here takes the hardware's place."""

import ctypes
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from torch import Tensor

from flashover.kernels.cuda.program import parameters
from flashover.kernels.v100.sources import SOURCES
from tests import store

FLAGS = [
    "-std=c++17",
    "-O1",
    "-shared",
    "-fPIC",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
    "-fsanitize=bounds",
    "-w",
]
FLAGS += ["-fno-gnu-unique", "-Wl,-Bsymbolic", *(["-mf16c"] if platform.machine() == "x86_64" else [])]
INCLUDES = Path(__file__).parent, SOURCES.folder
ENTRY = """
extern "C" const char* launch(u32 x, u32 y, u32 z, const emulator::Argument* arguments, int count, int others) {
  return emulator::launch([] { emulator::call(%s); }, {x, y, z}, arguments, count, others);
}
"""


class Fault(Exception):
    """What a card would answer with a crash, a hang or silent damage."""


reachable = []  # tensors that a kernel may find through a table of addresses


def launch(program, grid, *arguments):
    run(program.source(), program.name, grid, *arguments)


def run(source, name, grid, *arguments):
    words = []
    for argument, value, kind in zip(arguments, *parameters(arguments), strict=True):
        if isinstance(argument, Tensor):
            assert argument.is_contiguous()
            words += value, argument.nbytes, argument.itemsize
        else:
            words += kind(value).value or 0, 0, -(kind is ctypes.c_int)
    for tensor in reachable:
        words += tensor.data_ptr(), tensor.nbytes, 1
    if failure := build(source + ENTRY % name)(
        *(*grid, 1, 1)[:3], (ctypes.c_int64 * len(words))(*words), len(words) // 3, len(reachable)
    ):
        raise Fault(f"{name}: {failure.decode()}")


@cache
def build(source):
    with TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")

        def compile():
            command = ["g++", *FLAGS, *(f"-I{each}" for each in INCLUDES), "-xc++", "-", "-o", library]
            built = subprocess.run(command, input=source, capture_output=True, text=True)
            assert built.returncode == 0, built.stderr[:4000]
            return library.read_bytes()

        library.write_bytes(store.remembered((toolchain(), source), compile))
        function = ctypes.CDLL(str(library)).launch
    function.restype = ctypes.c_char_p
    return function


@cache
def toolchain():
    """All that a library depends on, apart from its own source."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++ 12 or later")
    version = subprocess.run(["g++", "-v"], capture_output=True, check=True).stderr
    return version, FLAGS, [(path.name, path.read_text()) for each in INCLUDES for path in sorted(each.glob("*.cuh"))]
