"""A node other than node 0. It runs its ranks, and relays between them and node 0."""

import logging
import time
from collections.abc import Callable

from flashover.checkpoint.config.overrides import Overrides
from flashover.checkpoint.opening import open_checkpoint
from flashover.launch import cluster
from flashover.launch.node import Node
from flashover.launch.progress import finish_boot, show_progress
from flashover.server.status import Status
from flashover.spec.errors import EngineError, FlashoverError, blame
from flashover.spec.settings import NodeSettings, Settings
from flashover.wire.copies import Filed
from flashover.wire.health import Advance, Effort, Fetches
from flashover.wire.link import Drain, FromRunner, Join, MemberLink, RankDevices, Secret, Serving, Stop, Welcome
from flashover.wire.reports import Report, ReportRequest
from flashover.wire.startup import Assign, Failure, Progress, Ready, Start, Write, Written
from flashover.wire.steps import Masks, StepPlan, StepResult

log = logging.getLogger("flashover")


class _Dismissed(Exception):
    """Node 0 was shut down."""


class Member:
    def __init__(self, nodes: NodeSettings, status: Status) -> None:
        self._nodes, self._secret = nodes, Secret(nodes.link_secret_file or "")
        self._node = Node(nodes)
        self._status, self._ranks, self._drain_told = status, 0, False
        self._serving: Serving | None = None
        self._progress: Callable[[Progress], None]

    @property
    def joined(self) -> bool:
        return isinstance(self._node.link, MemberLink) and self._node.link.joined

    def run(self, settings: Settings, hf_overrides: Overrides) -> None:
        """Return when node 0 is shut down, and raise `FlashoverError` for anything else that stops the engine."""
        try:
            self._join(settings, hf_overrides)
            while True:
                self._step()
        except _Dismissed:
            log.info("Node 0 was shut down.")
        except FlashoverError as error:
            self._status.fail(error)
            self._node.stop(Failure.of(error))
            raise

    def close(self) -> None:
        number = self._nodes.node_rank
        self._node.stop(Failure.of(blame(number, EngineError(f"Node {number} was shut down."))))

    def _join(self, settings: Settings, hf_overrides: Overrides) -> None:
        node, nodes, number = self._node, self._nodes, self._nodes.node_rank
        self._status.begin("Reading the checkpoint")
        checkpoint = open_checkpoint(settings.model, hf_overrides, settings.hub)
        start = Start(settings, checkpoint.location, checkpoint.raw_config, number)
        self._status.begin("Starting the runners")
        survey = node.first_survey(start, self._step)
        terms = cluster.terms(checkpoint, settings, nodes, survey.rank_device.gpu)
        join = Join(number, terms, [card.total for card in survey.cards])
        node.link = link = MemberLink(nodes, self._secret, join)
        self._status.begin("Waiting for the other nodes")
        log.info("Waiting for the other nodes at %s:%d.", nodes.master_addr, nodes.master_port)
        while not self._ranks:
            self._step()
        self._status.begin("Starting the runners")
        link.send(RankDevices(number, node.rank_devices(start, self._ranks, self._step)))
        self._status.begin("Preparing the ranks")
        with show_progress(self._status) as self._progress:
            while self._serving is None:
                self._step()
        node.settle()
        finish_boot(self._status, checkpoint.name, self._serving.warm)
        log.info("Node %d is ready. Node 0 takes the requests.", number)

    def _step(self) -> None:
        node = self._node
        message = node.receive()
        self._status.watched = time.monotonic()
        if node.link is None:
            return
        if self._status.draining and not self._drain_told:
            self._drain_told = True
            log.info("Draining.")
            node.link.send(Drain())
        match message:
            case StepPlan() | Masks() | ReportRequest():
                node.tell_runners(message)
            case StepResult() | Report() | Ready() | Filed():
                node.link.send(FromRunner(message))
            case Effort() | Advance() | Fetches() | Write() if self._ranks:
                node.link.send(message)
            case Progress():
                node.link.send(message)
                if self._serving is None:
                    self._progress(message)
            case Welcome(ranks):
                self._ranks = ranks[self._nodes.node_rank]
            case Assign():
                node.assign(message)
                node.tell_runners(message)
            case Written():
                node.tell_stores(message)
            case Serving():
                self._serving = message
            case Drain():
                self._status.draining = True
            case Stop():
                raise _Dismissed
