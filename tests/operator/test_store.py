import pytest

from flashover_operator.api.names import DEPLOYMENT, KIND, REPLICA
from flashover_operator.api.quantities import amount, requests
from flashover_operator.kube.store import Store
from flashover_operator.reconcile.ledger import Ledger


def service(version, uid="a", **metadata):
    labels = {"serving.flashover.dev/deployment": "qwen"}
    return {
        "kind": "Service",
        "metadata": {"name": "s", "namespace": "ai", "uid": uid, "resourceVersion": str(version), "labels": labels}
        | metadata,
    }


def test_a_late_event_undoes_neither_a_write_nor_a_deletion():
    store = Store()
    assert store.put(service(10)) and not store.put(service(9, labels={}))
    assert store.children(("ai", "qwen")) == [service(10)]
    assert store.remove(service(11)) and not store.put(service(11)) and not store.children(("ai", "qwen"))
    assert store.put(service(12, "b")) and not store.remove(service(11)) and store.all("Service") == [service(12, "b")]


def test_a_listing_finds_a_missed_deletion_but_spares_what_is_newer():
    store = Store()
    store.put(service(10))
    assert store.prune("Service", set(), 9) == store.prune("Service", {"a"}, 10) == []
    assert store.prune("Service", set(), 10) == [service(10)] and not store.all("Service")


def test_a_child_that_lost_its_labels_is_known_by_its_owner():
    store = Store()
    store.remove(service(1))  # as a watch by label reports it
    store.put(service(2, labels={}, ownerReferences=[{"kind": "ModelDeployment", "name": "qwen"}]))
    assert store.children(("ai", "qwen"))


def test_a_policy_is_someone_elses_unless_a_resource_owns_it():
    store, kind = Store(), {"kind": "NetworkPolicy"}
    store.put(service(1) | kind)  # with a label that was copied
    assert list(store.foreign_policies("ai")) == ["s"] and not store.foreign_policies("web")
    store.put(service(2, ownerReferences=[{"kind": KIND, "name": "qwen"}]) | kind)
    assert not store.foreign_policies("ai")


def test_the_ledger_follows_replicas_and_pods_and_counts_nothing_twice():
    def model(version, *ids):
        seats = [{"node": "n", "requests": {"card": 2}}]
        placed = [{"id": each, "revision": "r", "seats": seats, "since": "2026-01-01T00:00:00Z"} for each in ids]
        return service(version, name="qwen") | {"kind": KIND, "status": {"placed": placed}}

    def cards(name, own=()):
        return ledger.taken(("ai", name), own)["n"]["card"]

    spec = {"nodeName": "n", "containers": [{"resources": {"limits": {"card": 2}}}]}
    pod = service(2, "p", labels={DEPLOYMENT: "qwen", REPLICA: "a"}) | {"kind": "Pod", "spec": spec}
    ledger = Ledger(store := Store())
    store.put(model(1, "a", "b"))
    store.put(pod)
    assert (cards("other"), cards("qwen", {"p"}), cards("qwen")) == (4, 0, 2)  # the last is an earlier resource's pod
    store.put(model(3))
    assert cards("other") == 2
    store.remove(pod)
    assert cards("other") == 0


def test_a_nodes_heartbeat_is_no_news():
    def node(version, status):
        conditions = [{"type": "Ready", "status": status, "lastHeartbeatTime": version}]
        return {
            "kind": "Node",
            "metadata": {"name": "n", "uid": "n", "resourceVersion": version},
            "status": {"conditions": conditions},
        }

    store = Store()
    assert [store.put(node(*each)) for each in (("1", "True"), ("2", "True"), ("3", "Unknown"))] == [True, False, True]


@pytest.mark.parametrize(
    "text, resource, value",
    [
        ("1500m", "cpu", 1500),
        ("0.5", "cpu", 500),
        ("1.5Gi", "", 3 << 29),
        ("2G", "", 2 * 10**9),
        ("1e3", "", 1000),
        ("100m", "", 1),
        ("1Ei", "", 1 << 60),
    ],
)
def test_quantities(text, resource, value):
    assert amount(text, resource) == value


def test_requests_are_counted_as_the_scheduler_counts_them():
    def container(memory, **more):
        return {"resources": {"requests": {"memory": memory}, "limits": {"memory": 99, "example.com/card": 1}}} | more

    spec = {
        "containers": [container(1), container(2)],
        "initContainers": [container(4, restartPolicy="Always")],
        "overhead": {"memory": 8},
    }
    assert requests(spec) == {"memory": 15, "example.com/card": 3}
    assert requests(spec | {"initContainers": [container(20)]})["memory"] == 28


def test_of_other_pods_only_their_requests_are_kept():
    def pod(number, version, phase="Running"):
        container = {"env": [{"name": "A", "value": "a" * 5000}], "resources": {"limits": {"nvidia.com/gpu": 1}}}
        metadata = {"name": str(number), "namespace": "web", "uid": str(number), "resourceVersion": str(version)}
        spec = {"nodeName": "n", "containers": [container]}
        return {"kind": "Pod", "metadata": metadata, "spec": spec, "status": {"phase": phase}}

    store = Store()
    for each in pod(1, 1), pod(2, 2), pod(3, 3), pod(1, 4), pod(2, 5, "Succeeded"):
        store.put(each)
    assert store.load == {"n": {"nvidia.com/gpu": 2}} and len(str(store.all("Pod"))) < 1000
    assert store.remove(pod(3, 6)) and store.load == {"n": {"nvidia.com/gpu": 1}}
