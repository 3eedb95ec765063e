"""Makes a command's flags from the declarations of the settings that it takes."""

import functools
import inspect
import json
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from flashover.cli.config import ConfigFile
from flashover.spec.errors import SettingsError
from flashover.spec.kinds import Kind, Switch
from flashover.spec.naming import as_flag
from flashover.spec.settings import NodeSettings, ServerSettings, Settings, declarations

Command = Callable[..., None]

_GROUPS = Settings, ServerSettings, NodeSettings

HfOverrides = Annotated[str | None, typer.Option(help="Changes to config.json, as a JSON object.", metavar="JSON")]


def typed(kind: Kind, *names: str, **more: Any) -> Any:
    """Return an option whose text the kind reads."""

    def parse(text: Any) -> Any:
        try:
            return kind.parse(text) if isinstance(text, str) else text  # a default comes through here too
        except SettingsError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(*names, parser=parse, metavar=kind.metavar, **more)


def flag(group: type, name: str) -> Any:
    """Return the option for one setting."""
    declaration = declarations(group)[name]
    if name == "model":
        return typer.Argument(metavar="MODEL", help=declaration.help)
    if isinstance(declaration.kind, Switch):
        return typer.Option(help=declaration.help)
    return typed(declaration.kind, *filter(None, (as_flag(name), declaration.short)), help=declaration.help)


def takes_settings(command: Command, only: Collection[str] = ()) -> Command:
    """Replace each parameter that is a group of settings with their flags, and `--config`, or with `only` these."""
    keyword, flags = inspect.Parameter.KEYWORD_ONLY, []
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: each.annotation for each in parameters if each.annotation in _GROUPS}
    names = {group: [name for name in declarations(group) if name in only or not only] for group in groups.values()}
    for group, own in names.items():
        for name in own:
            default = getattr(group, name)
            holds: Any = type(default) if isinstance(default, bool | str) else Any  # a tuple would take several words
            flags.append(
                inspect.Parameter(name, keyword, default=default, annotation=Annotated[holds, flag(group, name)])
            )
    flags += [each.replace(kind=keyword) for each in parameters if each.name not in groups]
    if not only:
        flags.append(inspect.Parameter("config", keyword, default=None, annotation=ConfigFile))

    @functools.wraps(command)
    def run(config: object = None, **values: Any) -> None:
        made = {key: group(**{name: values.pop(name) for name in names[group]}) for key, group in groups.items()}
        command(**made, **values)

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flags}
    return run


def read_overrides(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    example = """as in --hf-overrides '{"num_hidden_layers": 8}'"""
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise SettingsError(f"--hf-overrides is not valid JSON ({error}). Give an object, {example}.") from None
    if not isinstance(overrides, dict):
        raise SettingsError(f"--hf-overrides must be a JSON object, {example}.")
    return overrides
