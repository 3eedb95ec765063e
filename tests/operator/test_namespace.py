"""What a namespace's owner may have set up: quotas, limit ranges and network policies."""

import pytest

from flashover_operator.api.names import ROLE, label
from flashover_operator.api.quantities import amount, limits, requests
from flashover_operator.api.values import Values
from tests.operator.world import (
    GPU,
    HUB,
    LOADING,
    SHORTER,
    World,
    ended,
    engine,
    names,
    node,
    resources,
    two_rigs,
    waiting,
)

CARDS = f"requests.{GPU}"
OPEN = {"ports": [{"port": 8000, "protocol": "TCP"}]}


def made(world, role):
    return [each for each in world.made if label(each, ROLE) == role]


@pytest.mark.parametrize("key", [CARDS, "requests.memory", "requests.cpu", "limits.memory", "pods", "count/pods"])
def test_a_quota_that_equals_the_model_gets_a_replacement_in_place(key):
    world = World(two_rigs()).settle()
    world.quota = {key: 0}
    world.quota = {key: int(world._quota()["status"]["used"][key].rstrip("m"))}
    assert world.edit(**SHORTER).settle(seconds=5).reason == "Ready" and world.where == ["turing", "volta"]
    assert "lastFailure" not in world.status and bool(made(world, "check")) == key.startswith("requests.")


def test_a_quota_that_comes_during_a_surge_turns_it_into_a_replacement():
    world = World(two_rigs()).settle()
    world.fates["download"] = LOADING
    world.edit(**SHORTER).settle().quota = {CARDS: 4}
    for pod in world.settle().all("Pod", "download"):
        pod["status"] = ended(0)
    assert world.settle().reason == "Ready" and "lastFailure" not in world.status


def test_a_spec_that_the_quota_cannot_hold_stops_nothing():
    world = World([node("a", "h100", 4, "512Gi")], stages=[{"nodeType": "h100"}]).settle()
    before, world.quota = names(world), {CARDS: 1}
    world.edit(stages=[{"nodeType": "h100", "gpus": 2}]).settle()
    assert (world.reason, names(world)) == ("WaitingForQuota", before)
    assert world.message == f"Waiting for 2 of {CARDS} in the quota team, which leaves 1."


def test_chosen_stages_and_further_replicas_keep_within_the_quota():
    world = World([node("a", "h100", 2, "1Ti")], stages=None, replicas=2)
    world.quota = {CARDS: 1}
    assert world.settle().reason == "WaitingForQuota" and len(world.pods) == 1 and "lastFailure" not in world.status


@pytest.mark.parametrize("quota", [{"limits.cpu": 4000}, {"limits.cpu": 64_000}, {"limits.memory": 200 << 30}])
def test_a_quota_on_limits_gets_them_from_jobs_checks_and_engines(quota):
    world = World([node("volta", "v100", 4, "30Gi")], stages=[{"nodeType": "v100-32gb", "gpus": 4}])
    world.quota = quota
    assert world.settle().reason == "Ready" and "lastFailure" not in world.status
    assert world.edit(**SHORTER).settle(seconds=5).reason == "Ready" and "lastFailure" not in world.status
    if quota.get("limits.cpu") == 64_000:  # the server and the scheduler need cores too
        assert limits(world.pods[0]["spec"])["cpu"] == 10_000 and made(world, "check")


def test_without_a_quota_no_core_is_limited():
    world = World().settle()
    assert not [pod for pod in world.made if pod["kind"] == "Pod" and "cpu" in resources(pod)["limits"]]


@pytest.mark.parametrize(
    "bounds",
    [
        {"default": {"cpu": "500m", "memory": "64Mi"}},
        {"min": {"cpu": "250m", "memory": "512Mi"}},
        {"default": {"cpu": "3"}, "max": {"cpu": "3"}, "maxLimitRequestRatio": {"cpu": "1500m"}},
    ],
)
def test_every_pod_keeps_within_a_limit_range(bounds):
    world = World()
    world.limit_ranges = {"usual": {"spec": {"limits": [{"type": "Container"} | bounds]}}}
    assert world.settle().edit(**SHORTER).settle().reason == "Ready"
    for pod in (each for each in world.made if each["kind"] == "Pod"):
        for key in "cpu", "memory":
            figure = {name: amount(each[key], key) for name, each in bounds.items() if key in each}
            request, limit = requests(pod["spec"])[key], limits(pod["spec"]).get(key) or figure.get("default", 1e18)
            assert figure.get("min", 0) <= request <= limit <= figure.get("max", 1e18)
            assert "maxLimitRequestRatio" not in figure or 1000 * limit <= request * figure["maxLimitRequestRatio"]


def test_a_crashed_pod_is_not_kept_where_it_would_keep_the_next_out():
    world = World().settle()
    world.quota, world.pods[0]["status"] = {"count/pods": 2}, ended(1)
    assert world.settle(seconds=1).reason == "Ready"


