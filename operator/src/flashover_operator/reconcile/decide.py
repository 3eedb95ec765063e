"""One pass over a resource, as a pure function: the same observations always give the same decision."""

from dataclasses import dataclass

from flashover_operator.api.names import NODE, REPLICA, ROLE, Object, condition, deleting, dig, label, name_of
from flashover_operator.api.records import Revision
from flashover_operator.api.spec import Spec, intent
from flashover_operator.api.status import Condition, Failure, Status
from flashover_operator.api.values import Values
from flashover_operator.reconcile.observed import Observed, Obstacle
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.reconcile.planning import Planner
from flashover_operator.reconcile.replicas import Replicas, describe, ended
from flashover_operator.reconcile.storage import Files
from flashover_operator.render import children, pods

_ATTEMPTS = 3  # failed starts after which a new revision is rolled back
_NO_FAULT = (
    "Ready",
    "Inspecting",
    "Preparing",
    "Downloading",
    "Starting",
    "RollingOut",
    "WaitingForOldPods",
    "ScaledToZero",
)


@dataclass(frozen=True)
class Event:
    warning: bool
    reason: str
    message: str


@dataclass(frozen=True)
class Decision:
    status: Status
    wanted: list[Object]  # in the order in which to make them
    unwanted: list[Object]
    failures: list[Failure]
    events: list[Event]
    curious: list[Object]  # pods whose /health the next pass wants
    settled: bool  # nothing will change until an object does


def decide(seen: Observed, values: Values) -> Decision:
    return _Pass(seen, values).run()


