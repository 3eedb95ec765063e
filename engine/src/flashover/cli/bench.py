"""`flashover bench`."""

import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from flashover.bench import chart, workloads
from flashover.bench.results import Results
from flashover.cli import options
from flashover.plan.speed import TOKENS_A_ROUND
from flashover.spec.errors import EngineError, SettingsError
from flashover.spec.settings import Settings
from flashover.wire.reports import Breakdown
from flashover.wire.startup import Imposed

_KERNELS_SHOWN, _NAME = 40, 84  # the JSON has them all, with their whole names
_KEYS = ", ".join(workload.key for workload in workloads.WORKLOADS)


class Routing(StrEnum):
    even = "even"
    mixed = "mixed"


@options.takes_settings
def bench(
    settings: Settings,
    only: Annotated[str | None, typer.Option(help=f"Some of {_KEYS}, or their first words.", metavar="A,B")] = None,
    breakdown: Annotated[bool, typer.Option("--breakdown", help="Also time each kernel of a step.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write every figure here.", metavar="FILE")] = None,
    chart_file: Annotated[Path | None, typer.Option("--chart", help="Draw the rates as SVG.", metavar="FILE")] = None,
    routing: Annotated[Routing, typer.Option(help="mixed routes tokens as real text does.")] = Routing.even,
    acceptance: Annotated[bool, typer.Option("--acceptance", help="Accept drafts as often as published.")] = False,
    hf_overrides: options.HfOverrides = None,
) -> None:
    """Measure speed beside the roofline, gaps in streams, and speculation's cost. synthetic:nvfp4 needs no download."""
    chosen = workloads.choose(only)
    _check_files(json_file, chart_file)
    if chart_file and all(workload.kind in (*workloads.WAITS, "speculate") for workload in chosen):
        raise SettingsError("--chart draws rates, and --only names none. Add one, such as decode-1k.")

    def save(results: Results) -> None:
        if json_file:
            _write(json_file, results.to_json())
        if chart_file and results.figures:
            _write(chart_file, chart.draw(results))

    from flashover.bench.run import Benchmark  # the other commands start faster without it

    benchmark = Benchmark(settings, options.read_overrides(hf_overrides), save, Imposed(routing.value, acceptance))
    results, console = benchmark.results, Console(width=132, markup=False, highlight=False, emoji=False)
    try:
        benchmark.run(chosen, breakdown)
    finally:
        for part in _describe(results):
            console.print(part, soft_wrap=isinstance(part, str))
    if results.failures:
        raise EngineError("\n".join(_by_reason(results.failures, "failed")))
    if not results.measured:
        raise SettingsError(
            "No work could run, for the reasons above. Change the limits, or choose others with --only."
        )


def kernel_table(breakdown: Breakdown) -> Table:
    kernels, table = breakdown.kernels, _table("Kernel [grid]", "Launches", "µs a step", "µs each", "Share")
    lines = [(_clip(kernel.name), kernel.launches, kernel.microseconds) for kernel in kernels[:_KERNELS_SHOWN]]
    busy = sum(kernel.microseconds for kernel in kernels)
    if rest := kernels[_KERNELS_SHOWN:]:
        lines.append((f"{len(rest)} others", sum(x.launches for x in rest), sum(x.microseconds for x in rest)))
    step = busy + breakdown.idle_microseconds
    lines += [("Idle", 0, breakdown.idle_microseconds), ("The step", sum(x.launches for x in kernels), step)]
    for name, launches, time in lines:
        count, each = (f"{round(launches, 1):,g}", f"{time / launches:,.1f}") if launches else ("", "")
        table.add_row(name, count, f"{time:,.1f}", each, f"{time / step:.1%}")
    return table


def _check_files(json_file: Path | None, chart_file: Path | None) -> None:
    """Nothing is created or emptied before there is a figure to put in it."""
    if json_file and chart_file and os.path.realpath(json_file) == os.path.realpath(chart_file):
        raise SettingsError(f"--json and --chart both name {json_file}. Give each its own file.")
    for file in filter(None, (json_file, chart_file)):
        new = not os.path.lexists(file)
        _write(file, "", "a")
        if new:
            file.unlink()


