"""`flashover bench`."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from flashover.cli import options
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings

if TYPE_CHECKING:  # the other commands start faster without it
    from flashover.launch.engine import Engine


@options.takes_settings
def bench(
    settings: Settings,
    hf_overrides: options.HfOverrides = None,
    language_model_only: options.LanguageModelOnly = True,
) -> None:
    """Measure speed beside the roofline, gaps in streams, and speculation's cost. synthetic:nvfp4 needs no download."""
    from flashover.launch import latency
    from flashover.launch.engine import Engine

    console, overrides = Console(width=120, markup=False, highlight=False), options.read_overrides(hf_overrides)
    with Engine(**asdict(replace(settings, speculative_tokens=0)), hf_overrides=overrides) as engine:
        for part in (*_rates(engine, settings.model), *_waits(engine)):
            console.print(part)
        if settings.speculative_tokens == 0 or not engine._frontend.census.mtp:
            return
        step = latency.measure_step(engine)
    with Engine(**asdict(settings), hf_overrides=overrides) as engine:
        if drafts := engine.limits.drafts:
            cost = latency.measure_step(engine) / step
            console.print(
                f"A round with {drafts} drafts takes {cost * step * 1e3:.2f} ms, or {cost:.2f} plain steps. "
                f"It pays from {cost - 1:.2f} accepted drafts a round."
            )


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)


def _left_out(name: str) -> str:
    return f"Left out, since it does not fit this engine's limits: {name}"


def _rates(engine: "Engine", model: str) -> Iterator[str | Table]:
    from flashover.launch import benchmark

    works = [work for work in benchmark.WORKS if work.fits(engine.limits)]
    if not works:
        raise SettingsError("No workload fits in this engine's context. Raise --max-model-len to 1280 or more.")
    table, reports = _table("Work", "Tokens/s", "Range", "Roofline", "Share", "GB a step", "Bound by"), []
    for work in works:
        with Console(stderr=True).status(work.name):
            figure = benchmark.measure(engine, work)
        reports.append(figure.report)
        table.add_row(
            work.name,
            f"{figure.rate:,.0f}",
            f"{min(figure.rates):,.0f}-{max(figure.rates):,.0f}",
            f"{figure.roofline:,.0f}",
            f"{figure.rate / figure.roofline:.0%}",
            f"{figure.step_bytes / 1e9:.2f}",
            figure.bound,
        )
    last, weights = reports[-1], " (random weights)" if model.startswith("synthetic:") else ""
    used = min(benchmark.experts_in_use(layer) for report in reports for layer in report.expert_tokens)
    yield f"{model}{weights} on {last.device}, in {last.dtype}, without speculation"
    yield (
        f"Copy bandwidth {last.copy_bandwidth / 1e9:,.0f} GB/s, products {last.product_rate / 1e12:,.1f} TFLOP/s, "
        f"peak memory {last.peak_memory / 2**30:.1f} GiB"
    )
    yield f"Every layer spread its tokens over at least {used:.0f} of {len(last.expert_tokens[0])} experts\n"
    yield table
    yield from (_left_out(work.name) for work in benchmark.WORKS if work not in works)


def _waits(engine: "Engine") -> Iterator[str | Table]:
    from flashover.launch import latency

    limits = engine.limits
    table = _table("Prompts beside a stream", "At once", "Longest gap, ms", "Prefill", "Of its rate alone", "Seconds")
    for cell in latency.CELLS:
        if not (at_once := cell.at_once(limits)):
            yield _left_out(cell.name)
            continue
        with Console(stderr=True).status(cell.name):
            flow = latency.measure_flow(engine, cell)
        figures = f"{flow.longest_gap * 1e3:,.0f}", f"{flow.prefill:,.0f}", f"{flow.prefill / flow.prefill_alone:.0%}"
        table.add_row(cell.name, str(at_once), *figures, f"{flow.seconds:.1f}")
    if table.rows:
        yield from ("", table)
    turn = f"A turn that adds {latency.TURN} tokens to a history of {latency.HISTORY // 1024}K"
    if limits.snapshots + limits.host_snapshots and limits.max_model_len > latency.HISTORY + 4 * latency.TURN:
        yield f"{turn} starts answering after {latency.measure_turn(engine) * 1e3:,.0f} ms."
    else:
        yield _left_out(turn)
