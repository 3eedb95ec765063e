"""The masks that need no grammar, and the count of the prompt tokens that have been read."""

import pytest

from flashover.scheduler.steering import Steered
from flashover.wire.requests import Budget, Steering
from tests.scheduler.fake_runner import VOCABULARY, alone
from tests.scheduler.rig import Rig, request

ALL = set(range(VOCABULARY))


def allowed(steering, generated, drafts):
    steered = Steered(request(0, 1, 99, stop_tokens=frozenset({9})), steering, VOCABULARY, None)
    masks = steered.start(generated, drafts).masks
    return [{token for token in ALL if int.from_bytes(mask, "little") >> token & 1} for mask in masks]


def test_each_draft_has_the_mask_of_its_own_place():
    assert allowed(Steering(least=3), [1], [2, 3, 4]) == [ALL - {9}, ALL - {9}, ALL, ALL]
    words = Steering(banned=[[5], [1, 1, 2], [1, 3]])
    assert allowed(words, [1], [1, 1, 2, 4]) == [ALL - {5, 3}, ALL - {5, 3, 2}, ALL - {5, 3, 2}]
    assert allowed(Steering(budget=Budget(2, [7, 8])), [1], [1, 7, 8, 1]) == [ALL, {7}, {8}, ALL, ALL]


def test_a_budget_ends_with_the_thinking_and_needs_the_thinking_to_open():
    assert allowed(Steering(budget=Budget(2, [7, 8])), [1], [8, 1]) == [ALL] * 3
    assert [allowed(Steering(budget=Budget(1, [7, 8], opener=6)), [first], []) for first in (6, 1)] == [[{7}], [ALL]]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("free", range(12, 16))
def test_a_budget_costs_no_masks_until_it_is_near_and_then_misses_no_step(free, stages):
    own = request(0, 5, 24, steering=Steering(budget=Budget(free, [55])))
    rig = Rig(drafts=2, stages=stages).add(own).drain()
    first = [plan.masked for plan in rig.plans].index(True)
    before = sum(len(update.tokens) for update in rig.updates[0][:first])
    assert free - 6 <= before <= free and all(plan.masked for plan in rig.plans[first:])
    assert rig.answer(own) == alone(own)  # the fake runner heeds no mask


def test_a_prompt_counts_as_read_step_by_step_and_only_once():
    rig, counts = Rig(cost=lambda plan: 2.0).add(request(0, 20, 2)), []
    while rig.results:
        rig.step()
        counts.append((load := rig.scheduler.load).read_tokens)
        assert load.reading == (load.read_tokens < 20)
    assert (counts, load.read_seconds) == ([8, 16, 20, 20], 6.0)
    crowded = Rig(pages=8).add(*(request(id, 6, 20) for id in range(4))).drain().scheduler.load
    assert crowded.evictions and crowded.read_tokens == 24
