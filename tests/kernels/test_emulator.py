"""The emulator must notice what a card would punish, or the tests that rest on it prove little."""

import pytest
import torch

from flashover.kernels.v100.sources import SOURCES
from tests.kernels import emulator

pytestmark = pytest.mark.slow

FAULTY = """
constexpr int THREADS = 64;
#include <tiles.cuh>
KERNEL faulty(float* out, int fault) {
  auto& memory = shared<Matrix<float, 16, 16>>();
  if (fault == 0) store(out + thread() + 1, 0.f);
  if (fault == 1) load_vector(out + 1);
  if (fault == 2) memory.at[0][thread()] = 0;
  if (fault == 3) memory.get<Sum>(0, 4);
  if (fault == 4) memory.get<Sum>(2, 0);
  if (fault == 5 && lane() > 0) memory.get<Sum>(0, 0);
  if (fault == 6 && lane() > 0) shuffle(0, 1);
  if (fault == 7 && warp() > 0) __syncthreads();
  if (fault == 8) store(out + thread(), memory.at[0][0]);
}
"""
COMPLAINTS = [
    "outside every tensor",
    "global access is misaligned",
    "outside its array",
    "WMMA access is misaligned",
    "outside shared memory",
    "differ in their WMMA calls",
    "only some lanes",
    "only some warps",
]


@pytest.mark.parametrize("fault, complaint", list(enumerate(COMPLAINTS)))
def test_faults_are_caught(fault, complaint):
    with pytest.raises(emulator.Fault, match=complaint):
        emulator.run(FAULTY, "faulty", (1,), torch.zeros(64), fault)


def test_arguments_are_checked_and_shared_memory_starts_poisoned():
    out = torch.zeros(64)
    for arguments, complaint in (((out.half(), 8), "wrong type"), ((out, out), "for an int"), ((out,), "number of")):
        with pytest.raises(emulator.Fault, match=complaint):
            emulator.run(FAULTY, "faulty", (1,), *arguments)
    emulator.run(FAULTY, "faulty", (1,), out, 8)
    assert out.isnan().all()


def test_a_missing_barrier_gives_wrong_numbers():
    types = {"Out": "float", "Stored": "half", "Step": "void", "E4M3": False}
    source = SOURCES.program("dense", 64, TOKENS=16, ROWS=32, DEPTH=128, AHEAD=1, **types).source()
    x, weight = torch.randn(16, 512).half(), torch.randn(32, 512).half()
    for prefix, right in (("", True), ("#include <device.cuh>\n#define __syncthreads()\n", False)):
        out = torch.empty(16, 32)
        arguments = x, weight, None, None, None, out, 16, 32, 32, 512, 512
        emulator.run(source.replace("#line", prefix + "#line"), "dense", (1,), *arguments)
        assert torch.allclose(out, x.float() @ weight.float().T, atol=1e-3) == right
