"""What version 1 of each format wrote still opens. The samples are never written again: a new version gets new ones."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from flashover.bench.results import Results
from flashover.cli import app
from flashover.kernels.compile_cache import CompileCache, Entry
from flashover.server.protocols.responses import ResponsesBody
from flashover_operator.api.names import ROLE, label, name_of
from flashover_operator.api.records import Inspection
from tests.local import Local
from tests.operator.world import World, flags, inspection

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def world():
    """A resource that serves on two stages, with its status, records, claims and pods."""
    stored, world = json.loads((SAMPLES / "cluster-1.json").read_text()), World()
    world.resource, world.now = stored["resource"], datetime.fromisoformat(stored["time"])
    world.objects = {(each["kind"], name_of(each)): each for each in stored["children"]}
    return world


def keys(value, path=""):
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in keys(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for inner in value for key in keys(inner, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_a_running_model_is_left_running(world):
    pods, placed = deepcopy((world.pods, world.status["placed"]))
    before = set(world.objects)
    world.settle(seconds=1000)
    assert (world.reason, world.least_ready, world.status["placed"]) == ("Ready", 1, placed)
    assert world.pods == pods and set(world.objects) >= before


def test_a_lost_pod_is_made_again_from_the_stored_revision(world):
    before = list(map(flags, world.pods))
    del world.objects["Pod", name_of(world.pods[1])]
    assert world.settle(seconds=10).reason == "Ready"
    for old, new in zip(before, map(flags, world.pods), strict=True):
        assert new.pop("--master-addr") != old.pop("--master-addr")
        assert new == old


def test_an_edit_reuses_the_stored_inspection_weights_and_caches(world):
    world.edit(engine={"maxModelLen": 4096}).settle()
    assert (world.reason, world.status["plan"]["maxModelLen"]) == ("Ready", 4096)
    assert {label(each, ROLE) for each in world.made} == {"revision", "isolation", "check", "engine"}


@pytest.mark.parametrize("overrides", [None, {"num_hidden_layers": 8}])
def test_the_stored_inspection_is_read_whole(world, overrides):
    (record,) = world.all("ControllerRevision", "model")
    as_then = replace(inspection().census(overrides), vision=None)  # the sample says nothing of a tower
    assert Inspection.model_validate(record["data"]).census(overrides) == as_then


def test_a_cache_volume_is_read_and_survives_pruning(tmp_path):
    cache = CompileCache(shutil.copytree(SAMPLES / "cache-1", tmp_path / "cache"))
    assert cache.prune() == []
    assert cache.get("a kernel") == Entry("a_kernel", "sm70", "NVRTC 12.8", {"cubin": b"\x00\xffcode"})


def test_prefixes_on_disk_are_found_by_their_own_tenant_and_user(tmp_path):
    folder = shutil.copytree(SAMPLES / "prefixes-1", tmp_path / "kept")
    raw = json.loads((folder / "config.json").read_text())
    engine = Local("synthetic:bf16", hf_overrides=lambda _: raw, prefix_cache_dir=folder, speculative_tokens=0)
    owners = [("tenant", "bob"), ("other", "ann"), ("tenant", "ann")]
    requests = (engine.request(range(75), 1, salt=salt, user=user, common=10) for salt, user in owners)
    assert [engine.updates(request)[0][0].cached for request in requests] == [0, 0, 69]


def test_a_plan_has_every_key_that_it_had():
    stored = json.loads((SAMPLES / "plan-1.json").read_text())
    result = CliRunner().invoke(
        app, ["plan", "synthetic:awq", "--gpus", "4xv100-32gb", "--host-memory", "64Gi", "--json"]
    )
    plan = json.loads(result.output)
    assert keys(stored) - keys(plan) == set() and plan["version"] == stored["version"]


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, inner in parts for key, leaf in leaves(inner, (*path, name)).items()}
    return {path: value}


def test_a_benchmark_s_results_are_written_again_with_every_field_as_it_was():
    stored = json.loads((SAMPLES / "bench-1.json").read_text())
    before, again = leaves(stored), leaves(json.loads(msgspec.convert(stored, Results).to_json()))
    assert {path: again.get(path, "gone") for path in before} == before


@pytest.mark.parametrize("dropped", [None, "content", "encrypted_content"])
def test_a_reasoning_item_that_a_client_kept_gives_its_whole_thinking(dropped):
    item = json.loads((SAMPLES / "reasoning-1.json").read_text())
    thinking = item["content"][0]["text"]
    item.pop(dropped, None)
    _, turn = ResponsesBody(input=[{"role": "user", "content": "Rain?"}, item]).conversation().messages
    assert turn["reasoning_content"] == thinking
