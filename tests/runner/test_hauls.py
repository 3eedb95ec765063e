"""Prompts that pass through the real model a few layers at a time, with other steps in between."""

from itertools import pairwise

import pytest
import torch

from flashover.wire.steps import Leg, Row, Sampling, StepPlan
from tests.driver import Driver
from tests.local import Local, prompt, tokens_of
from tests.paces import fix_pace

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HOT = Sampling(temperature=3, seed=5, logprobs=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafts, caching, layers", [(0, False, 1), (4, True, 1), (4, True, 3)])
def test_hauled_prompts_and_the_streams_beside_them_agree_with_transformers(saved, device, drafts, caching, layers):
    settings = {"speculative_tokens": drafts, "enable_prefix_caching": caching, "max_num_batched_tokens": 96}
    engine, legs = Local(saved[0], device=device, **settings), []
    fix_pace(engine.scheduler, 40, haul_tokens=96, short=20, leg_layers=lambda: layers)
    engine.after_launch = lambda plan: plan.leg and legs.append((len(plan.leg.rows), plan.verify))
    prompts = [prompt(length, length) for length in (5, 310, 330, 150, 17)]
    answers = engine.updates(*(engine.request(each, 90 if len(each) == 5 else 8, HOT) for each in prompts))
    for given, updates in zip(prompts, answers, strict=True):
        answer = tokens_of(updates)
        with torch.no_grad():
            expected = saved[1](torch.tensor([given + answer[:-1]])).logits[0, len(given) - 1 :].log_softmax(-1)
        found = [score.logprob for update in updates for score in update.scores]
        assert found == pytest.approx(expected[range(len(answer)), answer].tolist(), abs=1e-4)
    assert len(legs) > 10 and max(rows for rows, _ in legs) > 1 and max(verify for _, verify in legs) == drafts


def after_a_prompt(driver, length, cuts, between=False):
    """Return the results of a prompt's last token and of a stream's, and the counts of their routing.

    The prompt is read in legs that end at `cuts`. The stream takes five steps, `between` the legs or after them.
    """
    runner, layers = driver.runner, driver.runner.limits.layers
    for tensor in runner.stage.slot_state() + runner.stage.paged_state():
        tensor.zero_()
    runner.report()
    driver.admit(0, prompt(length + 1), HOT)
    driver.admit(1, prompt(9, seed=1), HOT)
    driver.step({1: 9})
    rows = [Row(0, length, driver.free[: length // runner.limits.page_size + 2], sample=False)]
    legs = [Leg(length, a, b, b == layers, rows * (a == 0)) for a, b in pairwise([0, *cuts, layers])]
    plans = [StepPlan(0, [Row(1, 1)] * between, leg=leg) for leg in legs] if cuts else [StepPlan(0, rows)]
    plans += [StepPlan(0, [Row(1, 1)])] * (5 - len(plans) * between)
    plans += [StepPlan(0, [Row(0, 1)], draft=runner.limits.drafts)]
    *_, stream, last = [runner.launch(plan) for plan in plans]
    return last.result().rows[0], stream.result().rows[0], runner.report().expert_tokens


@pytest.mark.parametrize("device", DEVICES)
def test_legs_leave_what_one_step_leaves(saved, device):
    driver = Driver(saved[0], device=device, speculative_tokens=4)
    whole, stream, routing = after_a_prompt(driver, 300, [])
    in_legs, *others = found = after_a_prompt(driver, 300, [1, 2, 3])
    assert (in_legs.tokens, in_legs.drafts, others) == (whole.tokens, whole.drafts, [stream, routing])
    assert in_legs.scores[0].logprob == pytest.approx(whole.scores[0].logprob, abs=1e-5)
    assert after_a_prompt(driver, 300, [1, 2, 3], between=True) == found


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("length", [300, 4096])
def test_at_the_real_width_legs_leave_what_one_step_leaves(length):
    """Only at this width, in 16 bits and with thousands of tokens does an H100 run all its own kernels."""
    changes = {"num_hidden_layers": 8, "ngram_vocab_size_base": 5000, "vocab_size": 32768, "eos_token_id": 7}
    limits = {"max_model_len": 8192, "max_num_batched_tokens": 4096}
    driver = Driver("synthetic:nvfp4", hf_overrides=changes, device="cuda", dtype="bfloat16", **limits)
    whole, *_ = after_a_prompt(driver, length, [])
    in_legs, *_ = found = after_a_prompt(driver, length, [1, 3, 4, 7])
    assert after_a_prompt(driver, length, [1, 3, 4, 7], between=True) == found
    assert in_legs.tokens == whole.tokens
    assert in_legs.scores[0].logprob == pytest.approx(whole.scores[0].logprob, abs=0.05)
