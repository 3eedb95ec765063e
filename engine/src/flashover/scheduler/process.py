"""The scheduler's message loop. It also relays whatever the client and the runners have to say to each other."""

import signal
from math import ceil
from pathlib import Path
from typing import NoReturn

import zmq
from msgspec import Struct
from msgspec.structs import replace

from flashover.scheduler.scheduler import Scheduler
from flashover.spec.errors import EngineError
from flashover.wire.channels import Inbox, Outbox
from flashover.wire.copies import Filed
from flashover.wire.pictures import Pixels
from flashover.wire.reports import Report, ReportRequest
from flashover.wire.requests import Abort, Submit, Update, Updates
from flashover.wire.startup import Assign, Ready
from flashover.wire.steps import StepPlan, StepResult

_PATIENCE = 10.0  # seconds for one message. The heartbeat has its own thread, and would go on through an endless loop.


def run(folder: Path) -> NoReturn:
    inbox, launcher, client = Inbox(folder, "scheduler"), Outbox(folder, "launcher"), Outbox(folder, "client")
    assign: Assign = inbox.receive()
    runners = [Outbox(folder, "runner", card) for card in range(assign.nodes.count(0))]
    if any(assign.nodes):
        runners.append(launcher)  # it relays to the other nodes

    def tell_runners(message: Struct) -> None:
        """Only the first rank gets pixels."""
        for place, runner in enumerate(runners):
            if place == 1 and isinstance(message, StepPlan) and message.viewing:
                message = replace(message, viewing=message.viewing.without_pixels())
            runner.send(message)

    tell_runners(assign)
    ranks: list[Ready] = sorted((inbox.receive() for _ in assign.nodes), key=lambda ready: ready.rank)
    scheduler = Scheduler(ranks[0].limits)
    scheduler.load_entries([ready.entries for ready in ranks])
    sentences = dict.fromkeys(sentence for ready in ranks for sentence in ready.summary)
    launcher.send(Ready(scheduler.limits, list(sentences), warm=all(ready.warm for ready in ranks)))

    signal.signal(signal.SIGALRM, _give_up)
    while True:
        message, updates = _receive(inbox, scheduler), list[Update]()
        signal.setitimer(signal.ITIMER_REAL, _PATIENCE)
        match message:
            case StepResult():
                updates += scheduler.record(message)
            case Filed():
                scheduler.record_file(message)
            case Pixels():
                scheduler.sight.receive(message)
            case Submit(requests):
                for request in requests:
                    scheduler.add(request)
            case Abort(ids):
                for request_id in ids:
                    scheduler.remove(request_id)
            case ReportRequest():
                scheduler.drafting.steady = message.steady
                tell_runners(message)
            case Report():
                client.send(message)
        while True:  # the devices are fed before the clients
            updates += scheduler.drop_failed()
            if not (order := scheduler.order()):
                break
            tell_runners(order)
        updates += scheduler.sight.take_wants()
        if message or updates:
            client.send(Updates(updates, scheduler.load))
        if scheduler.idle and isinstance(message, StepResult):
            scheduler.audit()
        signal.setitimer(signal.ITIMER_REAL, 0)


def _receive(inbox: Inbox, scheduler: Scheduler) -> Struct | None:
    """Wait for a message, for a mask, or until the scheduler stops waiting for masks."""
    if not (matchers := {matcher.fileno(): matcher for matcher in scheduler.computing}):
        while not inbox.socket.poll(0) and scheduler.index_some():  # while the cards read those prompts
            pass
        return inbox.receive()
    poller, patience = zmq.Poller(), scheduler.patience
    for source in inbox.socket, *matchers:
        poller.register(source, zmq.POLLIN)
    for source, _ in poller.poll(None if patience is None else ceil(patience * 1000)):
        if source in matchers:
            matchers[source].read()
    return inbox.receive(0)


def _give_up(*_: object) -> NoReturn:
    raise EngineError(f"The scheduler hung: one message took it {_PATIENCE:.0f} seconds. Restart, and report this.")
