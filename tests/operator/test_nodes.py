"""Nodes that blink, nodes that are lost, and nodes on which nothing starts."""

from copy import deepcopy

import pytest

from flashover.checkpoint.opening import open_checkpoint
from flashover.plan.description import describe, expected_devices
from flashover.plan.planner import plan
from flashover.spec.cards import read_cards
from flashover.spec.errors import NoCardsError
from flashover.spec.naming import as_flag
from flashover.spec.settings import Settings
from flashover.spec.verdict import last_words
from flashover_operator.api.names import ROLE, label
from flashover_operator.api.quantities import amount
from flashover_operator.api.values import Values
from tests.operator.world import (
    GPU,
    LOADING,
    READY,
    SHORTER,
    World,
    ended,
    flags,
    names,
    node,
    rig,
    two_rigs,
    volume,
    waiting,
)

pytestmark = pytest.mark.slow

ONE = [{"nodeType": "h100"}]
NO_GPU = last_words(NoCardsError("Any words will do."))
BLINKS = {
    "not ready": lambda found: found["status"]["conditions"][0].update(status="False"),
    "tainted": lambda found: found["spec"].update(
        taints=[{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]
    ),
    "no device plugin": lambda found: found["status"]["allocatable"].update({GPU: "0"}),
    "no labels": lambda found: found["metadata"]["labels"].clear(),
}


def hoppers(letters="abc", **spec):
    return World([node(name, "h100", 1) for name in letters], **{"stages": ONE} | spec)


def downloads(world):
    return [pod["spec"]["nodeName"] for pod in world.made if label(pod, ROLE) == "download"]


def visit(world, name):
    """Leave the files on this node, by running there for a while."""
    others = [each for its, each in world.nodes.items() if its != name]
    for each in others:
        each["spec"]["unschedulable"] = True
    assert world.settle().where == [name]
    for each in others:
        each["spec"].clear()
    world.nodes[name]["spec"]["unschedulable"] = True
    del world.objects["Pod", names(world)[0]]
    world.settle(seconds=1).nodes[name]["spec"].clear()
    world.made = []
    return world


@pytest.mark.parametrize("blink", BLINKS)
@pytest.mark.parametrize("state", ["serving", "downloading", "loading"])
def test_a_node_that_blinks_changes_nothing(blink, state):
    world = World(two_rigs(), progressDeadlineSeconds=60 if blink == "not ready" else 900)
    world.fates |= {"downloading": {"download": LOADING}, "loading": {"engine": LOADING}}.get(state, {})
    before, whole = set(world.settle().objects), deepcopy(world.nodes["volta"])
    BLINKS[blink](world.nodes["volta"])
    assert set(world.settle(3, 40).objects) == before
    world.nodes["volta"] = whole
    assert "lastFailure" not in world.status
    if state != "loading":
        assert set(world.settle(3, 100).objects) == before and "doubted" not in world.status["placed"][0]


def test_pods_that_are_marked_unready_with_their_node_serve_again():
    world = World(two_rigs()).settle()
    before, world.pods[1]["status"] = names(world), LOADING
    world.set_ready("volta", False)
    assert world.settle(3, 20).message == "volta is not ready, and has 90 seconds to return."
    world.set_ready("volta", True)
    world.pods[1]["status"] = READY
    assert names(world.settle()) == before and world.reason == "Ready"


def test_a_stage_that_dies_with_its_node_waits_for_it_and_downloads_nothing():
    world = World(two_rigs()).settle()
    world.made, world.pods[0]["status"] = [], ended(1)
    world.set_ready("volta", False)
    assert world.settle(5, 10).reason == "WaitingForNodes" and not world.pods
    world.set_ready("volta", True)
    assert world.settle().where == ["turing", "volta"] and not downloads(world)
    world.pods[0]["status"] = ended(1)
    world.set_ready("volta", False)
    assert world.settle(seconds=30).where == ["turing", "volta-2"]
    assert world.status["lastFailure"]["reason"] == "NodeLost"


def test_a_lost_node_is_left_for_another_with_new_claims():
    world = World([*rig(), node("volta-2", "v100")]).settle()
    old = world.pods[1]
    world.set_ready("volta", False)
    assert world.settle(seconds=30).reason == "Ready" and world.where == ["turing", "volta-2"]
    assert old in world.all("Pod")
    assert all(volume(old, name) != volume(world.pods[1], name) for name in ("model", "cache"))
    assert (world.status["lastFailure"]["reason"], world.status["lastFailure"]["node"]) == ("NodeLost", "volta")


def test_with_nowhere_to_go_the_replica_returns_when_the_node_does():
    world = World().settle()
    world.set_ready("volta", False)
    assert world.settle(seconds=30).message == "Waiting for a node of type v100-32gb: volta is not ready."
    assert not world.pods
    world.made = []
    world.set_ready("volta", True)
    assert world.settle().reason == "Ready" and [each for each in world.made if each["kind"] == "Pod"] == world.pods


@pytest.mark.parametrize("stages", [ONE, None])
def test_after_a_loss_a_node_that_has_the_files_is_preferred(stages):
    world = visit(hoppers(stages=stages), "c")
    world.set_ready(world.where[0], False)
    assert world.settle(seconds=30).where == ["c"] and not downloads(world)


def test_the_files_count_for_more_than_the_kind_of_card():
    world = visit(World([node("a", "h100", 1), node("b", "h100", 1), node("c", "v100", 4)], stages=None), "c")
    del world.nodes[world.where[0]]
    assert world.settle(seconds=1).where == ["c"] and not downloads(world)


@pytest.mark.parametrize("survives", [True, False])
def test_a_node_that_returns_during_the_download_elsewhere_is_used_again(survives):
    world = hoppers().settle()
    (pod,), before, world.fates["download"] = world.pods, set(world.objects), LOADING
    world.set_ready("a", False)
    assert world.settle(seconds=30).reason == "Downloading" and world.pods == [pod]
    world.set_ready("a", True)
    pod["status"] = READY if survives else ended(255)
    assert world.settle(seconds=1).where == ["a"] and world.reason == "Ready" and (world.pods == [pod]) == survives
    assert not [name for _, name in set(world.objects) - before if "weights" in name or "download" in name]


def test_a_moved_replica_goes_back_when_the_node_with_the_files_returns():
    world = World([*rig(), node("volta-2", "v100")]).settle()
    world.fates["download"] = LOADING
    world.set_ready("volta", False)
    assert "on volta-2" in world.settle(seconds=30).message
    world.set_ready("volta", True)
    assert world.settle().where == ["turing", "volta"]


def test_chosen_stages_move_to_another_type():
    world = World([node("hopper", "h100", 2), node("volta", "v100", 4)], stages=None).settle()
    del world.nodes[gone := world.where[0]]
    assert world.settle(seconds=1).reason == "Ready" and gone not in world.where


def test_a_cordon_alone_moves_nothing():
    world = World(two_rigs()).settle()
    before, world.nodes["volta"]["spec"] = names(world), {"unschedulable": True}
    assert names(world.settle()) == before


@pytest.mark.parametrize("stages", [ONE, None])
@pytest.mark.parametrize(
    "fate",
    [
        ended(1, "error: CUDA error: uncorrectable ECC error encountered"),
        ended(137, reason="OOMKilled"),
        {"phase": "Failed", "reason": "UnexpectedAdmissionError"},
        LOADING,
    ],
)
def test_a_replica_leaves_the_nodes_on_which_it_never_starts(fate, stages):
    world = hoppers(stages=stages, progressDeadlineSeconds=30)
    world.fates["engine"] = lambda pod: READY if pod["spec"]["nodeName"] == "c" else fate
    if stages is None:  # the good node has other cards
        world.nodes["c"] = node("c", "v100", 4, "30Gi")
    assert world.settle(30, 40).reason == "Ready" and world.where == ["c"]
    assert world.status["placed"][0]["restarts"] == 4


def test_a_good_spec_that_surges_onto_a_bad_node_is_not_rolled_back():
    world = hoppers().settle()
    world.fates["engine"] = lambda pod: ended(1) if pod["spec"]["nodeName"] == "b" else READY
    assert world.edit(**SHORTER).settle(15, 10).reason == "Ready" and (world.where, world.least_ready) == (["c"], 1)


@pytest.mark.parametrize("fate, copies", [(ended(1), 5), (waiting("ErrImagePull", "not found"), 1)])
def test_a_spec_that_starts_nowhere_is_not_downloaded_everywhere(fate, copies):
    world = hoppers("abcdefgh")
    world.fates["engine"] = fate
    assert len(downloads(world.settle(50, 300))) == copies


def test_one_refusal_by_a_kubelet_that_has_just_restarted_moves_nothing():
    world = hoppers().settle()
    world.pods[0]["status"] = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    assert world.settle(seconds=1).where == ["a"]


@pytest.mark.parametrize("served_before", [False, True])
def test_a_missing_runtime_class_is_named_and_the_charts_fix_applies(served_before):
    world = hoppers("a")
    if served_before:
        world.settle().pods[0]["status"] = ended(1)
    world.fates["engine"] = lambda pod: READY if pod["spec"].get("runtimeClassName") else ended(1, NO_GPU)
    while world.step(300).reason != "RuntimeMissing" or world.status["placed"][0]["failures"] < 5:
        assert len(world.events) < 50
    assert "runtimeClassName: nvidia" in world.message and "change the driver" not in world.message
    world.values = Values.model_validate({"discovery": {"runtimeClassName": "nvidia"}})
    assert world.settle().reason == "Ready"


def test_the_charts_fix_reaches_a_pod_that_waits_and_spares_one_that_loads():
    fixed = Values.model_validate({"image": {"registry": "example.com"}})
    for fate, replaced in (waiting("ErrImagePull", "i/o timeout"), True), (LOADING, False):
        world = hoppers()
        world.fates["engine"] = fate
        before, world.values = names(world.settle()), fixed
        assert (names(world.settle()) != before) == replaced


def test_replicas_on_unlike_hardware_each_get_a_plan_and_roll_one_at_a_time():
    nodes = [node("hopper", "h100", 1), node("volta", "v100", 4), node("turing", "rtx8000")]
    world = World(nodes, stages=None, replicas=3).settle()
    summaries = {replica["plan"]["summary"] for replica in world.status["placed"]}
    assert world.reason == "Ready" and summaries == {"1xh100", "4xv100-32gb", "2xrtx8000"}
    assert set(world.status["plan"]["summary"].split("; ")) == summaries
    selector = world.objects["Service", "qwen"]["spec"]["selector"].items()
    assert all(selector <= pod["metadata"]["labels"].items() for pod in world.pods)
    world.made = []
    assert world.edit(**SHORTER).settle(20).reason == "Ready" and world.least_ready == 2 and not downloads(world)
    assert [flags(pod)["--max-model-len"] for pod in world.pods] == ["4096"] * 3
    assert len(world.all("ControllerRevision", "revision")) == 3
    assert len(world.edit(replicas=1).settle().all("ControllerRevision", "revision")) == 1


@pytest.mark.parametrize("memory, in_files", [("128Gi", False), ("63Gi", False), ("56Gi", True), ("30Gi", True)])
def test_a_node_with_one_card_holds_a_replica_with_experts_in_host_memory(memory, in_files):
    world = World([node("small", "v100", 1, memory)], stages=None).settle()
    (pod,), tiers = world.pods, world.status["plan"]["experts"]
    assert world.reason == "Ready" and "pinned" in tiers and ("file" in tiers) == in_files
    # The engine in that pod makes its own plan, from the flags and the memory that the pod was promised.
    asked = amount(pod["spec"]["containers"][0]["resources"]["requests"]["memory"])
    given = {
        name: flags(pod)[as_flag(name)] for name in ("expert_host_memory", "ple_host_memory", "snapshot_host_memory")
    }
    settings, census = Settings(**given, speculative_tokens=0), open_checkpoint("synthetic:nvfp4").census
    devices = expected_devices(read_cards("v100-32gb"), asked)
    found = describe(census, devices, settings, plan(census, devices, settings))
    assert found["host_memory"] < asked <= amount(memory) and found["max_model_len"] == 262_144
    assert (found["experts"]["file"] > 0) == in_files


def test_a_small_node_takes_a_further_replica_but_not_one_that_is_being_replaced():
    world = World([node("hopper", "h100", 1), node("small", "v100", 1)], stages=None).settle()
    assert world.where == ["hopper"] and "experts" not in world.status["plan"]
    assert world.edit(**SHORTER).settle(20).reason == "Ready" and world.where == ["hopper"]
    assert world.edit(replicas=2).settle(20).reason == "Ready" and sorted(world.where) == ["hopper", "small"]
    assert world.edit(engine={"maxModelLen": 8192}).settle(30).reason == "Ready"
    assert [flags(pod)["--max-model-len"] for pod in world.pods] == ["8192"] * 2


def test_a_rollback_gives_each_kind_of_hardware_its_own_plan_back():
    world = World([node("hopper", "h100", 1), node("volta", "v100", 4)], stages=None, replicas=2).settle()
    before = {pod["spec"]["nodeName"]: flags(pod) for pod in world.pods}
    world.fates["engine"] = lambda pod: ended(1) if "--max-model-len" in flags(pod) else READY
    assert world.edit(**SHORTER).settle(20, 10).reason == "RolledBack" and world.least_ready == 1
    assert {pod["spec"]["nodeName"]: flags(pod) for pod in world.pods} == before


def test_the_version_that_serves_moves_to_other_cards_while_a_later_spec_does_not_work():
    world = World([node("hopper", "h100", 1), node("volta", "v100", 4)], stages=None).settle()
    assert world.edit(engine={"maxModelLen": 10**9}).settle().reason == "DoesNotFit"
    del world.nodes[gone := world.where[0]]
    assert world.settle(seconds=1).status["readyReplicas"] == 1 and gone not in world.where


def test_an_old_replica_is_not_stopped_for_a_new_one_whose_node_is_away():
    world = hoppers().settle()
    (old,), world.fates["engine"] = world.pods, LOADING
    new = next(pod for pod in world.edit(**SHORTER).settle().pods if pod is not old)
    new["status"] = READY
    world.set_ready(new["spec"]["nodeName"], False)
    assert old in world.settle().pods
