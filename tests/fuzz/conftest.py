import os

import pytest
from hypothesis import settings


@pytest.fixture
def effort():
    """Return settings for a number of examples. `FUZZ_TIMES=100` makes each run that much longer, and unseeded."""
    times = int(os.environ.get("FUZZ_TIMES", 1))
    return lambda examples: settings(max_examples=examples * times, derandomize=times == 1, database=None)
