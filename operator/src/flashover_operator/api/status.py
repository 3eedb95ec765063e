"""What the operator reports. It is also the operator's only memory of each replica."""

from collections import Counter
from datetime import datetime
from typing import Literal

from pydantic import Field

from flashover_operator.api.model import Model
from flashover_operator.api.quantities import Amounts

Phase = Literal["Preparing", "Starting", "Ready", "BackOff"]


class Condition(Model):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: datetime


class Failure(Model):
    """The first cause of a replica's end."""

    replica: str
    stage: int
    node: str
    reason: str
    message: str
    log: str = ""
    time: datetime


class Seat(Model):
    """The node that one of a replica's pods has been given, and what is set aside for it there."""

    node: str
    requests: dict[str, int]
    claims: list[str] = Field(default_factory=list)
    """Those of the user's that it mounts."""


class Replica(Model):
    id: str
    revision: str
    seats: list[Seat]
    phase: Phase = "Preparing"
    since: datetime
    """When the phase or the progress last changed."""
    progress: str = ""
    restarts: int = 0
    failures: int = 0
    """In a row. They set the back-off."""
    replaces: list[str] = Field(default_factory=list)
    """Replicas whose GPUs this one takes once its files are there."""
    warm: bool | None = None
    """Whether the last boot found all that it needed in the compile cache."""
    boot_seconds: float | None = None

    @property
    def running(self) -> bool:
        return self.phase in ("Starting", "Ready")

    def pod_name(self, deployment: str, stage: int) -> str:
        """New for each restart, so that no start waits for an old pod to go."""
        return f"{deployment}-{self.id}-{self.restarts}-{stage}"


def reserved(replicas: list[Replica]) -> dict[str, Amounts]:
    """By node. A replica and the ones that it replaces never run together, so the larger of the two counts."""
    leaving = {old for replica in replicas for old in replica.replaces}
    before: dict[str, Amounts] = {}
    after: dict[str, Amounts] = {}
    for replica in replicas:
        for seat in replica.seats:
            before.setdefault(seat.node, Counter()).update({} if replica.replaces else seat.requests)
            after.setdefault(seat.node, Counter()).update({} if replica.id in leaving else seat.requests)
    return {node: before[node] | after[node] for node in before}


class PlannedPod(Model):
    node_type: str
    gpus: int
    layers: list[str]
    """Of each of its stages. On a node with several kinds of card, the engine settles them when it starts."""
    card_memory: str
    """The most that one of its cards will hold."""
    host_memory: str


class Plan(Model):
    summary: str
    stages: list[PlannedPod]
    ple: str
    max_model_len: int
    max_num_seqs: int
    context_tokens: int


class Status(Model):
    observed_generation: int = 0
    conditions: list[Condition] = Field(default_factory=list)
    address: str | None = None
    replicas: int = 0
    ready_replicas: int = 0
    selector: str = ""
    commit: str | None = None
    """What the Hugging Face revision was pinned to."""
    plan: Plan | None = None
    revision: str | None = None
    """The one that the operator is running, or is moving to."""
    last_ready_revision: str | None = None
    rolled_back: str | None = None
    """A digest of the spec that never became ready. Any edit that needs a rollout clears it."""
    placed: list[Replica] = Field(default_factory=list)
    placements: int = 0
    """How many replicas have ever been placed. It gives each a new id."""
    last_failure: Failure | None = None