def _write(file: Path, text: str, mode: str = "w") -> None:
    try:
        with file.open(mode, encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise SettingsError(f"Cannot write {file}: {error.strerror}. Choose another path.") from None


def _describe(results: Results) -> Iterator[str | Table]:
    if results.measured and (hardware := results.hardware):
        yield f"{results.settings.model} on {hardware.device}, with {', '.join(results.conditions)}"
        copy, product = hardware.copy_bandwidth / 1e9, hardware.product_rate / 1e12
        link = f", link {hardware.link_bandwidth / 1e9:,.0f} GB/s" * bool(hardware.link_bandwidth)
        yield f"Copy bandwidth {copy:,.0f} GB/s, products {product:,.1f} TFLOP/s{link}"
    if results.figures:
        yield from _rates(results)
    if results.speculation:
        yield from ("", _speculation(results))
    if results.flows:
        yield from ("", _flows(results))
    if results.turn:
        yield f"{_title('turn')} starts answering after {_ms(results.turn)}."
    yield from _reuse(results)
    for key, breakdown in results.breakdowns.items():
        yield from ("", f"{results.figures[key].title}: the mean of {breakdown.steps} traced", kernel_table(breakdown))
    yield from _by_reason(results.left_out, "left out")


def _rates(results: Results) -> Iterator[str | Table]:
    figures = results.in_order()
    peak, used = max(each.peak_memory for each in figures), min(each.experts_in_use for each in figures)
    yield f"Peak memory {peak / 2**30:.1f} GiB. Every layer spread its tokens over at least {used:.0f} experts.\n"
    table = _table("Work", "Rate", "Unit", "Range", "Roofline", "Share", "GB a step", "Bound by", "Compared")
    for figure in figures:
        ratio = results.of_baseline(figure)
        table.add_row(
            figure.title,
            f"{figure.rate:,.0f}",
            figure.unit,
            f"{min(figure.rates):,.0f}-{max(figure.rates):,.0f}",
            f"{figure.roofline:,.0f}",
            f"{figure.share:.1%}",
            f"{figure.step_bytes / 1e9:.2f}",
            figure.bound,
            f"{ratio:.1%} of {figure.work.baseline}" if ratio else "",
        )
    yield table
    if hits := [f"{each.work.key} {each.hit_rate:.1%}" for each in figures if each.hit_rate is not None]:
        yield f"Experts found on the card: {', '.join(hits)}."
    if (drafting := results.figures.get("round")) and results.imposed.acceptance:
        rate = drafting.rate * TOKENS_A_ROUND[drafting.limits.drafts]
        yield f"With the published acceptance, the rounds give {rate:,.0f} tokens/s."
    if (drafting := results.figures.get("round")) and (ratio := results.of_baseline(drafting)):
        yield (
            f"{drafting.title} takes {1e3 / drafting.rate:.2f} ms, or {1 / ratio:.2f} plain steps. "
            f"It pays from {1 / ratio - 1:.2f} accepted drafts a round."
        )


def _speculation(results: Results) -> Table:
    table = _table("Speculation, with acceptance imposed", "Tokens/s", "Tokens a step", "Drafts a step", "Compared")
    plain = results.figures.get("decode-1k")
    for key, found in results.speculation.items():
        compared = f"{found.rate / plain.rate:.1%} of decode-1k" if plain else ""
        table.add_row(_title(key), f"{found.rate:,.0f}", f"{found.tokens:.2f}", f"{found.drafts:.2f}", compared)
    return table


def _flows(results: Results) -> Table:
    table = _table("Prompts beside a stream", "At once", "Longest gap, ms", "Prefill", "Of its rate alone", "Seconds")
    for key, flow in results.flows.items():
        figures = f"{flow.longest_gap * 1e3:,.0f}", f"{flow.prefill:,.0f}", f"{flow.prefill / flow.prefill_alone:.0%}"
        table.add_row(_title(key), str(flow.at_once), *figures, f"{flow.seconds:.1f}")
    return table


def _reuse(results: Results) -> Iterator[str]:
    if agents := results.agents:
        yield (
            f"{_title('agents')}, {agents.of_the_card:.1f} times what the card holds, reused {agents.reused:.2%} of "
            f"the reusable tokens in {agents.turns} turns and {agents.seconds:.0f} s. Half of the turns started "
            f"answering within {_ms(agents.wait)}, and the longest gap was {_ms(agents.longest_gap)}."
        )
    if host := results.from_host:
        yield (
            f"{_title('resume-host')} starts answering after {_ms(host.wait)}, against {_ms(host.reading)} for reading "
            f"it. A stream's longest gap is {_ms(host.longest_gap)} beside such turns, and {_ms(host.gap_in_prefill)} "
            "beside the reading."
        )
    if disk := results.from_disk:
        yield (
            f"{_title('resume-disk')} starts answering after {_ms(disk.wait)}. That is {disk.plain / disk.wait:.0%} of "
            f"the speed of a plain reading of its {disk.size / 1e9:.2f} GB, which takes {_ms(disk.plain)}."
        )


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def _by_reason(reasons: dict[str, str], verdict: str) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        yield f"{', '.join(key for key in reasons if reasons[key] == reason)}: {verdict}. {reason}"


def _title(key: str) -> str:
    return next(workload.title for workload in workloads.WORKLOADS if workload.key == key)


def _clip(name: str) -> str:
    """The grid is at the end."""
    return name if len(name) <= _NAME else f"{name[: _NAME - 15]}…{name[-14:]}"


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)
