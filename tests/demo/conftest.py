import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tools.demo import DEMO


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEMO)


@pytest.fixture
def model():
    """A new one for each test, which is free to damage it."""
    return AutoModelForCausalLM.from_pretrained(DEMO, dtype=torch.float32)
