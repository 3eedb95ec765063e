"""Whether a model has routers, and whether its Service leads to them or straight to the replicas."""

from collections.abc import Sequence
from functools import cached_property

from flashover_operator.api.names import Object, condition, deleting, dig, name_of
from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Status
from flashover_operator.api.values import Values
from flashover_operator.reconcile import nodes
from flashover_operator.reconcile.observed import Observed, Obstacle
from flashover_operator.reconcile.quotas import Quotas
from flashover_operator.render import children, policies, routers

_DIRECT = "Requests go straight to the replicas"


class Routing:
    def __init__(self, seen: Observed, spec: Spec, status: Status, values: Values, quotas: Quotas) -> None:
        self._seen, self._spec, self._status, self._values, self._quotas = seen, spec, status, values, quotas
        self._exists = routers.name(seen.resource) in seen.own("StatefulSet")
        selector = dig(seen.own("Service"), name_of(seen.resource), "spec", "selector")
        self._in_use = selector == routers.labels(seen.resource)

    def render(self, engines: list[Object], waits: Sequence[Obstacle]) -> list[Object]:
        """Return the model's Service, its routers and its pool. `engines` are the pods that its replicas have."""
        resource, mode = self._seen.resource, self._spec.service.router
        asked = bool(self._spec.replicas) if mode == "Always" else mode == "Auto" and self._spec.replicas > 1
        hindrance = self._hindrance(engines, waits) if asked and mode == "Auto" else None
        wanted = asked and not hindrance and (self._exists or bool(self._status.ready_replicas))
        # Traffic goes to the routers once both are ready, and leaves them only when neither is.
        ready = sum(map(self._is_ready, self._seen.routers)) if self._exists else 0
        used = wanted and ready >= (1 if self._in_use else routers.COUNT)
        count = f"{ready} of {routers.COUNT} routers are ready"
        words = f"Requests go through the routers: {count}." if used else f"{_DIRECT}: {hindrance or count}."
        self._status.routing = words if asked else None
        made = [children.service(resource, self._spec.service, routers.labels(resource) if used else None)]
        if pool := self._spec.service.inference_pool:
            made.append(children.inference_pool(resource, pool))
        if wanted or (self._in_use and self._exists):  # they go only after the traffic has
            made += [*routers.services(resource), self._set]
            if self._values.network_policy.enabled:
                made += policies.router_policies(resource, open_to_all=not self._governed(engines))
        return made

    @cached_property
    def _set(self) -> Object:
        return routers.stateful_set(self._seen.resource, self._spec, self._values)

    def _hindrance(self, engines: list[Object], waits: Sequence[Obstacle]) -> str | None:
        if self._governed(engines):
            # Routers would let in whoever that policy keeps out, or else be shut in themselves.
            return (
                "a network policy of yours selects the model's pods. "
                "Admit its clients to the routers too, and set service.router to Always"
            )
        if any(wait.reason == "WaitingForQuota" for wait in waits) or (not self._exists and self._cramped()):
            return "the namespace's quota has no room for two routers beside them. Raise it"
        return None

    def _governed(self, engines: list[Object]) -> bool:
        pods = [self._set["spec"]["template"], *engines]
        return any(policies.governed(pod["metadata"]["labels"], self._seen.policies.values()) for pod in pods)

    def _cramped(self) -> bool:
        pods = [self._set["spec"]["template"]["spec"]] * routers.COUNT
        return bool(self._quotas.shortfall(pods, self._status.placed))

    def _is_ready(self, pod: Object) -> bool:
        node = self._seen.nodes.get(dig(pod, "spec", "nodeName"))
        return (
            bool(node and not nodes.unready(node) and not deleting(pod))
            and condition(pod, "Ready").get("status") == "True"
        )
