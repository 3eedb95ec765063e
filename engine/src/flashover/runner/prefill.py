"""The prefill lane: steps with rows of any length, launched from Python.

Launching a few tokens takes the host far longer than the card, and each chat's prompt ends in such a step, after its
snapshot. So that step has a graph too, in which a row of the spare slot fills the tokens up.

Rows with drafts share the forward pass of the others, and the decode lane then accepts their drafts.

A haul's rows pass through the layers a few at a time. Between its legs, only its streams and its batch are kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.graphs import Work
from flashover.model.stage import Stage
from flashover.offload.pinned import upload
from flashover.plan.types import Capacity
from flashover.runner.decode import DecodeLane
from flashover.runner.pending import PendingStep
from flashover.runner.sampler import Sampler, Scores
from flashover.runner.slots import Slots
from flashover.wire.steps import Leg, Row

SCORED_AT_ONCE = 64  # a token's logits take a megabyte
_SHORT = 8


class PrefillLane:
    def __init__(self, stage: Stage, slots: Slots, sampler: Sampler, decode: DecodeLane, capacity: Capacity) -> None:
        self._stage, self._slots, self._sampler, self._decode = stage, slots, sampler, decode
        self._short = _SHORT if min(capacity.step_tokens, capacity.max_model_len) >= _SHORT else 0
        self._short_layout = slots.layout([Row(slots.spare, _SHORT // 2)] * 2)
        self._short_streams = decode.streams.new_zeros(_SHORT, *decode.streams.shape[1:])
        self._haul: tuple[list[Row], Tensor, Batch] | None = None

    @property
    def hauled(self) -> int:
        """The tokens of the haul that is under way."""
        return len(self._haul[1]) if self._haul else 0

    def works(self) -> Iterator[tuple[Work]]:
        if self._short:
            yield (self._advance_short,)

    def new_streams(self, tokens: int) -> Tensor:
        """Room for those that arrive from the stage before."""
        like = self._decode.streams
        return like.new_empty(0 if self._stage.first else tokens, *like.shape[1:])

    def run(
        self,
        rows: list[Row],
        streams: Tensor,
        longest: int,
        pending: PendingStep | None = None,
        constrain: Callable[[], None] = lambda: None,
        on_card: bool = False,
        paste: Callable[[Tensor], None] | None = None,
        verifying: int = 0,
    ) -> Tensor:
        """Return the streams that leave the stage. `constrain` is called just before sampling.

        `paste` puts pictures into the embedded tokens. The first `verifying` rows have drafts.
        """
        stage, batch = self._stage, self._slots.batch(self._slots.layout(rows), longest)
        if verifying:
            batch = replace(batch, round=self._slots.batch(self._slots.layout(rows[:verifying], chunk=1), longest))
        if len(rows) == 1 and rows[0].sample and rows[0].count < self._short and not paste:
            streams = self._run_short(rows[0], streams)
        else:
            streams = stage.embed(batch) if stage.first else streams
            if paste:
                paste(streams)
            stage.advance(streams, replace(batch, on_card=on_card))
        return self._conclude(rows, streams, batch, pending, constrain)

    def run_leg(self, leg: Leg, on_card: bool = False, paste: Callable[[Tensor], None] | None = None) -> None:
        if leg.rows:
            batch = self._slots.batch(self._slots.layout(leg.rows), self._slots.longest(leg.rows))
            self._haul = leg.rows, self._stage.embed(batch), batch
        assert self._haul is not None
        rows, streams, batch = self._haul
        if paste:
            paste(streams)
        self._stage.advance(streams, replace(batch, on_card=on_card), slice(leg.first, leg.stop))
        if leg.last:
            self._haul = None
            self._conclude(rows, streams, batch)

    def _conclude(
        self, rows: list[Row], streams: Tensor, batch: Batch, pending: PendingStep | None = None,
        constrain: Callable[[], None] = lambda: None,
    ) -> Tensor:  # fmt: skip
        """All that follows the last layer."""
        stage, verifying = self._stage, len(batch.round.rows) if batch.round else 0
        ends = list(accumulate(row.count for row in rows))[verifying:]
        with_drafts, rows = [row.slot for row in rows[:verifying]], rows[verifying:]
        last = upload([end - 1 for end in ends], streams.device)
        self._slots.advance(batch.slots[last], batch.positions[last])
        if not stage.last:
            return streams
        if batch.round:
            logits = self._decode.take_over(with_drafts, streams[: len(batch.round.slots)])
            constrain()
            tokens = self._decode.sample()
            if pending:
                pending.add_tokens(tokens, logits)
        if pending:
            pairs = zip(rows, ends, strict=True)
            pending.known[verifying:] = [
                self._score(row, end, streams, batch) if row.score else [] for row, end in pairs
            ]
        if sampling := [end - 1 for row, end in zip(rows, ends, strict=True) if row.sample]:
            which = upload(sampling, streams.device)
            logits, slots, positions = stage.logits(streams[which]), batch.slots[which], batch.positions[which]
            if not batch.round:
                constrain()
            tokens = stage.kernels.sample(logits, slots, positions, self._sampler.state)
            self._sampler.keep_late([row.slot for row in rows if row.sample], logits)
            self._slots.append(slots, positions, tokens)
            if pending:
                pending.add_tokens(tokens[:, None], logits)
        if stage.drafter is not None:
            stage.drafter.remember(streams, batch)
            self._decode.last[batch.slots[last]] = streams[last]
        return streams

    def _run_short(self, row: Row, streams: Tensor) -> Tensor:
        layout = self._slots.layout([row, Row(self._slots.spare, _SHORT - row.count)])
        for kept, new in zip(self._short_layout, layout, strict=True):
            kept.copy_(new)
        self._short_streams[: len(streams)] = streams
        self._decode.graphs.run(self._advance_short)
        return self._short_streams[: row.count].clone()

    def _advance_short(self) -> None:
        stage, streams = self._stage, self._short_streams
        batch = self._slots.batch(self._short_layout, self._slots.reach)
        stage.advance(streams.copy_(stage.embed(batch)) if stage.first else streams, batch)

    def _score(self, row: Row, end: int, streams: Tensor, batch: Batch) -> list[Scores]:
        scores, stop, alternatives = [], end - row.sample, self._sampler.alternatives[row.slot] or 0
        for first in range(end - row.count, stop, SCORED_AT_ONCE):
            tokens = slice(first, min(first + SCORED_AT_ONCE, stop))
            following = batch.history[row.slot][batch.positions[tokens] + 1]
            scores.append(Scores.of(self._stage.logits(streams[tokens]), following, alternatives))
        return scores
