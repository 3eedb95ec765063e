import pytest

from tests.local import Local
from tests.oracle import random_model, randomise
from tools.demo.mtp import Mtp, add_to_checkpoint


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = random_model(), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    add_to_checkpoint(folder, mtp := randomise(Mtp(model.config), 1))
    return folder, model, mtp


@pytest.fixture(scope="module")
def plain(saved):
    return Local(saved[0], speculative_tokens=0, enable_prefix_caching=False, max_num_seqs=32)
