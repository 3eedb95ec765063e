"""The runner's message loop. The main thread launches plans, while a second waits for their results and sends them."""

import gc
import os
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn

import torch
from msgspec import Struct

from flashover.checkpoint.opening import reopen_checkpoint
from flashover.plan.choosing import largest
from flashover.plan.types import Place, RankDevice
from flashover.runner import fitness
from flashover.runner.build import build
from flashover.runner.device import choose_device, idle_cards, survey
from flashover.runner.heartbeat import Jobs
from flashover.runner.pending import PendingStep
from flashover.wire.channels import Inbox, Outbox, Role
from flashover.wire.copies import Filed
from flashover.wire.reports import ReportRequest
from flashover.wire.startup import Progress, Ready, Start, Survey
from flashover.wire.steps import Masks, StepPlan

# A cold boot, as after an upgrade, prunes the compile cache to these.
_CACHE_AGE, _CACHE_SIZE = 30 * 86400, 1 << 30

_Reply = Struct | Callable[[], Struct]  # a message, or a call that blocks until it has one


def run(folder: Path, card: int = 0) -> NoReturn:
    inbox, launcher, watcher = Inbox(folder, "runner", card), Outbox(folder, "launcher"), Outbox(folder, "launcher")
    start: Start = inbox.receive()
    peer: Role = "launcher" if start.node else "scheduler"  # the launcher relays to node 0
    scheduler, of_files = Outbox(folder, peer), Outbox(folder, peer)  # now, since the folder goes once all are ready
    position, found = _survey(start, card, launcher)
    checkpoint = reopen_checkpoint(start.location, start.raw_config)
    while isinstance(assign := inbox.receive(), Start):
        position, found = _survey(assign, card, launcher)
    plan, rank = assign.plan, assign.nodes.index(start.node) + card
    if (neighbours := assign.nodes.count(start.node)) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    jobs = Jobs(rank, found.gpu, linked=any(assign.nodes))
    Thread(target=jobs.report, args=(watcher,), name="heartbeat", daemon=True).start()

    def progress(phase: str, done: int, total: int) -> None:
        jobs.advance()
        if rank == (stage := plan.stage_of(rank)).ranks[0]:
            launcher.send(Progress(phase, done, total, plan.stages.index(stage) if len(plan.stages) > 1 else None))

    place = Place(rank, card, assign.store, str(folder), assign.hosts, position)
    built = build(start.settings, checkpoint, progress, plan, place, imposed=start.imposed)
    runner = built.runner
    gc.collect()
    gc.freeze()  # a full collection over torch's objects and the model's would stall several steps
    jobs.expect(built.token_seconds, plan.pass_seconds)
    if runner.hits:
        jobs.expert_use = runner.hits.read
    if (cache := runner.stage.expert_cache) and (files := cache.store.files):
        jobs.outside_work = lambda: files.pulse
        Thread(target=files.watch, name="watch", daemon=True).start()
    jobs.finish()
    scheduler.send(Ready(runner.limits, built.summary, rank, built.warm, built.entries))
    if (
        not built.warm
        and card == 0
        and (found.gpu or start.settings.cache_dir)
        and os.access(built.cache.folder, os.W_OK)
    ):
        Thread(target=built.cache.prune, args=(_CACHE_AGE, _CACHE_SIZE), name="prune", daemon=True).start()

    answers: SimpleQueue[_Reply] = SimpleQueue()
    Thread(
        target=_send, args=(answers, jobs, scheduler if runner.answers else None), name="sender", daemon=True
    ).start()
    filed: SimpleQueue[Filed] = SimpleQueue()
    if built.files:
        Thread(target=_relay, args=(filed, of_files), name="files", daemon=True).start()
    postponed: deque[Struct] = deque()

    def masks() -> Masks:
        while not isinstance(message := inbox.receive(), Masks):
            postponed.append(message)
        return message

    def finish(step: StepPlan, pending: PendingStep) -> Struct:
        result = pending.result()
        for order in step.files:  # only now do the cells hold what the step has copied
            assert built.files is not None
            built.files.begin(order, filed.put)
        return result

    while True:
        message = postponed.popleft() if postponed else inbox.receive()
        if isinstance(message, StepPlan):
            looking = message.viewing.cost if message.viewing else 0
            hauled = message.leg.tokens if message.leg else 0
            jobs.begin(sum(row.count for row in message.rows) + looking + hauled, slow=runner.tracer.waiting)
            answers.put(partial(finish, message, runner.launch(message, masks)))
        elif isinstance(message, ReportRequest):  # and not masks, which only the last stage needs
            jobs.begin(runner.limits.step_tokens)  # a report may time large products
            answers.put(runner.report(message.ceilings, message.trace))


def _survey(start: Start, card: int, launcher: Outbox) -> tuple[int, RankDevice]:
    """Open this runner's card, and tell the launcher what it has. Return that, after the card's position."""
    cards = idle_cards(start.settings.device)
    position = largest(cards) if start.largest else start.cards[card] if start.cards else card
    device = choose_device(start.settings.device, position)
    if device.type == "cuda":
        fitness.check_card(device.index)
        fitness.check_compilers()
    found = replace(survey(device), node=start.node)
    launcher.send(Survey(card, found, cards))
    return position, found


def _relay(filed: SimpleQueue[Filed], scheduler: Outbox) -> NoReturn:
    while True:
        scheduler.send(filed.get())


def _send(answers: SimpleQueue[_Reply], jobs: Jobs, scheduler: Outbox | None) -> NoReturn:
    while True:
        answer = answers.get()
        message = answer if isinstance(answer, Struct) else answer()
        if scheduler is not None:
            scheduler.send(message)
        jobs.finish()
