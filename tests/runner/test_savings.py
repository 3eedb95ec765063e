"""The options that trade bits for speed or memory: 8-bit dense weights, 8-bit keys, and a draft vocabulary."""

import copy

import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.twins.dense import UNWANTED
from flashover.plan.planner import footprint_of
from flashover.plan.types import RankDevice
from flashover.spec.settings import Settings
from tests.driver import Driver, dense_matrices
from tests.local import Local, prompt, tokens_of
from tests.mtp import greedy_drafts
from tests.runner.test_speculation import DEVICES, HOT, drafts_after

pytestmark = pytest.mark.parametrize("device", DEVICES)
STEPS = [{0: 70}, {0: 5}, {0: 1}, {0: 1}]


def rounded(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


@torch.no_grad()
def test_8_bit_weights_give_the_logits_of_transformers_with_rounded_weights(saved, device):
    folder, model, tokens = saved[0], copy.deepcopy(saved[1]), prompt(77)
    whole = model(torch.tensor([tokens])).logits[0]
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and not name.endswith(("embed_tokens.weight", "ngram_embedding.weight")):
            weight.copy_(rounded(weight))
    (found,) = Driver(folder, device=device, dense_dtype="int8").logits([tokens], STEPS)
    assert (found - model(torch.tensor([tokens])).logits[0]).abs().max() < 1e-4
    assert (found - whole).abs().max() > 1e-2


def test_8_bit_keys_are_the_whole_ones_rounded(saved, device):
    drivers = [Driver(saved[0], device=device, kv_cache_dtype=kind) for kind in ("auto", "int8")]
    whole, found = (driver.logits([prompt(77)], STEPS)[0] for driver in drivers)
    assert 1e-4 < ((found - whole).norm(dim=1) / whole.norm(dim=1)).median() < 0.01
    exact, stored = (driver.runner.stage.layers[3].mixer.state for driver in drivers)
    first, second = (slice(64 * driver.pages[0][0], 64 * driver.pages[0][0] + 64) for driver in drivers)
    for ours, theirs in (stored.keys[second], exact.keys[first]), (stored.values[second], exact.values[first]):
        assert ((ours.float() - theirs).abs() <= 0.501 * theirs.abs().amax(-1, keepdim=True) / 127).all()


@pytest.mark.slow
def test_a_prefix_hit_copies_the_scales_of_8_bit_keys(saved, device):
    """Both engines stop at the boundary, so they round the same keys."""
    engines = [Local(saved[0], device=device, kv_cache_dtype="int8") for _ in range(2)]
    shared, boundary = prompt(100), {"boundaries": [100]}
    engines[0].generate([shared + prompt(9, 1)], 4, **boundary)
    hit, cold = (each.updates(each.request(shared + prompt(9, 2), 12, HOT, **boundary))[0] for each in engines)
    assert (hit[0].cached, cold[0].cached) == (100, 0)
    assert tokens_of(hit) == tokens_of(cold)
    scores = [[score.logprob for update in updates for score in update.scores] for updates in (hit, cold)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


@pytest.mark.slow
def test_a_draft_vocabulary_keeps_common_special_and_seen_tokens_and_changes_no_answer(saved, plain, device):
    short = Local(saved[0], device=device, speculative_tokens=1, draft_vocabulary=5)
    drawn, logits = drafts_after(short, prompt(30))
    (expected,) = greedy_drafts(*saved[1:], [*prompt(30), drawn[0]], 1)[1]
    kept = sorted({*range(5), 7, *prompt(30), drawn[0]})  # 7 ends an answer
    assert (logits != UNWANTED).nonzero().flatten().tolist() == kept
    assert (logits - expected)[kept].abs().max() < 1e-5
    prompts = [prompt(20, 1), prompt(3, 2)]
    assert short.generate(prompts, 24, HOT) == plain.generate(prompts, 24, HOT)


def test_the_plan_counts_the_bytes_that_are_allocated(saved, device):
    settings = {"dense_dtype": "int8", "kv_cache_dtype": "int8", "speculative_tokens": 2}
    runner = Driver(saved[0], device=device, **settings).runner
    rank_device, stage = RankDevice(False, 0, 0, 0), runner.stage
    share = footprint_of(open_checkpoint(str(saved[0])).census, rank_device, Settings(**settings), 1, range(4))
    assert sum(matrix.nbytes for matrix in dense_matrices(stage)) == share.dense_bytes
    assert sum(tensor.nbytes for tensor in stage.paged_state()) == (runner.limits.pages + 1) * share.page