class _Pass:
    def __init__(self, seen: Observed, values: Values) -> None:
        self.seen, self.values, self.resource = seen, values, seen.resource
        self.spec, self.intent = Spec.model_validate(seen.resource["spec"]), intent(seen.resource["spec"])
        self.status = Status.model_validate(seen.resource.get("status", {}))
        stored = seen.own("ControllerRevision", "revision")
        self.revisions = {name: Revision.model_validate(each["data"]) for name, each in stored.items()}
        self.wanted: list[Object] = []
        self.cluster, self.files = Cluster(seen, values), Files(seen, self.spec, values, self.wanted)
        self.replicas = Replicas(seen, self.spec, self.status, self.revisions, self.cluster)

    def run(self) -> Decision:
        status, unplanned = self.status, None
        self.replicas.watch()
        self._judge_rollout()
        try:
            status.revision = self._target()
        except Obstacle as obstacle:
            unplanned = obstacle  # whatever runs goes on
        if status.revision in self.revisions:
            self.replicas.scale(status.revision)
        self.replicas.start(self.files)
        self._render()
        self._describe()
        status.conditions = self._conditions(unplanned)
        ready = status.conditions[0]
        curious = self._curious()
        settled = ready.reason in ("Ready", "ScaledToZero") and not curious
        unwanted = self._unwanted(converged=ready.status == "True")
        return Decision(status, self.wanted, unwanted, self.replicas.failures, self._events(ready), curious, settled)

    def _judge_rollout(self) -> None:
        status = self.status
        new = [replica for replica in status.placed if replica.revision == status.revision]
        if any(replica.phase == "Ready" for replica in new):
            status.last_ready_revision = status.revision
        stalled = {failure.replica for failure in self.replicas.failures if failure.reason == "Stalled"}
        if (
            status.revision != status.last_ready_revision
            and self.revisions.keys() >= {status.revision, status.last_ready_revision}
            and any(replica.failures >= _ATTEMPTS or replica.id in stalled for replica in new)
        ):
            failed, last = (self.revisions[name or ""].intent for name in (status.revision, status.last_ready_revision))
            status.rolled_back = failed if failed != last else None  # otherwise only its place was at fault
            status.revision = status.last_ready_revision
        if status.rolled_back != self.intent:
            status.rolled_back = None

    def _target(self) -> str | None:
        """A stored revision stands for as long as it has a replica or a place for one."""
        status = self.status
        if status.rolled_back:
            cause = f" {describe(status.last_failure)}" if status.last_failure else ""
            raise Obstacle("RolledBack", f"This spec never became ready, so the one before it runs.{cause}")
        names = (name for name in (status.revision, status.last_ready_revision) if name in self.revisions)
        known = next((name for name in names if self.revisions[name].intent == self.intent), None)
        if self.spec.replicas == 0:
            return known or status.revision
        if known and (any(r.revision == known for r in status.placed) or self.cluster.fits(self.revisions[known])):
            return known
        try:
            self.files.check_classes()
            inspection = self.files.inspection(self.cluster)
            revision = Planner(self.resource, self.spec, inspection, self.cluster, self.values).revision()
        except Obstacle:
            if known:
                return known
            raise
        name = children.record_name(self.resource, "revision", revision.dump())
        self.revisions[name] = revision
        return name

    def _in_use(self) -> dict[str, Revision]:
        status = self.status
        names = {status.revision, status.last_ready_revision, *(replica.revision for replica in status.placed)}
        return {name: revision for name, revision in self.revisions.items() if name in names}

    def _render(self) -> None:
        resource, placed, wanted, used = self.resource, self.status.placed, self.wanted, self._in_use()
        wanted += [children.record(resource, name, "revision", revision) for name, revision in used.items()]
        wanted.append(children.service(resource, self.spec.service))
        if any(len(revision.templates) > 1 for revision in used.values()):
            wanted.append(children.peers_service(resource))
        if self.spec.replicas > 1 and placed:
            wanted.append(children.disruption_budget(resource, placed))
        if self.values.network_policy.enabled:  # a replica that is draining still needs its own
            draining = {label(pod, REPLICA) for pod in self.seen.own("Pod", "engine").values() if not ended(pod)}
            ids = {replica.id for replica in placed} | set(filter(None, draining))
            wanted += [children.network_policy(resource, each) for each in sorted(ids)]
        for replica in placed:
            if replica.running and (revision := used.get(replica.revision)):
                wanted += [pods.engine_pod(resource, revision, replica, stage) for stage in range(len(replica.seats))]

    def _unwanted(self, converged: bool) -> list[Object]:
        """Weights go only once another version serves, and compile caches never."""
        used = self._in_use().values()
        kept = {(each["kind"], name_of(each)) for each in self.wanted}
        kept |= {("Pod", name) for r in self.status.placed if r.running for name in self.replicas.pod_names(r)}
        sources = {self.spec.model.identity, *(revision.inspected for revision in used)}
        kept |= {("ControllerRevision", children.inspection_name(self.resource, each)) for each in sources}

        def outdated(claim: Object) -> bool:
            node = dig(claim, "metadata", "annotations", NODE)
            current = {children.weights_name(self.resource, each.files, node) for each in used if each.files}
            return bool(node) and name_of(claim) not in current

        def needed(child: Object) -> bool:
            if child["kind"] != "PersistentVolumeClaim":  # `kubectl expose` copies labels to what is not ours
                return (child["kind"], name_of(child)) in kept or not child["metadata"].get("ownerReferences")
            return label(child, ROLE) != "weights" or not converged or not outdated(child)

        return [child for child in self.seen.children if not needed(child) and not deleting(child)]

    def _curious(self) -> list[Object]:
        found, names = self.seen.own("Pod"), list(self.seen.own("Pod", "download"))
        for replica in self.status.placed:
            if replica.phase == "Starting" or (replica.phase == "Ready" and replica.warm is None):
                names += self.replicas.pod_names(replica)
        return [found[name] for name in names if dig(found, name, "status", "podIP") and not ended(found[name])]

    def _describe(self) -> None:
        status, metadata = self.status, self.resource["metadata"]
        revision = self.revisions.get(status.revision or "")
        status.observed_generation = metadata["generation"]
        status.replicas, status.ready_replicas = len(status.placed), sum(r.phase == "Ready" for r in status.placed)
        status.selector = ",".join(f"{key}={value}" for key, value in children.leaders(self.resource).items())
        status.plan, status.commit = (revision.plan, revision.commit) if revision else (None, None)
        outside = dig(self.seen.own("Service"), metadata["name"], "status", "loadBalancer", "ingress") or [{}]
        host = outside[0].get("hostname") or outside[0].get("ip") or f"{metadata['name']}.{metadata['namespace']}.svc"
        status.address = f"http://{f'[{host}]' if ':' in host else host}:{self.spec.service.port}/v1"

    def _conditions(self, unplanned: Obstacle | None) -> list[Condition]:
        status, wait = self.status, unplanned or self._wait()
        serving = f"{status.ready_replicas} of {self.spec.replicas} replicas serve."
        faults = {
            "Ready": (wait, serving),
            "Available": (None if status.ready_replicas else Obstacle("NotServing", serving), serving),
            "Planned": (unplanned, status.plan.summary if status.plan else ""),
        }
        since = {(each.type, each.status): each.last_transition_time for each in status.conditions}
        return [
            Condition(
                type=kind,
                status="False" if fault else "True",
                reason=fault.reason if fault else kind,
                message=fault.message if fault else message,
                observed_generation=status.observed_generation,
                last_transition_time=since.get((kind, "False" if fault else "True"), self.seen.now),
            )
            for kind, (fault, message) in faults.items()
        ]

    def _events(self, ready: Condition) -> list[Event]:
        events = [Event(True, failure.reason, describe(failure)) for failure in self.replicas.failures]
        told = {event.reason for event in events} | {condition(self.resource, "Ready").get("reason")}
        if ready.reason not in told:
            events.append(Event(ready.reason not in _NO_FAULT, ready.reason, ready.message))
        return events

    def _wait(self) -> Obstacle | None:
        placed = self.status.placed
        for (kind, name), refusal in self.seen.refusals.items():
            if kind not in ("Pod", "PersistentVolumeClaim"):
                return Obstacle("ChildRefused", f"The {kind} {name} was refused: {refusal}")
        if self.replicas.waits:
            return self.replicas.waits[0]
        if not self.spec.replicas:
            return Obstacle("ScaledToZero", "No replica is wanted.")
        rolling = any(replica.revision != self.status.revision for replica in placed)
        for replica in placed:
            if replica.phase != "Ready":
                progress = f": {replica.progress}" if replica.progress else ""
                return Obstacle("RollingOut" if rolling else "Starting", f"Replica {replica.id} is starting{progress}.")
        return Obstacle("RollingOut", "Old replicas are being replaced.") if rolling else None
