"""A replica that serves is stopped only when all that can be known says that the next will start."""

import pytest

from flashover_operator.api.names import REPLICA, ROLE, label, name_of
from flashover_operator.api.values import Values
from flashover_operator.render import affinity
from tests.operator.world import (
    GPU,
    LOADING,
    READY,
    SHORTER,
    World,
    ended,
    engine,
    flags,
    names,
    node,
    note,
    resources,
    rig,
    two_rigs,
    volume,
    waiting,
)

pytestmark = pytest.mark.slow

CREATING = waiting("ContainerCreating")
GATED = {
    "phase": "Pending",
    "conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}],
    "gates": [{"name": "kueue.x-k8s.io/admission"}],
}


def crashing(log):
    return waiting("CrashLoopBackOff", lastState=ended(1, log)["containerStatuses"][0]["state"])


def tell(world, role, *notes):
    world.notes = {("Pod", name_of(pod)): list(notes) for pod in world.all("Pod", role)}
    return world


def only_new(fate):
    return lambda pod: fate if "--max-model-len" in flags(pod) else READY


@pytest.mark.parametrize(
    "fate, notes, reason, words",
    [
        (waiting("ErrImagePull", "manifest unknown"), [], "ImagePullFailed", "manifest unknown"),
        (CREATING, [note("FailedMount", 'secret "kyes" not found')], "CannotStart", '"kyes" not found'),
        (CREATING, [note("FailedMount", "references non-existent secret key: k")], "CannotStart", "secret key: k"),
        (CREATING, [note("FailedCreatePodSandBox", "no IP addresses")], "CannotStart", "no IP addresses"),
        (waiting("CreateContainerConfigError", 'configmap "c" not found'), [], "CannotStart", "configmap"),
        (crashing("error: The chat template has an error"), [], "CheckFailed", "chat template"),
        (CREATING, [note("Pulling", 'Pulling image "big"', "Normal")], "PullingImage", '"big"'),
        (GATED, [], "Queued", "kueue.x-k8s.io/admission"),
    ],
)
def test_the_old_replica_serves_until_the_check_passes(fate, notes, reason, words):
    world = World().settle()
    before, world.fates["check"] = names(world), fate
    tell(world.edit(**SHORTER).settle(3), "check", *notes).settle(4, 1000)
    assert (world.reason, names(world), world.least_ready) == (reason, before, 1) and words in world.message
    first, second = world.all("Pod", "check")
    first["status"] = ended(0)
    assert names(world.settle(3)) == before
    second["status"] = ended(0)
    assert world.settle().reason == "Ready" and world.all("Pod") == world.pods and names(world) != before


def test_a_check_is_the_engines_pod_without_its_cards_or_its_traffic():
    overrides = engine(image="other")
    overrides["podOverrides"]["spec"]["containers"].append({"name": "proxy", "image": "p", "ports": [{"hostPort": 80}]})
    world = World().settle().edit(apiKeySecret={"name": "keys", "key": "api"}, **overrides).settle()
    check, pod = next(each for each in world.made if label(each, ROLE) == "check"), world.pods[0]
    assert flags(check) == flags(pod) | {"--dry-run": ""} and check["spec"]["volumes"] == pod["spec"]["volumes"]
    assert [each["image"] for each in check["spec"]["containers"]] == ["other", "p"]
    assert check["spec"]["nodeName"] == pod["spec"]["nodeName"] and GPU not in str(resources(check))
    assert not label(check, REPLICA) and "hostPort" not in str(check) and check["spec"]["readinessGates"]


@pytest.mark.parametrize(
    "state, passes", [({"running": {}}, True), ({"waiting": {"reason": "ContainerCreating"}}, False)]
)
def test_a_check_waits_for_its_sidecars_to_start_and_not_to_end(state, passes):
    world = World().settle()
    statuses = [{"name": "a-proxy", "image": "p", "state": state}, *ended(0)["containerStatuses"]]
    world.fates["check"] = {"phase": "Running" if passes else "Pending", "containerStatuses": statuses}
    assert (world.edit(**SHORTER).settle().reason == "Ready") == passes


