"""`flashover compile` and `flashover cache`."""

import json
import re
import time
from collections import defaultdict
from typing import Annotated

import typer

from flashover.checkpoint.opening import read_census
from flashover.cli import options
from flashover.cli.flags import Command
from flashover.kernels.compile_cache import VERSION, CompileCache, Listed
from flashover.spec.errors import SettingsError
from flashover.spec.kinds import Bytes
from flashover.spec.settings import Settings
from flashover.spec.units import in_units

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

CacheDir = Annotated[str | None, options.flag(Settings, "cache_dir")]
AsJson = Annotated[bool, typer.Option("--json", help="Print each entry as JSON.")]

app = typer.Typer(help="List or prune the compiled kernels.")


@options.takes_settings
def compile(
    settings: Settings,
    arch: Annotated[str, typer.Option(help="The cards' architecture, such as sm70, sm90 or gfx942.")],
    hf_overrides: options.HfOverrides = None,
) -> None:
    """Fill the cache with the kernels that `serve` will need with the same flags. It needs no GPU and no weights."""
    from flashover.launch.progress import display  # the other commands start faster without these
    from flashover.wire.startup import Progress

    census = read_census(settings.model, options.read_overrides(hf_overrides), settings.hub)
    try:
        from flashover.precompile.warmup import compile_ahead
    except ModuleNotFoundError as error:
        raise SettingsError(f"Compiling needs {error.name}. Use `make setup`, or one of the GPU images.") from None
    with display() as progress:
        cache = compile_ahead(census, arch, settings, lambda *figures: progress(Progress(*figures)))
    if cache.refused:
        raise SettingsError(f"The kernels could not be stored in {cache.folder}. Free some space, or choose another.")
    print(f"Compiled {cache.compiled} kernels into {cache.folder}, and found {cache.reused} there already.")


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    context.obj, context.meta["json"] = cache_dir, as_json
    if context.invoked_subcommand is None:
        show(context, None, as_json)


@app.command("list", cls=Command)
def show(context: typer.Context, cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """Show what the cache holds, by architecture and toolchain."""
    cache = CompileCache(cache_dir or context.obj)
    groups: dict[tuple[str, str], list[Listed]] = defaultdict(list)
    for each in cache.entries():
        groups[(each.entry.architecture, each.entry.toolchain) if each.entry else ("unusable", "")].append(each)
    if as_json or context.meta["json"]:
        entries = [
            {"file": str(each.path), "name": each.entry and each.entry.name, "architecture": architecture,
             "toolchain": toolchain, "bytes": each.size, "used": each.used}
            for (architecture, toolchain), group in groups.items() for each in group
        ]  # fmt: skip
        print(json.dumps({"version": VERSION, "folder": str(cache.folder), "entries": entries}, indent=2))
        return
    print(f"{cache.folder}: {_amount([each for group in groups.values() for each in group])}")
    for (architecture, toolchain), group in sorted(groups.items()):
        used = time.strftime("%Y-%m-%d", time.localtime(max(each.used for each in group)))
        print(f"  {architecture:<9} {toolchain:<16} {_amount(group)}, last used {used}")


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", str(text).strip().lower())):
        raise typer.BadParameter(f"{text!r} is not a length of time. Write it like 30d, 12h or 0s.")
    return float(match[1]) * _SECONDS[match[2]]


@app.command(cls=Command)
def prune(
    context: typer.Context,
    cache_dir: CacheDir = None,
    unused_for: Annotated[float | None, typer.Option(help="As in 30d.", parser=_age, metavar="TIME")] = None,
    max_size: Annotated[int | None, options.typed(Bytes(0), help="As in 1Gi.")] = None,
) -> None:
    """Remove damaged entries and other versions', those unused for so long, and the oldest above a size."""
    print(f"Removed {_amount(CompileCache(cache_dir or context.obj).prune(unused_for, max_size))}.")


def _amount(entries: list[Listed]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries):,} {noun}, {in_units(sum(each.size for each in entries))}"
