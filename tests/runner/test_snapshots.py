"""The copies themselves, on random bytes."""

import random

import pytest
import torch

from flashover.plan.types import Capacity
from flashover.runner.snapshots import Snapshots
from flashover.wire.copies import Fetch, Restore, Save, Spill, Store

CAPACITY = Capacity(3, 41, 4, 160, 8, snapshots=1, host_snapshots=12, snapshot_cells=3)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def state(request, monkeypatch):
    monkeypatch.setattr("flashover.runner.snapshots.PAGE_BUFFER", 4 * 640)  # four cells
    torch.manual_seed(0)
    by_slot = [torch.randn(3, 7, device=request.param).half(), torch.randn(3, 5, 50, device=request.param)]
    by_page = [torch.randn(41 * rows, 32, device=request.param) for rows in (4, 1)]
    return by_slot, [each.view(41, -1) for each in by_page], Snapshots(by_slot, by_page, CAPACITY)


@pytest.mark.parametrize("count", [1, 4, 19])
def test_scattered_pages_go_through_scattered_cells_and_no_other_page_changes(state, count):
    _, by_page, snapshots = state
    rng, expected = random.Random(count), [each.clone() for each in by_page]
    sources, targets, cells = (rng.sample(range(size), count) for size in (40, 40, 36))
    for own in expected:
        own[targets] = own[sources]
    snapshots.copy([Store(sources, cells)])
    with snapshots.copying([Fetch(targets, cells)]):
        pass
    assert all(map(torch.equal, by_page, expected))


@pytest.mark.parametrize("orders", [[Save(0, 5, [9, 2, 3])], [Save(0, 5, 0), Spill(0, [9, 2, 3])]])
def test_a_snapshot_has_its_slot_and_its_last_page(state, orders):
    by_slot, by_page, snapshots = state
    snapshots.copy([*orders, Restore(1, 6, [9, 2, 3])])
    assert all(torch.equal(each[0], each[1]) for each in by_slot)
    assert all(torch.equal(each[5], each[6]) for each in by_page)
