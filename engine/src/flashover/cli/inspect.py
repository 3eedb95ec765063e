"""`flashover inspect`: what a checkpoint is and whether it is whole."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flashover.checkpoint.opening import open_checkpoint
from flashover.checkpoint.summary import summarise
from flashover.cli.options import flag, read_overrides
from flashover.spec.errors import FlashoverError
from flashover.spec.settings import Settings
from flashover.spec.units import in_units

_PARTS = {
    "experts": "routed experts",
    "dense": "dense weights",
    "embedding": "embedding",
    "ple": "PLE table",
    "mtp": "MTP layer",
    "vision": "vision tower",
    "further layers": "further layers",
    "unused": "activation scales, an MTP file's copies, and the like",
    "unindexed": "tensors that the index does not use",
}


def inspect(
    model: Annotated[
        str, typer.Argument(help="A folder, a .gguf file, owner/name[:QUANT], demo or synthetic:FORMAT.")
    ] = "demo",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    hf_overrides: Annotated[str | None, typer.Option(help="A JSON object of changes to config.json.")] = None,
    revision: Annotated[str | None, flag(Settings, "revision")] = None,
    download_dir: Annotated[str | None, flag(Settings, "download_dir")] = None,
) -> None:
    """Show what a checkpoint is and whether it is whole, from its headers alone."""
    try:
        hub = Settings(revision=revision, download_dir=download_dir).hub
        summary = summarise(open_checkpoint(model, read_overrides(hf_overrides), hub, download=False))
    except FlashoverError as error:
        if not as_json:
            raise
        print(json.dumps({"ok": False, "name": model, "error": str(error)}, indent=2))
        raise typer.Exit(1) from None
    if as_json:
        print(json.dumps({"ok": True, **summary}, indent=2))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for heading, text in (*_model_rows(summary), *_storage_rows(summary)):
        table.add_row(heading, Text(text))
    Console().print(table)


def _model_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    config = summary["config"]
    mixers, experts = config["mixers"], config["experts"]
    yield "Checkpoint", summary["location"]
    yield "Model", f"Qwen4Exp, width {config['hidden']:,}, vocabulary {config['vocabulary']:,}"
    yield "Context", f"{config['positions']:,} tokens"
    yield "Layers", f"{len(mixers)}: {mixers.count('deltanet')} DeltaNet, {mixers.count('attention')} sparse attention"
    yield "Experts", f"{experts['active']} of {experts['count']}, each {experts['width']:,} wide"
    for group in summary["experts"]:
        gate_up, down = group["gate_up"], group["down"]
        formats = down if gate_up == down else f"gate and up {gate_up}, down {down}"
        yield "", f"{_runs(group['layers'])}: {formats}"
    yield "Dense weights", ", ".join(summary["dense_formats"])
    for table in summary["ple_tables"]:
        yield "PLE table", f"layer {table['layer']}: {table['rows']:,} rows of {table['width']}, {table['dtype']}"
    for part, fault in _faults(summary).items():
        yield part, f"Skipped. {fault}"
    yield "Stop tokens", ", ".join(map(str, summary["stop_tokens"])) or "none"


def _faults(summary: dict[str, Any]) -> dict[str, str]:
    parts = {"MTP layer": summary["mtp_fault"], "Vision tower": summary["vision_fault"]}
    return {part: fault for part, fault in parts.items() if fault}


def _storage_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if (storage := summary["storage"]) is None:
        yield "Status", "Synthetic: the weights are made at load time."
        return
    yield "Files", f"{storage['files']:,}, with {storage['tensors']:,} tensors and {in_units(storage['bytes'])}"
    for heading in ("Loaded", "Skipped"):
        for index, (part, size) in enumerate(storage[heading.lower()].items()):
            yield "" if index else heading, f"{in_units(size):>10}  {_PARTS[part]}"
    if _faults(summary):
        yield "Status", "The text model is whole, but a part that is named above is not."
    else:
        yield "Status", "Whole: every tensor is there, with the right type and shape."


def _runs(layers: list[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda at: at[1] - at[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"layer {spans}" if len(layers) == 1 else f"layers {spans}"
