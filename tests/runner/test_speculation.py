"""Drafts, snapshots and masks on the real model, against the path that has none of them."""

import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace

from flashover.runner.decode import DecodeLane
from flashover.scheduler.pace import Pace
from flashover.wire.steps import Row, Sampling
from tests.local import Local, prompt, tokens_of
from tests.mtp import greedy_drafts
from tests.paces import fix_pace

# Random weights draft nothing right. At this heat the noise that drafts share with the draws decides most of them.
HOT = Sampling(temperature=3, top_k=150, top_p=0.98, frequency_penalty=0.7, repetition_penalty=1.2, seed=5, logprobs=2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, saved):
    return Local(saved[0], device=request.param, max_num_seqs=12)


def drafts_after(engine, tokens):
    """Return the first token and the drafts that follow it, and the logits of the last draft."""
    found = []

    def note(plan):
        if plan.draft and not found:
            history = engine.runner.lanes.slots.history[plan.rows[0].slot]
            found.extend(
                (history[len(tokens) : len(tokens) + 5].tolist(), engine.runner.lanes.decode._logits[0].cpu().clone())
            )

    engine.after_launch = note
    engine.generate([tokens], 9)
    engine.after_launch = lambda plan: None
    return found


@pytest.mark.parametrize("length", [1, 2, 3, 28, 61, 62, 63, 64])
@pytest.mark.slow
def test_drafts_are_those_of_the_definition(saved, engine, length):
    (first, *drafts), logits = drafts_after(engine, prompt(length, length))
    expected, expected_logits = greedy_drafts(*saved[1:], [*prompt(length, length), first], 4)
    assert drafts == expected
    assert (logits - expected_logits[-1]).abs().max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("length", [66, 68, 128, 129])
def test_drafts_after_a_snapshot_are_those_of_the_definition(saved, engine, length):
    """The entry of the snapshot's last token must be made again, and the first sequence's must stay as it was."""
    shared = prompt(length, 1000 + length)
    engine.generate([[*shared, 1, 9]], 8, boundaries=[length])
    for ending in [2], [1, 9, 3]:
        before = engine.scheduler.load.cached_tokens
        (first, *_), logits = drafts_after(engine, shared + ending)
        assert engine.scheduler.load.cached_tokens - before == length
        assert (logits - greedy_drafts(*saved[1:], [*shared, *ending, first], 4)[1][-1]).abs().max() < 1e-4


@pytest.mark.slow
def test_drafts_after_rejections_are_those_of_the_definition(saved, engine):
    runner, checked = engine.runner, []

    def check(plan):
        slot = plan.rows[0].slot
        length = int(runner.lanes.slots.lengths[slot])
        *known, a, b, c, _ = runner.lanes.slots.history[slot, : length + 5].tolist()
        if length < 75:  # later drafts lie past the sequence's pages
            expected = greedy_drafts(*saved[1:], known, 4, forced=[a, b, c])[1][-1]
            checked.append((length, float((runner.lanes.decode._logits[0].cpu() - expected).abs().max())))

    engine.after_launch = check
    engine.generate([prompt(50, 7)], 40, HOT)
    engine.after_launch = lambda plan: None
    assert len({later[0] - sooner[0] for sooner, later in pairwise(checked)}) >= 3
    assert max(error for _, error in checked) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("right", [0, 1, 2, 3, 4])
def test_a_rejected_draft_leaves_no_trace(plain, engine, right):
    """Rounds of each length end at every place in a block, and cross the first page's end."""
    prompts = [prompt(52 + shift, shift) for shift in range(4)]
    requests = [plain.request(each, 30, Sampling(logprobs=0)) for each in prompts]
    expected, slots = plain.updates(*requests), engine.runner.lanes.slots
    whole = {tuple(each[:50]): each + tokens_of(own) + [0] * 20 for each, own in zip(prompts, expected, strict=True)}

    def plant(plan):
        for row in plan.rows:
            truth, start = whole[tuple(slots.history[row.slot, :50].tolist())], int(slots.lengths[row.slot]) + 1
            drafts = [(token + (place == right)) % 200 for place, token in enumerate(truth[start : start + 4])]
            slots.history[row.slot, start : start + 4] = torch.tensor(drafts)

    engine.after_launch = plant
    found = engine.updates(*requests)
    engine.after_launch = lambda plan: None
    for own, theirs in zip(found, expected, strict=True):
        assert tokens_of(own) == tokens_of(theirs)
        assert {len(update.tokens) for update in own[1:-1]} == {right + 1}
        scores = [[score.logprob for update in each for score in update.scores] for each in (own, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_rejected_draft_that_is_not_finite_leaves_no_trace(saved, plain, device):
    """The draft closes a block past the indexer's budget, and the second round runs over all that it stored."""
    engine = Local(saved[0], device=device)
    tokens, broken, slots = prompt(21, 3), 198, engine.runner.lanes.slots
    (expected,) = plain.generate([tokens], 9)
    assert broken not in tokens + expected
    engine.runner.stage.embedding.rows[broken] = 0xFF  # NaN in every type

    def plant(plan):
        slot = plan.rows[0].slot
        start = int(slots.lengths[slot]) + 1
        slots.history[slot, start : start + 4] = torch.tensor([(tokens + expected)[start], broken, 1, broken])

    engine.after_launch = plant
    (updates,) = engine.updates(engine.request(tokens, 5))
    assert [update.tokens for update in updates] == [expected[:1], expected[1:3], expected[3:5]]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5])  # five are padded to six
