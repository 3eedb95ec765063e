"""Runs workloads on as few engines as will hold them. One that fails or does not fit costs no other its figure."""

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from msgspec import structs

from flashover.bench import rates, reuse, waits
from flashover.bench.results import Hardware, Results
from flashover.bench.workloads import Workload
from flashover.checkpoint.opening import open_checkpoint
from flashover.launch.engine import Engine
from flashover.spec.errors import FlashoverError, SettingsError
from flashover.spec.settings import Settings
from flashover.spec.units import gib
from flashover.wire.startup import NOTHING_IMPOSED, Imposed
from flashover.wire.steps import Limits

log = logging.getLogger("flashover")


class _ImposingEngine(Engine):
    def __init__(self, imposed: Imposed, **settings: Any) -> None:
        self._imposed = imposed
        super().__init__(**settings)


class Benchmark:
    """`save` is called whenever the results have grown."""

    def __init__(
        self,
        settings: Settings,
        hf_overrides: dict[str, Any] | None,
        save: Callable[[Results], None],
        imposed: Imposed = NOTHING_IMPOSED,
    ) -> None:
        own = next((package.version for package in metadata.distributions(name="flashover")), "not installed")
        versions = {"flashover": own, "python": platform.python_version()}
        self.results = Results(settings, hf_overrides, datetime.now(UTC).isoformat(timespec="seconds"), versions)
        self.results.imposed, self._save = imposed, save
        # The prompts are the same in every run, so one that found those of the last on disk would measure nothing.
        self._given = replace(settings, prefix_cache_dir=None, prefix_cache_size=None)
        self._pending: dict[Workload, list[Settings]] = {}  # each with the engines that it has yet to try

    def run(self, workloads: list[Workload], breakdown: bool = False) -> None:
        results = self.results
        results.imposed = structs.replace(results.imposed, texts=any(each.kind == "speculate" for each in workloads))
        census = open_checkpoint(results.settings.model, results.hf_overrides, results.settings.hub).census
        for workload in workloads:
            try:
                self._pending[workload] = workload.engines(census, self._given)
            except SettingsError as error:
                results.left_out[workload.key] = str(error)
        restarts = {each: self._pending.pop(each)[0] for each in list(self._pending) if each.key == "resume-disk"}
        while self._pending:
            settings = self._pending[min(self._pending, key=lambda workload: workload.modest)][0]
            if engine := self._start(settings):
                with engine:
                    self._use(engine, settings, breakdown)
        for workload, settings in restarts.items():
            with self._attempt(workload.key):
                results.from_disk = reuse.measure_from_disk(
                    self._surveyed, settings, results.settings.prefix_cache_dir, workload
                )
        if results.measured:
            self._save(results)

    def _engine(self, settings: Settings) -> Engine:
        return _ImposingEngine(self.results.imposed, **asdict(settings), hf_overrides=self.results.hf_overrides)

    def _surveyed(self, settings: Settings) -> Engine:
        self._survey(engine := self._engine(settings))
        return engine

    def _start(self, settings: Settings) -> Engine | None:
        results = self.results
        try:
            return self._engine(settings)
        except FlashoverError as error:
            too_large = isinstance(error, SettingsError) and settings != replace(self._given, speculative_tokens=0)
            if not too_large and not results.measured:
                raise  # the other engines would fare no better
            self._rule_out(settings, str(error), results.left_out if too_large else results.failures)
            return None

    def _use(self, engine: Engine, settings: Settings, breakdown: bool) -> None:
        """The profiler stays attached once it has been used, so it comes after every timing."""
        results, limits = self.results, engine.limits
        # Decoding is as fast on any engine that holds it. The other workloads depend on the size of a step.
        workloads = [
            workload
            for workload, engines in self._pending.items()
            if workload.fits(limits) and (settings in engines or workload.kind in ("decode", "http"))
        ]
        self._pending = {workload: engines for workload, engines in self._pending.items() if workload not in workloads}
        self._rule_out(settings, _too_small(limits), results.left_out)
        for workload in workloads:
            with self._attempt(workload.key):
                self._measure(engine, workload)
        for workload in workloads:
            if breakdown and workload.key in results.figures and workload.kind != "http":
                with self._attempt(f"{workload.key}, by kernel"):
                    results.breakdowns[workload.key] = rates.break_down(engine, workload)

    def _survey(self, engine: Engine) -> Hardware:
        results = self.results
        if results.hardware is None:
            report = engine._report(ceilings=True)
            results.hardware = Hardware(
                report.device, report.dtype, report.copy_bandwidth, report.product_rate, report.link_bandwidth
            )
            results.versions |= report.versions
        return results.hardware

    def _measure(self, engine: Engine, workload: Workload) -> None:
        results, hardware = self.results, self._survey(engine)
        if workload.kind == "agents":
            results.agents = reuse.measure_agents(engine, workload)
        elif workload.kind == "resume":
            results.from_host = reuse.measure_from_host(engine, workload)
        elif workload.kind == "speculate":
            results.speculation[workload.key] = found = rates.measure_speculation(engine, workload)
            log.info("%s: %.0f tokens/s", workload.key, found.rate)
        elif workload.kind == "flow":
            results.flows[workload.key] = waits.measure_flow(engine, workload)
        elif workload.kind == "turn":
            results.turn = waits.measure_turn(engine, workload)
        else:
            results.figures[workload.key] = figure = rates.measure(engine, workload, results.settings, hardware)
            log.info("%s: %.0f %s, %.0f%% of the roofline", workload.key, figure.rate, figure.unit, 100 * figure.share)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        log.info("Measuring %s", name)
        try:
            yield
        except FlashoverError as error:
            self.results.failures[name] = str(error)
        if self.results.measured:
            self._save(self.results)

    def _rule_out(self, settings: Settings, reason: str, reasons: dict[str, str]) -> None:
        for workload, engines in list(self._pending.items()):
            if settings in engines:
                engines.remove(settings)
            if not engines:
                del self._pending[workload]
                reasons[workload.key] = reason


def _too_small(limits: Limits) -> str:
    return (
        f"It does not fit the engine's {limits.slots} sequences of {limits.max_model_len:,} tokens, with keys for "
        f"{limits.pages * limits.page_size:,}, and "
        f"{gib(limits.host_snapshots * limits.snapshot_cells * limits.cell_bytes)} of host memory for prefixes."
    )
