"""Rollouts and scaling on several nodes, which may be unlike, and may come and go meanwhile."""

import pytest

from flashover_operator.api.quantities import amount
from tests.operator.world import GPU, LOADING, READY, SHORTER, World, ended, flags, names, node, resources, waiting

pytestmark = pytest.mark.slow

NO_SECRET = waiting("CreateContainerConfigError", 'secret "x" not found')
BLIPS = {
    "not ready": lambda found: found["status"]["conditions"][0].update(status="Unknown"),
    "cordoned": lambda found: found["spec"].update(unschedulable=True),
    "tainted": lambda found: found["spec"].update(taints=[{"key": "disk-pressure", "effect": "NoSchedule"}]),
    "no device plugin": lambda found: found["status"]["allocatable"].update({GPU: "0"}),
}


def large(name):
    return node(name, "h100", 1, "256Gi")


def small(name):
    return node(name, "v100", 1)


def fleet(*nodes, **spec):
    return World(nodes, stages=None, **spec).settle(20)


def is_new(pod):
    return flags(pod).get("--max-model-len") == "4096"


def pass_checks(world):
    world.fates["check"], world.least_ready = ended(0), None
    for pod in world.all("Pod", "check"):
        pod["status"] = ended(0)
    return world.settle(20)


@pytest.mark.parametrize("lost", "ab")
def test_a_replica_that_is_lost_while_a_check_waits_comes_back_on_a_spare_node(lost):
    world = fleet(*map(large, "abc"), replicas=2, rollout={"strategy": "Replace"})
    world.fates |= {"check": NO_SECRET, "engine": lambda pod: NO_SECRET if is_new(pod) else READY}
    world.edit(**SHORTER).settle().set_ready(lost, False)
    assert world.settle(16, 30).status["readyReplicas"] == 2 and lost not in world.where
    world.fates["engine"] = READY
    assert pass_checks(world.edit(rollout={"strategy": "Replace", "retry": 1})).reason == "Ready"
    assert world.least_ready == 1


def test_a_spare_node_that_comes_during_a_check_is_used():
    world = fleet(large("a"))
    world.fates["check"] = NO_SECRET
    world.edit(**SHORTER).settle().nodes["b"] = large("b")
    assert pass_checks(world).reason == "Ready" and (world.where, world.least_ready) == (["b"], 1)


@pytest.mark.parametrize("works_on", ["hopper", "volta"])
def test_a_spec_that_starts_on_only_one_kind_of_card_is_rolled_back(works_on):
    world = fleet(large("hopper"), node("volta", "v100", 4), replicas=2)
    proven = world.status["lastReadyRevision"]
    world.fates["engine"] = lambda pod: ended(1) if is_new(pod) and pod["spec"]["nodeName"] != works_on else READY
    assert world.edit(**SHORTER).settle(30, 10).reason == "RolledBack" and world.least_ready == 1
    assert world.status["readyReplicas"] == 2 and not any(map(is_new, world.pods))
    assert world.status["lastReadyRevision"] == proven


@pytest.mark.parametrize("blip", BLIPS)
def test_an_edit_during_a_blip_does_not_move_a_replica_to_a_small_node(blip):
    world = fleet(large("a"), small("s"))
    before = names(world)
    BLIPS[blip](world.nodes["a"])
    assert names(world.edit(**SHORTER).settle(5, 1)) == before and len(world.status["placed"]) == 1
    world.nodes["a"] = large("a")
    assert world.settle().reason == "Ready" and world.where == ["a"]


def test_a_small_node_takes_a_replica_whose_own_is_lost_or_is_ruled_out_by_the_spec():
    world = fleet(large("a"), small("s"))
    world.set_ready("a", False)
    assert world.edit(**SHORTER).settle(12, 30).reason == "Ready" and world.where == ["s"]
    only = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "s"}}}
    world = fleet(large("a"), small("s")).edit(podOverrides=only).settle()
    assert (world.reason, world.where) == ("Ready", ["s"])


def test_scaling_down_keeps_the_cards_that_hold_the_experts():
    world = fleet(small("s"))
    world.nodes["a"] = large("a")
    assert world.edit(replicas=2).settle().edit(replicas=1).settle().where == ["a"]


