"""The life of each replica, and the order in which a rollout replaces them.

Preparing -> Starting -> Ready, and from either of the last two to BackOff, and then to Preparing again.
"""

from collections import Counter
from contextlib import suppress
from datetime import datetime

from flashover_operator.api.names import Object, condition, dig, digest, name_of
from flashover_operator.api.quantities import Amounts, requests
from flashover_operator.api.records import Revision
from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Failure, Phase, Replica, Status
from flashover_operator.reconcile import nodes
from flashover_operator.reconcile.diagnosis import Trouble, first_cause, trouble, unschedulable
from flashover_operator.reconcile.observed import Observed, Obstacle
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.reconcile.storage import Files, percent

_LONGEST_BACK_OFF = 300  # seconds, as are the next two
_STEADY = 600  # a replica that has served for this long is forgiven its earlier failures
_SCHEDULING = 90  # that some pods may hold their GPUs while another has no node
_NODES_FAULT = ("Evicted", "AdmissionRefused", "DriverMismatch", "Unschedulable", "WaitingForGPUs")


class Replicas:
    """Edits `status.placed` in place."""

    def __init__(
        self, seen: Observed, spec: Spec, status: Status, revisions: dict[str, Revision], cluster: Cluster
    ) -> None:
        self._seen, self._spec, self._status, self._revisions, self._cluster = seen, spec, status, revisions, cluster
        self._pods = seen.own("Pod")  # by name alone, since a label may have been edited
        self.failures: list[Failure] = []
        self.waits: list[Obstacle] = []

    def pod_names(self, replica: Replica) -> list[str]:
        return [replica.pod_name(name_of(self._seen.resource), stage) for stage in range(len(replica.seats))]

    def watch(self) -> None:
        """Note what has become ready or has failed, and give up the seats that are no longer of use."""
        for replica in list(self._status.placed):
            gone = [stage for stage, seat in enumerate(replica.seats) if nodes.lost(self._seen.nodes.get(seat.node))]
            if gone:
                self._fail(replica, gone[0], Trouble("NodeLost", "The node is gone, or is not ready."))
                self._drop(replica)
            elif replica.running:
                self._follow(replica)
            elif not (revision := self._revisions.get(replica.revision)) or not self._cluster.fits(
                revision, self._beside(replica), replica.seats
            ):
                self._drop(replica)

    def scale(self, goal: str) -> None:
        """Move toward the wanted number of replicas of `goal`. During a rollout, one moves at a time."""
        wanted, placed = self._spec.replicas, self._status.placed
        by_worth = sorted(placed, key=lambda replica: (replica.phase != "Ready", not replica.running))
        new, old = [r for r in by_worth if r.revision == goal], [r for r in by_worth if r.revision != goal]
        serving = [r for r in old if r.phase == "Ready" or r.revision == self._status.last_ready_revision]
        serving = serving[: max(0, wanted - sum(replica.phase == "Ready" for replica in new))]
        for replica in new[wanted:] + [each for each in old if each not in serving]:
            self._drop(replica)
        for _ in range(wanted - len(new)):
            if serving and any(replica.phase != "Ready" for replica in placed if replica.revision == goal):
                return
            try:
                placed.append(self._place(goal, serving))
            except Obstacle as obstacle:
                self.waits.append(obstacle)
                return

    def start(self, files: Files) -> None:
        for replica in list(self._status.placed):
            if replica.running or replica not in self._status.placed:
                continue
            try:
                self._start(replica, files)
            except Obstacle as obstacle:
                self.waits.append(obstacle)

    def _follow(self, replica: Replica) -> None:
        names, now = self.pod_names(replica), self._seen.now
        pods = [self._pods.get(name) for name in names]
        if cause := first_cause([self._trouble(replica, name) for name in names]):
            self._fail(replica, *cause)
        elif all(pod and condition(pod, "Ready").get("status") == "True" for pod in pods):
            self._enter(replica, "Ready")
            health = self._seen.health.get(names[0], {})
            if isinstance(health.get("warm"), bool) and isinstance(health.get("boot_seconds"), int | float):
                replica.warm, replica.boot_seconds = health["warm"], round(health["boot_seconds"], 1)
        else:
            self._enter(replica, "Starting")
            steps = [self._step(name) for name in names]
            progress = "; ".join(f"stage {stage} {step}" for stage, step in enumerate(steps))
            if progress != replica.progress:
                replica.progress, replica.since = progress, now
            elif _seconds(replica.since, now) > self._spec.progress_deadline_seconds:
                stage = min(
                    range(len(steps)), key=lambda stage: (steps[stage] == "is ready", names[stage] in self._seen.health)
                )
                waited = f"It made no progress for {self._spec.progress_deadline_seconds} seconds: {progress}."
                self._fail(replica, stage, Trouble("Stalled", waited))

    def _trouble(self, replica: Replica, name: str) -> Trouble | None:
        if pod := self._pods.get(name):
            return trouble(pod) or unschedulable(pod, self._seen.now, _SCHEDULING)
        if refusal := self._seen.refusals.get(("Pod", name)):
            return Trouble("AdmissionRefused", refusal)
        return Trouble("Deleted", "The pod was deleted.") if replica.phase == "Ready" else None

    def _step(self, name: str) -> str:
        pod, health = self._pods.get(name, {}), self._seen.health.get(name, {})
        if condition(pod, "Ready").get("status") == "True":
            return "is ready"
        if health.get("status") == "loading":
            return f"is loading ({str(health.get('phase'))[:60]}, {percent(health)}%)"
        if pod and (waiting := unschedulable(pod, self._seen.now, 0)):
            return f"has no node ({waiting.message})"
        return "is starting"

    def _fail(self, replica: Replica, stage: int, cause: Trouble) -> None:
        now = self._seen.now
        self._enter(replica, "BackOff")
        replica.failures += 1
        replica.restarts += 1
        self._status.last_failure = Failure(
            replica=replica.id,
            stage=stage,
            node=replica.seats[stage].node,
            reason=cause.reason,
            message=cause.message[:1000],
            log=cause.log,
            time=now,
        )
        self.failures.append(self._status.last_failure)

    def _place(self, goal: str, old: list[Replica]) -> Replica:
        """Take spare GPUs if there are any, and otherwise those of as few old replicas as will do."""
        status, revision = self._status, self._revisions[goal]
        choices = [[], *([replica] for replica in reversed(old)), *(old[at:] for at in reversed(range(len(old) - 1)))]
        leaving = next((each for each in choices if self._cluster.fits(revision, self._without(each))), old)
        seats = self._cluster.place(revision, self._without(leaving))
        status.placements += 1
        return Replica(
            id=digest(self._seen.resource["metadata"]["uid"], status.placements, length=6),
            revision=goal,
            seats=seats,
            since=self._seen.now,
            replaces=[replica.id for replica in leaving],
        )

    def _start(self, replica: Replica, files: Files) -> None:
        revision, failure = self._revisions[replica.revision], self._status.last_failure
        if replica.phase == "BackOff":
            own = failure if failure and failure.replica == replica.id else None
            if _seconds(replica.since, self._seen.now) < min(2**replica.failures, _LONGEST_BACK_OFF):
                raise Obstacle(own.reason, describe(own)) if own else Obstacle("BackOff", "A replica waits to restart.")
            if own and own.reason in _NODES_FAULT:
                with suppress(Obstacle):
                    replica.seats = self._cluster.place(revision, self._beside(replica), shun=own.node)
            self._enter(replica, "Preparing")
        files.prepare(revision, replica)
        for old in [each for each in self._status.placed if each.id in replica.replaces]:
            self._drop(old)
        if blocked := self._blocked(replica):
            raise Obstacle("WaitingForOldPods", f"Waiting for the old pods on {blocked} to end.")
        self._enter(replica, "Starting")
        replica.warm = replica.boot_seconds = None

    def _blocked(self, replica: Replica) -> str | None:
        """All pods are made together, and only when every node has room, so that none holds GPUs and waits."""
        running = [each for each in self._status.placed if each.running]
        current = {name for each in running for name in self.pod_names(each)}
        free, needed = self._cluster.free(running), dict[str, Amounts]()
        for seat in replica.seats:
            needed.setdefault(seat.node, Counter()).update(seat.requests)
        for name, pod in self._pods.items():
            if name not in current and (node := dig(pod, "spec", "nodeName")) in needed and not ended(pod):
                needed[node] += requests(pod["spec"])
        return next((node for node, amounts in needed.items() if amounts - free[node]), None)

    def _enter(self, replica: Replica, phase: Phase) -> None:
        if replica.phase != phase:
            if replica.phase == "Ready" and _seconds(replica.since, self._seen.now) > _STEADY:
                replica.failures = 0
            replica.phase, replica.since, replica.progress = phase, self._seen.now, ""

    def _drop(self, replica: Replica) -> None:
        self._status.placed.remove(replica)
        for other in self._status.placed:
            other.replaces = [each for each in other.replaces if each != replica.id]

    def _beside(self, replica: Replica) -> list[Replica]:
        """The replicas that run at the same time as this one."""
        others = (each for each in self._status.placed if each is not replica)
        return [each for each in others if each.id not in replica.replaces and replica.id not in each.replaces]

    def _without(self, leaving: list[Replica]) -> list[Replica]:
        return [replica for replica in self._status.placed if replica not in leaving]


def ended(pod: Object) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def describe(failure: Failure) -> str:
    return f"Stage {failure.stage} on {failure.node}: {failure.message}"


def _seconds(earlier: datetime, later: datetime) -> float:
    return (later - earlier).total_seconds()
