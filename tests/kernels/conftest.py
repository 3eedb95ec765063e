import pytest
import torch

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from tests.kernels.cases import DEVICE, GPU, v100_set


def pytest_generate_tests(metafunc):
    """A test that takes `either_set` in place of `kernels` also runs on the V100's, in that set's one type."""
    types = [["float32"], ["float16"], ["bfloat16"]]
    names = [name for name in ("either_set", "dtype") if name in metafunc.fixturenames]
    if names == ["either_set"]:
        cases = [["native"], ["v100"]]
    else:
        cases = types if names == ["dtype"] else [*(["native", *each] for each in types), ["v100", "float16"]]
    if names:
        marked = [pytest.param(*case, marks=[pytest.mark.gpu] if "bfloat16" in case else []) for case in cases]
        metafunc.parametrize(names, marked, indirect=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def card():
    """On a CPU, Triton's interpreter runs the tiles of a large card."""
    return Card.of(DEVICE) if GPU else Card(processors=4, shared_memory=227 << 10, tensor_cores=True)


@pytest.fixture(scope="session")
def kernels(card):
    return triton_kernels(card)


@pytest.fixture
def either_set(request, kernels):
    return kernels if request.param == "native" else v100_set()


@pytest.fixture
def dtype(request):
    return getattr(torch, request.param)
