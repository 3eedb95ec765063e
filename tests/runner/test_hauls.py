"""Prompts that pass through the real model a few layers at a time, with other steps in between."""

import random

import pytest
import torch

from flashover.wire.steps import Leg, Row, Sampling, StepPlan
from tests.driver import Driver
from tests.local import Local, tokens_of
from tests.paces import fix_pace

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HOT = Sampling(temperature=3, seed=5, logprobs=0)


def text(length, seed=0):
    return random.Random(seed).choices(range(200), k=length)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafts, caching, layers", [(0, False, 1), (4, True, 1), (4, True, 3)])
def test_hauled_prompts_and_the_streams_beside_them_agree_with_transformers(saved, device, drafts, caching, layers):
    settings = {"speculative_tokens": drafts, "enable_prefix_caching": caching, "max_num_batched_tokens": 96}
    engine, legs = Local(saved[0], device=device, **settings), []
    fix_pace(engine.scheduler, 40, haul_tokens=96, short=20, leg_layers=lambda: layers)
    engine.after_launch = lambda plan: plan.leg and legs.append((len(plan.leg.rows), plan.verify))
    prompts = [text(length, length) for length in (5, 310, 330, 150, 17)]
    answers = engine.updates(*(engine.request(each, 90 if len(each) == 5 else 8, HOT) for each in prompts))
    for prompt, updates in zip(prompts, answers, strict=True):
        answer = tokens_of(updates)
        with torch.no_grad():
            expected = saved[1](torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        found = [score.logprob for update in updates for score in update.scores]
        assert found == pytest.approx(expected[range(len(answer)), answer].tolist(), abs=1e-4)
    assert len(legs) > 10 and max(rows for rows, _ in legs) > 1 and max(verify for _, verify in legs) == drafts


def after_a_prompt(driver, cuts):
    """Return the result of a prompt's last token, with its drafts, and the counts of its routing."""
    runner, layers = driver.runner, driver.runner.limits.layers
    runner.report()
    driver.admit(0, text(301), HOT)
    admissions, rows = driver.admissions, [Row(0, 300, driver.free[:5], sample=False)]
    driver.admissions = []
    plans = [StepPlan(0, rows, admissions)]
    if cuts:
        legs = [Leg(300, a, b, b == layers, rows * (a == 0)) for a, b in zip([0, *cuts], [*cuts, layers], strict=True)]
        plans = [StepPlan(0, [], admissions * (leg.first == 0), leg=leg) for leg in legs]
    for plan in plans:
        runner.launch(plan)
    result = runner.launch(StepPlan(0, [Row(0, 1)], draft=runner.limits.drafts)).result().rows[0]
    return result, runner.report().expert_tokens


@pytest.mark.parametrize("device", DEVICES)
def test_legs_leave_what_one_step_leaves(saved, device):
    driver = Driver(saved[0], device=device, speculative_tokens=4)
    whole, routing = after_a_prompt(driver, [])
    for tensor in driver.runner.stage.slot_state() + driver.runner.stage.paged_state():
        tensor.zero_()
    in_legs, own = after_a_prompt(driver, [1, 2, 3])
    assert (in_legs.tokens, in_legs.drafts, own) == (whole.tokens, whole.drafts, routing)
    assert in_legs.scores[0].logprob == pytest.approx(whole.scores[0].logprob, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.slow
def test_at_the_real_width_legs_leave_what_one_step_leaves():
    changes = {"num_hidden_layers": 8, "ngram_vocab_size_base": 5000, "vocab_size": 32768, "eos_token_id": 7}
    driver = Driver("synthetic:nvfp4", hf_overrides=changes, device="cuda", dtype="bfloat16", max_model_len=512)
    (whole, _), (in_legs, _) = after_a_prompt(driver, []), after_a_prompt(driver, [1, 3, 4, 7])
    assert in_legs.tokens == whole.tokens
    assert in_legs.scores[0].logprob == pytest.approx(whole.scores[0].logprob, abs=0.05)
