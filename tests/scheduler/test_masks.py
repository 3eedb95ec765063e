"""Steps with grammars, whose masks come from other processes and may be late."""

import random
from itertools import pairwise

import pytest

from tests.scheduler.fake_runner import alone
from tests.scheduler.rig import Rig, request


@pytest.mark.parametrize("stages", [1, 2])
def test_a_grammar_sees_every_token_before_its_next_masks_and_delays_no_plan(stages):
    rig, constrained = Rig(drafts=2, stages=stages), request(0, 5, 20, grammar=b"0")
    rig.add(constrained)
    assert (len(rig.plans), len(rig.masks)) == (2 if stages == 1 else 1, 1)
    spy, (tokens, _) = rig.drain().spies[b"0"], alone(constrained)
    assert spy.seen + rig.updates[0][-1].tokens == tokens and spy.closed
    assert len(rig.masks) == len(rig.plans) == sum(plan.masked for plan in rig.plans)
    for (seen, drafts), update in zip(spy.asked, rig.updates[0], strict=True):
        assert tokens[seen : seen + len(update.tokens)] == update.tokens
        assert drafts[: len(update.tokens) - 1] == update.tokens[:-1]


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_slow_grammar_holds_up_no_other_stream(drafts):
    def cost(plan):
        return 0.01 if plan.rows[0].count else 0.001

    rig = Rig(pages=200, max_model_len=400, step_tokens=16, drafts=drafts, cost=cost, lag=lambda seen: 0.07)
    free, *slow = request(0, 3, 300), *(request(id, 3, 8, grammar=bytes([id])) for id in (1, 2, 3))
    rig.add(free, *slow).drain()
    assert [rig.answer(each) for each in (free, *slow)] == [alone(each) for each in (free, *slow)]
    assert rig.times[3][-1] < rig.times[0][-1]
    assert max(later - earlier for earlier, later in pairwise(rig.times[0])) < 0.02


def test_a_lone_sequence_s_step_waits_for_its_masks():
    rig = Rig(drafts=2, lag=lambda seen: 0.3).add(request(0, 5, 20, grammar=b"0")).drain()
    assert not any(masks.late for masks in rig.masks)


def test_a_matcher_s_failure_ends_only_its_own_request():
    free, doomed = request(0, 3, 20), request(1, 3, 20, grammar=b"1")
    rig = Rig(lag=lambda seen: 99 * (seen == 2)).add(free, doomed)
    while not rig.scheduler.computing:
        rig.step()
    rig.spies[b"1"].error = "Too costly."
    assert [(each.id, each.finish, each.error) for each in rig.scheduler.drop_failed()] == [
        (1, "failed", "Too costly.")
    ]
    rig.feed()
    assert rig.drain().answer(free) == alone(free) and rig.spies[b"1"].closed


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.slow
def test_masks_that_are_late_at_random_change_no_answer_even_with_evictions(stages, drafts):
    redraws = evictions = 0
    for seed in range(25):
        rng = random.Random(seed)
        rig = Rig(
            pages=12,
            stages=stages,
            drafts=drafts,
            snapshots=2,
            host_snapshots=seed,
            lag=lambda _, rng=rng: rng.choice([0, 0.001, 0.01]),
        )
        requests = [
            request(id, rng.randint(1, 12), rng.randint(1, 20), grammar=rng.choice([None, bytes([id]), bytes([id])]))
            for id in range(8)
        ]
        rig.add(*requests).drain()
        assert [rig.answer(each) for each in requests] == [alone(each) for each in requests]
        assert all(spy.closed for spy in rig.spies.values())
        redraws += sum(plan.rows[0].count == 0 for plan in rig.plans if plan.rows)
        evictions += rig.scheduler.load.evictions
    assert redraws > 100 and evictions > 10
