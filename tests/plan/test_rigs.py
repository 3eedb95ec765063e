"""The machines that people own, each with default settings."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from flashover.checkpoint.opening import open_checkpoint
from flashover.cli import app
from flashover.plan.choosing import useful_cards
from flashover.plan.description import describe, expected_devices
from flashover.plan.planner import plan
from flashover.plan.speed import rate
from flashover.spec.cards import read_cards, recognise
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings

GIB, WHOLE = 1 << 30, 262_144
CENSUS = open_checkpoint("synthetic:nvfp4").census
# What a host of each size leaves to programs.
HOSTS = {32: 29 * GIB, 64: 60 * GIB, 128: 123 * GIB}


def described(gpus, host=128, **flags):
    cards, settings = read_cards(gpus), Settings(**flags)
    chosen = useful_cards(CENSUS, expected_devices(cards, HOSTS[host]), settings)
    devices = expected_devices([cards[at] for at in chosen], HOSTS[host])
    found = plan(CENSUS, devices, settings)
    return describe(CENSUS, devices, settings, found) | {"rate": rate(found), "cards": len(chosen)}


def shown(*arguments):
    result = CliRunner().invoke(app, ["plan", "synthetic:nvfp4", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("gpus", ["v100-32gb", "rtx3090", "2xrtx3090", "rtx5090", "rtx5080"])
def test_a_rig_serves_within_its_card_and_its_host(gpus, host):
    found = described(gpus, host)
    assert found["max_model_len"] == WHOLE or (gpus == "rtx5080" and found["max_model_len"] > 65_536)
    assert found["lookups"] == (found["max_model_len"] == WHOLE), "they take nothing from the context"
    assert all(stage["peak_memory"] <= stage["card_memory"] for stage in found["stages"])
    assert found["host_memory"] <= HOSTS[host] - 1.5 * GIB
    assert found["snapshots"]["device"] + found["snapshots"]["host"] >= 4
    experts = found["experts"]
    assert (experts["file"] > 0) == (host == 32 or (host == 64 and gpus not in ("2xrtx3090", "rtx5090")))
    assert (found["ple"]["file"] == 0) == (host == 128), "experts are pinned before the table"


@pytest.mark.parametrize("gpus", ["2xrtx3090", "h100"])
def test_prefixes_come_before_the_pinned_experts_that_need_not_leave_a_card(gpus):
    found = described(gpus, 64)
    assert found["snapshots"]["host"] >= 16 and found["experts"]["file"] == 0


def test_room_is_not_kept_for_a_table_that_is_then_left_in_its_files():
    for host in range(108, 120, 3):
        devices, settings = expected_devices(read_cards("rtx5090"), host * GIB), Settings(speculative_tokens=0)
        found = describe(CENSUS, devices, settings, plan(CENSUS, devices, settings))
        assert found["ple"]["file"] == 0 or found["experts"]["pinned"] == found["experts"]["total"]


def test_the_text_says_when_few_conversations_are_kept_and_what_more_would_cost():
    text = shown("--gpus", "rtx3090", "--host-memory", "60Gi")
    assert re.search(r"Prefixes +only \d snapshots fit.* 3Gi gives -\d+% in the estimate.*\+2\d snapshots", text)
    assert "Prefixes" not in shown("--gpus", "rtx3090")


def test_a_refusal_names_the_room_that_there_is_for_pinned_experts():
    with pytest.raises(SettingsError) as refusal:
        described("rtx3090", 64, expert_host_memory=1024 * GIB)
    room = float(re.search(r"([\d.]+) GiB to spare", str(refusal.value))[1])
    assert described("rtx3090", 64, expert_host_memory=int(room * GIB))["experts"]["pinned"] > 53 * GIB


@pytest.mark.parametrize("flag, size", [("--expert-host-memory", "32"), ("--expert-device-memory", "7000")])
def test_a_size_that_lost_its_unit_is_not_taken_for_bytes(flag, size):
    result = CliRunner().invoke(app, ["plan", "synthetic:nvfp4", "--gpus", "rtx3090", flag, size])
    assert result.exit_code == 2 and f"{size}Gi or {size}Mi" in result.output


def test_experts_give_way_to_host_memory_that_a_flag_asks_for():
    found = described("rtx4090", 64, ple_host_memory=8 * GIB, snapshot_host_memory=2 * GIB)
    assert found["ple"]["pinned"] > 7.9 * GIB and found["snapshots"]["host"] > 15 and found["host_memory"] < HOSTS[64]


def test_a_refusal_offers_the_most_sequences_that_fit():
    with pytest.raises(SettingsError) as refusal:
        described("rtx4090", max_num_seqs=256)
    most = int(re.search(r"--max-num-seqs (\d+)", str(refusal.value))[1])
    assert described("rtx4090", max_num_seqs=most)["max_num_seqs"] == most
    with pytest.raises(SettingsError):
        described("rtx4090", max_num_seqs=most + 1)


def test_more_memory_and_a_faster_link_raise_the_estimate():
    rates = [described("rtx3090", host)["estimate"]["decode"] for host in HOSTS]
    assert rates == sorted(set(rates))
    narrow, wide = (described(gpus)["estimate"] for gpus in ("rtx5060ti", "rtx5080"))
    assert narrow["link_seconds"] == pytest.approx(2 * wide["link_seconds"], rel=0.02)


def test_a_card_of_16_gb_has_the_whole_context_with_8_bit_weights():
    found = described("rtx5080", dense_dtype="int8")
    assert found["max_model_len"] == WHOLE and found["lookups"]


def test_no_drafts_are_looked_up_where_speculation_is_turned_off():
    assert not described("rtx3090", speculative_tokens=0)["lookups"]


@pytest.mark.parametrize("gpus", ["2xa100-40gb", "4xrtx3090", "8xv100-16gb", "h100"])
def test_cards_that_nearly_hold_the_model_have_the_whole_context_and_drafts(gpus):
    found = described(gpus)
    assert found["max_model_len"] == WHOLE and found["speculative_tokens"] > 0
    assert found["max_num_batched_tokens"] >= 2048 and found["ple"]["file"] == 0
    assert found["experts"]["device"] > 0.95 * found["experts"]["total"] > found["experts"]["least_device"]


@pytest.mark.parametrize("link, halved", [(50e9, False), (4e9, True)])
def test_a_step_pushes_experts_out_only_where_the_link_brings_them_back_in_time(link, halved):
    """A step of 8,192 pushes out 0.7 GB, and one of 4,096 none. A second step reads the experts again, in 20 ms."""
    (card,) = expected_devices(read_cards("h100"), HOSTS[128])
    found = plan(CENSUS, [replace(card, link=link)], Settings(gpu_memory_utilization=0.975))
    assert found.capacity.drafts == 4 and (found.capacity.step_tokens < 8192) == halved


@pytest.mark.parametrize("gpus, gib", [("rtx3090", 0), ("rtx3090", 2), ("rtx5090", 10)])
def test_a_cache_of_a_given_size_leaves_the_whole_context_where_it_fits(gpus, gib):
    assert described(gpus, expert_device_memory=gib * GIB, max_model_len=WHOLE)["max_num_seqs"] >= 4
    assert described(gpus, expert_device_memory=gib * GIB)["max_model_len"] == WHOLE


@pytest.mark.parametrize("gib", [5, 7])
def test_one_sequence_may_fill_the_pages_beside_a_cache_of_a_given_size(gib):
    found = described("rtx3090", expert_device_memory=gib * GIB)
    assert found["max_model_len"] == found["context_tokens"] < WHOLE


def test_8_bit_keys_say_so_where_their_room_goes_to_reading_prompts():
    arguments = ["plan", "synthetic:iq4_xs", "--gpus", "rtx5080", "--host-memory", "64Gi"]
    assert re.search(r"8-bit keys .*\+3\.\d GiB for reading prompts", CliRunner().invoke(app, arguments).output)


def test_drafts_are_left_out_where_their_misses_cost_more_than_they_gain():
    assert described("rtx3090")["speculative_tokens"] == 0
    assert described("rtx3090")["rate"] > described("rtx3090", speculative_tokens=4)["rate"]


@pytest.mark.parametrize(
    "gpus, more",
    [("rtxpro6000", "rtx3090"), ("4xv100-32gb", "2GiB:80GB/s"), ("2xrtx3090", "rtx3090"), ("rtx3090", "rtx5090"),
     ("4xrtx3090", "rtx8000"), ("rtx5090", "t4")],
)  # fmt: skip
@pytest.mark.slow
def test_a_further_card_never_makes_the_plan_worse(gpus, more):
    before = described(gpus)
    for after in described(f"{gpus},{more}"), described(f"{more},{gpus}"):
        assert after["max_model_len"] >= before["max_model_len"] and after["rate"] >= before["rate"]


def test_a_display_card_is_left_out_by_name():
    assert "Left out     2gib:80gb/s" in shown("--gpus", "2GiB:80GB/s,4xv100-32gb")


@pytest.mark.parametrize("form", ["nvfp4", "fp8"])
def test_a_spark_has_one_budget(form):
    found = json.loads(CliRunner().invoke(app, ["plan", f"synthetic:{form}", "--gpus", "DGX Spark", "--json"]).output)
    assert found["stages"][0]["peak_memory"] + found["host_memory"] < 119 * GIB
    assert found["max_model_len"] == WHOLE


@pytest.mark.parametrize(
    "name, gib, card",
    [("NVIDIA GB10", 120, "spark"), ("NVIDIA GeForce RTX 4070 Ti SUPER", 16, "rtx4070tisuper"),
     ("NVIDIA GeForce RTX 3090", 24, "rtx3090"), ("NVIDIA GeForce RTX 3090 Ti", 24, "rtx3090ti")],
)  # fmt: skip
def test_a_driver_s_name_is_recognised(name, gib, card):
    assert recognise(name, gib * GIB).name == card


def test_spare_card_memory_takes_table_rows_that_the_host_cannot_pin():
    found = described("2xrtx8000,2xv100-32gb", 32)
    first = found["stages"][0]
    assert found["cards"] == 4 and found["ple"]["device"] > 15 * GIB
    assert first["card_memory"] - GIB < first["peak_memory"] <= first["card_memory"]
    assert described("2xrtx8000,2xv100-32gb")["ple"]["device"] == 0


def test_the_text_says_what_was_given_up_and_what_8_bits_would_gain():
    text = shown("--gpus", "h100", "--max-model-len", "262144", "--expert-device-memory", "64Gi")
    assert "Given up     speculation; speed in reading prompts, since a step has only 256 tokens" in text
    assert "Given up" not in shown("--gpus", "h100", "--max-model-len", "262144")
    text = shown("--gpus", "rtx5080", "--host-memory", "29Gi")
    assert "tokens of the model's context" in text and "GB/s from files, or" in text
    assert "--dense-dtype int8 gives +" in text and "--kv-cache-dtype int8 gives +" in text


def test_replicated_bytes_are_those_that_each_rank_holds_whole():
    """The hyper-connections, the routers, the indexers and PLE's projections."""
    wide, hidden = 4 * 2560, 2560
    reads = 96 * wide * (2 * 320 + 4) + 2 * wide * 320
    expected = 2 * (reads + 48 * 513 * hidden + 12 * 5 * 128 * hidden + CENSUS.config.ple.width * (wide + hidden))
    (stage,) = described("2xh100")["stages"]
    assert stage["replicated_bytes"] == expected and round(expected / GIB, 2) == 1.41


README_CARDS = {
    "RTX 5080, 16 GB": "rtx5080",
    "RTX 3090 or 4090": "rtx3090 rtx4090",
    "RTX 3090, 4090 or 5090": "rtx3090 rtx4090 rtx5090",
    "V100, 32 GB": "v100-32gb",
    "4 x V100, 32 GB": "4xv100-32gb",
    "DGX Spark": "spark",
}


@pytest.mark.slow
def test_each_rig_of_the_readme_gets_its_context():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    rows = re.findall(r"^\| (.+) \| (\d+) GB \| (.+) \| `flashover serve \S+(.*)` \| ([\d,]+) \|", readme, re.M)
    assert len(rows) >= 12
    for cards, host, checkpoint, flags, context in rows:
        for gpus in README_CARDS.get(cards, cards.replace(" ", "")).split():
            line = [
                "plan",
                f"synthetic:{checkpoint.split('-')[-1].lower()}",
                "--gpus",
                gpus,
                "--host-memory",
                str(HOSTS[int(host)]),
            ]
            found = json.loads(
                CliRunner().invoke(app, [*line, *flags.split(), "--json"], catch_exceptions=False).output
            )
            assert f"{found['max_model_len']:,}" == context, cards
