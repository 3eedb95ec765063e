"""Failures, rollouts and repairs."""

from copy import deepcopy
from itertools import combinations

import pytest

from flashover.spec.errors import DriverError, EngineError, blame
from flashover.spec.verdict import last_words
from flashover_operator.api.names import REPLICA, label, name_of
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

ECHO = ended(1, last_words(blame(1, EngineError("Nothing has come from it for 8 seconds."))), at="2026-01-01T00:00:08Z")


def unschedulable(message):
    return {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}


@pytest.mark.parametrize(
    "first, last, reason, words",
    [
        (ECHO, ended(137, reason="OOMKilled"), "OOMKilled", "lack of memory"),
        (
            ECHO,
            {"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory"},
            "Evicted",
            "low on memory",
        ),
        (ended(0), READY | {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, "Evicted", "evicted"),
        (LOADING, waiting("ImagePullBackOff", "manifest unknown"), "ImagePullFailed", "manifest unknown"),
        (ECHO, ended(1, "The NVIDIA driver on your system is too old\nerror: no GPUs"), "DriverMismatch", "too old"),
        (
            LOADING,
            ended(128, "nvidia-container-cli: unsatisfied condition: cuda>=13.0", "StartError"),
            "DriverMismatch",
            "cuda>=13.0",
        ),
        (
            LOADING,
            {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no devices"},
            "AdmissionRefused",
            "no devices",
        ),
        (LOADING, waiting("CreateContainerConfigError", 'secret "a" not found'), "CannotStart", "not found"),
        (ended(1, last_words(blame(1, EngineError("out of range")))), READY, "Crashed", "out of range"),
        (LOADING, ended(1, "error: Node 0 is a name in this sentence"), "Crashed", "this sentence"),
        (LOADING, ended(1, last_words(DriverError("It lacks sm_70."))), "DriverMismatch", "lacks sm_70"),
        (ECHO, ended(137, "Loading"), "Crashed", "signal 9"),
        (ECHO, ended(255, "error: no good"), "Crashed", "no good"),
        (READY, ended(0), "Stopped", "told to stop"),
    ],
)
def test_the_first_cause_is_recorded_and_the_whole_replica_restarts(first, last, reason, words):
    world = World().settle()
    before = names(world)
    world.pods[0]["status"], world.pods[1]["status"] = first, last
    failure = world.step().status["lastFailure"]
    assert (failure["stage"], failure["node"], failure["reason"]) == (1, "volta", reason) and words in failure[
        "message"
    ]
    assert world.reason == reason and world.events[-1].warning and not world.pods
    assert world.settle(seconds=1).reason == "Ready" and set(before).isdisjoint(names(world))


def test_the_last_log_lines_are_kept():
    world = World().settle()
    world.pods[0]["status"] = ended(1, "\n".join(f"line {number}" for number in range(80)))
    assert world.step().status["lastFailure"]["log"].splitlines() == [f"line {number}" for number in range(60, 80)]


def test_a_pod_that_the_api_server_refuses_frees_the_other_stages_gpus():
    world = World()
    world.refusals = {("Pod", names(World().settle())[1]): "violates PodSecurity"}
    assert world.settle().reason == "AdmissionRefused" and "PodSecurity" in world.message and not world.pods


def test_the_back_off_doubles_up_to_a_limit_and_is_forgiven():
    world, pauses = World().settle(), []
    for served in [0] * 10 + [3600]:
        world.step().step(served).pods[0]["status"] = ended(1)
        pauses.append(next(2**power for power in range(12) if deepcopy(world).step().step(2**power).pods))
        world.step().step(300)
    assert pauses == [2, 4, 8, 16, 32, 64, 128, 256, 512, 512, 2]


def test_half_a_replica_gives_its_gpus_up_and_tries_another_node():
    world = World([*rig(), node("volta-2", "v100")])
    world.fates["engine"] = lambda pod: (
        unschedulable(f"1 Insufficient {GPU}.") if pod["spec"]["nodeName"] == "volta" else READY
    )
    assert "Waiting for 2 of nvidia.com/gpu" in world.settle().message and len(world.pods) == 2
    assert world.step(100).reason == "WaitingForGPUs" and not world.pods
    assert world.settle(seconds=1).where == ["turing", "volta-2"]


def test_a_slow_load_goes_on_and_a_stuck_one_does_not():
    world = World()
    world.fates["engine"] = LOADING
    before = names(world.settle())
    for done in range(20):
        world.health = {name: {"status": "loading", "phase": "weights", "done": done, "total": 20} for name in before}
        assert names(world.step(800)) == before and f"weights, {5 * done}%" in world.message
    assert world.step(901).reason == "Stalled" and not world.pods


def test_a_rollout_with_no_spare_gpu_waits_for_its_own_to_drain():
    world = World().settle()
    world.draining = True
    assert world.edit(**SHORTER).settle().reason == "WaitingForOldPods" and not world.pods
    assert len(world.all("NetworkPolicy")) == 2
    world.draining = False
    assert world.settle().reason == "Ready" and flags(world.pods[0])["--max-model-len"] == "4096"
    assert len(world.all("NetworkPolicy")) == 1


@pytest.mark.parametrize("stages", [{}, {"stages": None}])
def test_a_rollout_with_spare_gpus_never_stops_serving(stages):
    world = World(two_rigs(), **stages).settle()
    assert world.edit(**SHORTER).settle().reason == "Ready" and world.least_ready == 1
    assert {flags(pod)["--max-model-len"] for pod in world.pods} == {"4096"}


def test_two_replicas_with_no_spare_gpu_roll_one_at_a_time():
    world = World(two_rigs(), replicas=2).settle()
    assert world.edit(**SHORTER).settle(20).reason == "Ready" and world.least_ready == 1
    assert [flags(pod)["--max-model-len"] for pod in world.pods] == ["4096"] * 4


def test_one_new_replica_may_take_the_gpus_of_two_old_ones():
    world = World([node("a", "h100", 4, "512Gi")], stages=[{"nodeType": "h100", "gpus": 2}], replicas=2).settle()
    assert world.edit(stages=[{"nodeType": "h100", "gpus": 4}]).settle().status["readyReplicas"] == 1
    assert world.reason == "WaitingForGPUs" and world.status["plan"]["summary"] == "4xh100"


def test_a_spec_that_cannot_be_planned_leaves_the_running_version_alone_and_repaired():
    world = World().settle()
    before = names(world)
    assert (
        world.edit(stages=[{"nodeType": "v100-32gb", "gpus": 2}], engine={"expertDeviceMemory": "1Ti"}).settle().reason
        == "DoesNotFit"
        and names(world) == before
    )
    assert {each["type"]: (each["status"], each["observedGeneration"]) for each in world.status["conditions"]} == {
        "Ready": ("False", 2),
        "Available": ("True", 2),
        "Planned": ("False", 2),
    }
    del world.objects["Pod", before[1]]
    assert world.settle(seconds=1).status["readyReplicas"] == 1 and world.where == ["turing", "volta"]


@pytest.mark.parametrize("fate", [ended(1, "error: no good"), LOADING])
@pytest.mark.parametrize("nodes", [rig, two_rigs])
def test_a_version_that_never_becomes_ready_is_rolled_back(fate, nodes):
    world = World(nodes()).settle()
    good = world.status["revision"]
    world.fates["engine"] = lambda pod: fate if "--max-model-len" in flags(pod) else READY
    assert world.edit(**SHORTER).settle(25, 100).reason == "RolledBack"
    assert (world.status["revision"], world.status["readyReplicas"], world.least_ready) == (good, 1, nodes is two_rigs)
    assert world.edit(engine={"maxNumSeqs": 4}).settle().reason == "Ready" and world.status["revision"] != good


def test_a_spec_that_fails_only_in_a_new_place_is_not_taken_for_a_bad_one():
    world = World([node("a", "h100", 4, "512Gi"), node("b", "v100", 4, "256Gi")], stages=None).settle()
    good, (first,) = world.status["revision"], world.where
    world.fates["engine"] = ended(1)
    del world.nodes[first]
    assert world.settle(25, 100).status["revision"] != good and world.reason != "RolledBack"
    world.fates["engine"] = READY
    assert world.settle(seconds=300).reason == "Ready"


def test_a_first_version_has_nothing_to_go_back_to_and_keeps_trying():
    world = World()
    world.fates["engine"] = ended(1)
    world.settle(20, 300).fates["engine"] = READY
    assert world.settle(seconds=300).reason == "Ready"


def test_ten_upgrades_leave_one_revision():
    world = World().settle()
    count = len(world.objects)
    for length in range(1000, 1010):
        assert world.edit(engine={"maxModelLen": length}).settle(6).reason == "Ready"
    assert len(world.objects) == count and len(world.all("ControllerRevision", "revision")) == 1


def test_gpus_taken_during_a_download_are_given_up():
    world = World([*rig(), node("volta-2", "v100")])
    world.fates["download"] = LOADING
    world.settle().taken = {"volta": {GPU: 1}}
    assert world.settle().message.endswith("0% on turing, volta-2 will copy from turing.")


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_budget_keeps_one_whole_replica_of_several(count):
    world = World(
        [node("a", "h100", 8, "1Ti"), node("b", "h100", 8, "1Ti")], stages=[{"nodeType": "h100"}] * 2, replicas=count
    ).settle()
    budgets = world.all("PodDisruptionBudget")
    assert len(budgets) == (count > 1)
    for budget in budgets:
        allowed = len(world.pods) - budget["spec"]["minAvailable"]
        assert allowed >= 1 and all(
            len({label(pod, REPLICA) for pod in gone}) < count for gone in combinations(world.pods, allowed)
        )
        assert len(set(world.where)) == 2


def test_scaling_down_keeps_the_replica_that_is_ready():
    world = World(two_rigs(), replicas=2).settle()
    world.pods[0]["status"] = LOADING
    sick = label(world.pods[0], REPLICA)
    assert world.edit(replicas=1).settle().reason == "Ready" and label(world.pods[0], REPLICA) != sick


def test_a_new_operator_changes_nothing_and_repairs_from_the_stored_revision():
    world = World().settle()
    before = deepcopy((world.objects, world.status))
    world.values = Values.model_validate({"image": {"tag": "9.9"}})
    assert (world.settle(seconds=1000).objects, world.status) == before
    del world.objects["Pod", names(world)[0]], world.objects["Service", "qwen"]
    assert world.settle(seconds=1).reason == "Ready" and ("Service", "qwen") in world.objects
    assert {pod["spec"]["containers"][0]["image"] for pod in world.pods} == {"flashover:0.1.0-cuda12"}


def test_a_deleted_revision_is_made_again_without_a_restart():
    world = World().settle()
    before = names(world)
    del world.objects["ControllerRevision", world.status["revision"]]
    assert names(world.settle()) == before and ("ControllerRevision", world.status["revision"]) in world.objects


def test_what_only_has_a_childs_labels_is_left_alone():
    world = World().settle()
    for child in world.all("Service") + world.all("PersistentVolumeClaim", "weights"):
        copy = {"kind": child["kind"], "metadata": {"name": "copy", "labels": child["metadata"]["labels"]}}
        world.objects[child["kind"], "copy"] = copy
    assert world.step().decision.unwanted == []


def test_a_revision_of_an_unknown_version_stops_the_pass():
    world = World().settle()
    world.objects["ControllerRevision", world.status["revision"]]["data"]["version"] = 2
    with pytest.raises(ValueError, match="version"):
        world.step()


def test_the_service():
    world = World(service={"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}}).settle()
    service = world.objects["Service", "qwen"]
    selects = [service["spec"]["selector"].items() <= pod["metadata"]["labels"].items() for pod in world.pods]
    assert selects == [True, False]
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == ("LoadBalancer", {"a": "b"})
    assert world.status["address"] == "http://qwen.ai.svc:80/v1"
    for outside, host in ({"hostname": "qwen.example"}, "qwen.example"), ({"ip": "2001:db8::1"}, "[2001:db8::1]"):
        service["status"] = {"loadBalancer": {"ingress": [outside]}}
        assert world.step().status["address"] == f"http://{host}:80/v1"


def test_a_deleted_revision_that_cannot_be_made_again_restarts_nothing():
    world = World().settle()
    before, world.values = names(world), Values.model_validate({"image": {"tag": "9.9"}})
    del world.objects["ControllerRevision", world.status["revision"]]
    assert names(world.settle()) == before and world.reason == "Ready" and len(world.all("Service")) == 2
    world.pods[0]["status"] = ended(1)
    assert world.settle(seconds=1).reason == "Ready" and "9.9" in world.pods[0]["spec"]["containers"][0]["image"]


def test_a_crashed_stages_pod_stays_for_its_log_and_is_in_nothings_way():
    world = World().settle()
    first, last = world.pods
    first["status"], last["status"] = ECHO, ended(1, "error: no good")
    assert world.settle(seconds=1).reason == "Ready" and world.all("Pod", "crashed") == [first, last]
    assert world.status["lastFailure"]["pods"] == [name_of(first), name_of(last)]
    assert not world.objects["Service", "qwen"]["spec"]["selector"].items() <= first["metadata"]["labels"].items()
    del world.objects["Pod", names(world)[0]]  # a later failure that has no log of its own
    assert world.settle(seconds=3600).all("Pod", "crashed") == [first, last]
    assert not world.step(86_400).all("Pod", "crashed")


def test_the_stage_at_fault_is_ended_and_not_deleted_if_it_still_runs():
    running = LOADING | {"containerStatuses": [{"name": "engine", "state": {"running": {}}}]}
    for draining in False, True:
        world = World().settle()
        first, last = world.pods
        first["status"], last["status"], world.draining = ECHO, running, draining
        assert world.settle(seconds=3).reason == "Ready"
        assert (last in world.all("Pod", "crashed")) != draining  # one that will not end must give up its cards


def test_only_the_latest_crashes_are_kept_and_a_rollback_keeps_them():
    world = World()
    world.fates["engine"] = ended(1)
    assert len(world.settle(20, 300).all("Pod", "crashed")) == 3 * 2
    world = World().settle()
    world.fates["engine"] = lambda pod: ended(1) if "--max-model-len" in flags(pod) else READY
    assert world.edit(**SHORTER).settle(15, 10).reason == "RolledBack" and world.all("Pod", "crashed")


def test_a_kept_pod_does_not_hold_a_claim_that_is_being_deleted():
    world = World().settle()
    world.pods[0]["status"] = ended(1)
    (crashed,) = world.step().all("Pod", "crashed")
    claim = volume(crashed, "model")["persistentVolumeClaim"]["claimName"]
    world.objects["PersistentVolumeClaim", claim]["metadata"]["deletionTimestamp"] = "now"
    assert not world.step().all("Pod", "crashed")


def test_a_sidecar_that_the_kubelet_restarts_does_not_end_the_replica():
    world = World().settle()
    before, crash = names(world), ended(1)["containerStatuses"][0]["state"]
    world.pods[0]["status"] = LOADING | {
        "containerStatuses": [{"name": "engine", "state": {"running": {}}}],
        "initContainerStatuses": [{"name": "proxy", "state": crash}],
    }
    assert names(world.settle(seconds=1)) == before
