"""Gives other nodes, or another revision, to a replica that does not serve and would do better with them."""

from dataclasses import replace

from flashover_operator.api.names import dig
from flashover_operator.api.status import Replica
from flashover_operator.api.values import Values
from flashover_operator.reconcile.following import Follower
from flashover_operator.reconcile.observed import Observed
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.reconcile.revisions import Revisions, Wish
from flashover_operator.reconcile.roster import Roster

_PROOF = 2  # failed starts that tell against a node, or against a revision that has served before


class Mover:
    def __init__(self, seen: Observed, values: Values, cluster: Cluster, revisions: Revisions, roster: Roster) -> None:
        self._seen, self._grace = seen, values.node_grace_seconds
        self._cluster, self._revisions, self._roster = cluster, revisions, roster

    def review(self, follower: Follower) -> None:
        for replica in self._roster:
            if replica.revision in self._revisions.known and self._ails(replica):
                self.renew(replica)
            if not replica.running:
                self._review(replica, follower)

    def renew(self, replica: Replica) -> None:
        """Plan again if the chart's values have changed, since they may be the cure."""
        revisions, beside = self._revisions, self._roster.beside(replica)
        revision = revisions.known[replica.revision]
        if revisions.outdated(replica.revision) and (
            place := revisions.place(Wish(revision.intent, beside, fresh=True, small=revision.small))
        ):
            self._roster.move(replica, place)
            replica.restarts += replica.running
            replica.failures, replica.bad_starts, replica.blamed = 0, 0, []
            self._roster.enter(replica, "Preparing")

    def _ails(self, replica: Replica) -> bool:
        """An engine that is loading or serving is never disturbed."""
        pods = [self._seen.own("Pod").get(name) for name in self._roster.pod_names(replica) if replica.running]
        if replica.serves or any(dig(pod, "status", "phase", default="Pending") != "Pending" for pod in pods):
            return False
        return replica.bad_starts >= _PROOF or self._revisions.intent_of(replica.revision) != self._revisions.proven

    def _review(self, replica: Replica, follower: Follower) -> None:
        revisions, roster = self._revisions, self._roster
        revision, beside = revisions.known.get(replica.revision), roster.beside(replica)
        fits = revision and self._cluster.keeps(revision, beside, replica.seats)
        wavers = revision and not fits and self._cluster.wavers(revision, replica.seats)
        replica.doubted = (replica.doubted or self._seen.now) if wavers else None
        stays = fits or (replica.doubted and roster.seconds_since(replica.doubted) < self._grace)
        follower.note_loss(replica, leaving=not stays)
        goal = revisions.intent_of(replica.revision)
        if replica.replaces or not goal:  # the rollout chooses its nodes
            if not stays:
                roster.drop(replica)
            return
        shunned = {node for node in replica.blamed if replica.blamed.count(node) >= _PROOF}
        # Once a spec that is on trial serves on a small node, the old replicas on better cards would be dropped for it.
        on_trial = revisions.proven not in (None, goal)
        better = any(each.intent != goal and not each.stranded and not revisions.small(each) for each in beside)
        wish = Wish(goal, beside, shunned, small=revisions.small(replica) or not (on_trial and better))
        if not stays or not revision:
            if place := revisions.place(wish) or revisions.place(replace(wish, avoid=())):
                roster.move(replica, place)
            else:
                roster.drop(replica)
            return
        own, place = {seat.node for seat in replica.seats}, None
        if own & shunned and replica.phase == "BackOff":
            # While a rollback would end an outage at once, no time goes on a download.
            hurried = on_trial and not any(each.serves for each in roster)
            find = revisions.with_files if hurried else revisions.place
            wish = replace(wish, small=revision.small or not on_trial)  # a rollback keeps the better cards in use
            place = find(wish) or revisions.with_files(replace(wish, avoid=replica.blamed[-1:]))
        elif replica.doubted or not all(self._cluster.claims.has_files(revision, node) for node in own):
            # To save a download, or to sit out a blip, is not worth a small node for good.
            place = revisions.with_files(replace(wish, urgent=bool(replica.restarts), small=revision.small))
        if place:
            roster.move(replica, place)
