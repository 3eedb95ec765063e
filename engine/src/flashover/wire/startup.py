"""Messages that start the engine, or say why it stopped.

A launcher sends each of its runners `Start` and gets a `Survey`. The first runner gets a second `Start` if its card is
not to be used. Node 0's launcher then makes the plan. `Assign` and `Ready` pass through the scheduler, so `Ready`
proves that every channel is connected. A `Failure` goes to the launcher.
"""

from typing import Any, Literal

from msgspec import Struct

from flashover.plan.types import Plan, RankDevice
from flashover.spec import errors
from flashover.spec.settings import Settings
from flashover.wire.copies import Entry
from flashover.wire.steps import Limits

_ERRORS = {
    kind.__name__: kind
    for kind in (errors.CheckpointError, errors.SettingsError, errors.DriverError, errors.NoCardsError)
}


class Imposed(Struct, frozen=True):
    """What the benchmark has the model do, in place of what its weights would."""

    routing: Literal["even", "mixed"] = "even"  # even is the weights' own
    acceptance: bool = False  # of drafts, as published
    texts: bool = False  # a prompt's first token is the number of one of `TEXTS`, if it is that small


NOTHING_IMPOSED = Imposed()
TEXTS = "usual", "hard", "copy"  # accepts drafts as published, accepts none, and repeats its prompt from the start


class Start(Struct, frozen=True, tag=True):
    settings: Settings
    location: str
    raw_config: dict[str, Any]  # with the overrides applied, since a callable cannot travel
    node: int = 0
    cards: tuple[int, ...] = ()  # that the node's runners take, among those of the survey; empty for the first ones
    largest: bool = False  # take the largest card instead, since the first may only drive a display
    imposed: Imposed = NOTHING_IMPOSED


class Survey(Struct, frozen=True, tag=True):
    card: int  # the runner's number on its node
    rank_device: RankDevice
    cards: list[RankDevice]  # all that the node has, as they would be if idle


class Assign(Struct, frozen=True, tag=True):
    plan: Plan
    nodes: list[int]  # of each rank, in rising order
    store: str  # this and the next are as in `Place`
    hosts: tuple[str, ...] = ()


class Write(Struct, frozen=True, tag=True):
    """A rank's change to the store through which ranks on several hosts meet, on its way to node 0."""

    rank: int
    key: str
    value: bytes | int  # a number is added to the key's


class Written(Struct, frozen=True, tag=True):
    """The same, on its way from node 0 to every rank."""

    write: Write


class Progress(Struct, frozen=True, tag=True):
    phase: str
    done: int
    total: int
    stage: int | None = None  # where there are several

    @property
    def label(self) -> str:
        """For people to read."""
        return self.phase if self.stage is None else f"{self.phase}, stage {self.stage}"


class Ready(Struct, frozen=True, tag=True):
    """From each rank to the scheduler, and then once, for all of them, to the server."""

    limits: Limits
    summary: list[str]  # sentences for the log
    rank: int = 0
    warm: bool = False  # the compile cache had everything that this boot needed
    entries: list[Entry] = []  # of the prefixes that the rank has on disk, the longest unused first


class Failure(Struct, frozen=True, tag=True):
    """A process cannot go on. It then waits to be stopped, so that its exit never overtakes its reason."""

    kind: str  # the name of the error's class
    message: str
    child: str = ""  # its name; empty when another node's launcher speaks
    secondary: bool = False  # it lost a peer, so the first cause is probably elsewhere
    node: int | None = None  # at fault

    @staticmethod
    def of(error: errors.FlashoverError) -> "Failure":
        return Failure(type(error).__name__, str(error), node=error.node)

    def error(self, prefix: str = "") -> errors.FlashoverError:
        return errors.blame(self.node, _ERRORS.get(self.kind, errors.EngineError)(prefix + self.message))
