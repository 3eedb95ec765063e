"""Reads a grammar that a request spells out, in GBNF or in Lark.

llguidance's converter takes only a part of what llama.cpp and vLLM call GBNF, so a grammar is first respelt in that
part: a line for each rule, names that cannot collide, and no escape but that of a byte.
"""

import re
from itertools import pairwise

from llguidance.gbnf_to_lark import gbnf_to_lark

from flashover.grammar.validation import InvalidSchema

_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start\s*:(?!:=))", re.MULTILINE)
_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*\]|\{[\d\s,]*\}|#[^\r\n]*|[\w-]+|::=|\S', re.DOTALL)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_NAME = re.compile(r"[\w-]+")
_CONTROLS = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}


def as_lark(rules: str) -> str:
    if _LARK.search(rules := rules.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")):
        return rules
    try:
        return gbnf_to_lark(_respelt(rules))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # the library raises nothing narrower
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InvalidSchema(f'it is neither GBNF with a rule "root" nor Lark with a rule "start" ({cause})') from None


def _respelt(rules: str) -> str:
    words = [word for word in _WORD.findall(rules) if word[0] != "#"]
    defined = [word for word, following in pairwise(words) if following == "::="]
    names = {name: f"r{number}-{re.sub('[^A-Za-z]', '', name)}" for number, name in enumerate(defined)}
    names |= {"root": "root"} if "root" in names else {}
    pieces = []
    for word, following in pairwise([*words, ""]):
        pieces.append("\n" if following == "::=" else " ")
        if _NAME.fullmatch(word):
            if word not in names:
                raise InvalidSchema(f"no rule is named {word!r}")
            pieces.append(names[word])
        elif len(word) == 1:
            pieces.append(word)
        elif word[0] == '"':
            pieces += '"', *map(_plain, re.findall(_CHARACTER, word[1:-1], re.DOTALL)), '"'
        elif word[0] == "[":
            head = word[: 1 + (word[1] == "^")]
            ranges = _RANGE.findall(word[len(head) : -1])
            pieces += head, *("-".join(map(_plain, filter(None, ends))) for ends in ranges), "]"
        else:
            pieces.append(word)
    return "".join(pieces)


def _plain(spelt: str) -> str:
    """Spell one character so that it means only itself, in a string of Lark's and in a class of Rust's."""
    if len(spelt) > 2:
        character = chr(int(spelt[2:], 16))
    elif len(spelt) == 2 and spelt[1].isalnum() and spelt[1] not in _CONTROLS:
        raise InvalidSchema(f"{spelt} is no escape that it knows")
    else:
        character = _CONTROLS.get(spelt[1:], spelt[-1])
    if "\ud800" <= character <= "\udfff":
        raise InvalidSchema(f"{spelt!a} is half of a surrogate pair")
    return character if character.isalnum() or not character.isascii() else f"\\x{ord(character):02x}"
