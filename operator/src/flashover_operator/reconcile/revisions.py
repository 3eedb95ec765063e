"""Finds a revision and nodes for one replica. Replicas on unlike hardware have different revisions of one spec."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from flashover_operator.api.names import Object, dig
from flashover_operator.api.records import Revision
from flashover_operator.api.spec import Spec, intent
from flashover_operator.api.status import Replica, Seat, Status
from flashover_operator.api.values import Values
from flashover_operator.reconcile.observed import Observed, Obstacle
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.reconcile.planning import Planner
from flashover_operator.reconcile.storage import Files
from flashover_operator.render import children


class Place(NamedTuple):
    revision: str
    seats: list[Seat]


@dataclass(frozen=True)
class Wish:
    """What a replica asks of its place."""

    goal: str  # the intent of its spec
    beside: Sequence[Replica]  # those that run at the same time
    avoid: Collection[str] = ()  # nodes
    urgent: bool = True  # nodes that have the files come before being apart from the others
    fresh: bool = False  # only a revision that is made from today's values will do
    small: bool = True  # a small node will do


class Revisions:
    def __init__(self, seen: Observed, status: Status, values: Values, cluster: Cluster, files: Files) -> None:
        self._seen, self._status, self._values = seen, status, values
        self._cluster, self._files, self.intent = cluster, files, intent(seen.resource["spec"])
        stored = seen.own("ControllerRevision", "revision")
        self.known = {name: Revision.model_validate(each["data"]) for name, each in stored.items()}
        self._planners: dict[str, Planner | Obstacle] = {}

    def intent_of(self, name: str | None) -> str | None:
        """A replica remembers its own, so that it serves on when its revision has been deleted."""
        if name in self.known:
            return self.known[name].intent
        return next((replica.intent for replica in self._status.placed if replica.revision == name), None)

    @property
    def proven(self) -> str | None:
        """The intent that was the last to serve on all the hardware that it was given."""
        return self.intent_of(self._status.last_ready_revision)

    def outdated(self, name: str) -> bool:
        """Whether the chart's values have changed since this revision was made, and it could be made again."""
        return self.known[name].values != self._values.digest and bool(self._spec_of(self.known[name].intent))

    def restore(self) -> None:
        """Make a deleted revision again, if planning still gives the very same one."""
        status = self._status
        planned = any(each.type == "Planned" and each.status == "True" for each in status.conditions)
        for replica in (each for each in status.placed if each.revision not in self.known):
            unedited = status.observed_generation == self._seen.resource["metadata"]["generation"]
            if not replica.intent and replica.revision == status.revision and planned and unedited:
                replica.intent = self.intent
            if replica.intent == self.intent and (plan := replica.plan or status.plan):
                with suppress(Obstacle):
                    for revision in self._plan(self.intent).like(plan):
                        self._add(revision)

    def small(self, replica: Replica) -> bool:
        return replica.revision in self.known and self.known[replica.revision].small

    def place(self, wish: Wish) -> Place | None:
        """Nodes that have the files come first."""
        return self.with_files(wish) or self._find(wish)

    def with_files(self, wish: Wish) -> Place | None:
        """A place that needs no download."""
        sample = next((each for each in self.known.values() if each.intent == wish.goal and not wish.fresh), None)
        if not sample:
            with suppress(Obstacle):
                sample = self._plan(wish.goal).outline
        if not sample:
            return None
        used = set() if wish.urgent else {seat.node for replica in wish.beside for seat in replica.seats}
        nodes = self._seen.nodes.keys()
        closed = {node for node in nodes if not self._cluster.claims.has_files(sample, node)} | used | set(wish.avoid)
        return self._find(replace(wish, avoid=closed)) if nodes - closed else None

    def insist(self, goal: str, beside: Sequence[Replica], small: bool) -> Place:
        """Where `place` found nothing, raise what stands in the way."""
        for name in self._stored(goal, small):
            try:
                return Place(name, self._cluster.place(self.known[name], beside))
            except Obstacle as obstacle:
                chosen = obstacle.reason == "WaitingForGPUs" and not dig(self._spec_of(goal), "stages")
                hint = " Other cards that can hold the model will do too." * chosen
                raise Obstacle(obstacle.reason, obstacle.message + hint) from None
        revision = self._plan(goal).last_resort()
        seats = self._cluster.place(revision, beside)
        if _makeshift(revision) and not small:
            raise Obstacle("WaitingForGPUs", "Waiting for cards that hold the experts, as the old replica's do.")
        return Place(self._add(revision), seats)

    def in_use(self) -> dict[str, Revision]:
        """Until the spec as written serves, every revision of the one before it may be needed again."""
        status, before = self._status, self.proven if self.proven != self.intent else None
        names = {status.revision, status.last_ready_revision, *(replica.revision for replica in status.placed)}
        return {name: each for name, each in self.known.items() if name in names or each.intent == before}

    def _find(self, wish: Wish) -> Place | None:
        """Cards that hold the experts come first, and then a revision that exists."""
        seat = partial(self._cluster.place, beside=wish.beside, avoid=wish.avoid, spread=not wish.urgent)
        for settling in (False, True) if wish.small else (False,):
            for name in () if wish.fresh else self._stored(wish.goal, settling):
                with suppress(Obstacle):
                    return Place(name, seat(self.known[name]))
            with suppress(Obstacle):
                if revision := self._plan(wish.goal).best(wish.beside, wish.avoid, settling):
                    return Place(self._add(revision), seat(revision))
        return None

    def _stored(self, goal: str, small: bool) -> Iterator[str]:
        """One that never served is of no use once the chart's values have changed."""
        for name in sorted(self.known, key=lambda name: name != self._status.revision):
            current = self.known[name].intent == goal and (goal == self.proven or not self.outdated(name))
            if current and (small or not _makeshift(self.known[name])):
                yield name

    def _add(self, revision: Revision) -> str:
        name = children.record_name(self._seen.resource, "revision", revision.dump())
        self.known[name] = revision
        return name

    def _spec_of(self, goal: str | None) -> Object | None:
        stored = (each.spec for each in self.known.values() if each.intent == goal and each.spec)
        return self._seen.resource["spec"] if goal == self.intent else next(stored, None)

    def _plan(self, goal: str) -> Planner:
        if goal not in self._planners:
            try:
                self._planners[goal] = self._planner(goal)
            except Obstacle as obstacle:
                self._planners[goal] = obstacle
        if isinstance(found := self._planners[goal], Obstacle):
            raise found
        return found

    def _planner(self, goal: str) -> Planner:
        if not (written := self._spec_of(goal)):
            raise Obstacle("RevisionLost", "The revision that ran has been deleted. Edit the spec to make another.")
        spec, resource = Spec.model_validate(written), self._seen.resource | {"spec": written}
        self._cluster.claims.check_classes(spec)
        return Planner(resource, spec, self._files.inspection(spec), self._cluster, self._values)


def _makeshift(revision: Revision) -> bool:
    """Whether it is on a small node by the operator's choice, and not by the user's."""
    return revision.small and not (revision.spec or {}).get("stages")
