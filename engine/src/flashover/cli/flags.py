"""Reads flags as people type them, for Flashover or for vLLM, and says what is wrong with one that does not exist."""

import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from typer.core import TyperCommand

from flashover.cli import vllm
from flashover.spec.errors import SettingsError
from flashover.spec.kinds import BETWEEN_WORDS

log = logging.getLogger("flashover")

Entry = tuple[str, str | None]  # a flag's name without its dashes, and its value

# These take every word up to the next flag.
_SEVERAL = (
    "api-key",
    "served-model-name",
    "allowed-hosts",
    "allowed-origins",
    "allowed-methods",
    "allowed-headers",
    "allowed-media-domains",
)
_FLAG = re.compile(r"--?[A-Za-z]")


def long_flags(command: Any) -> dict[str, Any]:
    """Return a command's options by each of their long names, without the dashes."""
    return {name[2:]: own for own in command.params for name in (*own.opts, *own.secondary_opts) if name[:2] == "--"}


def read_foreign(
    ctx: Any, given: list[Entry], known: Collection[str], dashes: str = "--"
) -> tuple[list[Entry], list[str]]:
    """Return the entries under the `known` names, and what is wrong with those that have none."""
    translation: vllm.Translation = ctx.meta.setdefault(__name__, vllm.Translation())
    entries, problems, values = list[Entry](), [], dict(given)
    for name, value in _gather_fields(given):
        if name in known:
            entries.append((name, translation.respell(name, value)))
        elif "config" not in long_flags(ctx.command) or not vllm.is_known(name):
            problems.append(_explain_unknown(name, known, dashes))
        else:
            try:
                ours = translation.translate(name, value, values)
            except SettingsError as error:
                problems.append(f"{dashes}{name} is vLLM's, and cannot be obeyed as it is given. {error}")
                continue
            if ours and ours[0] in values:
                problems.append(f"{dashes}{name} and {dashes}{ours[0]} mean the same. Leave one out.")
            elif ours and ours[0] in known:
                entries.append(ours)
    return entries, problems


def _gather_fields(given: list[Entry]) -> Iterator[Entry]:
    """As in vLLM, `--flag.a.b VALUE` sets one field of a flag that takes a JSON object."""
    objects: dict[str, dict[str, Any]] = {}
    for name, text in given:
        if "." in name:
            flag, *path, last = name.split(".")
            inner = objects.setdefault(flag, {})
            for key in path:
                if not isinstance(inner.get(key), dict):
                    inner[key] = {}
                inner = inner[key]
            inner[last] = text
            with suppress(ValueError, RecursionError):
                inner[last] = json.loads(text or "")
    for name, text in given:
        if name in objects:
            with suppress(ValueError, TypeError, RecursionError):
                text = json.dumps(json.loads(text or "") | objects.pop(name))
        if "." not in name:
            yield name, text
    yield from ((name, json.dumps(fields)) for name, fields in objects.items())


def _explain_unknown(name: str, known: Collection[str], dashes: str) -> str:
    nearest = max(sorted({*known, *vllm.NAMES}), key=lambda other: _likeness(name.lower(), other))
    meant = _likeness(name.lower(), nearest) and nearest != name and "*" not in nearest
    remedy = f"Did you mean {dashes}{nearest}?" if meant else "--help lists them."
    return f"{dashes}{name} is not a setting. {remedy}"


def _likeness(typed: str, name: str) -> float:
    """It is 0 unless each word is the same but for a slip, since flags that differ in one word mean other things."""
    if typed.replace("-", "") == name.replace("-", ""):
        return 1
    if typed.count("-") != name.count("-"):
        return 0
    ratios = [
        max(SequenceMatcher(None, ours, theirs).ratio(), 0.75 * (len(ours) > 2 and theirs.startswith(ours)))
        for ours, theirs in zip(name.split("-"), typed.split("-"), strict=True)
    ]
    return sum(ratios) / len(ratios) if min(ratios) >= 0.75 else 0


def _looks_like_a_model(word: str) -> bool:
    return (
        word == "demo" or word.startswith("synthetic:") or word.endswith(".gguf") or "/" in word or os.path.exists(word)
    )


def _split(args: list[str], known: Mapping[str, Any], serves: bool) -> tuple[list[Entry], list[str]]:
    """Return the flags with their values, and the other words. vLLM's flags are read if the command `serves`."""
    flags: list[tuple[str, list[str]]] = []
    words: list[str] = []
    open_list: list[str] | None = None
    short = {opt: name for name, own in known.items() for opt in own.opts if opt[:2] != "--"}
    short |= vllm.SHORT if serves else {}
    rest = iter(args)
    for word in rest:
        if word == "--":
            words += [word, *rest]
            break
        flag, equals, value = re.sub(r"^-O(?=[0-9])", "-O=", word).partition("=")
        head, dot, field = flag.partition(".")
        if head not in short and (head[:2] != "--" or word == "--help"):
            (words if open_list is None or _FLAG.match(word) else open_list).append(word)
            continue
        name = short.get(head) or head[2:].replace("_", "-")
        switch = not dot and (known[name].is_flag if name in known else vllm.is_switch(name))
        values, open_list = [value] * bool(equals), None
        if not (switch or equals) and (name in known or name == "model" or vllm.is_known(name)):
            values = [following] if (following := next(rest, None)) is not None else []
        if serves and not (switch or equals or dot) and name != "model" and (name in _SEVERAL or name not in known):
            open_list = values
        flags.append((name + dot + field, values))
    # The model usually comes first. If it has not, it may be the last word of what seemed to be a list.
    if not words and all(name != "model" for name, _ in flags):
        lists = [values for _, values in flags if len(values) > 1 and _looks_like_a_model(values[-1])]
        words = [lists[-1].pop()] if lists else []
    return [(name, BETWEEN_WORDS.join(values) if values else None) for name, values in flags], words


class Command(TyperCommand):
    """Takes flags in all the ways that vLLM does, and names every unknown one at once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = long_flags(self)
        serves = "config" in known
        given, words = _split(args, known, serves)
        if serves and words and "model" not in dict(given):
            given.append(("model", None if _FLAG.match(words[0]) or words[0] == "--" else words.pop(0)))
        entries, problems = read_foreign(ctx, given, [*known, *["model"] * serves])
        if sum(name == "config" for name, _ in entries) > 1:  # the first file's key would be lost
            problems.append("--config is given twice. Put all the settings in one file.")
        problems += [
            f"--{name} has no value. Give it one."
            for name, value in entries
            if value is None and name in known and not known[name].is_flag
        ]
        if problems:
            raise SettingsError("\n".join(problems))
        models = [value for name, value in entries if name == "model" and value is not None]
        flags = [f"--{name}" + ("" if value is None else f"={value}") for name, value in entries if name != "model"]
        return super().parse_args(ctx, [*flags, *models, *words])

    def invoke(self, ctx: Any) -> Any:
        translation: vllm.Translation = ctx.meta[__name__]
        if passed := ", ".join(f"--{name}" for name in dict.fromkeys(translation.passed)):
            log.info("These flags of vLLM's are not needed here, and are passed over: %s.", passed)
        for note in translation.notes:
            log.info("%s", note)
        return super().invoke(ctx)
