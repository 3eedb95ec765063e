"""One pass over a resource, as a pure function: the same observations always give the same decision."""

from dataclasses import dataclass

from flashover_operator.api.names import REPLICA, ROLE, Object, claims_of, deleting, dig, ended, label, name_of
from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Failure, Status
from flashover_operator.api.values import Values
from flashover_operator.reconcile.cordons import copy_ahead
from flashover_operator.reconcile.delays import puzzling
from flashover_operator.reconcile.following import Follower
from flashover_operator.reconcile.moving import Mover
from flashover_operator.reconcile.observed import Observed, Obstacle
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.reconcile.remains import remains
from flashover_operator.reconcile.report import Event, Report
from flashover_operator.reconcile.revisions import Revisions
from flashover_operator.reconcile.rollout import Rollout
from flashover_operator.reconcile.roster import Roster
from flashover_operator.reconcile.routing import Routing
from flashover_operator.reconcile.starting import Starter
from flashover_operator.reconcile.storage import Files
from flashover_operator.render import children, policies


@dataclass(frozen=True)
class Decision:
    status: Status
    wanted: list[Object]  # in the order in which to make them
    unwanted: list[Object]
    patches: list[tuple[Object, Object]]  # each an object that exists, and what to merge into it
    failures: list[Failure]
    events: list[Event]
    curious: list[Object]  # pods whose /health the next pass wants
    puzzling: list[Object]  # objects whose events it wants
    trials: list[Object]  # pods on which it wants the API server's verdict
    secrets: list[Object]  # those of which it wants to know whether they exist
    settled: bool  # nothing will change soon, unless an object does


def decide(seen: Observed, values: Values) -> Decision:
    return _Pass(seen, values).run()


