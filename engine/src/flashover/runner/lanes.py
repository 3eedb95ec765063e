"""A stage's two lanes, the sequences that they share, and their warm-up."""

import time
from collections.abc import Callable

import torch

from flashover.kernels.graphs import Work
from flashover.model.stage import Stage
from flashover.offload.pinned import finish_work
from flashover.plan.types import Capacity
from flashover.runner.decode import DecodeLane
from flashover.runner.lending import Lending
from flashover.runner.prefill import SCORED_AT_ONCE, PrefillLane
from flashover.runner.sampler import Sampler
from flashover.runner.slots import Slots
from flashover.wire.steps import PACED_BITS, Row

Progress = Callable[[str, int, int], None]

# The sizes of paced steps that lie between the powers of two, from 64 to 4,096 tokens.
_PACED_SIZES = [
    size for size in range(64, 4096) if size.bit_count() > 1 and size % (1 << size.bit_length() - PACED_BITS) == 0
]


class Lanes:
    def __init__(self, stage: Stage, capacity: Capacity, device: torch.device, pictures: bool = False) -> None:
        self.stage, self.capacity = stage, capacity
        self.slots = Slots(stage.config, capacity, device, stage.kernels, pictures)
        self.sampler = Sampler(capacity.slots, capacity.depth, stage.config.vocabulary, device)
        self.decode = DecodeLane(stage, self.slots, self.sampler, capacity)
        self.prefill = PrefillLane(stage, self.slots, self.sampler, self.decode, capacity)
        cache = stage.expert_cache
        self.lending = Lending(cache, stage.paged_state(), capacity) if cache else None

    def works(self) -> list[tuple[Work, *tuple[int, ...]]]:
        return [*self.decode.works(), *self.prefill.works()]

    def warm_up(self, progress: Progress) -> float:
        """Compile the kernels and capture the graphs, in the spare slot. Kernels vary with powers of two in size.

        Return the seconds for a token of the largest step, which include any compiling that only it needed.
        """
        longest = self.capacity.max_model_len
        largest = min(self.capacity.step_tokens, (self.capacity.slots - 1) * longest)
        counts = sorted({min(1 << power, largest) for power in range(largest.bit_length() + 1)})
        for done, count in enumerate(counts):
            progress("Compiling kernels", done, len(counts))
            began = time.monotonic()
            rows = [Row(self.slots.spare, min(longest, count - first)) for first in range(0, count, longest)]
            streams = self.prefill.run(rows, self.prefill.new_streams(count).zero_(), self.slots.reach)
            if self.stage.last and count <= SCORED_AT_ONCE:
                self.stage.logits(streams)
            finish_work(self.slots.device)
        token_seconds = (time.monotonic() - began) / largest
        if self.slots.device.type == "cuda":
            self._load_products(min(largest, longest))
        progress("Compiling kernels", len(counts), len(counts))
        works = self.works()
        for done, (work, *shape) in enumerate(works):
            progress("Capturing graphs", done, len(works))
            if self.slots.device.type == "cuda":
                self.decode.graphs.capture(work, *shape)
            else:
                work(*shape)
        progress("Capturing graphs", len(works), len(works))
        return token_seconds

    def _load_products(self, most: int) -> None:
        """cuBLAS loads a kernel when a size first needs it, which would hold streams up for tens of milliseconds."""
        for count in (size for size in _PACED_SIZES if size <= most):
            batch = self.slots.batch(self.slots.layout([Row(self.slots.spare, count)]), count)
            self.stage.try_each_kind(self.decode.streams.new_zeros(count, *self.decode.streams.shape[1:]), batch)
