from argparse import Namespace

import pytest

from flashover.plan import roofline
from tests.oracle import random_model
from tests.plan.lone_rank import only_rank_0
from tools import time_rank


def test_a_rank_is_charged_only_for_the_experts_that_it_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(time_rank, "PROMPT", 64)
    monkeypatch.setattr(time_rank, "STEPS", 2)
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "num_attention_heads": 4}
    random_model(num_experts_per_tok=8, **heads).save_pretrained(tmp_path)  # every token takes all eight
    options = Namespace(model=str(tmp_path), sequences=[2], dense_dtype="auto", hf_overrides=None, device="cpu")
    with only_rank_0():
        driver, share = time_rank.start(options)
        step = time_rank.measure(driver, share, 2)
    assert (share.width, step.experts) == (4, 2)
    assert step.bytes == pytest.approx(roofline.step_bytes(share, 2, 68, [2] * 4))
