"""Runs an engine from node 0: gathers the ranks, makes the plan, and watches over all of it.

The first failure anywhere ends every process on every node, and reaches every open request.
"""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from flashover.checkpoint.opening import Checkpoint
from flashover.frontend.client import Client
from flashover.launch import cluster
from flashover.launch.hangs import Stalls
from flashover.launch.node import WATCH_INTERVAL, Node
from flashover.plan import choosing, planner
from flashover.plan.description import describe
from flashover.plan.types import Plan, RankDevice
from flashover.server.status import Status
from flashover.spec.errors import EngineError, FlashoverError
from flashover.spec.settings import ALONE, NodeSettings, Settings
from flashover.wire.channels import Inbox, Outbox
from flashover.wire.health import Advance, Effort, Fetches
from flashover.wire.link import Drain, FromRunner, Join, LeaderLink, RankDevices, Secret, Serving, Stop, Welcome
from flashover.wire.reports import ReportRequest
from flashover.wire.startup import NOTHING_IMPOSED, Assign, Failure, Imposed, Progress, Ready, Start, Write, Written
from flashover.wire.steps import Masks, StepPlan

log = logging.getLogger("flashover")

_LAST_WRITES = 5.0  # seconds that a shutdown waits for prefixes to reach the disk


class Leader:
    def __init__(
        self, nodes: NodeSettings = ALONE, status: Status | None = None, imposed: Imposed = NOTHING_IMPOSED
    ) -> None:
        self._imposed = imposed
        self._nodes, self.status = nodes, status or Status()
        self._secret = Secret(nodes.link_secret_file or "") if nodes.nnodes > 1 else None
        self._node = Node(nodes)
        tokens = Inbox(self._node.folder, "client")
        self._node.spawn("scheduler")
        self.client = Client(Outbox(self._node.folder, "scheduler"))
        threading.Thread(target=self.client.read, args=(tokens,), name="flashover-tokens", daemon=True).start()
        self._cards: dict[int, int] = {}  # this and the next are by node
        self._rank_devices: dict[int, list[RankDevice]] = {}
        self._ready: Ready | None = None
        self._progress: Callable[[Progress], None]
        self._stalls = Stalls()
        self._drain_told = False
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="flashover-watcher", daemon=True)
        self.others = ExitStack()  # whatever else must end with the engine
        atexit.register(self.close)

    def start(self, settings: Settings, checkpoint: Checkpoint, progress: Callable[[Progress], None]) -> Ready:
        """Have the runners load the model, and wait until they can generate."""
        self._progress = progress
        try:
            rank_devices = self._gather(settings, checkpoint)
            self.status.begin("Planning")
            plan = planner.plan(checkpoint.census, rank_devices, settings)
            self.status.plan = describe(checkpoint.census, rank_devices, settings, plan)
            self.status.begin("Preparing the ranks")
            _log_stages(plan, rank_devices)
            assign = self._assignment(plan, [rank_device.node for rank_device in rank_devices])
            self._node.assign(assign)
            self.client.send(assign)
            while self._ready is None:
                self._step()
        except Exception as error:
            self._fail(error)
            raise
        self._node.settle()
        if self._node.link:
            self._node.link.send(Serving(self._ready.warm))
        self._watcher.start()
        return self._ready

    def wait(self, condition: Callable[[], bool]) -> None:
        """Block until the condition holds, or raise whatever stops the engine first."""
        while self.client.failure is None and not condition():
            time.sleep(WATCH_INTERVAL)
        if self.client.failure is not None:
            raise self.client.failure  # itself, since it also says which node is at fault

    def close(self) -> None:
        atexit.unregister(self.close)
        deadline = time.monotonic() + _LAST_WRITES
        with suppress(KeyboardInterrupt):  # whoever is in a hurry loses only those prefixes
            while self.client.load.unwritten and self.client.failure is None and time.monotonic() < deadline:
                time.sleep(0.02)
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self.client.close(EngineError("The engine was shut down."))
        self._node.stop(Stop())
        self.others.close()

    def _gather(self, settings: Settings, checkpoint: Checkpoint) -> list[RankDevice]:
        """Start every rank on every node, and return what each found."""
        node, nodes = self._node, self._nodes
        start = Start(settings, checkpoint.location, checkpoint.raw_config, imposed=self._imposed)
        self.status.begin("Starting the runners")
        if self._secret is None:
            return self._gather_alone(start, checkpoint)

        survey = node.first_survey(start, self._step)
        node.link = LeaderLink(nodes, self._secret, cluster.terms(checkpoint, settings, nodes, survey.rank_device.gpu))
        self.status.begin("Waiting for the other nodes")
        log.info("Waiting for the other nodes at %s:%d.", nodes.master_addr, nodes.master_port)
        self._cards[0] = len(survey.cards)
        while len(self._cards) < nodes.nnodes:
            self._step()
        ranks = cluster.deal_ranks(settings, [count for _, count in sorted(self._cards.items())])
        node.link.send(Welcome(ranks))
        self.status.begin("Starting the runners")
        self._rank_devices[0] = node.rank_devices(start, ranks[0], self._step)
        while len(self._rank_devices) < nodes.nnodes:
            self._step()
        return [rank_device for _, rank_devices in sorted(self._rank_devices.items()) for rank_device in rank_devices]

    def _gather_alone(self, start: Start, checkpoint: Checkpoint) -> list[RankDevice]:
        """Start a rank on each card of this one node that is worth using."""
        node, chooses = self._node, choosing.ranks_asked(start.settings) is None
        survey = node.first_survey(replace(start, largest=chooses), self._step)
        cards = choosing.serving_cards(checkpoint.census, survey.cards, start.settings)
        start = replace(start, cards=tuple(cards))
        if chooses and survey.cards:
            if cards[0] != choosing.largest(survey.cards):
                node.first_survey(start, self._step)
            if left := [card.name for at, card in enumerate(survey.cards) if at not in cards]:
                log.info("Not using %s, which would not make the model faster.", ", ".join(left))
        return node.rank_devices(start, len(cards), self._step)

    def _assignment(self, plan: Plan, nodes: list[int]) -> Assign:
        if isinstance(link := self._node.link, LeaderLink):
            return Assign(plan, nodes, "", (self._nodes.master_addr, *link.addresses.values()))
        return Assign(plan, nodes, f"file://{self._node.store}")

    def _watch(self) -> None:
        try:
            while not self._closing.is_set():
                self._step()
        except Exception as error:
            self._fail(error)
            if not isinstance(error, FlashoverError):
                raise

    def _step(self) -> None:
        node = self._node
        message, now = node.receive(), node.clock.now
        self.status.watched = time.monotonic()
        match message:
            case StepPlan() | Masks() | ReportRequest() | Assign() if node.link:
                node.link.send(message)
            case Write() if node.link:
                node.link.send(Written(message))
                node.tell_stores(Written(message))
            case FromRunner(answer):
                self.client.send(answer)
            case Effort():
                self._stalls.record(message, now)
                if message.experts:
                    self.status.note_experts(message.rank, message.experts)
            case Advance():
                self._stalls.advance(now)
            case Fetches():
                self.status.fetches += message
            case Progress() if self._ready is None:
                self._progress(message)
            case Join(number, _, card_sizes):
                log.info("Node %d joined.", number)
                self._cards[number] = len(card_sizes)
            case RankDevices(number, rank_devices):
                self._rank_devices[number] = rank_devices
            case Ready():
                self._ready = message
            case Drain():
                if self._ready is None:
                    raise KeyboardInterrupt  # as the signal would have here, with no request to wait for
                self.status.draining = True
        if self.status.draining and node.link and not self._drain_told:
            self._drain_told = True
            node.link.send(Drain())
        if stall := self._stalls.culprit(now):
            rank, seconds = stall
            raise node.suspect or node.rank_error(
                rank,
                f"The runner hung: its {'step' if self._ready else 'load'} made no progress "
                f"for {seconds:.0f} seconds. Check the kernel's log (dmesg) for faults of a card or the network.",
            )

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, FlashoverError):
            error = EngineError(f"The server failed with {type(error).__name__}: {error}")
        self.status.fail(error)
        self.client.close(error)
        self._node.stop(Failure.of(error))


def _log_stages(plan: Plan, rank_devices: list[RankDevice]) -> None:
    if len(rank_devices) == 1:
        return
    for number, stage in enumerate(plan.stages):
        first, ranks = rank_devices[stage.ranks[0]], ", ".join(map(str, stage.ranks))
        node = f" of node {first.node}" if rank_devices[-1].node else ""
        cards = f"{len(stage.ranks)} x {first.name}{node} (rank{'s' * (len(stage.ranks) > 1)} {ranks})"
        log.info("Stage %d: layers %d-%d on %s", number, stage.layers[0], stage.layers[-1], cards)
