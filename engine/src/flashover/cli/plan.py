"""`flashover plan`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from flashover.checkpoint.opening import read_census
from flashover.cli import options
from flashover.plan import choosing, planner, snapshots
from flashover.plan.depth import DEFAULT_DRAFTS
from flashover.plan.description import (
    PROMPT,
    ExpertBytes,
    PlanDescription,
    StageDescription,
    Vision,
    describe,
    expected_devices,
)
from flashover.plan.offloading import GOOD_STEP
from flashover.plan.tower import picture_tokens
from flashover.spec.cards import read_cards
from flashover.spec.census import Census
from flashover.spec.errors import SettingsError
from flashover.spec.kinds import Bytes
from flashover.spec.naming import as_flag
from flashover.spec.settings import Settings
from flashover.spec.units import gib

_WORTH_NAMING = 0.5  # GiB of workspace. So much more means larger steps, or buffers through which experts stream
_FOR_PREFIXES = 3  # GiB that are offered where few snapshots fit
_BAR = 64  # characters
_LOOKS = {
    "weights": ("W", "blue"),
    "experts": ("E", "bright_blue"),
    "ple": ("T", "magenta"),
    "state": ("S", "cyan"),
    "pages": ("P", "green"),
    "graphs": ("G", "red"),
    "workspace": ("K", "yellow"),
    "runtime": ("R", "white"),
}


@options.takes_settings
def plan(
    settings: Settings,
    gpus: Annotated[str, typer.Option(help="In order, as in 2xrtx8000,2xv100-32gb or 4x24GiB:900GB/s.")],
    host_memory: Annotated[
        int | None, options.typed(Bytes(0), help="What the engine may use. Left out, there is enough.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    hf_overrides: options.HfOverrides = None,
) -> None:
    """Show how `serve` would divide a model among the given cards. It needs no GPU, and downloads no weights."""
    if settings.device == "cpu":
        raise SettingsError("A plan is for the cards that --gpus lists. Leave out --device cpu.")
    cards = read_cards(gpus)
    census = read_census(settings.model, options.read_overrides(hf_overrides), settings.hub)
    chosen = choosing.useful_cards(census, expected_devices(cards, host_memory), settings)
    rank_devices = expected_devices([cards[at] for at in chosen], host_memory)

    def describe_with(own: Settings) -> PlanDescription:
        return describe(census, rank_devices, own, planner.plan(census, rank_devices, own))

    found = describe_with(settings)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    left_out = [card.name for at, card in enumerate(cards) if at not in chosen]
    notes = {
        "Left out": f"{', '.join(left_out)}, which would not make the model faster" if left_out else "",
        "Given up": "; ".join(_given_up(census, settings, found)),
    }
    if found["experts"]["least_device"] < found["experts"]["total"]:
        for title, name in ("8-bit dense", "dense_dtype"), ("8-bit keys", "kv_cache_dtype"):
            eight_bits: dict[str, Any] = {name: "int8"}
            notes[title] = _gain(f"{as_flag(name)} int8", found, describe_with(replace(settings, **eight_bits)))
        held = _snapshots(found)
        if settings.enable_prefix_caching and settings.snapshot_host_memory is None and held < snapshots.FEW:
            notes["Prefixes"] = f"only {held} snapshots fit, so conversations that take turns may be read again"
            with suppress(SettingsError):
                roomy = describe_with(replace(settings, snapshot_host_memory=_FOR_PREFIXES << 30))
                notes["Prefixes"] += ". " + _gain(f"--snapshot-host-memory {_FOR_PREFIXES}Gi", found, roomy)
    _show(found, notes, Console(markup=False, highlight=False, soft_wrap=True))


def _given_up(census: Census, settings: Settings, found: PlanDescription) -> Iterator[str]:
    """What a plan for larger cards would have, and nobody asked to do without."""
    drafts, step = found["speculative_tokens"], found["max_num_batched_tokens"]
    if settings.max_model_len is None and found["max_model_len"] < census.config.positions:
        yield f"{census.config.positions - found['max_model_len']:,} tokens of the model's context"
    if settings.speculative_tokens is None and not found["lookups"]:
        yield "speculation"
    elif settings.speculative_tokens is None and census.mtp and drafts < DEFAULT_DRAFTS:
        yield f"{DEFAULT_DRAFTS - drafts} of {DEFAULT_DRAFTS} drafts" if drafts else "the MTP layer's drafts"
    if settings.max_num_batched_tokens is None and step < GOOD_STEP:
        yield f"speed in reading prompts, since a step has only {step:,} tokens"
    if settings.max_num_seqs is None and found["max_num_seqs"] == 1:
        yield "answering several requests at once"
    if picture_tokens(census, settings) and not found["vision"]:
        yield "images and video"
    if settings.enable_prefix_caching and not _snapshots(found):
        yield "prefix reuse"


def _snapshots(found: PlanDescription) -> int:
    return found["snapshots"]["device"] + found["snapshots"]["host"]


def _workspace(found: PlanDescription) -> int:
    return max(stage["memory"]["workspace"] for stage in found["stages"])


def _gain(flag: str, before: PlanDescription, after: PlanDescription) -> str:
    """Keys take no room until a context is long, so they gain only then."""
    workspace = (_workspace(after) - _workspace(before)) / 2**30
    changes = {
        "{:+.0%} in the estimate of decoding": after["estimate"]["decode"] / before["estimate"]["decode"] - 1,
        "{:+,} tokens of context": after["max_model_len"] - before["max_model_len"],
        "{:+.1f} GiB of experts beside the longest context": (
            after["experts"]["least_device"] - before["experts"]["least_device"]
        )
        / 2**30,
        "{:+.1f} GiB for reading prompts": workspace if abs(workspace) >= _WORTH_NAMING else 0,
        "{:+} snapshots": _snapshots(after) - _snapshots(before) if _snapshots(before) < snapshots.FEW else 0,
    }
    gains = ", ".join(text.format(change) for text, change in changes.items() if abs(change) >= 0.05)
    return f"{flag} gives {gains}" if gains else ""


def _show(found: PlanDescription, notes: dict[str, str], console: Console) -> None:
    for index, stage in enumerate(found["stages"]):
        layers = f"layers {stage['first_layer']} to {stage['first_layer'] + stage['layers'] - 1}"
        console.print(
            f"Stage {index}: {layers} on {len(stage['ranks'])} x {stage['card']}, {stage['dtype']}", style="bold"
        )
        for rank in stage["ranks"]:
            used = f"] {gib(stage['peak_memory'])} of {gib(stage['card_memory'])}"
            console.print(Text.assemble(f"  card {rank:<2} [", _bar(stage["memory"], stage["card_memory"]), used))
        shown = (name for name in _LOOKS if name != "experts" or stage["memory"][name])
        legend = (Text.assemble(_LOOKS[name], f" {name} {stage['memory'][name] / 2**30:.2f}") for name in shown)
        console.print(Text.assemble("  GiB: ", Text("  ").join(legend)))
        if stage["exchanges"]["seconds"]:
            console.print(f"  A token: {_token_cost(stage)}")
        console.print()
    table, roofline = found["ple"], found["roofline"]
    sequences = f"{found['max_num_seqs']} sequence{'s' * (found['max_num_seqs'] > 1)}"
    by_layer = found["speculative_tokens"]
    drafts = "drafts from the prompt only" if found["lookups"] and not by_layer else f"{by_layer} drafts a round"
    lines = {
        "Experts": _experts(found["experts"]),
        "PLE table": f"{gib(table['device'])} on cards, {gib(table['pinned'])} pinned, {gib(table['file'])} in files",
        "Vision": _vision(found["vision"]),
        "Host memory": f"{gib(found['host_memory'])}, with {gib(found['prefixes']['pinned'])} for prefixes",
        "Context": f"{found['context_tokens']:,} tokens in all, for up to {sequences} of up to "
        f"{found['max_model_len']:,}",
        "Steps": f"up to {found['max_num_batched_tokens']:,} tokens, and {drafts}",
        "Roofline": f"{roofline['decode']:,.0f} tokens/s decoding one sequence, {roofline['prefill']:,.0f} reading "
        f"prompts of {PROMPT:,}. Real speeds are lower.",
        "Estimate": _estimate(found),
    }
    for name, line in (lines | notes).items():
        if line:
            console.print(f"{name:<12} {line}")


def _vision(vision: Vision | None) -> str:
    if vision is None:
        return ""
    place = "among the first stage's weights" if vision["on_card"] else "in host memory"
    return f"the tower's {gib(vision['bytes'])} are {place}, for images of up to {vision['max_image_tokens']:,} tokens"


def _experts(experts: ExpertBytes) -> str:
    if experts["least_device"] == experts["total"]:
        return f"all {gib(experts['total'])} on cards"
    return (
        f"{gib(experts['device'])} of {gib(experts['total'])} on cards, and {gib(experts['least_device'])} beside the "
        f"longest context and step; {gib(experts['pinned'])} pinned, {gib(experts['file'])} in files"
    )


def _estimate(found: PlanDescription) -> str:
    estimate, assumed, costs, assumptions = found["estimate"], found["assumed"], [], []
    if estimate["exchange_seconds"]:
        costs.append("the exchanges")
        assumptions.append(
            f"{assumed['latency'] * 1e6:g} us each, {assumed['hop_latency'] * 1e6:g} us a hop and "
            f"{assumed['bandwidth'] / 1e9:g} GB/s between cards"
        )
    if estimate["link_seconds"]:
        costs.append("the fetching of experts")
        assumptions.append(f"{estimate['hit_rate']:.0%} hits and {assumed['host_link'] / 1e9:g} GB/s from the host")
    if estimate["file_seconds"]:
        assumptions.append(
            f"{assumed['files'] / 1e9:g} GB/s from files, or {estimate['file_seconds'] * 1e3:,.0f} ms a token"
        )
    reading = f" and {estimate['prefill']:,.0f} reading" * bool(estimate["link_seconds"])
    rates = f"{estimate['decode']:,.0f} tokens/s decoding{reading}"
    return f"{rates} with {' and '.join(costs)}, assuming {'; '.join(assumptions)}" if costs else ""


def _token_cost(stage: StageDescription) -> str:
    exchanges = stage["exchanges"]
    counts = {"sum": exchanges["sums"], "gather": exchanges["gathers"], "hop": exchanges["hops"]}
    listed = " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    replicated = f", {gib(stage['replicated_bytes'])} of it for replicated weights" * (len(stage["ranks"]) > 1)
    return f"a card reads {gib(stage['decode_bytes'])}{replicated}; {listed}, {exchanges['seconds'] * 1e3:.2f} ms"


def _bar(memory: dict[str, int], whole: int) -> Text:
    bar, passed = Text(), 0
    for name, (letter, colour) in _LOOKS.items():
        passed += memory[name]
        bar.append(letter * (round(_BAR * passed / whole) - len(bar)), colour)
    return bar + "." * (_BAR - len(bar))
