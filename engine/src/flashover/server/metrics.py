"""What `/metrics` reports."""

import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from flashover.frontend.frontend import Frontend
from flashover.frontend.generation import Generation
from flashover.frontend.output import Output
from flashover.server.picker_metrics import for_the_picker
from flashover.server.status import Status
from flashover.spec.errors import EngineError

_SECONDS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, status: Status) -> None:
        self.registry = registry = CollectorRegistry()
        self.generated = 0  # tokens
        self.refused = Counter("flashover_requests_refused", "Requests that found the queue full.", registry=registry)
        self._status = status
        self._frontend: Frontend | None = None
        self._finished = Counter("flashover_requests", "Sequences that have ended.", ["reason"], registry=registry)
        self._first_token = Histogram(
            "flashover_time_to_first_token_seconds", "From arrival to first token.", buckets=_SECONDS, registry=registry
        )
        self._gaps = Histogram(
            "flashover_inter_token_latency_seconds", "Gaps within a sequence.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def watch(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def measure(self, generation: Generation, arrival: float) -> AsyncGenerator[Output]:
        """Run the generation, and pass its outputs on. Tokens that come together share the gap before them."""
        last_heard: dict[int, float] = {}
        unfinished, their_reason = len(generation.choices), "abort"
        try:
            async with aclosing(generation.stream_async()) as outputs:
                async for output in outputs:
                    now, count = time.monotonic(), len(output.token_ids)
                    if output.index in last_heard:
                        for _ in range(count):
                            self._gaps.observe((now - last_heard[output.index]) / count)
                    else:
                        self._first_token.observe(now - arrival)
                    last_heard[output.index] = now
                    self.generated += count
                    if output.finish_reason:
                        self._finished.labels(output.finish_reason).inc()
                        unfinished -= 1
                    yield output
        except EngineError:
            their_reason = "error"
            raise
        finally:
            self._finished.labels(their_reason).inc(unfinished)

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield _by_label("boot_phase_seconds", "Where the boot's time went.", "phase", dict(status.phases))
        tiers = {tier: status.plan["ple"][tier] for tier in ("device", "pinned", "file")} if status.plan else {}
        yield _by_label("ple_table_bytes", "The PLE table in each tier.", "tier", tiers)
        tiers = {tier: status.plan["experts"][tier] for tier in ("device", "pinned", "file")} if status.plan else {}
        yield _by_label("expert_bytes", "The routed experts that each tier can hold.", "tier", tiers)
        if status.boot_seconds is not None:
            yield GaugeMetricFamily("flashover_boot_seconds", "From the start to ready.", status.boot_seconds)
            yield GaugeMetricFamily("flashover_boot_warm", "1 if no kernel had to be compiled.", status.warm)
        if self._frontend is None:
            return
        load, fetches, use = self._frontend.client.load, status.fetches, status.experts
        yield from for_the_picker(load, self._frontend.limits)
        held = {"pinned": load.host_cells, "file": load.disk_cells}
        sizes = {tier: cells * self._frontend.limits.cell_bytes for tier, cells in held.items()}
        yield _by_label("prefix_cache_bytes", "Cached prefixes in host memory and on disk.", "tier", sizes)
        gauges = {
            "requests_running": ("Sequences on the device.", load.running),
            "requests_waiting": ("Sequences that wait for memory.", load.waiting),
            "pages_used": ("Pages of attention keys in use.", load.pages_used),
            "pages_cached": ("Pages held only for prefix reuse.", load.pages_cached),
            "pages": ("Pages of attention keys in all.", self._frontend.limits.pages),
            "snapshots": ("States saved for prefix reuse.", load.snapshots),
        }
        counters = {
            "prompt_tokens": ("Prompt tokens read, or found in the cache.", load.read_tokens + load.cached_tokens),
            "prompt_tokens_computed": ("Prompt tokens read, counted as each step ends.", load.read_tokens),
            "generation_tokens": ("Tokens generated.", self.generated),
            "evictions": ("Sequences that had to give up their pages.", load.evictions),
            "evictions_parked": ("Those whose state was saved, to go on from.", load.parked),
            "prefix_cache_queries": ("Prompt tokens looked up in the cache.", load.prompt_tokens),
            "prefix_cache_hits": ("Prompt tokens found there.", load.cached_tokens),
            "prefix_cache_fetched_tokens": ("Tokens whose keys came from host memory.", load.fetched_tokens),
            "prefix_cache_loaded_tokens": ("Those that first came from the disk.", load.loaded_tokens),
            "draft_rounds": ("Rows that verified drafts.", load.rounds),
            "draft_tokens": ("Tokens drafted.", load.drafted),
            "draft_tokens_accepted": ("Drafted tokens that were kept.", load.accepted),
            "expert_cache_queries": ("Choices of an expert in decode steps, where there is a cache.", use.choices),
            "expert_cache_hits": ("Those that found it on the card.", use.choices - use.misses),
            "expert_fetch_bytes": ("Bytes of experts that decode steps fetched.", use.fetched_bytes),
            "ple_fetches": ("Times that a step asked the PLE worker for rows.", fetches.count),
            "ple_fetch_rows": ("Rows that the PLE worker read from files.", fetches.rows),
            "ple_fetch_seconds": ("Time that the PLE worker took to answer.", fetches.seconds),
        }
        for family, figures in (GaugeMetricFamily, gauges), (CounterMetricFamily, counters):
            for name, (meaning, value) in figures.items():
                yield family(f"flashover_{name}", meaning, value)


def _by_label(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"flashover_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
