"""Renders a conversation with the checkpoint's Jinja template, in a sandbox and with transformers' conventions."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from flashover.checkpoint.files import Files, Folder, read_json, read_text
from flashover.frontend.authorship import TrackingEnvironment, as_written
from flashover.spec.errors import CheckpointError, InvalidRequest, SettingsError


class ChatTemplate:
    def __init__(self, folder: Path | Files, override: str | None = None) -> None:
        """`override` is a file's path or the template itself."""
        files = Folder(folder) if isinstance(folder, Path) else folder
        config = read_json(files, "tokenizer_config.json") or {}
        named = {name: token.get("content") if isinstance(token, dict) else token for name, token in config.items()}
        self.special_tokens = {
            name: as_written(token)
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str)
        }
        self.end_of_turn = self.special_tokens.get("eos_token")
        source = _own_source(files, config) if override is None else _override_source(os.fspath(override))
        try:
            self._template = None if source is None else _environment().load(source)
        except jinja2.TemplateSyntaxError as error:
            raise (CheckpointError if override is None else SettingsError)(
                f"The chat template has an error on line {error.lineno} ({error.message}). "
                "Correct it, or name another with --chat-template."
            ) from None

    def render(
        self, messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]] | None, variables: Mapping[str, Any]
    ) -> str:
        """`authorship.marked` tells which parts of the result are the template's own."""
        if self._template is None:
            raise InvalidRequest(
                "This checkpoint has no chat template. Ask for a plain completion, or restart with --chat-template."
            )
        if taken := sorted({"messages", "tools"} & variables.keys()):
            raise InvalidRequest(f"chat_template_kwargs cannot set {taken[0]}. Use the request's field of that name.")
        context = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render({**self.special_tokens, **context, **variables})
        except Exception as error:  # a template is a program, and can fail in any way on what it is given
            raise InvalidRequest(f"The chat template refused this conversation: {error}") from None


class _GenerationTag(Extension):
    """Templates for training mark the assistant's text with `{% generation %}`, which changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> TrackingEnvironment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        """Jinja's own filter sorts keys and escapes HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = TrackingEnvironment(
        {"tojson": to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment


def _own_source(files: Files, config: dict[str, Any]) -> str | None:
    if (own := read_text(files, "chat_template.jinja")) is not None:
        return own
    name = "tokenizer_config.json"
    if config.get("chat_template") is None:
        name = "chat_template.json"  # where older processors saved it
        config = read_json(files, name) or {}
    source = config.get("chat_template")
    for entry in source if isinstance(source, list) else ():
        if isinstance(entry, dict) and entry.get("name") == "default":
            source = entry.get("template")
    if not isinstance(source, str | None):
        raise CheckpointError(
            f'In {name}, chat_template must be a template, or a list with one named "default". '
            "Correct it, or name another with --chat-template."
        )
    return source


def _override_source(override: str) -> str:
    if not os.path.isfile(override) and ("{{" in override or "{%" in override):
        return override
    try:
        return Path(override).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SettingsError(f"chat_template must be a readable file or a Jinja template: {error}") from None
