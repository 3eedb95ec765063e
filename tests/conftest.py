import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of ours
    interpreter.hasten()

# Other processes share the cores, and torch's threads all wait for the one that has lost its core.
if "PYTEST_XDIST_WORKER" in os.environ or not torch.cuda.is_available():
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """Some tests fill a GPU."""
    return 0 if torch.cuda.is_available() else min(4, len(os.sched_getaffinity(0)))


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def published():
    """Qwen's own files and the tensor census, which the project does not ship."""
    folder = Path(__file__).parents[2] / "shared" / "model" / "data"
    if not folder.is_dir():
        pytest.skip("the published model files are not beside this checkout")
    return folder
