"""The scheduler's orders for the tower, with the real tower's geometry and a runner that only keeps accounts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashover.checkpoint.config.vision import parse_vision
from flashover.plan.tower import HELD_PICTURES
from flashover.wire.pictures import Picture, Pixels
from tests.paces import fix_pace
from tests.scheduler.rig import Rig, request

VISION = parse_vision({})


class Sighted(Rig):
    """Checks that each pad gets its row of a finished picture. Pixels come a step late, unless they are `withheld`."""

    def __init__(self, picture_tokens, **more):
        self.held, self.wanted, self.withheld, self.checked, self.places = {}, [], False, 0, {}
        super().__init__(vision=VISION, picture_tokens=picture_tokens, token_operations=14e9, **more)

    def feed(self):
        while not self.withheld and self.wanted:
            self.scheduler.sight.receive(Pixels(digest := self.wanted.pop(), b"pixels of " + digest))
        super().feed()
        self.wanted += [digest for update in self.scheduler.sight.take_wants() for digest in update.wants]
        for plan in self.plans[self.checked :]:
            self._check(plan)
        self.checked = len(self.plans)
        if self.wanted and not self.withheld and not self.results:
            self.feed()

    def _check(self, plan):
        for each in plan.admissions:
            rows = {
                start + at: (picture.digest, number * picture.span + at)
                for picture in each.pictures
                for number, start in enumerate(picture.starts)
                for at in range(picture.span)
            }
            self.places[each.slot] = [each.resume.length if each.resume else 0, rows]
        if viewing := plan.viewing:
            for digest in viewing.dropped:
                del self.held[digest]
            for look in viewing.looks:
                digest = look.picture.digest
                assert look.pixels == (b"" if digest in self.held else b"pixels of " + digest)
                self.held[digest] = look.picture.tokens, look.stop
                assert (
                    sum(tokens for tokens, _ in self.held.values())
                    <= HELD_PICTURES * self.scheduler.limits.picture_tokens
                )
                assert sum(stop < VISION.parts for _, stop in self.held.values()) <= 1
        self._check_pastes(plan.rows, viewing.pastes if viewing else [])
        if plan.leg:
            self._check_pastes(plan.leg.rows, plan.leg.pastes)

    def _check_pastes(self, rows_run, pastes):
        pasted, due = {}, []
        for paste in pastes:
            assert self.held[paste.digest][1] == VISION.parts
            pasted |= {paste.target + at: (paste.digest, paste.source + at) for at in range(paste.count)}
        for row in rows_run:
            length, rows = self.places[row.slot]
            due += [rows.get(length + at) for at in range(row.count)]
            self.places[row.slot][0] += row.count
        assert pasted == {at: row for at, row in enumerate(due) if row}


def showing(id, shapes, max_tokens=3):
    """Each shape is a picture's rows, columns and spans."""
    pictures, length = [], 2
    for rows, columns, spans in shapes:
        starts = [length + span * (rows * columns + 1) for span in range(spans)]
        pictures.append(Picture(bytes([rows, columns, spans]), rows, columns, starts))
        length = pictures[-1].end + 1
    return request(id, length, max_tokens, pictures=pictures)


SHAPES = st.lists(st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 2)), max_size=4)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(SHAPES, st.integers(0, 9), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
)
def test_any_traffic_gets_its_rows_within_the_room(traffic, stages, caching, hauls):
    rig = Sighted(8, max_model_len=56, step_tokens=12, stages=stages, snapshots=2 * caching, layers=3)
    if hauls and stages == 1:
        fix_pace(rig.scheduler, 256, haul_tokens=12, short=2)
    for id, (shapes, steps, leaves) in enumerate(traffic):
        rig.add(showing(id, shapes, 12))
        for _ in range(steps):
            if rig.results:
                rig.step()
        if leaves:
            rig.scheduler.remove(id)
            rig.feed()
    rig.drain()
    assert all(rig.updates[id][-1].finish for id, (_, _, leaves) in enumerate(traffic) if not leaves)
    assert not rig.held


def cost(plan):
    return 0.004 + (sum(row.count for row in plan.rows) + (plan.viewing.cost if plan.viewing else 0)) / 20_000


LARGE = {"pages": 400, "page_size": 64, "max_model_len": 16384, "step_tokens": 8192, "cost": cost}


def test_in_a_pipeline_the_tower_works_only_in_a_stream_s_own_steps():
    rig = Sighted(4096, stages=2, **LARGE).add(request(0, 10, 200))
    for _ in range(4):
        rig.step()
    rig.add(showing(1, [(64, 64, 1)], 1)).drain()
    looking = [plan for plan in rig.plans if plan.viewing and plan.viewing.looks]
    assert len(looking) > 1 and all(plan.rows for plan in looking)


def test_a_lone_screenshot_takes_one_step():
    rig = Sighted(4096, **LARGE).add(showing(0, [(34, 60, 1)], 1)).drain()
    (plan,) = (plan for plan in rig.plans if plan.rows)
    assert [look.stop for look in plan.viewing.looks] == [VISION.parts]


@pytest.mark.parametrize("withheld", [False, True])
def test_the_largest_images_leave_a_stream_its_pace(withheld):
    rig = Sighted(4096, **LARGE).add(request(0, 10, 200))
    for _ in range(4):
        rig.step()
    rig.withheld = withheld
    rig.add(request(1, 6000, 1), showing(2, [(64, 64, 1), (63, 64, 1)], 1))
    while not rig.updates[0][-1].finish:
        rig.step()
    assert max(later - earlier for earlier, later in zip(rig.times[0], rig.times[0][1:], strict=False)) < 0.125
    assert rig.updates[1] and bool(rig.updates[2]) != withheld


def hauling(second):
    """A stream, and the first leg of a haul for this request."""
    rig = Sighted(8, pages=99, max_model_len=99, step_tokens=12, layers=6)
    fix_pace(rig.scheduler, 256, haul_tokens=12, short=2)
    rig.add(request(0, 3, 90)).step()
    rig.add(second)
    while not rig.plans[-1].leg:
        rig.step()
    return rig


def test_the_tower_waits_for_the_end_of_a_haul_and_no_longer():
    rig = hauling(request(1, 60, 1))
    first = len(rig.plans)
    rig.add(showing(2, [(2, 2, 1)], 1)).drain()
    end = next(plan.step for plan in rig.plans[first:] if plan.leg and plan.leg.last)
    assert next(plan.step for plan in rig.plans if plan.viewing and plan.viewing.looks) == end + 1


def test_a_request_that_left_during_its_haul_is_asked_for_no_pixels():
    rig = hauling(request(1, 60, 1, pictures=[Picture(b"far", 2, 2, [30])]))
    rig.scheduler.remove(1)
    rig.withheld, rig.wanted = True, []
    assert not rig.drain().wanted
