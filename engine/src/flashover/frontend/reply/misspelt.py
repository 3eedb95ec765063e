"""Finds the tags that a model spells as other formats do, such as `<parameter key>`, `<key>` or `</invoke>`.

A string may hold any of these, so they count only where a value would be left without a closing tag of its own.
"""

import re

from flashover.frontend.reply.arguments import Parameters
from flashover.frontend.reply.tags import Kind

_PARAMETER = r"(?:\w{1,16}:)?(?:par[am]\w{0,8}|arg\w{0,8}|value)"
_CLOSER_WORD = re.compile(rf"{_PARAMETER}|(?:\w{{1,16}}:)?(?:func\w*|tool\w*|invoke|call)", re.IGNORECASE)
_OPENER = re.compile(
    rf"""<\s{{0,8}}(?:(?P<word>{_PARAMETER})(?:\s{{1,8}}name)?[\s=:]{{1,8}})?"""
    r"""["']?(?P<key>[^<>\s"'/]{1,128}+)["']?\s{0,8}>""",
    re.IGNORECASE,
)
_OPENED_WORD = re.compile(r"<([\w:.-]++)")
_PLAIN_TAG = re.compile(r"<\s*+(?P<slash>/?)\s*+(?P<word>[^<>\s]++)\s*+>")
_TAG_BEGUN = re.compile(r"<\s*+/?\s*+(?:[^<>\s]++\s*+){0,4}")
_LONGEST_TAG = 200  # characters
_CLOSER = "</parameter>"


def split_off(text: str, given: set[str], tool: str, parameters: Parameters) -> tuple[str, dict[str, str]]:
    """Take the arguments with misspelt opening tags from the end of a value. Return the rest, and their texts."""
    end, found = len(text), dict[str, str]()
    for opener in reversed(list(_OPENER.finditer(text))):
        if (key := opener["key"]) not in parameters.declared or key in given or key in found:
            continue
        value, closer = _without_closers(text[opener.end() : end], key, tool, parameters)
        closed_within = _CLOSER in value or f"</{opener['word'] or key}>" in value  # so it is an element in a string
        if closed_within or not _starts_argument(opener, value, closer, parameters):
            break
        found[key], end = value, opener.start()
    return text[:end], dict(reversed(found.items()))


def mend_closer(text: str, key: str, tool: str, parameters: Parameters) -> str:
    """Put one `</parameter>` in the place of the misspelt closing tags that a value ends with."""
    value, closer = _without_closers(text, key, tool, parameters)
    return text if not closer or text.rstrip().endswith(_CLOSER) else value + _CLOSER


def may_start_argument(text: str, given: set[str], parameters: Parameters) -> int | None:
    """Return the place of the first tag in a value that `split_off` might take for the start of another."""
    keys = parameters.declared
    return next((tag.start() for tag in _OPENER.finditer(text) if tag["key"] in keys and tag["key"] not in given), None)


def unsettled_from(text: str, key: str, tool: str, parameters: Parameters) -> int:
    """Return where the end of an unfinished value starts that may prove to be markup, or the space before it."""
    last = text.rfind("<", max(0, len(text) - _LONGEST_TAG))
    before = text[:last] if last >= 0 and _TAG_BEGUN.fullmatch(text, last) else text
    return len(_without_closers(before, key, tool, parameters)[0].rstrip())


def _starts_argument(opener: re.Match[str], value: str, closer: str, parameters: Parameters) -> bool:
    """A string may well mention the tag, or use `<key>` as a placeholder, so something more must speak for it."""
    key, before = opener["key"], opener.string[max(0, opener.start() - 64) : opener.start()]
    starts_line = before.rstrip(" \t").endswith("\n")
    expected = (
        key in parameters.required
        or before.rstrip().endswith(_CLOSER)
        or (not parameters.takes_text(key) and bool(parameters.fitting([key], value)))
    )
    if not opener["word"]:
        return closer == key or (starts_line and expected and bool(value.strip()))
    quoted = before[-1:] in ("'", '"', "`") and value[:1] == before[-1]
    ends_its_line = bool(closer) and not value.rstrip(" \t").endswith("\n")
    return not quoted and (starts_line or expected or ends_its_line or value.startswith("\n"))


def _without_closers(text: str, key: str, tool: str, parameters: Parameters) -> tuple[str, str]:
    """Return the text before the closing tags that it ends with, and the word in the first of them."""
    opened = set(_OPENED_WORD.findall(text))
    end, closer = len(text), ""
    while closer not in (Kind.PARAMETER.value, key) and (start := text.rfind("<", 0, end)) >= 0:
        if not (tag := _PLAIN_TAG.fullmatch(text[start:end].rstrip())):
            break
        word = tag["word"]
        if word in (kind.value for kind in Kind):  # without its slash, it is a closing tag all the same
            closes = word == Kind.PARAMETER.value or not tag["slash"]
        else:
            known = word in (key, tool) or word in parameters.declared or _CLOSER_WORD.fullmatch(word)
            closes = bool(known and tag["slash"] and word not in opened)
        if not closes:
            break
        end, closer = start, word
    return text[:end], closer