def apart_from(selector):
    terms = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}]
    return {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}}


@pytest.mark.parametrize("selector", [{}, {"matchLabels": {"app.kubernetes.io/name": "flashover"}}])
def test_a_check_keeps_away_from_what_the_engine_must_and_it_and_the_old_replica_bear_each_other(selector):
    world = World(podOverrides=apart_from(selector)).settle()
    old = world.pods[0]
    world.edit(model={"huggingFace": "maker/next"}).settle(20)
    errands = [each for each in world.made if each["kind"] == "Pod" and label(each, ROLE) != "engine"]
    check = next(each for each in errands if label(each, ROLE) == "check")
    another_model = {"metadata": {"labels": old["metadata"]["labels"] | {REPLICA: "other"}}}
    assert affinity.repels(check, another_model) and affinity.repels(world.pods[0], old)
    assert not affinity.repels(check, old) and not any(affinity.repels(old, each) for each in errands)


def test_a_check_is_bound_to_its_node_where_an_earlier_releases_pod_would_repel_it():
    world = World().settle()
    world.pods[0]["spec"] |= apart_from({})["spec"]
    world.fates["check"] = CREATING
    wanted = world.edit(**SHORTER).settle().decision.wanted
    assert [each["spec"].get("nodeName") for each in wanted if label(each, ROLE) == "check"] == ["turing", None]


def test_a_claim_that_only_one_pod_can_mount_does_not_block_the_check():
    world = World([node("a", "h100", 1)], stages=None, model={"claimName": "mine"})
    world.give_claim("mine", "ReadWriteOncePod")
    assert world.settle().edit(**SHORTER).settle().reason == "Ready"
    (check,) = (each for each in world.made if label(each, ROLE) == "check")
    assert volume(check, "model") == {"name": "model", "emptyDir": {}} and "--help" in flags(check)


def test_what_the_api_server_would_refuse_stops_nothing_and_downloads_nothing():
    world = World().settle()
    before, world.admission = names(world), lambda pod: "denied by policy" * ("--max-model-len" in flags(pod))
    assert world.edit(**SHORTER).settle(seconds=1000).reason == "AdmissionRefused" and names(world) == before
    assert "denied by policy" in world.message and world.all("Pod") == world.pods
    world.admission = lambda pod: ""
    assert world.settle().reason == "Ready"


