import random

import pytest

from flashover.wire.copies import Spill
from flashover.wire.requests import Request
from tests.scheduler.fake_runner import VOCABULARY, alone
from tests.scheduler.rig import Rig

OPEN, THINK = [1, 2], [3]  # how an answer begins


def text(seed, length):
    return random.Random(seed).choices(range(4, VOCABULARY), k=length)


def chat(id, *messages, **more):
    starts = [sum(map(len, messages[:count])) for count in range(len(messages) + 1)]
    return Request(id, [token for each in messages for token in each] + OPEN + THINK, 6, boundaries=starts, **more)


def rig_with(**more):
    roomy = {"pages": 400, "max_model_len": 400, "step_tokens": 64, "snapshots": 2, "host_snapshots": 6, "drafts": 2}
    return Rig(**(roomy | more))


def one_by_one(rig, *requests):
    for request in requests:
        assert rig.add(request).drain().answer(request) == alone(request)
    return [rig.cached(request) for request in requests]


def test_the_same_prompt_again_and_then_with_its_answer_and_more():
    first = Request(0, text(0, 50), 6)
    longer = Request(2, first.prompt + alone(first)[0] + text(1, 9), 6)
    assert one_by_one(rig_with(), first, Request(1, first.prompt, 6), longer) == [0, 49, 55]


def test_each_turn_hits_although_the_thinking_is_dropped():
    history, turns = [text(0, 30)], []
    for turn in range(12):
        history.append(text(100 + turn, 7))
        turns.append(chat(turn, *history))
        history.append(OPEN + text(200 + turn, 5))
    assert one_by_one(rig_with(), *turns) == [0] + [len(turn.prompt) - 3 for turn in turns[:-1]]


def test_a_history_is_kept_when_only_its_last_message_changes():
    system, history = text(0, 10), text(1, 100)
    turns = (chat(id, system, history, text(10 + id, 9)) for id in range(2))
    assert one_by_one(rig_with(), *turns) == [0, 110]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_system_prompt_is_computed_once(together, stages):
    rig, requests = rig_with(stages=stages), [chat(id, text(0, 101), text(10 + id, 9)) for id in range(6)]
    rig.add(*requests).drain() if together else one_by_one(rig, *requests)
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
    assert [rig.cached(each) for each in requests] == [0] + [101] * 5
    assert rig.runner.computed < 101 + 6 * (9 + 3 + 7)


def test_a_shared_beginning_is_found_without_boundaries():
    requests = [Request(id, text(0, 42) + text(10 + id, 20), 3) for id in range(4)]
    rig = rig_with().add(*requests).drain()
    assert [rig.cached(each) for each in requests] == [0, 40, 40, 40]
    assert one_by_one(rig_with(), *requests) == [0, 0, 40, 40]


def test_salts_keep_tenants_apart():
    requests = [chat(id, text(0, 40), salt=salt) for id, salt in enumerate(["a", "b", "", "a"])]
    assert one_by_one(rig_with(), *requests) == [0, 0, 0, 40]
    rig = rig_with().add(*requests).drain()
    assert [rig.cached(each) for each in requests] == [0, 0, 0, 40]


@pytest.mark.parametrize("system", [0, 38, 40])
@pytest.mark.parametrize("together", [True, False])
def test_users_share_only_what_is_common_to_all(system, together):
    messages = [text(0, system)] * bool(system) + [text(1, 50)]
    requests = [chat(id, *messages, user=user, common=system) for id, user in enumerate(["a", "b", "", "a", ""])]
    rig = rig_with(slots=5)
    rig.add(*requests).drain() if together else one_by_one(rig, *requests)
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
    assert [rig.cached(each) for each in requests] == [0, system, system, system + 50, system + 50]


def test_users_do_not_share_a_message_that_ends_in_the_system_prompt_s_last_page():
    requests = [chat(id, text(0, 41), [7], user=user, common=41) for id, user in enumerate("aba")]
    assert one_by_one(rig_with(), *requests) == [0, 41, 42]


def test_old_snapshots_spill_to_the_host_and_the_least_recently_used_goes():
    rig, prompts = rig_with(snapshots=1, host_snapshots=2), [text(seed, 20) for seed in range(4)]
    order = 0, 1, 2, 0, 3, 0, 2, 1
    cached = one_by_one(rig, *(Request(id, prompts[which], 1) for id, which in enumerate(order)))
    assert cached == [0, 0, 0, 19, 0, 19, 19, 0]
    assert any(isinstance(copy, Spill) for plan in rig.plans for copy in plan.after)


def test_a_snapshot_is_copied_to_the_host_before_a_prompt_needs_its_place():
    rig, prompts = rig_with(snapshots=2, host_snapshots=8), [text(seed, 20) for seed in range(5)]
    cached = one_by_one(rig, *(Request(id, prompt, 1) for id, prompt in enumerate(2 * prompts)))
    assert cached == 5 * [0] + 5 * [19]
    assert any(isinstance(copy, Spill) for plan in rig.plans for copy in plan.beside)
    assert not any(isinstance(copy, Spill) for plan in rig.plans for copy in plan.before + plan.after)


def test_running_sequences_take_the_pages_of_snapshots():
    rig, small = rig_with(pages=12, max_model_len=48, host_snapshots=0), text(0, 20)
    assert one_by_one(rig, Request(0, small, 2), Request(1, text(1, 44), 4), Request(2, small, 2)) == [0, 0, 0]
    assert (rig.scheduler.load.evictions, rig.scheduler.load.pages_cached) == (0, 5)


def test_a_scored_prompt_is_computed_whole():
    first = Request(0, text(0, 30), 2)
    assert one_by_one(rig_with(), first, Request(1, first.prompt, 2, score_prompt=True)) == [0, 0]


@pytest.mark.parametrize("cancelled", [False, True])
def test_the_state_of_a_sequence_that_failed_is_never_reused(cancelled):
    rig, requests = rig_with(step_tokens=8), [chat(id, text(0, 40), text(10 + id, 30)) for id in range(3)]
    rig.add(*requests[:2])
    rig.runner.slots[0].broken = True
    while cancelled and not rig.scheduler.load.snapshots:
        rig.step()
    if cancelled:  # so that nobody hears of its failure
        rig.scheduler.remove(0)
    rig.drain()
    assert rig.answer(requests[0]) == ([], None if cancelled else "failed")
    assert rig.answer(requests[1]) == alone(requests[1])
    assert one_by_one(rig, requests[2]) == [40]
