"""The depths that the scheduler chooses, at the costs of the real model's plan on an H100."""

import random
from collections import Counter

import pytest

from flashover.checkpoint.opening import open_checkpoint
from flashover.plan import planner
from flashover.plan.description import expected_devices
from flashover.plan.speed import TOKENS_A_ROUND
from flashover.scheduler.lookup import Lookup
from flashover.spec.cards import read_cards
from flashover.spec.settings import Settings
from flashover.wire.requests import Request
from flashover.wire.steps import RowResult, StepResult
from tests.scheduler.fake_runner import ECHO, alone
from tests.scheduler.rig import Rig


def costs_on(card, **settings):
    machines = expected_devices(read_cards(card), 128 << 30)
    return planner.plan(open_checkpoint("synthetic:nvfp4").census, machines, Settings(**settings)).costs


@pytest.fixture(scope="module")
def costs():
    return costs_on("h100")


def noise(length, seed=0):
    return random.Random(seed).choices(range(100_000), k=length)


class Reciter:
    """Writes given answers. `chance` gives that of a right draft from the MTP layer, by the place in the answer."""

    jobs = ()

    def __init__(self, answers, chance):
        self._answers, self._chance, self._rng, self._slots = iter(answers), chance, random.Random(0), {}

    def execute(self, plan):
        for each in plan.admissions:
            self._slots[each.slot] = [list(each.tokens), list(next(self._answers)) + [0] * 64, 0, []]
        return StepResult(plan.step, [self._run(plan, row) if row.sample else RowResult() for row in plan.rows])

    def _run(self, plan, row):
        known, answer, place, drafts = slot = self._slots[row.slot]
        stand = next((i for i in range(plan.verify) if drafts[i] != answer[place + i]), plan.verify)
        known += (tokens := answer[place : place + stand + 1])
        place += len(tokens)
        if row.distance:
            drafts = (known[-row.distance :] * plan.draft)[: plan.draft]
        else:
            drafts = [x if self._rng.random() < self._chance(place) else -1 for x in answer[place : place + plan.draft]]
        slot[2:] = place, drafts
        return RowResult(tokens, drafts=drafts)


def recite(costs, prompts, answers, chance, eager=False, drafts=4):
    """An eager rig has every result in before it plans again."""

    def cost(plan):
        passes = 0 if all(row.distance for row in plan.rows) else plan.draft
        return costs.seconds(len(plan.rows), plan.verify, passes)

    rig = Rig(32, 4000, 64, 1 << 17, 1 << 17, cost, drafts=drafts, only_lookups=not drafts, costs=costs)
    rig.runner, rig.scheduler.audit = Reciter(answers, chance), lambda: None
    requests = [Request(id, prompt, len(own)) for id, (prompt, own) in enumerate(zip(prompts, answers, strict=True))]
    if eager:
        rig.feed = lambda: [
            (rig.plans.append(plan), rig.results.append(rig.runner.execute(plan)))
            for plan in filter(None, [rig.scheduler.order()])
        ]
    rig.add(*requests).drain()
    assert [rig.answer(each)[0] for each in requests] == answers
    return rig


def gain(rig, costs):
    """Over plain decoding."""
    tokens = sum(len(update.tokens) for updates in rig.updates.values() for update in updates)
    return tokens / len(rig.updates) * costs.seconds(len(rig.updates), 0, 0) / rig.now


def test_the_costs_are_near_the_times_that_an_h100_took(costs):
    """Only their ratios decide anything."""
    for sequences, rate in (8, 815), (32, 1546):
        steps = costs.seconds(sequences, 0, 0) / costs.seconds(1, 0, 0)
        assert sequences / steps == pytest.approx(rate / 211, rel=0.1)


@pytest.mark.parametrize("length, least", [(256, 0.97), (2000, 0.98)])
def test_text_that_accepts_nothing_costs_next_to_nothing(costs, length, least):
    assert gain(recite(costs, [noise(99)], [noise(length, 1)], lambda place: 0), costs) > least


@pytest.mark.parametrize("sequences", [1, 4, 8])
@pytest.mark.parametrize("chance", [0.3, 0.65, 0.9])
def test_it_comes_near_the_best_depth_that_could_have_been_fixed(costs, sequences, chance):
    answers = [noise(600, 1 + seed) for seed in range(sequences)]
    rig = recite(costs, [noise(99)] * sequences, answers, lambda place: chance)
    rates = (sum(chance**k for k in range(depth + 1)) / costs.seconds(sequences, depth, depth) for depth in range(5))
    assert gain(rig, costs) > 0.92 * max(rates) * costs.seconds(sequences, 0, 0)


def test_drafting_stops_and_resumes_with_the_text(costs):
    rig = recite(costs, [noise(99)], [noise(1500, 1)], lambda place: 0 if 500 <= place < 1000 else 0.9)
    depths = [plan.verify for plan, update in zip(rig.plans, rig.updates[0], strict=False) for _ in update.tokens]
    assert set(depths[100:500]) == set(depths[1200:]) == {4}
    assert Counter(depths[600:1000])[0] > 380


def test_a_card_that_misses_experts_drafts_less(costs):
    small = costs_on("rtx3090", speculative_tokens=4, max_model_len=4096)
    chance = TOKENS_A_ROUND[1] - 1
    rigs = [recite(each, [noise(99)], [noise(1000, 1)], lambda place: chance) for each in (costs, small)]
    assert rigs[1].scheduler.load.drafted < rigs[0].scheduler.load.drafted / 2
    assert gain(rigs[1], small) > 0.97