@pytest.mark.parametrize(
    "spec, opened",
    [
        (None, True),
        ({"podSelector": {}, "policyTypes": ["Ingress"]}, False),
        ({"podSelector": {"matchLabels": {"team": "ai"}}, "policyTypes": ["Ingress", "Egress"]}, False),
        ({"podSelector": {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}}, False),
        ({"podSelector": {"matchLabels": {"team": "web"}}, "policyTypes": ["Ingress"]}, True),
        ({"podSelector": {}, "policyTypes": ["Egress"]}, True),
    ],
)
def test_the_port_is_open_to_all_only_while_no_other_policy_decides(spec, opened):
    world = World(podOverrides={"metadata": {"labels": {"team": "ai"}}})
    world.home = "system"
    (policy,), before = world.settle().all("NetworkPolicy"), names(world)
    world.policies = {"theirs": {"metadata": {}, "spec": spec}} if spec else {}
    own, *others, operator = world.step().all("NetworkPolicy")[0]["spec"]["ingress"]
    assert others == [OPEN] * opened and names(world) == before
    assert own == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    assert all(
        policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in world.pods
    )
    assert operator == OPEN | {
        "from": [
            {
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "system"}},
                "podSelector": {"matchLabels": {"app.kubernetes.io/name": "flashover-operator"}},
            }
        ]
    }
    world.policies = {}
    assert OPEN in world.step().all("NetworkPolicy")[0]["spec"]["ingress"]


def test_the_operator_can_read_a_downloads_progress_in_a_closed_namespace():
    world = World(model=HUB)
    world.home, world.fates["download"] = "system", LOADING
    world.policies = {"deny": {"metadata": {}, "spec": {"podSelector": {}}}}
    labels = world.settle().all("Pod", "download")[0]["metadata"]["labels"].items()
    (policy,) = (p for p in world.all("NetworkPolicy") if p["spec"]["podSelector"]["matchLabels"].items() <= labels)
    assert [list(rule["from"][0]) for rule in policy["spec"]["ingress"]] == [["namespaceSelector", "podSelector"]]
    assert OPEN not in [rule for each in world.all("NetworkPolicy") for rule in each["spec"]["ingress"]]


def test_stages_are_checked_in_turn_where_the_quota_counts_one_more_pod():
    world = World().settle()
    world.quota = {"count/pods": 3}
    assert world.edit(**SHORTER).settle(15).reason == "Ready" and len(made(world, "check")) == 2
    assert not [event for event in world.events if event.warning]


@pytest.mark.parametrize(
    "edit",
    [
        {"apiKeySecret": {"name": "typo", "key": "api"}},
        {"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "typo", "key": "a"}}}]},
        {"podOverrides": {"spec": {"containers": [{"name": "engine", "envFrom": [{"secretRef": {"name": "typo"}}]}]}}},
        {"podOverrides": {"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "typo"}}]}}},
    ],
)
@pytest.mark.slow
def test_secrets_and_claims_are_looked_for_where_the_quota_has_no_room_for_a_check(edit):
    world = World().settle()
    before, world.quota, world.missing_secrets = names(world), {"pods": 2}, {"typo"}
    assert names(world.edit(**edit).settle(6, 20)) == before and "typo. Create it" in world.message
    world.missing_secrets = set()
    world.give_claim("typo", "ReadWriteMany")
    assert (world.settle(3, 20).reason, names(world)) == ("Unchecked", before)
    assert world.edit(rollout={"unchecked": "Proceed"}).settle(seconds=20).reason == "Ready"
    assert not made(world, "check")


@pytest.mark.parametrize(
    "edit, words",
    [
        (engine(image="typo"), "the image typo"),
        ({"apiKeySecret": {"name": "keys", "key": "typo"}}, "apiKeySecret"),
        ({"env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "typo", "key": "a"}}}]}, "env"),
        (engine(envFrom=[{"configMapRef": {"name": "typo"}}]), "envFrom of the container engine"),
        (engine(args=["--typo"]), "args of the container engine"),
        ({"podOverrides": {"spec": {"volumes": [{"name": "v", "configMap": {"name": "typo"}}]}}}, "volumes"),
        ({"podOverrides": {"spec": {"imagePullSecrets": []}}}, "imagePullSecrets"),
        ({"engine": {"chatTemplate": "{% typo %}"}}, "engine.chatTemplate"),
    ],
)
@pytest.mark.slow
def test_what_is_new_and_cannot_be_checked_waits_for_room_in_the_quota(edit, words):
    login = {"spec": {"imagePullSecrets": [{"name": "login"}]}}
    world = World(apiKeySecret={"name": "keys", "key": "api"}, podOverrides=login, rollout={"strategy": "Replace"})
    before, world.quota = names(world.settle()), {"pods": 2}
    assert (world.edit(**edit).settle(5, 500).reason, names(world)) == ("Unchecked", before)
    assert words in world.message and "rollout.unchecked" in world.message
    world.quota = {"pods": 3}
    assert world.settle(15).reason == "Ready" and len(made(world, "check")) == 2


def test_the_charts_new_image_is_unchecked_too_and_what_has_served_is_not():
    world = World(apiKeySecret={"name": "keys", "key": "api"}, **engine(args=["--verbose"])).settle()
    world.quota = {"pods": 2}
    assert world.edit(**SHORTER).settle(seconds=5).reason == "Ready"
    world.values = Values.model_validate({"image": {"tag": "typo"}})
    assert world.edit(engine={}).settle(seconds=5).reason == "Unchecked"
    assert "what is new: the image flashover:typo-cuda12. " in world.message


@pytest.mark.parametrize(
    "edit, role", [(engine(image="typo"), "check"), ({"model": {"huggingFace": "a/b"}}, "inspect")]
)
def test_a_failing_errand_does_not_keep_a_replica_that_restarts_out_of_the_quota(edit, role):
    world = World([node("a", "h100", 1)], stages=None).settle()
    world.quota, world.fates[role] = {"pods": 1}, waiting("ErrImagePull")
    (pod,) = world.edit(**edit).settle(4, 20).pods
    pod["status"], world.fates["engine"] = ended(1), LOADING
    (again,) = world.settle(12, 1).settle(3, 20).pods
    assert made(world, role) and again["status"] == LOADING and again["spec"]["containers"] == pod["spec"]["containers"]