class _Pass:
    def __init__(self, seen: Observed, values: Values) -> None:
        self.seen, self.values, self.resource = seen, values, seen.resource
        self.spec = spec = Spec.model_validate(seen.resource["spec"])
        self.status = status = Status.model_validate(seen.resource.get("status", {}))
        self.wanted: list[Object] = []
        self.cluster = Cluster(seen, values)
        self.files = Files(seen, spec, values, self.cluster, self.wanted, status.placed)
        self.revisions = Revisions(seen, status, values, self.cluster, self.files)
        self.roster = Roster(seen, status, self.revisions)
        self.starter = Starter(seen, spec, status, self.cluster, self.revisions, self.roster, self.wanted)

    def run(self) -> Decision:
        seen, spec, status, values, roster = self.seen, self.spec, self.status, self.values, self.roster
        follower = Follower(seen, spec, status, values, roster)
        mover = Mover(seen, values, self.cluster, self.revisions, roster)
        rollout = Rollout(spec, status, values, self.cluster, self.revisions, roster)
        report, unplanned = Report(seen, spec, status, self.revisions, self.cluster.fleet), None
        self.revisions.restore()
        follower.follow()
        rollout.judge(follower.failures)
        mover.review(follower)
        try:
            rollout.aim()
        except Obstacle as obstacle:
            unplanned = obstacle
        rollout.scale()
        self.starter.start(self.files, mover)
        copy_ahead(seen, self.revisions, roster, self.files)
        if self.starter.crowded_by([each for each in self.wanted if each["kind"] == "Pod"]):
            self.wanted[:] = [each for each in self.wanted if each["kind"] != "Pod"]  # they come back afterwards
        self._render()
        report.write(unplanned, roster.waits)
        ready, curious, kept = status.conditions[0], self._curious(), self._remains(follower.failures)
        unsure = curious or any(replica.doubted for replica in roster) or not all(ended(pod) for pod, _ in kept)
        return Decision(
            status=status,
            wanted=self.wanted,
            unwanted=self._unwanted([pod for pod, _ in kept], converged=ready.status == "True"),
            patches=[(pod, patch) for pod, patch in kept if patch],
            failures=follower.failures,
            events=report.events(follower.failures),
            curious=curious,
            puzzling=puzzling(seen),
            trials=self.starter.trials,
            secrets=self.starter.secrets,
            settled=ready.reason in ("Ready", "ScaledToZero") and not unsure,
        )

    def _render(self) -> None:
        resource, placed, wanted, used = self.resource, self.status.placed, self.wanted, self.revisions.in_use()
        wanted += [children.record(resource, name, "revision", revision) for name, revision in used.items()]
        if any(len(each.templates) > 1 for each in used.values()) or any(len(each.seats) > 1 for each in placed):
            wanted.append(children.peers_service(resource))
        if self.spec.replicas > 1 and placed:
            wanted.append(children.disruption_budget(resource, placed))
        engines = {replica.id: self.starter.pods(replica) for replica in placed if replica.revision in used}
        planned = [pod for pods in engines.values() for pod in pods]
        routing = Routing(self.seen, self.spec, self.status, self.values, self.cluster.quotas)
        wanted += routing.render(planned, self.roster.waits)
        if self.values.network_policy.enabled:
            wanted += self._policies(planned)
        wanted += [pod for replica in placed if replica.running for pod in engines.get(replica.id, [])]

    def _policies(self, planned: list[Object]) -> list[Object]:
        """A replica that is draining still needs its own."""
        seen = self.seen

        def governed(pods: list[Object]) -> bool:
            return any(policies.governed(pod["metadata"]["labels"], seen.policies.values()) for pod in pods)

        by_replica: dict[str, list[Object]] = {replica.id: [] for replica in self.status.placed}
        for pod in planned + [each for each in seen.own("Pod", "engine").values() if not ended(each)]:
            if replica := label(pod, REPLICA):
                by_replica.setdefault(replica, []).append(pod)
        made = [
            policies.replica_policy(self.resource, replica, not governed(pods), seen.home)
            for replica, pods in sorted(by_replica.items())
        ]
        if seen.home and governed([each for each in self.wanted if label(each, ROLE) == "download"]):
            made.append(policies.downloads_policy(self.resource, seen.home))
        if any(label(each, ROLE) == "lend" for each in self.wanted):
            made.append(policies.lenders_policy(self.resource))
        return made

    def _remains(self, failures: list[Failure]) -> list[tuple[Object, Object | None]]:
        waiting = len([replica for replica in self.roster if replica.running]) < self.spec.replicas
        if not self.spec.replicas or ((waiting or self.roster.waits) and self.cluster.quotas.counts_ended_pods()):
            return []
        return list(remains(self.seen, [*failures, *filter(None, [self.status.last_failure])]))

    def _unwanted(self, crashed: list[Object], converged: bool) -> list[Object]:
        used = list(self.revisions.in_use().values())
        kept = {(each["kind"], name_of(each)) for each in self.wanted + crashed}
        kept |= {("Pod", name) for replica in self.roster if replica.running for name in self.roster.pod_names(replica)}
        sources = {self.spec.model.identity, *(revision.inspected for revision in used)}
        kept |= {("ControllerRevision", children.inspection_name(self.resource, each)) for each in sources}
        found = self.seen.own("Pod")
        pods = [each for each in found.values() if not ended(each) and not deleting(each)]
        pods += [each for each in self.wanted if each["kind"] == "Pod" and name_of(each) not in found]
        kept |= {("PersistentVolumeClaim", name) for pod in pods for name in claims_of(pod)}

        def needed(child: Object) -> bool:
            if (child["kind"], name_of(child)) in kept:
                return True
            if child["kind"] == "PersistentVolumeClaim":
                return not self.cluster.claims.spent(child, used, converged)
            return not child["metadata"].get("ownerReferences")  # `kubectl expose` copies labels to what is not ours

        return [child for child in self.seen.children if not needed(child) and not deleting(child)]

    def _curious(self) -> list[Object]:
        found, names = self.seen.own("Pod"), list(self.seen.own("Pod", "download"))
        for replica in (each for each in self.roster if not each.doubted):
            if replica.phase == "Starting" or (replica.phase == "Ready" and replica.warm is None):
                names += self.roster.pod_names(replica)
        return [found[name] for name in names if dig(found, name, "status", "podIP") and not ended(found[name])]
