import re
from dataclasses import replace
from itertools import combinations, pairwise
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashover.checkpoint.opening import open_checkpoint
from flashover.plan.choosing import serving_cards
from flashover.plan.description import describe, expected_devices
from flashover.plan.planner import footprints_of, plan
from flashover.plan.sizes import coarse_bytes
from flashover.plan.stages import deal_layers
from flashover.plan.types import TableSplit
from flashover.spec.cards import CARDS, read_cards
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings

GIB = 1 << 30
CENSUS = {form: open_checkpoint(f"synthetic:{form}").census for form in ("nvfp4", "awq", "fp8")}
ON_CARDS = {"expert_device_memory": 1 << 40}  # no expert may leave
ROWS = CENSUS["nvfp4"].ple_tables[1].rows


def planned(gpus, form="nvfp4", host=None, **flags):
    return plan(CENSUS[form], expected_devices(read_cards(gpus), host), Settings(**flags))


def shape(found):
    return [(stage.layer_count, len(stage.ranks)) for stage in found.stages]


def test_an_h100_takes_the_benchmark_with_and_without_drafts():
    capacity = planned("h100", speculative_tokens=0).capacity
    assert (capacity.step_tokens, capacity.slots > 8, capacity.max_model_len > 66_000) == (8192, True, True)
    capacity = planned("h100").capacity
    assert (capacity.drafts, capacity.max_model_len > 66_000, capacity.host_snapshots > 32) == (4, True, True)


def test_where_no_expert_may_leave_speculation_gives_way_to_the_whole_context_unless_it_was_asked_for():
    assert planned("h100", max_model_len=262_144, **ON_CARDS).capacity.drafts == 0
    with pytest.raises(SettingsError, match="or with --speculative-tokens 0"):
        planned("h100", max_model_len=262_144, speculative_tokens=4, **ON_CARDS)


def test_the_heads_copy_for_drafts_gives_way_before_an_expert_leaves_the_card():
    tight, roomy = (planned(gpus, max_model_len=65_536) for gpus in ("h100", "h200"))
    assert [(each.capacity.head_copy, each.stages[0].experts) for each in (tight, roomy)] == [
        (False, None),
        (True, None),
    ]
    (footprint,) = footprints_of(CENSUS["nvfp4"], expected_devices(read_cards("h100"), None), Settings(), tight)
    assert replace(footprint, draft_vocabulary=None).fixed["weights"] - footprint.fixed["weights"] == coarse_bytes(
        248_320, 2560
    )


def test_snapshots_take_only_the_host_memory_that_the_table_leaves():
    text_alone = ON_CARDS | {"language_model_only": True, "speculative_tokens": 0}

    def room(host):
        capacity = (found := planned("h100", host=host * GIB, **text_alone)).capacity
        assert not any(split.file for split in found.tables.values())
        return capacity.host_snapshots * capacity.snapshot_cells * capacity.cell_bytes / GIB

    assert 6 < room(64) < 7  # half of the 13 GiB that are left
    assert room(128) == room(512) == pytest.approx(4 * 6.19 + 32 * 0.11, rel=0.01)  # four contexts and 32 snapshots
    assert planned("h100", host=64 * GIB, snapshot_host_memory=GIB).capacity.host_snapshots == 8
    capacity = planned("h200", enable_prefix_caching=False).capacity
    assert (capacity.snapshots, capacity.host_snapshots) == (0, 0)
    with pytest.raises(SettingsError, match=r"--snapshot-host-memory is 20\.00 GiB, and the experts and tables leave"):
        planned("h100", host=64 * GIB, snapshot_host_memory=20 * GIB, ple_host_memory=48 * GIB)


def test_four_v100s_hold_550_000_tokens_of_awq():
    found = planned("4xv100-32gb", "awq", 64 * GIB, max_num_seqs=16)
    assert shape(found) == [(48, 4)]
    assert found.stages[0].dtype == "float16"
    assert (found.capacity.pages - 1) * found.capacity.page_size >= 550_000


@pytest.mark.parametrize(
    "gpus, widths",
    [("3xv100-32gb", [1, 1, 1]), ("6xrtx3090", [2, 2, 2]), ("8xv100-16gb", [8]), ("2xrtx8000,2xv100-32gb", [2, 2])],
)
def test_every_card_is_used(gpus, widths):
    assert [width for _, width in shape(planned(gpus))] == widths