def edited(file):
    return [token for first in range(0, len(file), 300) for token in file[first : first + 290] + noise(7, -first)]


def test_a_file_is_copied_thirteen_tokens_a_step_and_its_edits_waste_one_round_each(costs):
    file = noise(1500, 1)
    rig = recite(costs, [noise(60_000, 2) + file + noise(900, 3)], [edited(file)], lambda place: 0.65)
    rounds = [(plan.verify, len(update.tokens)) for plan, update in zip(rig.plans, rig.updates[0], strict=False)]
    assert sum(tokens for _, tokens in rounds if tokens == 13) > 1100
    assert sum(verify > 4 and tokens == 1 for verify, tokens in rounds) <= 5
    assert gain(rig, costs) > 4


def quoting(prompt, length, lengths):
    """Text in which a quarter of the tokens are in short quotations."""
    rng, text = random.Random(1), []
    while len(text) < length:
        first, count = rng.randrange(len(prompt) - 50), rng.choice(lengths)
        text += prompt[first : first + count] + noise(3 * count, first)
    return text[:length]


def test_a_card_that_misses_experts_gains_by_lookups_alone_and_loses_next_to_nothing():
    costs, plain = costs_on("rtx3090"), costs_on("rtx3090", speculative_tokens=0)
    file = noise(1500, 1)

    def gain_on(answer):
        return gain(recite(costs, [file], [answer], None, drafts=0), plain)

    assert gain_on(edited(file)) > 1.5
    assert gain_on(noise(300, 2)) > 0.98
    assert gain_on(quoting(file, 512, range(8, 20))) > 0.97


def test_one_who_copies_makes_no_deep_round_for_one_who_does_not(costs):
    file = noise(900, 1)
    rig = recite(costs, [file, noise(900, 2)], [file, noise(900, 3)], lambda place: 0.65)
    shared = [plan for plan in rig.plans if len(plan.rows) == 2]
    assert max(plan.verify for plan in shared) == 4
    assert {(first.distance, second.distance) for first, second in (plan.rows for plan in shared)} == {(0, 0), (900, 0)}


def test_the_steps_do_not_depend_on_when_results_arrive(costs):
    file = noise(900, 1)
    rigs = [recite(costs, [file], [edited(file)], lambda place: 0.5, eager) for eager in (False, True)]
    late, early = ([(plan.verify, plan.draft, plan.rows[0].distance) for plan in rig.plans] for rig in rigs)
    assert late[: len(early)] == early  # but for a step that was planned before the end was known
    assert {verify for verify, *_ in early} >= {0, 2, 12}


@pytest.mark.parametrize("shift", range(4))
def test_a_repeat_is_found_by_its_eleventh_token(shift):
    phrase = noise(11, 1)
    lookup = Lookup(noise(40 + shift, 2) + phrase + noise(30, 3))
    lookup.extend(phrase[:7])
    assert (lookup.distance, lookup.likely(15, 0)) == (0, 0)
    lookup.extend(phrase[7:])
    assert lookup.distance == 41


@pytest.mark.parametrize("moments", [0, 3, 99])
def test_a_prompt_is_indexed_in_spare_moments_and_what_is_found_does_not_depend_on_them(costs, moments):
    rig, prompt = Rig(1, 200, 64, 9999, 512, drafts=4, costs=costs), noise(8000)
    rig.runner = Reciter([prompt[:40]], lambda place: 0)
    rig.add(Request(0, prompt, 40))
    assert sum(rig.scheduler.index_some() for _ in range(moments)) == min(moments, 8)
    assert next(step for step, plan in enumerate(rig.drain().plans) if plan.rows[0].distance == 8000) == 24


def test_less_is_hoped_of_a_repeat_where_earlier_ones_were_short():
    prompt, hopes = noise(2000), []
    for length in 12, 200:
        lookup = Lookup(prompt)
        for first in range(0, 1800, 300):
            lookup.extend([*prompt[first : first + length], -1])
        lookup.extend(prompt[1900:1920])
        hopes.append(lookup.likely(15, 0))
    assert 0 < hopes[0] < hopes[1] < 15


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("seed, drafts", [(0, 4), (1, 4), (2, 0)])
def test_deep_rounds_change_no_answer_among_evictions_and_late_masks(costs, stages, seed, drafts):
    rng = random.Random(seed)
    limits = {"stages": stages, "drafts": drafts, "costs": costs, "snapshots": 2, "host_snapshots": 20}
    limits["only_lookups"] = not drafts
    rig = Rig(2, 70, 4, 256, 32, lag=lambda seen: 9.0 * (seen > 100 and seen % 7 == 0), **limits)
    prompts = [[ECHO, *rng.choices(range(40), k=rng.randrange(5, 30))] for _ in range(6)]
    requests = [
        Request(id, prompt, rng.randrange(120, 220), grammar=bytes([id]) if id % 3 == 0 else None)
        for id, prompt in enumerate(prompts)
    ]
    rig.add(*requests).drain()
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
    assert rig.scheduler.load.evictions and any(each.late for each in rig.masks)
    assert {plan.verify for plan in rig.plans} >= {0, drafts // 2, drafts, 12}
