"""The prefix tree on the card, the host and the disk. The fake runner's answers prove that every copy was right."""

import sys
from itertools import pairwise

import pytest

from flashover.scheduler.scheduler import Scheduler
from flashover.wire.copies import Fetch, ReadEntry, Store
from flashover.wire.requests import Request
from tests.scheduler.fake_runner import alone
from tests.scheduler.rig import Rig, request
from tests.scheduler.test_reuse import OPEN, THINK, chat, one_by_one, rig_with, text

DISK = {"snapshot_cells": 4, "disk_cells": 400}


def turns_of(first_id, system, count, message=9, thinking=True):
    """An agent's turns, each with the answer to the one before."""
    history = [system]
    for id in range(first_id, first_id + count):
        history.append(text(id, message))
        yield (turn := chat(id, *history))
        history.append(OPEN + THINK * thinking + alone(turn)[0])


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("drafts", [0, 4])
@pytest.mark.parametrize("stops", [False, True], ids=["at its limit", "at a stop token"])
def test_a_turn_that_sends_the_answer_back_reads_only_what_is_new(stops, drafts, stages):
    rig = rig_with(stages=stages, drafts=drafts)
    for id in range(0, 40, 2):
        first = Request(id, text(id, 30 + id // 2), 12)
        if stops:
            first = Request(id, first.prompt, 20, stop_tokens=frozenset(alone(first)[0][-1:]))
        sent = first.prompt + alone(first)[0]
        cached = one_by_one(rig, first, Request(id + 1, sent + text(99, 7), 1))[1]
        assert cached in (len(sent) - 1, len(sent)) or len(alone(first)[0]) == 1


def test_an_answer_is_cached_only_for_its_own_user_and_salt():
    first = chat(0, text(0, 40), text(1, 9), user="a", common=40)
    history = text(0, 40), text(1, 9), OPEN + THINK + alone(first)[0], text(2, 9)
    others = [{"user": "b"}, {}, {"user": "a", "salt": "x"}, {"user": "a"}]
    later = [chat(id, *history, common=40, **more) for id, more in enumerate(others, 1)]
    assert one_by_one(rig_with(host_snapshots=30), first, *later)[1:] == [40, 40, 0, len(first.prompt) + 6]


@pytest.mark.parametrize("thinking", [True, False])
def test_one_agent_s_many_turns_flush_nobody_else(thinking):
    rig = rig_with(pages=4000, max_model_len=4000, snapshots=4, host_snapshots=32)
    users = [chat(id, text(id, 40), text(50 + id, 9)) for id in range(8)]
    one_by_one(rig, *users, *turns_of(100, text(99, 40), 36, message=70, thinking=thinking))
    again = [chat(200 + id, text(id, 40), text(50 + id, 9)) for id in range(8)]
    assert one_by_one(rig, *again) == [49] * 8


@pytest.mark.parametrize("host", [0, 8])
def test_a_system_prompt_outlasts_the_chat_on_it(host):
    rig, system = rig_with(pages=85, snapshots=4, host_snapshots=host), text(0, 80)
    requests = chat(0, system, text(1, 160)), Request(1, text(2, 240), 2), chat(2, system, text(3, 9))
    assert one_by_one(rig, *requests) == [0, 0, 80]


def test_a_history_that_gets_many_questions_stays_in_a_full_cache():
    rig, system, history = rig_with(snapshots=0, host_snapshots=6), text(0, 10), text(1, 100)
    one_by_one(rig, *(Request(100 + id, text(100 + id, 9), 1) for id in range(6)))
    assert one_by_one(rig, *(chat(id, system, history, text(10 + id, 9)) for id in range(6))) == [0] + [110] * 5


def test_answers_give_way_when_there_is_room_only_for_each_user_s_prompt():
    rig = rig_with(pages=2000, snapshots=10, host_snapshots=0)
    rounds = list(zip(*(turns_of(100 * user, text(0, 40), 4, thinking=False) for user in range(8)), strict=True))
    for turns in rounds:
        one_by_one(rig, *turns)
    assert [rig.cached(each) for each in rounds[-1]] == [len(each.prompt) - 3 for each in rounds[-2]]


@pytest.mark.parametrize("seconds, agents", [(0, 4), (700, 12)], ids=["recent", "stale"])
def test_answers_are_cached_though_other_prompts_have_filled_the_cache(seconds, agents):
    rig = rig_with(pages=2000, snapshots=32, host_snapshots=0)
    one_by_one(rig, *(Request(9000 + id, text(id, 9), 1) for id in range(40)))
    rig.now += seconds
    first, second = zip(*(turns_of(100 * agent, text(99, 40), 2) for agent in range(agents)), strict=True)
    cached = one_by_one(rig, *first, *second)[agents:]
    assert min(cached) >= len(first[0].prompt) + 5


def test_an_answer_never_takes_the_only_place_from_its_prompt():
    turns = list(turns_of(0, text(0, 20), 5, thinking=False))
    assert one_by_one(rig_with(snapshots=1, host_snapshots=0), *turns)[1:] == [len(x.prompt) - 3 for x in turns[:-1]]


@pytest.mark.parametrize("stages", [1, 2])
def test_agents_that_need_several_times_the_card_read_nothing_twice(stages):
    rig = rig_with(pages=80, max_model_len=200, host_snapshots=120, snapshot_cells=4, step_cells=8, stages=stages)
    agents = [list(turns_of(100 * agent, text(0, 40), 8)) for agent in range(8)]
    for turns in zip(*agents, strict=True):
        rig.add(*turns).drain()
    for turns in agents:
        assert [rig.answer(each) for each in turns] == [alone(each) for each in turns]
        assert all(rig.cached(later) >= len(sooner.prompt) + 5 for sooner, later in pairwise(turns))
    assert rig.scheduler.load.fetched_tokens > 8 * 80 * 4


def test_a_prefix_comes_back_a_little_with_each_step_of_the_streams():
    rig = rig_with(pages=120, host_snapshots=100, snapshot_cells=4, step_cells=8, drafts=0)
    long = Request(0, text(0, 300), 1)
    one_by_one(rig, long, Request(1, text(1, 390), 1), Request(2, text(2, 390), 1))
    rig.add(stream := Request(3, text(3, 3), 60)).step()
    first = len(rig.plans)
    rig.add(again := Request(4, long.prompt, 1)).drain()
    assert (rig.cached(again), rig.answer(again), rig.answer(stream)) == (299, alone(again), alone(stream))
    fetching = [plan for plan in rig.plans[first:] if any(isinstance(copy, Fetch) for copy in plan.beside)]
    assert len(fetching) >= 7 and all(plan.rows for plan in fetching)
    assert max(sum(len(copy.pages) for copy in plan.beside) for plan in fetching) <= 12
    assert not any(isinstance(copy, Fetch | Store) for plan in rig.plans[first:] for copy in plan.before)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("scored", [False, True])
def test_an_evicted_sequence_is_not_computed_again(scored, drafts, stages):
    requests = [request(10 * id, 5, 40, score_prompt=scored) for id in range(3)]
    rig = Rig(pages=14, max_model_len=48, host_snapshots=20, snapshot_cells=2, drafts=drafts, stages=stages)
    rig.add(*requests).drain()
    assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
    assert rig.scheduler.load.parked == rig.scheduler.load.evictions > 0 < rig.scheduler.load.fetched_tokens
    assert rig.runner.computed <= 3 * 45 - rig.scheduler.load.accepted


@pytest.mark.parametrize("host, left", [(300, True), (8, False)], ids=["with room on the host", "without"])
def test_an_idle_prefix_gives_its_pages_to_experts_and_is_not_lost(host, left):
    rig, long = rig_with(host_snapshots=host, snapshot_cells=4, lends_pages=True), Request(0, text(0, 300), 1)
    one_by_one(rig, long)
    rig.now += 60
    one_by_one(rig, Request(1, [7], 2))
    assert (rig.plans[-1].pages_held <= 1) == left
    assert one_by_one(rig, Request(2, long.prompt, 1)) == [299]


def test_a_conversation_above_pages_that_have_been_freed_moves_down_once():
    rig = rig_with(host_snapshots=300, snapshot_cells=4, lends_pages=True)
    turns = list(turns_of(1, text(1, 100), 4))
    one_by_one(rig, Request(0, text(0, 390), 1), turns[0])
    rig.now += 60
    one_by_one(rig, turns[1])
    moved = rig.scheduler.load.fetched_tokens
    assert rig.plans[-1].pages_held < 40
    one_by_one(rig, *turns[2:])
    assert rig.scheduler.load.fetched_tokens == moved


def test_a_lone_conversation_keeps_its_pages_on_a_card_with_experts():
    rig = rig_with(host_snapshots=300, snapshot_cells=4, lends_pages=True)
    for turn in turns_of(0, text(0, 100), 4):
        one_by_one(rig, turn)
        rig.now += 60
    assert rig.scheduler.load.fetched_tokens == 0


@pytest.mark.parametrize("host", [2, 100], ids=["through a tiny host memory", "through a large one"])
def test_a_conversation_goes_on_after_a_restart(host):
    rig, turns = rig_with(host_snapshots=host, **DISK), list(turns_of(0, text(0, 200), 4))
    one_by_one(rig, *turns[:3])
    turn, system = one_by_one(rig.restart(), turns[3], chat(9, text(0, 200), [5]))
    assert turn >= len(turns[2].prompt) + (5 if host > 2 else -3) and system == 200
    assert rig.scheduler.load.loaded_tokens >= 200


def test_a_stream_goes_on_while_a_prefix_is_read():
    rig, long = rig_with(**DISK), Request(0, text(0, 100), 1)
    one_by_one(rig, long)
    rig.restart().add(again := Request(1, long.prompt, 1), other := Request(2, [7], 30))
    while rig.results:
        rig.step()
    assert rig.answer(other) == alone(other) and isinstance(rig.runner.jobs[0], ReadEntry)
    assert (rig.drain().answer(again), rig.cached(again)) == (alone(again), 99)


def test_any_one_lost_file_costs_only_the_prefixes_that_need_it():
    system, found = text(0, 40), set()
    for lost in range(7):
        for before_the_start in False, True:
            rig = rig_with(**DISK)
            one_by_one(rig, Request(0, system + text(1, 12), 1, boundaries=[40, 50]), Request(1, text(2, 9), 1))
            name = list(rig.runner.disk)[lost % 6]
            if not before_the_start:
                rig.restart()
            del rig.runner.disk[name]
            if before_the_start:
                rig.restart()
            found.add(tuple(one_by_one(rig, Request(2, system + text(1, 12), 1), Request(3, text(2, 9), 1))))
    assert found == {(0, 8), (50, 8), (40, 8)}


@pytest.mark.parametrize("host", [3, 100])
def test_what_is_written_after_the_folder_was_deleted_outlives_a_restart(host):
    rig, turns = rig_with(host_snapshots=host, **DISK), list(turns_of(0, text(0, 200), 3))
    one_by_one(rig, turns[0])
    rig.runner.disk.clear()
    one_by_one(rig, turns[1])
    assert one_by_one(rig.restart(), turns[2])[0] >= len(turns[1].prompt) - 3


def test_a_full_disk_is_tried_only_once_for_each_snapshot():
    rig, refused = rig_with(host_snapshots=100, **DISK).add(Request(0, text(0, 200), 1)), 0
    while (rig.results or rig.runner.jobs) and refused < 50:
        refused += not rig.results
        rig.step() if rig.results else rig.file(ok=False)
    assert refused == 4 and not rig.scheduler.load.unwritten  # those that were begun together


def test_an_entry_that_one_rank_lacks_is_erased_on_all():
    rig = rig_with(**DISK)
    one_by_one(rig, Request(0, text(0, 9), 1), Request(1, text(1, 9), 1))
    entries, scheduler = [entry for entry, _ in rig.runner.disk.values()], Scheduler(rig.scheduler.limits)
    scheduler.load_entries([entries, entries[1:]])
    assert scheduler.load.snapshots == 1
    assert {order.name for order in scheduler.order().files} == {entry.name for entry in entries[:2]}


def test_the_disk_keeps_the_latest_prefixes_within_its_limit():
    rig, prompts = rig_with(snapshot_cells=4, disk_cells=40), [text(seed, 37) for seed in range(6)]
    one_by_one(rig, *(Request(id, prompt, 1) for id, prompt in enumerate(prompts)), Request(6, text(9, 300), 1))
    assert one_by_one(rig.restart(), *(Request(10 + id, prompts[id], 1) for id in (5, 4, 3, 2))) == [36, 36, 36, 0]


def lines_in_a_look_up(snapshots):
    rig, system = rig_with(slots=2, pages=3 * snapshots + 60, snapshots=snapshots, host_snapshots=0), text(0, 8)
    rig.scheduler.audit = lambda: None
    for id in range(snapshots):
        rig.add(Request(id, system + text(id, 7), 1)).drain()
    assert rig.scheduler.load.snapshots == snapshots
    lines, residents = 0, rig.scheduler._residents
    for id in range(32):
        rig.scheduler.add(Request(-1 - id, system + text(id, 20), 1))

    def count(frame, event, _):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    hits = [residents._find(sequence) for sequence in residents.waiting]
    residents.admit(64)
    sys.settrace(before)
    assert all(hits)
    return lines


@pytest.mark.slow
def test_a_look_up_costs_the_same_with_a_hundred_times_the_snapshots():
    assert lines_in_a_look_up(4096) < 1.1 * lines_in_a_look_up(40)
