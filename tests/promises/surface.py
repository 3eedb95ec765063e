"""The public surface as the code has it today, a line for each name. Run this to add new names to `surface.txt`."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from unittest.mock import MagicMock

import yaml
from fastapi.routing import APIRoute
from typer.main import get_command

import flashover
from flashover import cli
from flashover.cli.flags import long_flags
from flashover.server.app import Api
from flashover.server.metrics import Metrics
from flashover.server.status import Status
from flashover_operator import cli as operator_cli
from flashover_operator.handlers.metrics import Metrics as OperatorMetrics
from tests.cluster.access import CHART

LISTED = Path(__file__).with_name("surface.txt")


def listed():
    return set(LISTED.read_text().splitlines())


def present():
    crd = yaml.safe_load((CHART / "files/crd.yaml").read_text())
    routes = (route for route in Api(["demo"]).app.routes if isinstance(route, APIRoute))
    kinds = {
        "python": (line for name in flashover.__all__ for line in members(name, getattr(flashover, name))),
        "command": [
            *commands("flashover", get_command(cli.app)),
            *commands("flashover-operator", get_command(operator_cli.app)),
        ],
        "route": (f"{method} {route.path}" for route in routes for method in route.methods),
        "metric": metrics(),
        "value": properties("", json.loads((CHART / "values.schema.json").read_text())),
        "field": (
            line
            for version in crd["spec"]["versions"]
            for line in properties(version["name"], version["schema"]["openAPIV3Schema"])
        ),
    }
    return {f"{kind} {line}" for kind, lines in kinds.items() for line in lines}


def members(name, kind):
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
    yield name
    if is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in fields(kind))
    for member, value in vars(kind).items():
        if member == "__init__" or not member.startswith("_"):
            if inspect.isfunction(value):
                yield from arguments(name if member == "__init__" else f"{name}.{member}", value)
            elif isinstance(value, property):
                yield f"{name}.{member}"


def arguments(name, function):
    """An argument has a line for its place, if it has one, and a line with `=` if it may be left out."""
    yield name
    for place, each in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name}({each.name}) in place {place}"
        if each.default is not each.empty:
            yield f"{name}({each.name}=)"


def commands(name, command):
    yield name
    yield from (f"{name} --{flag}" for flag in long_flags(command))
    yield from (f"{name} {flag}" for each in command.params for flag in each.opts if len(flag) == 2)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def metrics():
    status = Status()
    status.boot_seconds = 1
    engine = Metrics(status)
    engine.watch(MagicMock())
    for registry in engine.registry, OperatorMetrics(MagicMock(), MagicMock())._registry:
        yield from (
            f"{each.name} {each.type}" for each in registry.collect() if each.name.startswith(("flashover", "vllm:"))
        )


def properties(path, schema, root=None):
    root = root or schema
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {choice}" for choice in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from properties(f"{path}.{name}", inner, root)
    for inner in schema.get("anyOf", ()):
        yield from properties(path, inner, root)
    for key in "items", "additionalProperties":
        if isinstance(schema.get(key), dict):
            yield from properties(f"{path}[]", schema[key], root)


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(listed() | present())))
