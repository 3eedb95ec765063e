"""The kinds of value that a setting can take. Each reads a flag's text, checks a value, and says what it expects."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar

from flashover.spec.errors import SettingsError

_SIZE = re.compile(r"([0-9]{1,19})\s*b?|([0-9]{1,19}(?:\.[0-9]+)?)\s*([kmgt])(i?b?)", re.IGNORECASE | re.ASCII)
_LARGEST = 2**63 - 1
_FEWEST_BARE_BYTES = 10_000  # a smaller size without a unit was meant in GiB or MiB

BETWEEN_WORDS = "\0"  # joins the words of a flag that takes several. No word of a command line can hold it


def parse_size(text: str) -> int:
    """Bytes. Gi and GiB are powers of 1,024 and GB of 1,000. A letter alone means what it does in vLLM's counts."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise SettingsError(f"{text!r} is not a size. Write it like 6Gi, 512MiB, 6GB or 0.")
    whole, number, letter, ending = match.groups()
    if whole:
        return int(whole)
    base = 1024 if "i" in ending.lower() or (letter.isupper() and not ending) else 1000
    return int(Decimal(number) * base ** ("kmgt".index(letter.lower()) + 1))


class Kind(ABC):
    metavar: ClassVar[str] = "TEXT"

    @property
    @abstractmethod
    def expected(self) -> str:
        """It completes the sentence "The value must be ..."."""

    def parse(self, text: str) -> Any:
        """Return the value that a flag's text spells, or raise `SettingsError`."""
        return text

    @abstractmethod
    def settle(self, value: Any) -> Any:
        """Return the value in its one stored form, or None if it is not of this kind."""


@dataclass(frozen=True)
class Whole(Kind):
    metavar = "N"

    least: int
    most: int = _LARGEST

    @property
    def expected(self) -> str:
        bounds = f"at least {self.least}" if self.most == _LARGEST else f"from {self.least} to {self.most}"
        return f"a whole number, {bounds}"

    def parse(self, text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,30}", text.strip()):
            raise SettingsError(f"{text!r} is not a whole number.")
        return int(text)

    def settle(self, value: Any) -> int | None:
        return value if type(value) is int and self.least <= value <= self.most else None


class Tokens(Whole):
    metavar = "TOKENS"

    def parse(self, text: str) -> int:
        """As in vLLM, a small letter is a power of 1,000 and a capital is a power of 1,024."""
        if not re.fullmatch(r"[0-9]{1,19}|[0-9]{1,19}(\.[0-9]+)?[kmgKMG]", text.strip()):
            raise SettingsError(f"{text!r} is not a count. Write it like 32768, 32K (times 1,024) or 32k (1,000).")
        return parse_size(text)


class Context(Tokens):
    def parse(self, text: str) -> Any:
        """vLLM's two spellings for the longest that fits mean what it means to leave the setting out."""
        return None if text.strip().lower() in ("auto", "-1") else super().parse(text)


class Bytes(Whole):
    metavar = "SIZE"

    def parse(self, text: str) -> int:
        if 0 < (size := parse_size(text)) < _FEWEST_BARE_BYTES and text.strip().isdigit():
            raise SettingsError(f"{size} without a unit would be {size} bytes. Write it like {size}Gi or {size}Mi.")
        return size

    def settle(self, value: Any) -> int | None:
        return super().settle(self.parse(value) if isinstance(value, str) else value)


