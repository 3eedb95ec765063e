"""The cache's kernels against their twins, and the products wherever their experts lie."""

from dataclasses import replace

import pytest
import torch

from flashover.model.expert_cache import ExpertCache
from flashover.offload.directory import Directory
from flashover.offload.expert_store import ExpertStore
from flashover.offload.pinned import HostMemory, map_bytes
from flashover.offload.records import new_records, place_of
from flashover.plan.experts import FILE_COST
from flashover.plan.sizes import record_bytes
from flashover.plan.types import ExpertSplit
from flashover.spec.formats import NVFP4, ExpertFormats
from tests.kernels import emulator
from tests.kernels.cases import CONFIG, DEVICE, GPU, REAL, TWINS, make_batch, randn
from tests.kernels.test_experts import FORMATS, random_parts, random_stack, routed

STATE = "places", "owners", "hand", "sources", "targets", "counts"


def directory_of(layers, held, berths):
    """Some experts come from files and some have no home. Some berths are vacant and some lent."""
    directory, generator = Directory([256] * layers, held, berths, DEVICE), torch.Generator().manual_seed(1)
    experts = (torch.arange(layers)[:, None] * directory.lanes + torch.arange(len(held))).flatten()
    experts = experts[torch.randperm(len(experts), generator=generator)].to(DEVICE)
    directory.places[experts] = directory.homes[experts] = 10**6 + experts
    directory.costs[experts] = torch.where(experts % 5 == 0, 48.0, 1.0)
    directory.berths.copy_(torch.arange(1, berths + 1))
    directory.owners[: berths // 8] = directory.lent
    for berth in range(berths // 8, berths // 4):
        directory.owners[berth], directory.places[experts[berth]] = experts[berth], berth + 1
        directory.homes[experts[berth]], directory.costs[experts[berth]] = -1, torch.inf
    return directory


@pytest.mark.parametrize(
    "count, held, berths, rows",
    [(40, range(40), 37, 1), (40, range(13, 26), 19, 4), (40, range(40), 0, 1), (512, range(512), 300, 32)],
)
def test_admission_follows_its_twin(kernels, count, held, berths, rows):
    config = replace(CONFIG.experts, count=count, active=min(10, count // 8))
    batch, _ = make_batch([(0, 1)] * rows)
    batch.slots[1::3] = batch.spare
    ours, theirs = (directory_of(3, held, berths) for _ in range(2))
    favoured = randn(count, scale=2)
    for turn in range(90 if GPU else 7):
        parts = random_parts(rows, config)
        parts[0, :, :count] += favoured
        routing = routed(TWINS, parts, config, torch.float32)
        kernels.admit_experts(ours, turn % 3, routing, batch)
        TWINS.admit_experts(theirs, turn % 3, routing, batch)
        for name in STATE:
            assert torch.equal(getattr(ours, name), getattr(theirs, name)), (turn, name)
        for name in "recent", "lasting":
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
            getattr(theirs, name).copy_(getattr(ours, name))  # or a rounding might decide a later tie
    assert 0 < ours.counts[2] <= ours.counts[1] <= ours.counts[0]


@pytest.mark.parametrize("each", ["kernels", "twins"])
def test_rows_that_only_fill_a_step_cause_no_miss(kernels, each):
    config, directory = replace(CONFIG.experts, count=40), directory_of(1, range(40), 32)
    batch, _ = make_batch([(0, 1)] * 3)
    batch.slots.fill_(batch.spare)
    before, routing = directory.owners.clone(), routed(TWINS, random_parts(3, config), config, torch.float32)
    (kernels if each == "kernels" else TWINS).admit_experts(directory, 0, routing, batch)
    assert torch.equal(directory.owners, before)
    assert not directory.sources.any() and not directory.targets.any() and not directory.counts.any()


@pytest.mark.parametrize("each", ["kernels", "twins"])
@pytest.mark.parametrize("size, count", [(256, 600), (2_765_312 if GPU else 40_192, 5)])
def test_records_move_from_the_host_and_on_the_card(kernels, each, size, count):
    host = HostMemory(map_bytes(count * size).random_(256), DEVICE)
    card = new_records(1 + 3 * count, size, DEVICE).random_(256)
    expected, units, steps = card.clone(), size // 256, torch.arange(count, device=DEVICE)
    sources = torch.cat((place_of(host.pin(), card) + units * steps, units * (1 + steps)))
    targets = units * (1 + count + torch.arange(2 * count, device=DEVICE))
    moved = torch.rand(2 * count, device=DEVICE) < (0.8 if count < 10 else 0.03)
    arriving = torch.cat((host.data.view(count, size).to(DEVICE), card[1 : 1 + count]))
    expected[1 + count :][moved] = arriving[moved]
    (kernels if each == "kernels" else TWINS).move_records(card[0], torch.where(moved, sources, targets), targets)
    assert torch.equal(card, expected) and moved.any()


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 6, 100] if GPU else [1, 9])
@pytest.mark.parametrize("form", ["dense", "block fp8", "nvfp4", "int4 by 32"] if GPU else ["nvfp4", "int4 by 32"])
def test_the_products_give_the_same_bits_wherever_their_experts_lie(either_set, form, tokens, monkeypatch):
    """Of the rank's experts, one never leaves the card, some come to it, and the rest are read from the host."""
    dtype = torch.bfloat16 if GPU and "v100" not in str(either_set.run_experts) else torch.float16
    hidden = CONFIG.hidden if GPU else 128
    experts = replace(CONFIG.experts, count=14) if GPU else replace(CONFIG.experts, count=5, active=3, width=64)
    config, held = replace(CONFIG, hidden=hidden, experts=experts), range(1, experts.count)
    census = replace(REAL, config=config, experts=(ExpertFormats(FORMATS[form], FORMATS[form]),))
    gate_up, down = (
        either_set.arrange_experts(random_stack(FORMATS[form], *shape, dtype), dtype)
        for shape in ((2 * len(held), experts.width, hidden), (len(held), hidden, experts.width))
    )
    split = ExpertSplit(berths=2, pinned=len(held) - 1)
    store = ExpertStore(census, range(1), held, split, either_set.arrange_experts, dtype, DEVICE)
    store.add(0, held, (gate_up[0::2], gate_up[1::2], down))
    monkeypatch.setattr(emulator, "reachable", [store.origin, store._berths, store._host.data])
    x, (batch, _) = randn(tokens, hidden, dtype=dtype), make_batch([(0, tokens)])
    routing = routed(either_set, random_parts(tokens, experts), experts, dtype)
    found, expected = torch.full((2, experts.active, tokens, hidden), torch.nan, device=DEVICE)
    either_set.run_experts(x, routing, held, gate_up, down, expected)
    sources, places = ExpertCache(store, either_set).locate(0, routing, batch)
    routing = replace(routing, places=places, sources=sources, settled=True)  # hits may then overtake the copies
    either_set.run_experts(x, routing, held, *store.stacks(0), found)
    assert torch.equal(found, expected) and expected.any()
    assert store.record == record_bytes(config, census.experts[0], 2)


def test_an_unused_expert_from_the_files_gives_way_only_to_one_that_is_used_again():
    directory, (batch, _) = Directory([256], range(2), 1, DEVICE), make_batch([(0, 1)])
    directory.places[0] = directory.homes[0] = 10**6
    directory.homes[1], directory.costs[0], directory.costs[1] = 2 * 10**6, 1.0, FILE_COST
    directory.owners[0], directory.places[1] = 1, directory.berths[0]
    config = replace(CONFIG.experts, count=1, active=1)
    routing, owners = routed(TWINS, random_parts(1, config), config, torch.float32), []
    for _ in range(2):
        TWINS.admit_experts(directory, 0, routing, batch)
        owners.append(int(directory.owners[0]))
    assert owners == [1, 0]


def test_a_record_is_hardly_larger_than_its_expert():
    assert 0 <= record_bytes(REAL.config, ExpertFormats(NVFP4, NVFP4), 2) - 3 * 2560 * 640 * 9 // 16 <= 512
