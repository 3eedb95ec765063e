"""Starts the replicas that have a place. One that serves is stopped for another only when no check is left to make."""

from collections import Counter

from flashover_operator.api.names import Object, claims_of, dig, ended, name_of
from flashover_operator.api.quantities import Amounts, requests
from flashover_operator.api.records import Revision
from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Replica, Status
from flashover_operator.reconcile.errands import Errands
from flashover_operator.reconcile.moving import Mover
from flashover_operator.reconcile.novelty import novelties
from flashover_operator.reconcile.observed import Observed, Obstacle
from flashover_operator.reconcile.placement import SHARED_MODES, Cluster
from flashover_operator.reconcile.revisions import Revisions
from flashover_operator.reconcile.roster import ATTEMPTS, Roster
from flashover_operator.reconcile.storage import Files
from flashover_operator.render import affinity, checks, pods

_LONGEST_BACK_OFF = 300  # seconds, as is the next
_RECOUNT = 10  # for a quota to take account of a job that has just ended
_THE_CHART_MAY_CURE = ("StorageClassNotFound", "WaitingForVolume")
_OR_PROCEED = "or set rollout.unchecked to Proceed to stop the old replica all the same."
_MOST_NAMED = 6


class Starter:
    def __init__(
        self,
        seen: Observed,
        spec: Spec,
        status: Status,
        cluster: Cluster,
        revisions: Revisions,
        roster: Roster,
        wanted: list[Object],
    ) -> None:
        self._seen, self._spec, self._status = seen, spec, status
        self._cluster, self._revisions, self._roster = cluster, revisions, roster
        self._errands = Errands(seen, cluster.quotas, wanted)
        self.trials: list[Object] = []  # pods that the API server is to judge, and not to make
        self.secrets: list[Object] = []  # likewise, to learn whether their names are taken
        self._due: list[Replica] = []  # those that lack nothing but room

    def start(self, files: Files, mover: Mover) -> None:
        for replica in (each for each in self._roster if not each.running):
            try:
                self._start(replica, files)
            except Obstacle as obstacle:
                self._roster.waits.append(obstacle)
                if obstacle.reason in _THE_CHART_MAY_CURE:
                    mover.renew(replica)

    def crowded_by(self, errands: list[Object]) -> bool:
        """Whether these pods would keep a replica's out of a quota. One that fails for ever would do so for ever."""
        running, found = [each for each in self._roster if each.running], self._seen.own("Pod").keys()
        unmade = any(set(self._roster.pod_names(each)) - found for each in running)
        if not (errands and (unmade or self._due)):
            return False
        specs = [pod["spec"] for pod in errands] + [pod["spec"] for each in self._due for pod in self.pods(each)]
        return bool(self._cluster.quotas.shortfall(specs, running))

    def pods(self, replica: Replica) -> list[Object]:
        revision, claims, made = self._revisions.known[replica.revision], self._cluster.claims, []
        for stage, seat in enumerate(replica.seats):
            own = claims.weights(revision, seat.node), claims.cache(revision, seat.node)
            pod = pods.engine_pod(self._seen.resource, revision, replica, stage, *own)
            made.append(self._cluster.quotas.fit_engine(pod, len(replica.seats), self._spec.replicas))
        return made

    def _start(self, replica: Replica, files: Files) -> None:
        revision, failure, roster = self._revisions.known[replica.revision], self._status.last_failure, self._roster
        if replica.phase == "BackOff":
            own = failure if failure and failure.replica == replica.id else None
            if roster.seconds_since(replica.since) < min(2**replica.failures, _LONGEST_BACK_OFF):
                raise (
                    Obstacle(own.reason, own.describe()) if own else Obstacle("BackOff", "A replica waits to restart.")
                )
            roster.enter(replica, "Preparing")
        old = [each for each in roster if each.id in replica.replaces]
        admitted = not old or self._admitted(replica)
        files.prepare(revision, replica)
        if replica.doubted:
            self._cluster.place(revision, roster.beside(replica), replica.seats)  # raises what is amiss
        if old:
            self._check(replica, revision, old, admitted)
            self._trust_gates(revision, old)
            self._spare_the_last(replica, old)
            for each in old:
                roster.drop(each)
        self._await_room(replica, revision)
        roster.enter(replica, "Starting")
        replica.warm, replica.boot_seconds, replica.checked = None, None, []

    def _admitted(self, replica: Replica) -> bool:
        """The API server's validation and admission, by a dry run. The quota comes last, and the old pods fill it."""
        self.trials += (made := self.pods(replica))
        verdicts = [self._seen.verdicts.get(name_of(pod)) for pod in made]
        for stage, verdict in enumerate(verdicts):
            if verdict and "exceeded quota" not in verdict:
                raise Obstacle("AdmissionRefused", f"The new pod for stage {stage} would be refused: {verdict}")
        return None not in verdicts

    def _check(self, replica: Replica, revision: Revision, old: list[Replica], admitted: bool) -> None:
        """Each stage is checked on its own node, and as many side by side as the quota has room for."""
        quotas, running, begun = self._cluster.quotas, [each for each in self._roster if each.running], list[Object]()
        waits, cramped, leaving = [], list[int](), self._pods_of(old)
        for stage, (seat, engine) in enumerate(zip(replica.seats, self.pods(replica), strict=True)):
            # A revision without `values` may name an image from before `flashover serve --dry-run`.
            pod = checks.check_pod(engine, leaving, self._held(old, seat.node), whole=bool(revision.values))
            near = (each for each in leaving if each["spec"].get("nodeName") == seat.node)
            if any(affinity.repels(each, pod) for each in near):  # it is from before errands were exempt
                pod = checks.past_the_scheduler(pod, seat.node)
            if name_of(pod) in replica.checked:
                continue
            if quotas.shortfall([*begun, spec := quotas.fit_errand(pod)["spec"]], running):
                cramped.append(stage)
                continue
            try:
                if self._errands.run(pod, "CheckFailed", f"The check of the new pod on {seat.node}") is None:
                    waits.append(Obstacle("Checking", f"Checking on {seat.node} that the new pod will start."))
                else:
                    replica.checked.append(name_of(pod))
                    self._errands.dismiss(pod)
            except Obstacle as obstacle:
                waits.insert(0, obstacle)
            begun.append(spec)
        if waits:
            raise waits[0]
        if cramped and begun:
            raise Obstacle("Checking", "Checking one stage after another, as the quota allows.")
        recounted = not cramped or self._roster.note(replica, "has no room for a check") >= _RECOUNT
        known = not cramped or self._all_there(revision)
        if not (admitted and known and recounted):
            raise Obstacle("Checking", "Checking that the new pods will be admitted.")
        self._trust_the_familiar(replica, cramped, old)

    def _trust_the_familiar(self, replica: Replica, stages: list[int], old: list[Replica]) -> None:
        """These stages get no check, so they may have only what a replica has already run with."""
        if not self._wary(old):
            return
        known, found = self._revisions.known, list[str]()
        ran = [each for each in self._roster if each.serves or each in old]
        familiar = [(known[each.revision], each.seats) for each in ran if each.revision in known]
        for stage in stages:
            found += novelties(known[replica.revision], stage, replica.seats[stage].node, familiar)
        if found:
            raise Obstacle(
                "Unchecked",
                "The namespace's quota has no room for a pod that would check what is new: "
                f"{', '.join([*dict.fromkeys(found)][:_MOST_NAMED])}. "
                f"Leave room for one more pod with limits of 50m and 256Mi, which needs no GPU, {_OR_PROCEED}",
            )

    def _wary(self, old: list[Replica]) -> bool:
        """Whether there is something to lose. A replica that only restarts is about to serve again."""
        sound = any(each.serves or each.bad_starts < ATTEMPTS for each in old)
        return sound and self._spec.rollout.unchecked == "Wait"

    def _all_there(self, revision: Revision) -> bool:
        """What can be known without a pod: that its claims and secrets exist. It is false until the answers come."""
        for claim in (name for each in revision.templates for name in claims_of({"spec": each.spec})):
            if claim not in self._seen.claims:
                raise Obstacle("ClaimNotFound", f"There is no claim {claim}. Create it, or correct its name.")
        names = sorted({name for each in revision.templates for name in checks.secrets_of(each.spec)})
        self.secrets += [checks.secret_probe(self._seen.resource, name) for name in names]
        if missing := next((name for name in names if self._seen.secrets.get(name) is False), None):
            raise Obstacle("CannotStart", f"There is no secret {missing}. Create it, or correct its name.")
        return all(name in self._seen.secrets for name in names)

    def _trust_gates(self, revision: Revision, old: list[Replica]) -> None:
        """Only a pod that serves can show that something opens a readiness gate."""
        if not self._wary(old):
            return
        serving = self._pods_of([each for each in self._roster if each.serves or each in old])
        opened = [gate for pod in serving for gate in pod["spec"].get("readinessGates", [])]
        for gate in (gate for each in revision.templates for gate in each.spec.get("readinessGates", [])):
            if gate not in opened:
                raise Obstacle(
                    "UntriedGate",
                    f"Nothing shows that the readiness gate {gate.get('conditionType')} will open. Let the rollout "
                    f"surge on spare GPUs, {_OR_PROCEED}",
                )

    def _pods_of(self, replicas: list[Replica]) -> list[Object]:
        found = self._seen.own("Pod")
        return [found[name] for each in replicas for name in self._roster.pod_names(each) if name in found]

    def _held(self, old: list[Replica], node: str) -> set[str]:
        """The claims that no second pod on this node can mount while the old replicas run."""
        held = set()
        for pod in self._pods_of(old):
            for name in claims_of(pod):
                modes = dig(self._seen.claims, name, "spec", "accessModes", default=[])
                if "ReadWriteOncePod" in modes or (
                    SHARED_MODES.isdisjoint(modes) and pod["spec"].get("nodeName") != node
                ):
                    held.add(name)
        return held

    def _spare_the_last(self, replica: Replica, old: list[Replica]) -> None:
        """The only replica that serves is not stopped while another is on its way back."""
        others = self._roster.without([replica, *old])
        coming = [each for each in others if each.bad_starts < ATTEMPTS and not each.stranded and not each.replaces]
        if coming and any(each.serves for each in old) and not any(each.dependable for each in others):
            raise Obstacle("RollingOut", f"Waiting for replica {coming[0].id} to serve, before another is replaced.")

    def _await_room(self, replica: Replica, revision: Revision) -> None:
        """All pods are made together, and only when there is room for all, so that none holds GPUs and waits."""
        running = [each for each in self._roster if each.running]
        current = {name for each in running for name in self._roster.pod_names(each)}
        free, needed = self._cluster.free(running), dict[str, Amounts]()
        for seat in replica.seats:
            needed.setdefault(seat.node, Counter()).update(seat.requests)
        for name, pod in self._seen.own("Pod").items():
            if name not in current and (node := dig(pod, "spec", "nodeName")) in needed and not ended(pod):
                needed[node] += requests(pod["spec"])
        if blocked := next((node for node, amounts in needed.items() if amounts - free[node]), None):
            raise Obstacle("WaitingForOldPods", f"Waiting for the old pods on {blocked} to end.")
        specs, quotas = [template.spec for template in revision.templates], self._cluster.quotas
        if lack := quotas.shortfall(specs, running):
            raise Obstacle("WaitingForQuota", lack)
        if quotas.shortfall_now(specs):
            self._due.append(replica)
            raise Obstacle("WaitingForOldPods", "Waiting for the old pods to end, and to leave the quota.")
