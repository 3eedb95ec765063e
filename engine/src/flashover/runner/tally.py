"""Counts of where tokens were routed, kept on the device, and the report made from them."""

import resource

import torch

from flashover.comm.world import World
from flashover.model.stage import Stage
from flashover.runner import machine
from flashover.wire.steps import Report


class Tally:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._tokens = torch.zeros_like(stage.expert_counts, dtype=torch.int64)
        self._decode_reads = torch.zeros_like(self._tokens)  # decode steps that read each expert
        self._steps = self._decode_steps = 0

    def add_step(self, decoding: bool) -> None:
        self._steps += 1
        self._tokens += self._stage.expert_counts
        if decoding:
            self._decode_steps += 1
            self._decode_reads += self._stage.expert_counts > 0

    def report(self, world: World, dtype: str) -> Report:
        """Every rank calls this. Rates and memory are sums over the ranks."""
        config, layers, device = self._stage.config, self._stage.indices, self._tokens.device
        counts = torch.zeros(2, config.layers, config.experts.count, dtype=torch.int64)
        if world.group.rank == 0:  # a stage's ranks all route alike
            counts[:, layers.start : layers.stop] = torch.stack((self._tokens, self._decode_reads))
        tokens, reads = world.sum_on_host(counts)
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            peak = total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        own = torch.tensor([*machine.measure_ceilings(device, getattr(torch, dtype)), peak], dtype=torch.float64)
        bandwidth, product_rate, peaks = world.sum_on_host(own).tolist()
        return Report(
            device=machine.device_name(device) + (f" and {world.size - 1} more" if world.size > 1 else ""),
            dtype=dtype,
            copy_bandwidth=bandwidth,
            product_rate=product_rate,
            peak_memory=int(peaks),
            steps=self._steps,
            decode_steps=self._decode_steps,
            decode_experts_read=reads.sum(1).tolist(),
            expert_tokens=tokens.tolist(),
        )