@pytest.mark.parametrize(
    "given, words",
    [
        ({"requests": {"memory": "100Gi"}}, "above its limit"),
        ({"limits": {"memory": "1Gi"}}, "Raise the limit"),
        ({"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}}, "Raise the limit"),
        ({"requests": {GPU: 1}, "limits": {GPU: 1}}, "leaves 1 of 2 GPUs"),
    ],
)
def test_resources_that_cannot_work_stop_nothing(given, words):
    world = World().settle()
    before = names(world)
    assert world.edit(**engine(resources=given)).settle().reason == "InvalidSpec" and words in world.message
    assert names(world) == before


def test_a_lower_memory_limit_gets_a_plan_that_keeps_within_it():
    world = World(**engine(resources={"limits": {"memory": "30Gi"}})).settle()
    assert world.reason == "Ready" and world.status["plan"]["ple"].startswith("file")


def test_an_old_replica_that_is_drained_during_a_failing_check_moves_as_it_is():
    world = World([node(name, "h100", 1) for name in "ab"], stages=None, rollout={"strategy": "Replace"}).settle()
    world.fates["check"] = crashing("error: no good")
    world.fates["engine"] = only_new(ended(1))
    world.edit(**SHORTER).settle().nodes["a"]["spec"]["unschedulable"] = True
    del world.objects["Pod", names(world)[0]]
    assert world.settle(seconds=1).where == ["b"] and world.status["readyReplicas"] == 1
    assert world.reason == "CheckFailed"


def test_the_last_replica_that_serves_is_not_stopped_while_another_restarts():
    world = World([node(name, "h100", 1) for name in "ab"], stages=None, replicas=2).settle()
    world.fates["check"] = CREATING
    (check,) = world.edit(**SHORTER).settle().all("Pod", "check")
    other = next(pod for pod in world.pods if pod["spec"]["nodeName"] != check["spec"]["nodeName"])
    other["status"], check["status"], world.fates["engine"] = ended(1), ended(0), LOADING
    assert world.settle(seconds=1).least_ready == 1
    world.fates |= {"check": ended(0), "engine": READY}
    for pod in world.all("Pod", "check") + world.pods:
        pod["status"] = READY if pod in world.pods else ended(0)
    assert world.settle(15, 1).reason == "Ready" and world.least_ready == 1


@pytest.mark.parametrize(
    "fate, notes, reason, words",
    [
        (CREATING, [note("Pulling", 'Pulling image "big"', "Normal")], "PullingImage", 'Pulling image "big"'),
        (CREATING, [], "PullingImage", "to pull an-image"),
        (GATED, [], "Queued", "kueue.x-k8s.io/admission"),
    ],
)
def test_a_slow_pull_or_a_queue_is_waited_for(fate, notes, reason, words):
    world = World(two_rigs()).settle()
    world.fates["engine"] = lambda pod: fate if pod["spec"]["nodeName"] == "volta-2" else LOADING
    before = names(world.edit(**SHORTER).settle())
    assert tell(world, "engine", *notes).settle(5, 1000).reason == reason and words in world.message
    assert names(world) == before and "lastFailure" not in world.status
    for pod in world.pods:
        pod["spec"].pop("schedulingGates", None)
        if pod["status"]["phase"] == "Pending":  # it is given its time from now on
            pod["status"] = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "False"}]}
    assert names(world.settle(3, 20)) == before


def test_a_registry_that_is_busy_is_tried_until_the_deadline():
    world = World(two_rigs()).settle()
    world.fates["engine"] = only_new(waiting("ErrImagePull", "429 Too Many Requests"))
    before = names(world.edit(**SHORTER).settle())
    for pod in (each for each in world.pods if each["status"] != READY):
        pod["status"] = waiting("ImagePullBackOff", "Back-off pulling image")
    tell(world, "engine", note("Failed", "Failed to pull image: 429 Too Many Requests"))
    assert names(world.settle(5, 100)) == before and "Too Many Requests" in world.message
    assert world.step(901).reason == "RolledBack"


def test_a_sandbox_that_fails_again_and_again_is_no_progress():
    world = World()
    world.fates["engine"] = CREATING
    world.settle()
    for digit in "abc":
        tell(world, "engine", note("FailedCreatePodSandBox", f'no address for sandbox "{digit * 64}"')).step(500)
    assert world.reason == "Stalled" and "no address" in world.message


def test_a_missing_secret_ends_a_start_at_once():
    world = World()
    world.fates["engine"] = CREATING
    tell(world.settle(), "engine", note("FailedMount", 'SetUp failed for volume "key" : secret "kyes" not found'))
    assert world.step().reason == "CannotStart" and "kyes" in world.message


def test_surge_waits_for_spare_cards():
    world = World(rollout={"strategy": "Surge"}).settle()
    before = names(world)
    assert world.edit(**SHORTER).settle().reason == "WaitingForGPUs" and "rollout.strategy" in world.message
    assert names(world) == before
    world.nodes |= {name_of(each): each for each in two_rigs()}
    assert world.settle().reason == "Ready" and world.least_ready == 1


def test_surge_takes_the_cards_of_a_replica_that_does_not_serve():
    world = World(rollout={"strategy": "Surge"}).settle()
    world.pods[0]["status"] = ended(1)
    world.fates["engine"] = lambda pod: READY if "--max-model-len" in flags(pod) else ended(1)
    assert world.settle(seconds=10).edit(**SHORTER).settle(seconds=10).reason == "Ready"


