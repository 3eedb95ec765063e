"""`--config FILE`. Its values become the flags' defaults, so they are read and checked exactly as typed ones are."""

import json
import re
from typing import Annotated, Any

import typer
import yaml

from flashover.checkpoint.files import read_small
from flashover.cli.flags import long_flags, read_foreign
from flashover.spec.errors import SettingsError
from flashover.spec.kinds import BETWEEN_WORDS

_NAMES = ("model", "served-model-name", "api-key", "cache-dir", "revision", "download-dir", "hf-token")
_LISTS = ("served-model-name", "api-key")
# To pass over an empty one of these would leave the server open.
_GUARDS = ("api-key", "api-key-file", "allowed-hosts", "ssl-certfile", "ssl-cert-reqs")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class _Loader(yaml.SafeLoader):
    def peek(self, index: int = 0) -> str:
        """Editors indent JSON with tabs, and web pages space their examples with no-break spaces."""
        character: str = super().peek(index)  # type: ignore[no-untyped-call]
        return " " if character in "\t\N{NO-BREAK SPACE}" else character


# YAML 1.1 takes 1e-6 for text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$"), "-+0123456789.")


def _apply(ctx: typer.Context, path: str | None) -> None:
    """Every command reads the file that `serve` reads, and passes over what is only for serving."""
    if path is None:
        return
    known = long_flags(ctx.find_root().command.commands["serve"]) | long_flags(ctx.command)  # type: ignore[attr-defined]
    known["model"] = next(own for own in ctx.command.params if own.name == "model")
    del known["config"]
    defaults: dict[str, Any] = {}
    entries, problems = read_foreign(ctx, given := _entries(path), known, dashes="")
    problems += [
        f"the key is indented under {name}. Move it to the start of its line."
        for name, value in given
        if (value or "").startswith("{") and re.search(r'"(--)?api[-_]key([-_]file)?": ', value or "", re.IGNORECASE)
    ]
    for name, value in entries:
        option = known[name]
        if option.name in defaults:
            problems.append(f"{name} is set twice. Remove one.")
        elif name in _GUARDS and not value and name in long_flags(ctx.command):
            problems.append(
                f"{name} has no value. Give one, in quotes if it starts with # or a like sign, or remove it."
            )
        elif value is None:
            continue
        elif not getattr(option, "is_flag", False):
            numbers = name not in _NAMES and re.fullmatch(r"[0-9.,]+", value)  # some programs write 8000.0
            defaults[option.name] = re.sub(r"\.0+(?=,|$)", "", value) if numbers else value
        elif (truth := _TRUTH.get(value.strip().lower())) is None:
            problems.append(f"{name} is {value!r}, but must be true or false.")
        else:
            defaults[option.name] = truth != (f"--{name}" in option.secondary_opts)
    if problems:
        raise SettingsError("\n".join(f"In {path}, {problem}" for problem in problems))
    ctx.default_map = defaults


def _entries(path: str) -> list[tuple[str, str | None]]:
    try:
        root = yaml.compose(read_small(path, "settings file"), _Loader)
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise SettingsError(f"{path} must give each setting a value, as in `max-model-len: 32K`.")
        for key, value in root.value:
            single = _name(key) in _NAMES and _name(key) not in _LISTS
            if single and isinstance(value, yaml.SequenceNode) and len(value.value) > 1:
                raise SettingsError(f"In {path}, {_name(key)} is a list, but takes one value. Keep one.")
        return [
            (_name(key), _spell(value, BETWEEN_WORDS if _name(key) in _LISTS else ",")) for key, value in root.value
        ]
    except SettingsError:
        raise
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{path} is not UTF-8 text near byte {error.position}. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        where = ""
        # The library's own message quotes the line, and its problem may quote a word. Either could be a key.
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
            problem = re.sub(r" '[^<].+'$", "", error.problem or "")
            where = f" at line {mark.line + 1}, column {mark.column + 1}: {problem}"
        raise SettingsError(f"{path} is not valid YAML or JSON{where}. Correct it.") from None


def _name(key: yaml.Node) -> str:
    name, dot, field = (_spell(key) or "").strip().lstrip("-").partition(".")
    return name.replace("_", "-").lower() + dot + field


def _spell(node: yaml.Node, between: str = ",") -> str | None:
    """Return a value as it would be typed. A scalar keeps its spelling, so that a key of 0123 does not become 83."""
    if isinstance(node, yaml.MappingNode):
        return json.dumps(_Loader("").construct_document(node))
    if isinstance(node, yaml.SequenceNode):
        return between.join(_spell(item) or "" for item in node.value)
    return None if node.tag.endswith(":null") else node.value.encode("utf-16", "surrogatepass").decode("utf-16")


ConfigFile = Annotated[
    str | None,
    typer.Option(help="A YAML or JSON file of flags. Typed ones win.", metavar="FILE", is_eager=True, callback=_apply),
]
