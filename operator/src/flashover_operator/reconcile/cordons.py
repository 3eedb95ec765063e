"""A cordon is usually followed by a drain, so the files go ahead to where each replica there would then move."""

from flashover_operator.api.names import dig
from flashover_operator.api.status import Replica
from flashover_operator.reconcile.observed import Observed
from flashover_operator.reconcile.revisions import Revisions, Wish
from flashover_operator.reconcile.roster import Roster
from flashover_operator.reconcile.storage import Files


def copy_ahead(seen: Observed, revisions: Revisions, roster: Roster, files: Files) -> None:
    """No card is set aside and no replica is touched. The move itself prefers nodes that have the files."""
    moved: list[Replica] = []  # each as it would be, so that two replicas do not count on the same cards
    for replica in roster:
        revision = revisions.known.get(replica.revision)
        cordoned = any(dig(seen.nodes, seat.node, "spec", "unschedulable") for seat in replica.seats)
        if not (cordoned and replica.running and revision and revision.files):
            continue
        if any(replica.id in other.replaces for other in roster):
            continue
        beside = [each for each in roster.beside(replica) if each.id not in {other.id for other in moved}] + moved
        if place := revisions.place(Wish(revision.intent, beside)):
            moved.append(replica.model_copy(update={"seats": place.seats}))
            files.send_ahead(revisions.known[place.revision], place.seats)
