"""How many replicas of which spec there are, and the order in which new ones replace old ones."""

from collections.abc import Callable, Iterator

from flashover_operator.api.spec import Spec
from flashover_operator.api.status import Failure, Replica, Status
from flashover_operator.api.values import Values
from flashover_operator.reconcile.observed import Obstacle
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.reconcile.revisions import Place, Revisions, Wish
from flashover_operator.reconcile.roster import ATTEMPTS, Roster

_THE_CHART_MAY_CURE = ("ImagePullFailed", "RuntimeMissing")


class Rollout:
    def __init__(
        self, spec: Spec, status: Status, values: Values, cluster: Cluster, revisions: Revisions, roster: Roster
    ) -> None:
        self._spec, self._status, self._values = spec, status, values
        self._cluster, self._revisions, self._roster = cluster, revisions, roster

    def judge(self, failures: list[Failure]) -> None:
        """Note that the new spec serves, or go back to the one that did."""
        status, revisions = self._status, self._revisions
        goal, new = revisions.intent_of(status.revision), self._of(revisions.intent_of(status.revision))
        ready = [replica.revision for replica in new if replica.phase == "Ready"]
        # Each kind of hardware has its own revision, and a start on one kind proves nothing of another.
        untried = [replica for replica in new if replica.revision not in ready]
        moved = len(ready) >= self._spec.replicas or (not untried and len(new) == len(self._by_worth()))
        if ready and (moved or revisions.proven in (None, goal)):
            status.last_ready_revision = status.revision if status.revision in ready else ready[0]
        spent = {replica.id for replica in untried if replica.bad_starts >= ATTEMPTS}
        spent |= {replica.id for replica in untried} & {each.replica for each in failures if each.reason == "Stalled"}
        if spent and revisions.proven not in (None, goal):
            curable = any(each.replica in spent and each.reason in _THE_CHART_MAY_CURE for each in failures)
            status.rolled_back, status.revision = goal, status.last_ready_revision
            status.rolled_back_retry = self._spec.rollout.retry
            status.rolled_back_values = self._values.digest if curable else None
        if (
            status.rolled_back != revisions.intent
            or status.rolled_back_retry != self._spec.rollout.retry
            or status.rolled_back_values not in (None, self._values.digest)
        ):
            status.rolled_back, status.rolled_back_retry, status.rolled_back_values = None, 0, None

    def aim(self) -> None:
        """Make the spec as written the goal, or raise why it cannot be. Whatever runs then goes on."""
        status, revisions = self._status, self._revisions
        if status.rolled_back:
            cause = f" {status.last_failure.describe()}" if status.last_failure else ""
            words = "This spec never became ready, so the one before it runs. Raise rollout.retry to try it again."
            raise Obstacle("RolledBack", words + cause)
        names = status.revision, status.last_ready_revision, *(replica.revision for replica in status.placed)
        if known := next((name for name in names if revisions.intent_of(name) == revisions.intent), None):
            status.revision = known
        elif self._spec.replicas:
            old = self._worth_keeping(revisions.intent)
            stale = [each for each in self._roster if each not in old and not each.stranded]
            status.revision = self._choose(revisions.intent, old, stale)[0].revision

    def scale(self) -> None:
        """Move toward the wanted number of replicas of the goal. During a rollout, one moves at a time."""
        status, roster, wanted = self._status, self._roster, self._spec.replicas
        if not (goal := self._revisions.intent_of(status.revision)):
            return
        new = self._of(goal)
        old = self._worth_keeping(goal)
        stranded = [each for each in roster if each.stranded][: max(0, wanted - sum(r.serves for r in new + old))]
        for replica in roster.without(new[:wanted] + old + stranded):
            roster.drop(replica)
        if old and stranded and not all(each.dependable for each in new[:wanted]):
            self._stand_in(goal, stranded)
            old = self._worth_keeping(goal)
        for replica in new[:wanted]:
            if old and replica.phase == "Preparing" and not replica.doubted:
                self._reconsider(replica, old)
        try:
            while len(new := self._of(goal)) < wanted and not (old and not all(each.dependable for each in new)):
                roster.add(*self._choose(goal, old, []))
        except Obstacle as obstacle:
            roster.waits.append(obstacle)
        if new and status.revision not in {replica.revision for replica in new}:
            status.revision = new[0].revision

    def _by_worth(self) -> list[Replica]:
        def worth(replica: Replica) -> tuple[bool, ...]:
            revision = self._revisions.known.get(replica.revision)
            files = revision and all(self._cluster.claims.has_files(revision, seat.node) for seat in replica.seats)
            small = self._revisions.small(replica)
            return not replica.dependable, not replica.serves, small, not replica.running, not files

        return sorted((replica for replica in self._roster if not replica.stranded), key=worth)

    def _of(self, goal: str | None) -> list[Replica]:
        return [each for each in self._by_worth() if goal and self._revisions.intent_of(each.revision) == goal]

    def _unfilled(self, goal: str) -> int:
        """How many replicas of the goal are still to serve."""
        return max(0, self._spec.replicas - sum(replica.dependable for replica in self._of(goal)))

    def _worth_keeping(self, goal: str) -> list[Replica]:
        """The old replicas that serve, or that are of the spec which last did.

        After a scale down, one more than is wanted stays until a new one serves, so that it covers the first change.
        """
        intent_of, proven, most = self._revisions.intent_of, self._revisions.proven, self._unfilled(goal)
        old = [replica for replica in self._by_worth() if intent_of(replica.revision) != goal]
        old = [each for each in old if each.serves or intent_of(each.revision) == proven]
        return old[:most] + [
            each for each in old[most : most + 1] if each.dependable and 0 < most == self._spec.replicas
        ]

    def _stand_in(self, goal: str, stranded: list[Replica]) -> None:
        """A rollout may wait for long, so a replica that is lost meanwhile comes back with the spec that served."""
        proven = self._revisions.proven
        for _ in stranded:
            if not proven or proven == goal or len(self._worth_keeping(goal)) >= self._unfilled(goal):
                return
            if place := self._revisions.place(Wish(proven, list(self._roster))):
                self._roster.add(place, [])

    def _choices(self, goal: str, old: list[Replica], others: int) -> Iterator[list[Replica]]:
        """Whose cards a new replica may take, from the least harm to the most. `others` counts the other new ones."""
        strategy, surplus = self._spec.rollout.strategy, old[self._unfilled(goal) :]
        if strategy != "Replace" or not old or len(old) + others < self._spec.replicas:
            yield []
        old = [replica for replica in old if strategy != "Surge" or not replica.serves or replica in surplus]
        yield from ([replica] for replica in reversed(old))
        yield from (old[at:] for at in reversed(range(len(old) - 1)))

    def _may_be_small(
        self, goal: str, old: list[Replica], gone: list[Replica], others: int
    ) -> Callable[[list[Replica]], bool]:
        """By whose cards it takes. A rollout leaves as many replicas on cards that hold the experts as it found."""
        revisions, roster = self._revisions, self._roster
        large = [each for each in old if each.revision in revisions.known and not revisions.small(each)]
        sound = all(
            self._cluster.keeps(revisions.known[r.revision], roster.without(old + gone), r.seats) for r in large
        )
        if not large or (sound and not revisions.place(Wish(goal, roster.without(old + gone), small=False))):
            return lambda _: True  # if there are such cards, it is the spec that rules them out
        return lambda leaving: len(large) + others < self._spec.replicas and not any(each in large for each in leaving)

    def _choose(self, goal: str, old: list[Replica], gone: list[Replica]) -> tuple[Place, list[Replica]]:
        revisions, without, others = self._revisions, self._roster.without, len(self._of(goal))
        choices, small = list(self._choices(goal, old, others)), self._may_be_small(goal, old, gone, others)
        urgent = bool(old) or any(replica.stranded for replica in self._roster)
        most = max(choices, key=len)
        if revisions.place(Wish(goal, without(most + gone), urgent=urgent, small=small([]))):
            for leaving in choices:
                if place := revisions.place(Wish(goal, without(leaving + gone), urgent=urgent, small=small(leaving))):
                    return place, leaving
        try:
            return revisions.insist(goal, without(most + gone), small(most)), most
        except Obstacle as obstacle:
            if len(most) < len(old) and revisions.place(Wish(goal, without(old + gone), small=small(old))):
                hint = "Or set rollout.strategy to Auto, and it takes the old replica's place."
                raise Obstacle(obstacle.reason, f"{obstacle.message} {hint}") from None
            raise

    def _reconsider(self, replica: Replica, old: list[Replica]) -> None:
        """Cards, quotas and the strategy may all change while a replica's files are fetched and its pods checked."""
        revision, roster = self._revisions.known[replica.revision], self._roster
        goal, others = revision.intent, len(self._of(revision.intent)) - 1
        choices = list(self._choices(goal, old, others))
        for leaving in choices if replica.replaces else [[], *choices]:
            if self._cluster.fits(revision, roster.without([replica, *leaving]), replica.seats):
                replica.replaces = [each.id for each in leaving]
                break
        else:
            roster.drop(replica)
            return
        if gentler := [each for each in choices if _serving(each) < _serving(leaving)]:
            small = self._may_be_small(goal, old, [replica], others)
            for leaving in gentler:
                beside = roster.without([replica, *leaving])
                if place := self._revisions.place(Wish(goal, beside, small=small(leaving))):
                    roster.move(replica, place)
                    replica.replaces = [each.id for each in leaving]
                    return


def _serving(replicas: list[Replica]) -> int:
    return sum(replica.serves for replica in replicas)
