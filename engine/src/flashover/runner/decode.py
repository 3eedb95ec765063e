"""The decode lane: steps in which every row is one token, or one token and its drafts.

A step is a forward pass, sampling, and one pass for each draft that the MTP layer makes. Their only input is the
list of slots, padded with the spare one. Everything else that changes is read from the device's own state.

A draw depends only on the logits, the seed and the position. So a draft is accepted when it is the very token that
would have been drawn, and an answer is the same with and without speculation, greedy or not. Drafts are drawn with
the same noise, which makes them agree about as often as the two distributions allow.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.graphs import Graphs, Work
from flashover.model.stage import Stage
from flashover.offload.pinned import upload
from flashover.plan.depth import depths
from flashover.plan.types import Capacity
from flashover.runner.sampler import Sampler
from flashover.runner.slots import Slots
from flashover.wire.steps import Row


class DecodeLane:
    """What a method returns lasts until the lane's next step."""

    def __init__(self, stage: Stage, slots: Slots, sampler: Sampler, capacity: Capacity) -> None:
        self._stage, self._slots, self._sampler = stage, slots, sampler
        self._depths = depths(capacity.slots - 1, capacity.step_tokens, capacity.drafts, capacity.only_lookups)
        self.graphs = Graphs()
        self.imposing: Callable[[Batch], Tensor] | None = None  # the benchmark's, for `accept_drafts`
        config, integers = stage.config, slots.lengths.new_zeros
        tokens = max(size * (depth + 1) for size, own in self._depths.items() for depth in own)
        self._rows, self._kept = integers(capacity.slots).fill_(slots.spare), integers(capacity.slots)
        self._chosen: list[int] = []  # what `_rows` starts with
        self.streams = torch.zeros(tokens, config.streams, config.hidden, device=slots.device)
        self._logits = self.streams.new_zeros(tokens if stage.last else 0, config.vocabulary)
        self._tokens = integers(tokens)
        self._layouts = {
            (size, depth + 1): slots.layout([Row(slots.spare, depth + 1)] * size, chunk=1)[1:]
            for size, own in self._depths.items()
            for depth in own
        }
        # The streams of each slot's last token, and those that each row's next draft starts from.
        self.last, self._ahead = self.streams.new_zeros(
            2, capacity.slots if stage.drafter else 0, *self.streams.shape[1:]
        )

    def works(self) -> Iterator[tuple[Work, *tuple[int, ...]]]:
        """Everything that a step can ask for, with its shape, the largest first."""
        cache = self._stage.expert_cache
        for size, width in sorted(self._layouts, key=lambda shape: -shape[0] * shape[1]):
            for on_card in range(1 + bool(cache and cache.may_complete)):
                yield self._forward, size, width, on_card
            if self._stage.last:
                yield self._sample, size, width
            if width == self._depths[size][-1] + 1 > 1:
                if not self._stage.last:
                    yield self._settle, size
                elif self._stage.drafter is not None:
                    yield self._draft, size

    def settle(self, rows: Sequence[Row]) -> None:
        """On a stage before the last, act on what the last one accepted."""
        largest = max((size for size, own in self._depths.items() if own[-1]), default=1)
        waiting = [row for row in rows if row.kept]
        for first in range(0, len(waiting), largest):
            some = waiting[first : first + largest]
            size = self._choose([row.slot for row in some])
            self._kept[:size] = upload([row.kept for row in some] + [0] * (size - len(some)), self._slots.device)
            self.graphs.run(self._settle, size)

    def forward(self, slots: list[int], width: int, on_card: bool = False) -> Tensor:
        """Return the rows' logits, or their streams on a stage before the last. Those that arrive go in `streams`."""
        size = self._choose(slots)
        self._passed = slots, size, width
        self.graphs.run(self._forward, size, width, on_card)
        return (self._logits if self._stage.last else self.streams)[: len(slots) * width]

    def take_over(self, slots: list[int], streams: Tensor) -> Tensor:
        """In place of `forward`, for rows whose streams the prefill lane has taken through the last layer."""
        size, width = self._choose(slots), len(streams) // len(slots)
        self._passed = slots, size, width
        self.streams[: len(streams)] = streams
        self._stage.logits(self.streams[: size * width], self._logits[: size * width])
        return self._logits[: len(streams)]

    def sample(self) -> Tensor:
        """Return the new tokens of the forward pass's rows, [rows, width]."""
        slots, size, width = self._passed
        self.graphs.run(self._sample, size, width)
        self._sampler.keep_late(slots, self._logits[::width])
        return self._tokens[: len(slots) * width].view(-1, width)

    def redraw(self, slots: list[int]) -> tuple[Tensor, Tensor]:
        """Replace the tokens that stood in while masks were late. Return the new ones, [rows, 1], and their logits."""
        rows = upload(slots, self._slots.device)
        positions = self._slots.lengths[rows] - 1
        logits = self._sampler.take_late(slots, self._slots.history[rows, positions + 1])
        tokens = self._stage.kernels.sample(logits, rows, positions, self._sampler.state)
        self._slots.append(rows, positions, tokens)
        self.redo_last_entries(slots)
        return tokens[:, None], logits

    def draft(self, rows: Sequence[Row], count: int) -> Tensor:
        """Return drafts, [rows, count], for rows that have just drawn a token."""
        size, repeating = self._choose([row.slot for row in rows]), [row for row in rows if row.distance]
        if len(repeating) < len(rows):
            torch.index_select(self.last, 0, self._rows[:size], out=self._ahead[:size])
            for _ in range(count):
                self.graphs.run(self._draft, size)
        if repeating:
            self._slots.repeat(repeating, count)
        return self._slots.drafts(self._rows[: len(rows)], count)

    def redo_last_entries(self, slots: list[int]) -> None:
        """The MTP layer's entry for a slot's last token depends on the next one, which may now be another."""
        if self._stage.drafter is not None:
            rows = [Row(slot, 1) for slot in slots]
            batch = self._slots.batch(self._slots.layout(rows), self._slots.longest(rows), back=1)
            self._stage.drafter.remember(self.last[batch.slots], batch)

    def _choose(self, slots: list[int]) -> int:
        size = min(size for size in self._depths if size >= len(slots))
        if slots != self._chosen:
            self._rows[:size] = upload(slots + [self._slots.spare] * (size - len(slots)), self._slots.device)
            self._chosen = list(slots)
        return size

    def _batch(self, size: int, width: int, back: int = 0, drafting: bool = False) -> Batch:
        slots = self._rows[:size, None].expand(-1, width).flatten().contiguous()
        return self._slots.batch([slots, *self._layouts[size, width]], self._slots.reach, back, drafting)

    def _forward(self, size: int, width: int, on_card: int) -> None:
        stage, batch = self._stage, replace(self._batch(size, width), on_card=bool(on_card))
        streams = self.streams[: size * width]
        stage.advance(streams.copy_(stage.embed(batch)) if stage.first else streams, batch)
        if stage.last:
            stage.logits(streams, self._logits[: size * width])
        elif width == 1:
            self._slots.advance(batch.slots, batch.positions)

    def _sample(self, size: int, width: int) -> None:
        stage, rows, streams = self._stage, self._rows[:size], self.streams[: size * width]
        batch = self._batch(size, width)
        kept = self._accept(batch, self._logits[: size * width], self._tokens[: size * width])
        if width > 1:
            stage.keep(rows, kept)
        if stage.drafter is not None:
            stage.drafter.remember(streams, batch)
            stage.kernels.keep_streams(self.last, streams, rows, kept)

    def _accept(self, batch: Batch, logits: Tensor, tokens: Tensor) -> Tensor:
        """Draw at every position as if the drafts before it stood. Return how many of each row's tokens do."""
        kernels, sequences, state = self._stage.kernels, self._slots.sequences, self._sampler.state
        imposed = self.imposing(batch) if self.imposing and batch.verifying else None
        drawn = kernels.sample(logits, batch.slots, batch.positions, state, sequences)
        return kernels.accept_drafts(drawn, batch, sequences, state.seen, self._sampler.endings, tokens, imposed)

    def _settle(self, size: int) -> None:
        rows, kept = self._rows[:size], self._kept[:size]
        self._stage.keep(rows, kept)
        self._slots.advance(rows, self._slots.lengths[rows] + kept - 1)

    def _draft(self, size: int) -> None:
        stage, slots, rows, streams = self._stage, self._slots, self._rows[:size], self._ahead[:size]
        assert stage.drafter is not None
        positions = slots.sequences.newest.index_select(0, rows)
        stage.drafter.advance(streams, self._batch(size, 1, back=1, drafting=True))
        logits = stage.drafter.logits(streams, self._sampler.state.seen, rows, self._logits[:size])
        free = replace(self._sampler.state, allowed=None)  # a grammar has not seen the last token yet
        slots.append(rows, positions, stage.kernels.sample(logits, rows, positions, free, slots.sequences))
