"""The flashover command."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from flashover.cli import bench, cache, chat, inspect, plan, selftest, serve
from flashover.cli.flags import Command
from flashover.spec.errors import FlashoverError
from flashover.spec.logs import format_lines
from flashover.spec.verdict import last_words

# The plain help is used, since the one in boxes cuts long flags short.
app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True, pretty_exceptions_enable=False)
for command in serve.serve, chat.chat, inspect.inspect, plan.plan, bench.bench, selftest.selftest, cache.compile:
    app.command(cls=Command)(command)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"flashover {version('flashover')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A fast, small inference engine for Qwen4Exp."""


def main() -> None:
    format_lines()
    logging.getLogger("flashover").setLevel(logging.INFO)
    try:
        app(prog_name="flashover")
    except FlashoverError as error:
        sys.exit(last_words(error))
