"""Spells a call's arguments as JSON while the call is still being written.

What it gives is the start of what the finished call will be spelled as. So it follows only markup that is right to the
letter, and holds back whatever a repair or a type could still change. At the first doubt it says no more, and the
rest comes with the finished call.
"""

import re
from collections.abc import Callable

from flashover.frontend.output import spell_json
from flashover.frontend.reply.misspelt import may_start_argument, unsettled_from
from flashover.frontend.reply.tags import Tag
from flashover.frontend.reply.tool_calls import Tools

_START = re.compile(r"<tool_call>\n<function=(?P<name>[^<>\n]+)>\n<parameter=(?P<key>[^<>\n]+)>\n")
_NEXT = re.compile(r"</parameter>\n<parameter=(?P<key>[^<>\n]+)>\n")
_LONGEST_WORD = len("false")
_MOST_HELD = 4096  # characters that are looked through again with each piece


class Preview:
    def __init__(self, pieces: list[Tag | str], tools: Tools, respell: Callable[[str], str]) -> None:
        """`pieces` grows as the call is written. `respell` puts special tokens in the place of their stand-ins."""
        self.pieces, self.name = pieces, ""
        self._tools, self._respell = tools, respell
        self._taken, self._silent = 0, False
        self._markup: str | None = ""  # the tags before a value, until they are whole
        self._key, self._given = "", set[str]()
        self._held: list[str] = []  # of the value
        self._is_text: bool | None = None  # whether the value is sure to be a string, once its start has shown that
        self._said: list[str] = []

    @property
    def said(self) -> str:
        return "".join(self._said)

    @property
    def begun(self) -> bool:
        return bool(self._said)

    def read(self) -> str:
        """Return the JSON that the new pieces settle."""
        before = len(self._said)
        for piece in self.pieces[self._taken :]:
            if not self._silent:
                self._add(piece)
        self._taken = len(self.pieces)
        return "".join(self._said[before:])

    def _add(self, piece: Tag | str) -> None:
        if isinstance(piece, str) and self._markup is None:
            return self._add_text(piece)
        self._markup = markup = (self._markup or "") + (piece if isinstance(piece, str) else piece.text)
        expected = _NEXT if self._key else _START
        if not (found := expected.match(markup)):
            self._silent = len(markup) > _MOST_HELD or markup.count("\n") >= expected.pattern.count(r">\n")
            return
        name, key = self.name or found["name"], found["key"]
        declared = self._tools.parameters(name).declared
        sound = key in declared if declared else key.isidentifier()
        if name not in self._tools.schemas or not sound or key in self._given or not self._close_value():
            self._silent = True
            return
        self.name, self._key, self._markup, self._held, self._is_text = name, key, None, [], None
        self._given.add(key)
        if not self._said:
            self._said.append("{")
        self._add_text(markup[found.end() :])

    def _add_text(self, text: str) -> None:
        self._held.append(text)
        if self._is_text is False:
            return
        held, parameters = "".join(self._held), self._tools.parameters(self.name)
        if len(held) - len(text) > _MOST_HELD:
            self._silent = True
            return
        if self._is_text is None:
            self._is_text = _is_text(held.strip(), parameters.types(self._key))
            if not self._is_text:
                return
            self._say_key('"')
        if (doubt := may_start_argument(held, self._given, parameters)) is not None:
            held, self._silent = held[:doubt], True
        settled = unsettled_from(held, self._key, self.name, parameters)
        self._said.append(spell_json(self._respell(held[:settled]))[1:-1])
        self._held = [held[settled:]]

    def _close_value(self) -> bool:
        """Say the rest of the value that the next one's tags have followed. Return False if that is in doubt."""
        if not self._key:
            return True
        held, parameters = "".join(self._held), self._tools.parameters(self.name)
        if not held.endswith("\n") or may_start_argument(held, self._given, parameters) is not None:
            return False
        text = self._respell(held[:-1])
        if self._is_text:
            self._said.append(spell_json(text)[1:])
            return True
        if self.name in self._tools.exact and parameters.takes_text(self._key):
            return False  # the validator may read it as another of its types
        for value in parameters.read({self._key: text}).values():
            self._say_key(spell_json(value))
        return True

    def _say_key(self, following: str) -> None:
        self._said.append(f"{', ' * (len(self._said) > 1)}{spell_json(self._key)}: {following}")


def _is_text(start: str, types: set[str]) -> bool | None:
    """Whether a value that starts so can only be a string, or None if it is too soon to say."""
    if types == {"string"}:
        return True
    if types and "string" not in types:
        return False
    if len(start) <= _LONGEST_WORD:
        return None
    return (bool(types) and types <= {"string", "null", "boolean"}) or start[0] not in "[{(+-0123456789"
