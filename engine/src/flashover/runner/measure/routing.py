"""Counts of where tokens were routed, kept on the device, and the report made from them."""

import resource

import torch
from msgspec.structs import astuple

from flashover.comm.world import World
from flashover.model.stage import Stage
from flashover.runner.device import device_name, versions
from flashover.runner.measure.ceilings import measure_ceilings, measure_link
from flashover.runner.measure.hits import Hits
from flashover.wire.health import ExpertUse
from flashover.wire.reports import Breakdown, Report


class Tally:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._tokens = torch.zeros_like(stage.expert_counts, dtype=torch.int64)
        self._decode_reads = torch.zeros_like(self._tokens)  # decode steps that read each expert
        self._steps = self._decode_steps = self._fullest = 0

    def add_tokens(self) -> None:
        """Count those of the latest pass through the layers, or through some of them."""
        self._tokens += self._stage.expert_counts

    def add_step(self, decoding: bool, tokens: int) -> None:
        """Decode steps count only at their fullest, since a batch's first and last ones read fewer experts."""
        self._steps += 1
        self.add_tokens()
        if decoding and tokens > self._fullest:
            self._fullest, self._decode_steps = tokens, 0
            self._decode_reads.zero_()
        if decoding and tokens == self._fullest:
            self._decode_steps += 1
            self._decode_reads += self._stage.expert_counts > 0

    def report(
        self, world: World, dtype: str, ceilings: bool, breakdown: Breakdown | None, hits: Hits | None
    ) -> Report:
        """Every rank calls this. Rates and memory are sums over the ranks."""
        config, layers, device = self._stage.config, self._stage.indices, self._tokens.device
        counts = torch.zeros(2, config.layers, config.experts.count, dtype=torch.int64)
        own, held = counts[:, layers.start : layers.stop], world.group.share(config.experts.count)
        if world.group.rank == 0:  # a stage's ranks all route alike
            own[0] = self._tokens.cpu()
        own[1, :, held.start : held.stop] = self._decode_reads[:, held.start : held.stop].cpu()
        tokens, reads = world.sum_on_host(counts)
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            peak = total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        rates = measure_ceilings(device, getattr(torch, dtype)) if ceilings else (0, 0)
        link = measure_link(device) if ceilings and device.type == "cuda" else 0
        sums = torch.tensor([*rates, link, peak, *astuple(hits.read() if hits else ExpertUse())], dtype=torch.float64)
        bandwidth, product_rate, link, peaks, *use = world.sum_on_host(sums).tolist()
        return Report(
            device=device_name(device) + (f" and {world.size - 1} more" if world.size > 1 else ""),
            dtype=dtype,
            versions=versions(),
            copy_bandwidth=bandwidth,
            product_rate=product_rate,
            peak_memory=int(peaks),
            steps=self._steps,
            decode_steps=self._decode_steps,
            decode_experts_read=reads.sum(1).tolist(),
            expert_tokens=tokens.tolist(),
            breakdown=breakdown,
            link_bandwidth=link,
            experts=ExpertUse(*map(int, use)),
        )