def test_sampled_answers_are_the_same_token_for_token(plain, engine, rows):
    prompts, before = [prompt(20 + 11 * index, index) for index in range(rows)], engine.scheduler.load
    sampling = replace(HOT, logit_bias={3: 6.0, 4: -100.0})
    answers = engine.generate(prompts, 60, sampling)
    assert answers == plain.generate(prompts, 60, sampling)
    assert 3 in answers[0]
    load = engine.scheduler.load
    assert 0.1 < (load.accepted - before.accepted) / (load.drafted - before.drafted) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("biased", [False, True], ids=["ours", "one that accepts any likely draft"])
def test_verified_tokens_follow_the_models_distribution(saved, monkeypatch, biased):
    folder, model, _ = saved
    engine, draws, few = Local(folder, max_num_seqs=12), 360, dict.fromkeys(range(4), 30.0)
    if biased:
        accept = DecodeLane._accept

        def lenient(lane, batch, logits, tokens):
            width = len(tokens) // len(batch.rows)
            drafts = lane._slots.drafts(batch.slots[::width], 1).long()
            logits[::width].scatter_add_(1, drafts, torch.full((len(drafts), 1), 3.0))
            return accept(lane, batch, logits, tokens)

        monkeypatch.setattr(DecodeLane, "_accept", lenient)
    requests = [engine.request([5, 6], 2, Sampling(temperature=1, seed=seed, logit_bias=few)) for seed in range(draws)]
    counts = Counter(tuple(tokens_of(own)) for own in engine.updates(*requests))
    with torch.no_grad():
        chances = model(torch.tensor([[5, 6, token] for token in range(4)])).logits[:, 1:, :4].softmax(-1)
    expected = draws * chances[0, 0, :, None] * chances[:, 1]
    found = torch.tensor([[counts[first, second] for second in range(4)] for first in range(4)])
    assert engine.scheduler.load.rounds == draws
    assert (((found - expected) ** 2 / expected).sum() > 37.7) == biased  # chi-squared's 0.999 point, 15 degrees


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mtp", [True, False], ids=["with the MTP layer", "lookups alone"])
def test_answers_and_scores_are_the_same_at_every_depth_that_the_scheduler_chooses(saved, plain, device, mtp, tmp_path):
    """One token is so likely that it comes in long runs, which are looked up, and which end in the middle of rounds."""
    saved[1].save_pretrained(tmp_path)
    engine, plans, lengths = Local(saved[0] if mtp else tmp_path, device=device, steady=False), [], set()
    engine.after_launch = plans.append
    for count in (1, 2) if mtp else (2,):
        sampling = Sampling(temperature=1, logit_bias={3: 10.0}, seed=count, logprobs=0)
        requests = [
            plain.request(prompt(30 + 9 * index, index), 200 if mtp else 90, sampling) for index in range(count)
        ]
        for found, expected in zip(engine.updates(*requests), plain.updates(*requests), strict=True):
            assert tokens_of(found) == tokens_of(expected)
            scores = [[score.logprob for update in each for score in update.scores] for each in (found, expected)]
            assert scores[0] == pytest.approx(scores[1], abs=1e-4)
            lengths |= {len(update.tokens) for update in found[:-1]}
    assert 13 in lengths and lengths & set(range(6, 13))
    assert {(len(plan.rows), plan.verify) for plan in plans} >= ({(1, 4), (1, 12), (2, 12)} if mtp else {(2, 12)})


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mtp", [True, False], ids=["with the MTP layer", "lookups alone"])
def test_drafts_are_verified_beside_a_prompt(saved, plain, device, mtp, tmp_path):
    """The last prompt is scored, and draws its first token beside a round. Five streams are padded to six."""
    saved[1].save_pretrained(tmp_path)
    limits = {"max_num_seqs": 7, "max_num_batched_tokens": 48, "enable_prefix_caching": False}
    engine = Local(saved[0] if mtp else tmp_path, mtp, device=device, **limits)
    fix_pace(engine.scheduler, 48)
    sampling, plans = HOT if mtp else Sampling(logit_bias={3: 30.0}, logprobs=0), []
    starts = [prompt(3 + index, index) for index in range(5)] if mtp else [[3] * 12]
    requests = [plain.request(each, 30 if mtp else 80, sampling) for each in starts]
    requests.append(plain.request(prompt(200 if mtp else 300, 9), 3, HOT, score_prompt=True))
    engine.after_launch = plans.append
    for found, expected in zip(engine.updates(*requests), plain.updates(*requests), strict=True):
        assert tokens_of(found) == tokens_of(expected)
        scores = [[x.logprob for own in each for x in own.prompt_scores + own.scores] for each in (found, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    beside = [plan for plan in plans if plan.round and plan.reading]
    assert (len(starts), 4 if mtp else 12) in {(len(plan.round), plan.verify) for plan in beside}
    assert beside[-1].rows[-1].sample and engine.scheduler.load.accepted > 20


def test_drafts_that_are_looked_up_go_on_repeating_at_their_distance(engine):
    slots = engine.runner.lanes.slots
    for slot in 0, 1:
        slots.admit(slot, range(100 * slot, 100 * slot + 20))
        slots.lengths[slot] = 19
    drafts = engine.runner.lanes.decode.draft([Row(1, 1, distance=3), Row(0, 1, distance=19)], 7)
    assert drafts.tolist() == [[117, 118, 119, 117, 118, 119, 117], [1, 2, 3, 4, 5, 6, 7]]


class Alternating:
    """Allows even tokens and odd ones by turns."""

    error = ""

    def __init__(self, clock=lambda: 0, lag=0):
        self.count, self._clock, self._lag = 0, clock, lag
        self.advance([], [])
        self._due = 0

    @property
    def masks(self):
        return self._masks if self._clock() >= self._due else None

    def advance(self, tokens, drafts):
        self.count += len(tokens)
        self._masks = [bytes([0x55 << (self.count + place) % 2]) * 28 for place in range(len(drafts) + 1)]
        self._due = self._clock() + self._lag * (self.count % 3 != 1)

    def close(self):
        pass


def beside_a_free_sequence(engine, matcher, tokens):
    engine.matchers[b"grammar"] = matcher
    return engine.updates(
        engine.request(prompt(9), tokens, HOT, grammar=b"grammar"), engine.request(prompt(9), 40, HOT)
    )


@pytest.mark.slow
def test_masks_hold_at_every_position_of_a_round_and_only_for_their_sequence(plain, engine):
    answers = [list(map(tokens_of, beside_a_free_sequence(each, Alternating(), 40))) for each in (engine, plain)]
    assert answers[0] == answers[1]
    assert [token % 2 for token in answers[0][0]] == [0, 1] * 20
    assert answers[0][1:] == engine.generate([prompt(9)], 40, HOT)


@pytest.mark.slow
def test_late_masks_change_neither_a_token_nor_its_score(plain, engine, monkeypatch):
    monkeypatch.setattr(Pace, "patience", 0)
    for each in engine, plain:
        expected, plans = beside_a_free_sequence(each, Alternating(), 13), []
        monkeypatch.setattr(each, "after_launch", plans.append)

        def steps(each=each, plans=plans):
            """Without another sequence no step would pass, and so then nothing is late."""
            return len(plans) if each.scheduler.load.running > 1 else math.inf

        found = beside_a_free_sequence(each, Alternating(steps, lag=3), 13)
        assert sum(plan.rows[0].count == 0 for plan in plans) >= 2
        assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
        scores = [[score.logprob for update in own[0] for score in update.scores] for own in (found, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.slow
def test_a_sequence_may_speculate_to_the_very_end_of_the_context(saved, plain):
    engine = Local(saved[0], max_model_len=64, max_num_seqs=2, speculative_tokens=7)
    hotter = Sampling(temperature=50)
    prompts = [prompt(30), prompt(33, 1)]
    assert engine.generate(prompts, 31, hotter) == plain.generate(prompts, 31, hotter)
    assert engine.scheduler.load.accepted > 40


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_snapshots_from_either_memory_give_the_cold_answer(saved, plain, device):
    engine = Local(saved[0], device=device)
    limits = engine.runner.limits
    assert engine.runner.snapshots.size > 0 < limits.snapshots < 6 < limits.host_snapshots
    prompts = [prompt(65 + 21 * index, index) for index in range(6)]
    engine.generate(prompts, 1)
    longer = [each + prompt(5, 99) for each in prompts]
    updates = engine.updates(*(engine.request(each, 12, HOT) for each in longer))
    assert [own[0].cached for own in updates] == [len(each) - 1 for each in prompts]
    assert list(map(tokens_of, updates)) == plain.generate(longer, 12, HOT)


@pytest.mark.slow
def test_nan_in_a_round_fails_that_request_alone_and_is_not_reused(plain, engine):
    prompts, memory = [prompt(70, 41), prompt(75, 42)], engine.runner.stage.layers[0].mixer.state.memory
    engine.after_launch = lambda plan: (
        plan.verify and len(plan.rows) == 2 and memory[plan.rows[0].slot].fill_(torch.nan).any()
    )
    first, second = engine.updates(*(engine.request(each, 40, HOT) for each in prompts))
    engine.after_launch = lambda plan: None
    expected = plain.generate(prompts, 40, HOT)
    assert (first[-1].finish, tokens_of(second)) == ("failed", expected[1])
    assert tokens_of(first) == expected[0][: len(tokens_of(first))]
    (again,) = engine.updates(engine.request(prompts[0], 40, HOT))
    assert (again[0].cached, tokens_of(again)) == (0, expected[0])