def test_stages_are_balanced_by_time_and_each_has_its_own_type():
    found = planned("h200,a100-80gb,rtx8000")
    (fast, _), (middling, _), (slow, _) = shape(found)
    assert fast > 2.2 * middling
    assert slow <= 2  # it also reads the output head
    assert [stage.dtype for stage in found.stages] == ["bfloat16", "bfloat16", "float16"]


def test_a_fast_card_takes_no_more_layers_than_it_can_hold():
    (fast, _), _ = shape(planned("rtx5090,2xrtx8000"))
    assert 15 <= fast <= 19


def test_a_stage_never_spans_nodes():
    rank_devices = [
        replace(m, node=rank // 2) for rank, m in enumerate(expected_devices(read_cards("4xv100-32gb"), None))
    ]
    assert [stage.ranks for stage in plan(CENSUS["awq"], rank_devices, Settings()).stages] == [(0, 1), (2, 3)]
    with pytest.raises(SettingsError, match="different nodes"):
        plan(CENSUS["awq"], rank_devices, Settings(tensor_parallel_size=4))


def test_flags_are_followed():
    assert shape(planned("3xh100", tensor_parallel_size=(2, 1), stage_layers=(30, 18))) == [(30, 2), (18, 1)]
    assert [width for _, width in shape(planned("4xh100", pipeline_parallel_size=2))] == [2, 2]


@given(st.lists(st.integers(1, 9), min_size=4, max_size=9), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_dealing_layers_keeps_every_layer_and_is_best_for_like_cards(sizes, speeds):
    def dearest(runs, speeds):
        return max(sum(sizes[layer] for layer in run) / speed for run, speed in zip(runs, speeds, strict=True))

    def dealt(speeds):
        return deal_layers(len(sizes), len(speeds), lambda stage, run: dearest([run], [speeds[stage]]))

    assert [layer for run in dealt(speeds) for layer in run] == list(range(len(sizes)))
    assert all(dealt(speeds))
    like = [1] * len(speeds)
    every = (
        [range(*ends) for ends in pairwise((0, *cuts, len(sizes)))]
        for cuts in combinations(range(1, len(sizes)), len(speeds) - 1)
    )
    assert dearest(dealt(like), like) == min(dearest(runs, like) for runs in every)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    cards=st.lists(
        st.tuples(st.sampled_from([1, 2, 4]), st.sampled_from(sorted(CARDS.keys() - {"spark"}))), min_size=1, max_size=3
    ),
    form=st.sampled_from(sorted(CENSUS)),
    length=st.none() | st.integers(2, 262_144),
    sequences=st.none() | st.integers(1, 300),
    step=st.none() | st.integers(300, 20_000),
    on_device=st.none() | st.integers(0, 8 * GIB),
    host=st.none() | st.integers(64 * GIB, 200 * GIB),
)
def test_a_plan_fits_every_card_and_keeps_what_was_asked(cards, form, length, sequences, step, on_device, host):
    flags = Settings(
        max_model_len=length, max_num_seqs=sequences, max_num_batched_tokens=step, ple_device_memory=on_device
    )
    rank_devices = expected_devices([CARDS[name] for count, name in cards for _ in range(count)], host)
    try:
        found = describe(CENSUS[form], rank_devices, flags, plan(CENSUS[form], rank_devices, flags))
    except SettingsError as error:
        assert re.search(r"would need \d+\.\d\d GiB more", str(error))
        return
    assert all(stage["peak_memory"] <= stage["card_memory"] for stage in found["stages"])
    assert [rank for stage in found["stages"] for rank in stage["ranks"]] == list(range(len(rank_devices)))
    assert found["host_memory"] <= (host or inf) and found["estimate"]["decode"] <= found["roofline"]["decode"]
    experts = found["experts"]
    assert experts["least_device"] + experts["pinned"] + experts["file"] >= experts["total"] >= experts["device"]
    assert sum(stage["layers"] for stage in found["stages"]) == 48
    assert found["context_tokens"] >= found["max_model_len"] > 0
    assert found["max_num_batched_tokens"] >= found["max_num_seqs"] >= 1
    assert all(getattr(flags, name) in (None, found[name]) for name in found if name.startswith("max_"))


@pytest.mark.parametrize(
    "host, flags, split",
    [
        (64 * GIB, {}, TableSplit(0, ROWS, 0)),
        (30 * GIB, {}, TableSplit(0, 0, ROWS)),
        (30 * GIB, {"ple_host_memory": 1600, "ple_device_memory": 330}, TableSplit(2, 10, ROWS - 12)),
        (64 * GIB, {"ple_host_memory": 99 * GIB, "ple_device_memory": 160}, TableSplit(1, ROWS - 1, 0)),
    ],
)
def test_the_table_is_split_by_the_hosts_memory(host, flags, split):
    assert planned("4xv100-32gb", host=host, **flags).tables == {1: split}


def test_the_changes_that_a_refusal_offers_do_fit():
    flags = {"max_model_len": 262_144, "max_num_seqs": 8} | ON_CARDS
    with pytest.raises(SettingsError, match=r"would need 0\.\d\d GiB more") as refusal:
        planned("h100", **flags)
    length, sequences = re.search(
        r"--max-model-len (\d+), or with --max-num-seqs (\d+), or with no --expert-device-memory, or with 1 more h100",
        str(refusal.value),
    ).groups()
    assert planned("h100", **flags | {"max_model_len": int(length)}).capacity.slots == 9
    assert planned("h100", **flags | {"max_num_seqs": int(sequences)}).capacity.max_model_len == 262_144


@pytest.mark.parametrize(
    "gpus, flags, message",
    [
        ("h100", {"form": "fp8"} | ON_CARDS, "1 more h100, or with a checkpoint whose experts are NVFP4"),
        ("8GiB:400GB/s", {}, "1 more 8gib:400gb/s, or with --dense-dtype int8"),
        ("rtx3090", {"expert_device_memory": 20 * GIB}, "would fit with no --expert-device-memory"),
        ("rtx3090", {"host": 30 * GIB, "expert_host_memory": 40 * GIB}, "has 23.67 GiB to spare. Lower it"),
        ("h100", {"gpu_memory_utilization": 0.1}, "would fit with no --gpu-memory-utilization"),
        ("h100", {"max_model_len": 262_145}, "the model has 262,144 positions"),
        ("h100", {"kv_cache_memory_bytes": 1000}, "Raise it to 1,757,184"),
        ("h200", {"host": 30 * GIB, "ple_host_memory": 40 * GIB}, r"Lower --ple-host-memory to 26\d\d\dMi"),
        ("h200", {"host": 2 * GIB}, r"needs 1\.68 GiB more host memory than it has. Free some"),
        ("4xv100-32gb", {"dtype": "bfloat16"}, "v100-32gb has no bfloat16"),
        ("3xh100", {"tensor_parallel_size": 3}, "16 DeltaNet key heads do not divide by 3"),
        ("3xh100", {"tensor_parallel_size": 2}, r"ask for 2 cards \(2\), and there are 3"),
        ("2xh100", {"stage_layers": (20, 20)}, "adds up to 40"),
        ("h100,h200", {"tensor_parallel_size": 2}, "kinds of card"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_a_remedy(gpus, flags, message):
    with pytest.raises(SettingsError, match=message):
        planned(gpus, **flags)


def test_a_small_model_takes_one_card_and_a_large_one_all():
    cards = expected_devices(read_cards("4xv100-32gb"), None)
    assert serving_cards(open_checkpoint("demo").census, cards, Settings()) == [0]
    assert serving_cards(CENSUS["awq"], cards, Settings()) == [0, 1, 2, 3]
    assert serving_cards(CENSUS["awq"], [], Settings()) == [0]
    assert serving_cards(CENSUS["awq"], cards, Settings(tensor_parallel_size=(2, 1))) == [0, 1, 2]


def test_the_tower_is_on_a_card_with_room_to_spare_and_otherwise_in_host_memory():
    assert planned("h200").stages[0].tower_on_card
    for gpus in "h100", "rtx3090", "4xv100-32gb":
        found, blind = planned(gpus), planned(gpus, language_model_only=True)
        assert (found.picture_tokens, blind.picture_tokens, found.stages[0].tower_on_card) == (4096, 0, False)
        assert found.capacity.max_model_len == blind.capacity.max_model_len


def test_a_tower_that_nobody_asked_for_gives_way():
    assert not planned("h100", max_model_len=262_144, **ON_CARDS).picture_tokens
    with pytest.raises(SettingsError, match="--language-model-only"):
        planned("h100", max_model_len=262_144, max_image_tokens=4096, **ON_CARDS)