def test_replace_leaves_spare_cards_alone_and_downloads_nothing():
    world = World(two_rigs()).settle()
    before, world.made = names(world), []
    assert names(world.edit(rollout={"strategy": "Replace"}).settle()) == before
    assert world.edit(**SHORTER).settle().reason == "Ready" and world.where == ["turing", "volta"]
    assert {label(each, ROLE) for each in world.made if each["kind"] == "Pod"} == {"check", "engine"}


@pytest.mark.parametrize("change", ["strategy", "cards"])
def test_a_replacement_that_has_not_begun_is_chosen_again(change):
    world = World([node("a", "h100", 2, "256Gi")], stages=[{"nodeType": "h100"}])
    world.taken, world.fates["check"] = {"a": {GPU: 1}}, CREATING
    before = names(world.settle())
    world.edit(**SHORTER).settle()
    if change == "strategy":
        assert world.edit(rollout={"strategy": "Surge"}).settle().all("Pod") == world.pods and names(world) == before
    world.taken = {}
    assert world.settle().reason == "Ready" and world.least_ready == 1


def test_a_rollback_is_tried_again_on_request():
    world = World(two_rigs()).settle()
    world.fates["engine"] = only_new(ended(1))
    assert world.edit(**SHORTER).settle(25, 100).reason == "RolledBack" and "rollout.retry" in world.message
    assert world.edit(rollout={"retry": 1}).step().reason != "RolledBack"
    assert world.settle(25, 100).reason == "RolledBack"
    world.fates["engine"], world.values = READY, Values.model_validate({"image": {"tag": "9"}})
    assert world.settle().reason == "RolledBack"  # an upgrade of the operator is no reason to risk it
    assert world.edit(rollout={"retry": 2}).settle().reason == "Ready" and "--max-model-len" in flags(world.pods[0])


def test_a_rollback_for_the_charts_image_ends_when_the_chart_is_corrected():
    world = World(two_rigs()).settle()
    world.values, world.fates["engine"] = Values.model_validate({"image": {"tag": "typo"}}), waiting("ErrImagePull")
    assert world.edit(**SHORTER).settle(15, 10).reason == "RolledBack"
    world.values, world.fates["engine"] = Values(), READY
    assert world.settle().reason == "Ready" and world.least_ready == 1


def test_pods_that_others_delete_do_not_roll_a_good_spec_back():
    world = World(rig()).settle()
    world.fates["engine"] = LOADING
    world.edit(**SHORTER)
    for _ in range(4):
        world.settle(6, 20).pods[0]["metadata"]["deletionTimestamp"] = "now"
        world.draining = True
        world.step().draining = False
    world.fates["engine"] = READY
    assert world.settle(seconds=20).reason == "Ready"


def test_a_check_has_the_resource_claims_that_the_old_replica_has_not_tried():
    old, new = ({"name": name, "resourceClaimName": name} for name in ("old", "new"))
    world = World(podOverrides={"spec": {"resourceClaims": [old]}}).settle()
    world.edit(podOverrides={"spec": {"resourceClaims": [old, new]}}).settle()
    assert [each["spec"]["resourceClaims"] for each in world.made if label(each, ROLE) == "check"] == [[new]] * 2


def test_a_readiness_gate_that_has_never_opened_stops_nothing_unless_the_rollout_says_so():
    world = World().settle()
    before = names(world)
    world.edit(podOverrides={"spec": {"readinessGates": [{"conditionType": "a.example/b"}]}}).settle()
    assert (world.reason, names(world)) == ("UntriedGate", before) and "a.example/b" in world.message
    assert world.edit(rollout={"unchecked": "Proceed"}).settle().reason == "Ready"
    assert world.edit(rollout={}, **SHORTER).settle().reason == "Ready"
