"""All that one decision reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from flashover_operator.api.names import ROLE, Object, label, name_of
from flashover_operator.api.quantities import Amounts


class Obstacle(Exception):
    """Why the work cannot go on yet. It becomes a condition's reason and message."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


@dataclass(frozen=True)
class Observed:
    """The mappings are by name."""

    resource: Object
    now: datetime
    children: list[Object] = field(default_factory=list)
    nodes: Mapping[str, Object] = field(default_factory=dict)
    taken: Mapping[str, Amounts] = field(default_factory=dict)  # on each node, by everything but this resource
    claims: Mapping[str, Object] = field(default_factory=dict)  # of the whole namespace
    volumes: Mapping[str, Object] = field(default_factory=dict)
    classes: Mapping[str, Object] = field(default_factory=dict)
    health: Mapping[str, Object] = field(default_factory=dict)  # what pods answered at /health
    refusals: Mapping[tuple[str, str], str] = field(default_factory=dict)  # by kind and name, from the last pass
    notes: Mapping[tuple[str, str], list[Object]] = field(default_factory=dict)  # events likewise, the newest last
    verdicts: Mapping[str, str] = field(default_factory=dict)  # why a dry run refused each pod; empty if it did not
    quotas: Mapping[str, Object] = field(default_factory=dict)  # these three are of the whole namespace
    limit_ranges: Mapping[str, Object] = field(default_factory=dict)
    policies: Mapping[str, Object] = field(default_factory=dict)  # those that no resource owns
    home: str | None = None  # the namespace of the operator's pod
    routers: list[Object] = field(default_factory=list)  # their pods, which are a StatefulSet's children
    secrets: Mapping[str, bool] = field(default_factory=dict)  # whether each that was asked about may exist

    def own(self, kind: str, role: str | None = None) -> dict[str, Object]:
        found = (each for each in self.children if each["kind"] == kind and role in (None, label(each, ROLE)))
        return {name_of(each): each for each in found}
