"""Network policies. They add up, so one that opened a port to all would undo whatever the namespace's own refuse."""

from collections.abc import Iterable, Mapping

from flashover_operator.api.names import (
    DEPLOYMENT,
    MANAGER,
    PORT,
    REPLICA,
    ROLE,
    ROUTER_STATUS_PORT,
    Object,
    dig,
    name_of,
)
from flashover_operator.api.selectors import matches
from flashover_operator.render.children import child, engines, leaders

_HTTP = {"ports": [{"port": PORT, "protocol": "TCP"}]}


def governed(labels: Mapping[str, str], policies: Iterable[Object]) -> bool:
    """Whether one of these policies, which are someone else's, decides what may reach a pod with these labels."""
    return any(
        "Ingress" in dig(policy, "spec", "policyTypes", default=["Ingress"])
        and matches(dig(policy, "spec", "podSelector", default={}), labels)
        for policy in policies
    )


def replica_policy(resource: Object, replica: str, open_to_all: bool, home: str | None) -> Object:
    """NCCL and Gloo take any free port and check no secret, so only the replica may reach them."""
    own = {"matchLabels": engines(resource) | {REPLICA: replica}}
    ingress: list[Object] = [{"from": [{"podSelector": own}]}, *([_HTTP] if open_to_all else []), *_operator(home)]
    return _policy(resource, replica, own, ingress)


def downloads_policy(resource: Object, home: str) -> Object:
    """Lets the operator read the progress of downloads that another policy has shut in."""
    jobs = {"matchLabels": {DEPLOYMENT: name_of(resource), ROLE: "download"}}
    return _policy(resource, "downloads", jobs, _operator(home))


def lenders_policy(resource: Object) -> Object:
    """Lenders also ask for a proof of the link secret, since not every network plugin enforces this."""
    lenders, downloads = ({"matchLabels": {DEPLOYMENT: name_of(resource), ROLE: role}} for role in ("lend", "download"))
    return _policy(resource, "lenders", lenders, [{"from": [{"podSelector": downloads}]} | _HTTP])


def router_policies(resource: Object, open_to_all: bool) -> list[Object]:
    """The routers may reach the replicas. What they tell each other has no secret, so only they may reach that port."""
    routers = {"matchLabels": {DEPLOYMENT: name_of(resource), ROLE: "router"}}
    own = {"from": [{"podSelector": routers}]}
    anyone = {"ports": [{"port": port, "protocol": "TCP"} for port in (PORT, ROUTER_STATUS_PORT)]}
    return [
        _policy(resource, "router", routers, [own, *([anyone] if open_to_all else [])]),
        _policy(resource, "routed", {"matchLabels": leaders(resource)}, [own | _HTTP]),
    ]


def _operator(home: str | None) -> list[Object]:
    """An operator outside the cluster has no pod to admit."""
    peer = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": home}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": MANAGER}},
    }
    return [{"from": [peer]} | _HTTP] if home else []


def _policy(resource: Object, suffix: str, selector: Object, ingress: list[Object]) -> Object:
    spec = {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress}
    name = f"{name_of(resource)}-{suffix}"
    return child(resource, "networking.k8s.io/v1", "NetworkPolicy", name, "isolation") | {"spec": spec}
