"""Parses one GGUF file's header, and checks that the file is whole.

The `gguf` package's reader maps a local file, and refuses every file with a type that is newer than the package. This
reads only the header, from the Hub too, and trusts no number in it.
"""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from flashover.checkpoint.files import Files, truncated
from flashover.checkpoint.safetensors import Stored
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.errors import CheckpointError

TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    29: "IQ1_M",
    30: "BF16",
    39: "MXFP4",
    40: "NVFP4",
    42: "Q2_0",
    43: "F8_E4M3",
}
_REFUSED = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    41: "Q1_0",
}
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1}
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's letter for each type
_STRING, _ARRAY = 8, 9
_LARGEST = 64 << 20  # bytes. This model's header has 11 MB, nearly all of it the vocabulary
_MOST_ENTRIES, _MOST_STRINGS = 1 << 16, 1 << 21
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Array:
    """It is decoded when it is needed, since most processes never look at the vocabulary."""

    letter: str  # struct's, or empty for strings
    count: int
    data: bytes
    file: str
    start: int

    def values(self) -> list[Any]:
        if self.letter:
            return list(struct.unpack(f"<{self.count}{self.letter}", self.data))
        texts, at = [], 0
        for _ in range(self.count):
            first = at + 8
            at = first + _LENGTH.unpack_from(self.data, at)[0]
            texts.append(self.data[first:at].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]
    tensors: dict[str, Stored]  # with their outermost dimension first, as torch has them
    data_bytes: int  # after the header


def read_header(files: Files, name: str, architecture: str | None = None) -> Header:
    """A file that names another `architecture` is refused before its tensors' types are looked at."""
    text = _Cursor(files, name)
    if (magic := text.take(4)) != b"GGUF":
        if magic == b"vers":
            raise CheckpointError(
                f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull` in {files.origin}."
            )
        raise CheckpointError(f"{name} is not a GGUF file: it starts with {magic!r}. Download it again.")
    if (version := text.number("I")) not in (2, 3):
        kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of GGUF"
        raise CheckpointError(f"{name} {kind}, and Flashover reads little-endian versions 2 and 3. Use another file.")
    tensor_count, key_count = text.count(_MOST_ENTRIES, "tensors"), text.count(_MOST_ENTRIES, "keys")
    keys: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := text.string()) in keys:
            raise text.corrupt(f"the key {key[:80]!r} is repeated")
        keys[key] = text.value(text.number("I"))
    if architecture and (found := keys.get("general.architecture", architecture)) != architecture:
        raise OtherArchitecture(
            f"{name} holds a model of the architecture {str(found)[:80]!r}, and Flashover serves only {architecture}. "
            "Name a GGUF of Qwen3.8-Flash-Next."
        )
    tensors: dict[str, Stored] = {}
    for _ in range(tensor_count):
        if (tensor := text.string()) in tensors:
            raise text.corrupt(f"the tensor {tensor[:80]!r} is repeated")
        tensors[tensor] = _describe(text, tensor[:80])
    alignment = keys.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & alignment - 1:
        raise text.corrupt("its alignment is not a power of two")
    data = text.at + -text.at % alignment
    in_order = sorted(tensors.items(), key=lambda item: item[1].data_offsets)
    for (_, before), (tensor, after) in pairwise(in_order):
        if after.data_offsets[0] < before.data_offsets[1]:
            raise text.corrupt(f"the tensor {tensor[:80]!r} overlaps the one before it")
    for each in tensors.values():
        each.file, each.start = name, data + each.data_offsets[0]
    if in_order and (end := data + in_order[-1][1].data_offsets[1]) > text.size:
        raise truncated(name, text.size, f"{end:,}")
    return Header(keys, tensors, max(0, text.size - data))


class OtherArchitecture(CheckpointError):
    pass


def row_bytes(dtype: str, columns: int) -> int:
    return GGUF_TYPES[dtype].row_bytes(columns) if dtype in GGUF_TYPES else columns * _ITEM_BYTES[dtype]


def _describe(text: "_Cursor", name: str) -> Stored:
    if not 1 <= (dimensions := text.number("I")) <= 4:
        raise text.corrupt(f"the tensor {name!r} has {dimensions} dimensions")
    columns, *others = (text.number("Q") for _ in range(dimensions))
    number, offset = text.number("I"), text.number("Q")
    if (dtype := TYPES.get(number)) is None:
        raise CheckpointError(
            f"The tensor {name} in {text.name} has the type {_REFUSED.get(number, number)}, which Flashover does not "
            f"read. Choose a quant that is made of {', '.join(TYPES.values())}."
        )
    if dtype in GGUF_TYPES and columns % GGUF_TYPES[dtype].columns:
        raise text.corrupt(f"the tensor {name!r} has {columns:,} columns, which are not whole blocks of {dtype}")
    return Stored(dtype, (*reversed(others), columns), (offset, offset + math.prod(others) * row_bytes(dtype, columns)))


class _Cursor:
    """Reads further into the file as it is needed, in few requests."""

    def __init__(self, files: Files, name: str) -> None:
        self.name, self.size, self.at = name, files.size(name) or 0, 0
        self._files, self._data = files, bytearray()

    def take(self, length: int) -> bytes:
        first = self.at
        self._reach(first + length)
        self.at += length
        return bytes(self._data[first : self.at])

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def count(self, most: int, things: str) -> int:
        if (count := self.number("Q")) > most:
            raise self.corrupt(f"it claims to have {count:,} {things}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, type: int) -> Any:
        if type in _NUMBERS:
            number = self.number(_NUMBERS[type])
            return float(f"{number:.7g}") if _NUMBERS[type] == "f" else number  # as it was written in decimals
        if type == _STRING:
            return self.string()
        if type != _ARRAY or ((type := self.number("I")) != _STRING and type not in _NUMBERS):
            raise self.corrupt(f"a value has the unknown type {type}")
        letter = _NUMBERS.get(type, "")
        count, first = self.count(_LARGEST if letter else _MOST_STRINGS, "values in one array"), self.at
        end = first + count * struct.calcsize(f"<{letter}")
        for _ in range(0 if letter else count):
            if end + 8 > len(self._data):
                self._reach(end + 8)
            end += 8 + _LENGTH.unpack_from(self._data, end)[0]
        return Array(letter, count, self.take(end - first), self.name, first)

    def corrupt(self, reason: str) -> CheckpointError:
        return CheckpointError(f"The header of {self.name} is corrupt: {reason}. Download the file again.")

    def _reach(self, end: int) -> None:
        if end > _LARGEST:
            raise self.corrupt(f"it claims to be over {_LARGEST >> 20} MiB long")
        if (have := len(self._data)) < end <= self.size:
            self._data += self._files.read(self.name, have, min(self.size, max(end, 4 * have, 1 << 18)) - have)
        if len(self._data) < end:
            raise truncated(self.name, self.size, f"at least {end:,}")
