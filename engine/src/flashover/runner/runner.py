"""Turns step plans into work on one device. Every rank gets every plan, and runs its own stage of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from torch import Tensor

from flashover.comm.world import World
from flashover.model.stage import EVERY_LAYER
from flashover.offload.opening import HostTables
from flashover.plan.roofline import token_operations
from flashover.plan.types import Plan
from flashover.runner.lanes import Lanes
from flashover.runner.measure.hits import Hits
from flashover.runner.measure.routing import Tally
from flashover.runner.measure.tracer import Tracer
from flashover.runner.pending import PendingStep
from flashover.runner.snapshots import Snapshots
from flashover.runner.viewer import Viewer, paste
from flashover.spec.vision import VisionConfig
from flashover.wire.copies import Save
from flashover.wire.pictures import Paste, Viewing
from flashover.wire.reports import Report, Trace
from flashover.wire.steps import Admission, Leg, Limits, Masks, Row, StepPlan

_NO_VIEWING = Viewing()


class Runner:
    """Nothing in a step waits for the device, so the next step can be queued behind it."""

    def __init__(
        self, lanes: Lanes, world: World, tables: HostTables, plan: Plan, rank: int, check_sums: Callable[[], None],
        vision: VisionConfig | None = None, viewer: Viewer | None = None,
    ) -> None:  # fmt: skip
        """Only the first rank has a viewer."""
        self.viewer = viewer
        self.lanes, self.world, self.tables, self._check_sums = lanes, world, tables, check_sums
        self.stage, self.device, self.dtype = lanes.stage, lanes.slots.device, plan.stage_of(rank).dtype
        capacity = plan.capacity
        self.limits = Limits(
            capacity.slots - 1,
            capacity.pages - 1,
            capacity.page_size,
            capacity.max_model_len,
            capacity.step_tokens,
            len(plan.stages),
            capacity.drafts,
            capacity.snapshots,
            capacity.host_snapshots,
            self.stage.config.vocabulary,
            plan.pass_seconds,
            capacity.snapshot_cells,
            capacity.step_cells,
            capacity.disk_cells,
            capacity.cell_bytes,
            plan.stages[-1].ranks[-1] + 1,
            any(stage.experts and stage.experts.borrows for stage in plan.stages),
            vision,
            plan.picture_tokens,
            token_operations(self.stage.config, plan.stages[0]),
            plan.costs,
            capacity.only_lookups,
            self.stage.config.layers,
            any(split.file for split in plan.tables.values()),
        )
        self.answers = rank == plan.stages[-1].ranks[0]  # only this rank's results and reports are whole
        by_slot = self.stage.slot_state() + ([lanes.decode.last] if self.stage.drafter else [])
        self.snapshots = Snapshots(by_slot, self.stage.paged_state(), capacity)
        self.tracer = Tracer(self.device)
        cache = self.stage.expert_cache
        self.hits = Hits(cache, self.stage.config.experts) if cache else None
        self._tally: Tally | None = None  # counting costs launches, so it starts with the first report

    def launch(self, step: StepPlan, masks: Callable[[], Masks] = lambda: Masks({})) -> PendingStep:
        """The last stage calls `masks` if the step has any, once the forward pass is queued."""
        tokens = sum(row.count for row in step.rows)
        plain = all(row.count == 1 and row.sample for row in step.rows)
        decoding = tokens > 0 and (not step.reading if step.verify else plain)
        self.tracer.before_step(decoding and not step.leg, tokens)
        self.tables.check()
        self._check_sums()
        lending = self.lanes.lending if tokens or not step.rows else None
        if lending:
            lending.hold_pages(step.pages_held)
        if not self.stage.last:  # a slot that is saved must have taken in its last round
            self.lanes.decode.settle([Row(x.slot, 0, kept=x.kept) for x in step.before if isinstance(x, Save)])
        self.snapshots.copy(step.before)
        for admission in step.admissions:
            self._admit(admission)
        self.lanes.slots.add_pages(step.rows + (step.leg.rows if step.leg else []))
        if not self.stage.last:
            self.lanes.decode.settle(step.rows)
            self.lanes.slots.add_drawn(step.rows)

        def constrain() -> None:
            if step.masked:
                self.lanes.sampler.constrain(masks())

        alternatives = [self.lanes.sampler.alternatives[row.slot] for row in step.rows]
        pending = PendingStep(step, alternatives) if self.stage.last else PendingStep(StepPlan(step.step, []), [])
        viewer, viewing = self.viewer, step.viewing or _NO_VIEWING
        if viewer:
            viewer.drop(viewing.dropped)
        prefill = 0 if decoding else tokens
        with self.snapshots.copying(step.beside):
            if lending:
                for_pictures = viewer.room(viewing.looks) if viewer else (0, 0)
                lending.make_room(self._workspace_tokens(prefill, step.leg), *for_pictures)
            if viewer:
                viewer.look(viewing.looks)
            if step.leg:
                self._haul(step.leg)
            with self._experts_for(prefill) as on_card:
                if decoding:
                    self._decode(step, pending, constrain, on_card)
                elif tokens:
                    self._prefill(step, tokens, pending, constrain, on_card)
                elif self.stage.last and step.rows:
                    constrain()
                    pending.add_tokens(*self.lanes.decode.redraw([row.slot for row in step.rows]))
        if tokens and self._tally:
            self._tally.add_step(decoding, tokens)
        if step.draft and self.stage.last:
            pending.add_drafts(self.lanes.decode.draft([row for row in step.rows if row.sample], step.draft))
        self.snapshots.copy(step.after)
        return pending.close(self.device)

    def report(self, ceilings: bool = False, trace: Trace | None = None) -> Report:
        breakdown, self.tracer = self.tracer.finish(), Tracer(self.device, trace)
        tally, self._tally = self._tally or Tally(self.stage), Tally(self.stage)
        return tally.report(self.world, self.dtype, ceilings, breakdown, self.hits)

    def _admit(self, admission: Admission) -> None:
        slot, resume = admission.slot, admission.resume
        self.tables.prefetch(admission.tokens[resume.length if resume else 0 :])
        self.lanes.sampler.admit(admission, self.lanes.slots.admit(slot, admission.tokens, resume))
        self.lanes.slots.lay_out(slot, admission.pictures)
        if resume:
            self.lanes.decode.redo_last_entries([slot])

    def _workspace_tokens(self, prefill: int, leg: Leg | None) -> int:
        """A haul keeps its room between its legs, where its streams take less than half of that."""
        hauled = leg.tokens if leg else self.lanes.prefill.hauled
        return max(hauled, prefill + (hauled + 1) // 2)

    def _experts_for(self, tokens: int, which: slice = EVERY_LAYER) -> AbstractContextManager[bool]:
        return self.lanes.lending.experts_for(tokens, which) if self.lanes.lending else nullcontext(False)

    def _pasting(self, pastes: list[Paste]) -> Callable[[Tensor], None] | None:
        return partial(paste, self.viewer, self.world.group, pastes) if pastes and self.stage.first else None

    def _haul(self, leg: Leg) -> None:
        with self._experts_for(leg.tokens, slice(leg.first, leg.stop)) as on_card:
            self.lanes.prefill.run_leg(leg, on_card, self._pasting(leg.pastes))
        if self._tally:
            self._tally.add_tokens()

    def _prefill(
        self, step: StepPlan, tokens: int, pending: PendingStep, constrain: Callable[[], None], on_card: bool
    ) -> None:
        lane, rows = self.lanes.prefill, step.rows
        streams = self.world.pipe.receive(lane.new_streams(tokens))
        pasting, longest = self._pasting((step.viewing or _NO_VIEWING).pastes), self.lanes.slots.longest(rows)
        streams = lane.run(rows, streams, longest, pending, constrain, on_card, pasting, len(step.round))
        if not self.stage.last:
            self.world.pipe.send(streams)

    def _decode(self, step: StepPlan, pending: PendingStep, constrain: Callable[[], None], on_card: bool) -> None:
        slots, width = [row.slot for row in step.rows], step.verify + 1
        self.world.pipe.receive(self.lanes.decode.streams[: len(slots) * width])
        output = self.lanes.decode.forward(slots, width, on_card)
        if self.hits:
            self.hits.add_step(len(slots) * width, on_card)
        if self.stage.last:
            constrain()
            pending.add_tokens(self.lanes.decode.sample(), output)
        else:
            self.world.pipe.send(output.clone())