@dataclass(frozen=True)
class Amount(Kind):
    metavar = "NUMBER"

    meaning: str
    most: float
    zero: bool = True  # whether it may be 0

    @property
    def expected(self) -> str:
        return f"{self.meaning}, {'from 0 to' if self.zero else 'above 0 and at most'} {self.most:g}"

    def parse(self, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise SettingsError(f"{text!r} is not a number.") from None

    def settle(self, value: Any) -> float | None:
        return value if type(value) in (int, float) and 0 <= value <= self.most and (value or self.zero) else None


@dataclass(frozen=True)
class PerStage(Kind):
    metavar = "N,N"

    unit: str
    one_for_all: bool = False  # a single number then holds for every stage

    @property
    def expected(self) -> str:
        return f"a number of {self.unit}, at least 1, {'or one such number ' * self.one_for_all}for each stage"

    def parse(self, text: str) -> int | tuple[int, ...]:
        if not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", text):
            raise SettingsError(f"{text!r} is not a list of whole numbers. Give one for each stage, as in 2,1.")
        numbers = tuple(map(int, text.split(",")))
        return numbers[0] if self.one_for_all and len(numbers) == 1 else numbers

    def settle(self, value: Any) -> int | tuple[int, ...] | None:
        each = Whole(1, 2**31 - 1)
        if isinstance(value, list | tuple):
            return tuple(value) if value and all(map(each.settle, value)) else None
        return each.settle(value) if self.one_for_all else None


@dataclass(frozen=True)
class Choice(Kind):
    metavar = "NAME"

    names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)
    note: str = ""

    @property
    def expected(self) -> str:
        return f"one of {', '.join(self.names)}{self.note}"

    def settle(self, value: Any) -> str | None:
        name = self.aliases.get(value, value) if isinstance(value, str) else None
        return name if name in self.names else None


@dataclass(frozen=True)
class Text(Kind):
    meaning: str
    pattern: str = ".+"

    @property
    def expected(self) -> str:
        return self.meaning

    def settle(self, value: Any) -> str | None:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        return text if isinstance(text, str) and re.fullmatch(self.pattern, text, re.DOTALL) else None


@dataclass(frozen=True)
class Names(Kind):
    """Several, typed with commas or spaces between them or as a JSON list, and in either case."""

    metavar = "NAMES"

    each: Text

    @property
    def expected(self) -> str:
        return self.each.expected

    def parse(self, text: str) -> tuple[str, ...]:
        return tuple(re.findall(r"""(?:\[[0-9a-f:]*:[0-9a-f:]*\]|[^\s\0,"'\[\]])+""", text.lower()))

    def settle(self, value: Any) -> tuple[str, ...] | None:
        return tuple(value) if isinstance(value, list | tuple) and all(map(self.each.settle, value)) else None


@dataclass(frozen=True)
class Words(Kind):
    """One or more, each typed as a word of its own. A comma or a space is a part of its word."""

    metavar = "TEXT..."

    each: Text

    @property
    def expected(self) -> str:
        return self.each.expected

    def parse(self, text: str) -> tuple[str, ...]:
        return tuple(text.split(BETWEEN_WORDS))

    def settle(self, value: Any) -> tuple[str, ...] | None:
        words = tuple(value) if isinstance(value, list | tuple) else (value,)
        return words if words and all(map(self.each.settle, words)) else None


class Object(Kind):
    metavar = "JSON"

    @property
    def expected(self) -> str:
        return "a JSON object"

    def parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"it is not valid JSON ({error}).") from None

    def settle(self, value: Any) -> dict[str, Any] | None:
        return value if isinstance(value, dict) else None


class MediaCounts(Object):
    """As in vLLM, a count may stand in an object whose other fields only size a trial run."""

    @property
    def expected(self) -> str:
        return 'a JSON object of counts, such as {"image": 4, "video": 0}'

    def parse(self, text: str) -> Any:
        if re.fullmatch(
            r"\w+=[0-9]{1,9}(,\s*\w+=[0-9]{1,9})*", text
        ):  # the spelling of many lines that are still copied
            return {kind: int(count) for kind, count in re.findall(r"(\w+)=([0-9]+)", text)}
        return super().parse(text)

    def settle(self, value: Any) -> dict[str, int] | None:
        if not isinstance(value, dict) or value.keys() - {"image", "video", "audio"}:
            return None
        counts = {kind: each.get("count", 999) if isinstance(each, dict) else each for kind, each in value.items()}
        return counts if all(type(count) is int and count >= 0 for count in counts.values()) else None


class Switch(Kind):
    @property
    def expected(self) -> str:
        return "true or false"

    def settle(self, value: Any) -> bool | None:
        return value if type(value) is bool else None