@pytest.mark.parametrize("other, strategy", [(small, "Auto"), (large, "Replace"), (large, "Surge")])
def test_scaling_down_in_the_edit_of_a_rollout_leaves_no_gap(other, strategy):
    world = fleet(large("a"), other("b"), replicas=2, rollout={"strategy": strategy})
    world.fates["engine"], world.draining = LOADING, True
    world.edit(replicas=1, **SHORTER).settle().draining = False
    (new,) = filter(is_new, world.settle().pods)
    new["status"] = READY
    assert world.settle().reason == "Ready" and world.least_ready == 1 and world.pods == [new]
    assert "experts" not in world.status["plan"]


def test_surge_moves_a_small_replica_to_a_spare_small_node_and_waits_for_cards_for_the_other():
    world = fleet(large("a"), small("s"), small("t"), replicas=2, rollout={"strategy": "Surge"})
    assert world.edit(**SHORTER).settle(20).reason == "WaitingForGPUs" and world.least_ready == 2
    assert {pod["spec"]["nodeName"]: is_new(pod) for pod in world.pods} == {"a": False, "t": True}


@pytest.mark.parametrize("gib", [16, 30])
def test_a_small_node_pins_nearly_all_that_its_memory_allows_and_its_revision_can_be_made_again(gib):
    world = fleet(node("s", "v100", 1, f"{gib}Gi"))
    assert gib - 2.5 < amount(resources(world.pods[0])["requests"]["memory"]) / 2**30 <= gib - 0.5
    del world.objects[key := ("ControllerRevision", world.status["revision"])]
    assert key in world.step().objects


def test_a_lower_memory_request_gets_a_plan_that_keeps_within_it_or_stops_nothing():
    def asking(size):
        return {"spec": {"containers": [{"name": "engine", "resources": {"requests": {"memory": size}}}]}}

    world = fleet(node("s", "v100", 1, "32Gi"))
    before = names(world)
    assert world.edit(podOverrides=asking("2Gi")).settle().reason == "InvalidSpec" and names(world) == before
    assert "Raise the request" in world.message
    assert world.edit(podOverrides=asking("16Gi")).settle().reason == "Ready"
    assert 0 < int(flags(world.pods[0])["--expert-host-memory"]) < amount("14Gi")


@pytest.mark.parametrize(
    "edit, words",
    [
        ({"podOverrides": {"spec": {"nodeSelector": {"zone": "typo"}}}}, "No node of type v100-32gb has zone=typo"),
        ({"podOverrides": {"spec": {"resources": {"limits": {"memory": "2Gi"}}}}}, "above its limit of 2"),
        ({"engine": {"stageLayers": [24, 24]}}, "engine.stageLayers lists 2 stages, and 1 card cannot"),
    ],
)
def test_a_mistake_is_named_as_the_resource_has_it_and_stops_nothing(edit, words):
    world = fleet(small("s"))
    before = names(world)
    assert words in world.edit(**edit).settle().message and names(world) == before


def test_a_node_with_too_little_context_is_passed_over_unless_the_spec_asks_for_so_little():
    tiny = node("tiny", gpus=1, labels={f"{GPU}.product": "NVIDIA-GeForce-RTX-2080-Ti", f"{GPU}.memory": "11264"})
    world = fleet(large("a"), tiny, replicas=2)
    assert (
        world.where == ["a"] and "On tiny, " in world.message and "tokens of context" in world.status["passedOver"][0]
    )
    assert world.edit(**SHORTER).settle(20).reason == "Ready" and "passedOver" not in world.status
    before = next(pod for pod in world.pods if pod["spec"]["nodeName"] == "tiny")
    assert "On tiny, this spec does not fit" in world.edit(engine={"maxModelLen": 262_144}).settle(20).message
    assert before in world.pods


@pytest.mark.parametrize("stages", [None, [{"nodeType": "h100"}]])
def test_a_replica_that_waits_says_whether_other_cards_will_do(stages):
    world = World([node("a", "h100", 1)], stages=stages, replicas=2).settle()
    assert world.reason == "WaitingForGPUs" and ("Other cards" in world.message) == (not stages)
