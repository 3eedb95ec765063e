"""The prefill lane: steps with rows of any length, launched from Python."""

from collections.abc import Callable
from itertools import accumulate

from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.model.stage import Stage
from flashover.runner.decode import DecodeLane
from flashover.runner.pending import PendingStep
from flashover.runner.sampler import Sampler, Scores
from flashover.runner.slots import Slots, upload
from flashover.wire.steps import Row

SCORED_AT_ONCE = 64  # a token's logits take a megabyte


class PrefillLane:
    def __init__(self, stage: Stage, slots: Slots, sampler: Sampler, decode: DecodeLane) -> None:
        self._stage, self._slots, self._sampler, self._decode = stage, slots, sampler, decode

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
    ) -> Tensor:
        """Return the streams that leave the stage. `constrain` is called just before sampling."""
        stage, batch = self._stage, self._slots.batch(self._slots.layout(rows), longest)
        streams = stage.advance(stage.embed(batch) if stage.first else streams, batch)
        ends = list(accumulate(row.count for row in rows))
        last = upload([end - 1 for end in ends], streams.device)
        self._slots.advance(batch.slots[last], batch.positions[last])
        if not stage.last:
            return streams
        if pending:
            pairs = zip(rows, ends, strict=True)
            pending.known = [self._score(row, end, streams, batch) if row.score else [] for row, end in pairs]
        if sampling := [end - 1 for row, end in zip(rows, ends, strict=True) if row.sample]:
            which = upload(sampling, streams.device)
            logits, slots, positions = stage.logits(streams[which]), batch.slots[which], batch.positions[which]
            constrain()
            tokens = stage.kernels.sample(logits, slots, positions, self._sampler.state)
            self._slots.append(slots, positions, tokens)
            if pending:
                pending.add_tokens(tokens[:, None], logits)
        if stage.drafter is not None:
            stage.drafter.remember(streams, batch)
            self._decode.note_last(batch.slots[last], streams[last])
        return streams

    def _score(self, row: Row, end: int, streams: Tensor, batch: Batch) -> list[Scores]:
        scores, stop, alternatives = [], end - row.sample, self._sampler.alternatives[row.slot] or 0
        for first in range(end - row.count, stop, SCORED_AT_ONCE):
            tokens = slice(first, min(first + SCORED_AT_ONCE, stop))
            following = batch.history[row.slot][batch.positions[tokens] + 1]
            scores.append(Scores.of(self._stage.logits(streams[tokens]), following, alternatives))
        return scores
