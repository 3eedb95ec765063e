"""Keeps one key's responses in bounded memory. The one that was used longest ago goes first.

Each response holds its whole conversation, so it outlives those that it continued. Equal items are kept once, so a
conversation costs about as much as its last turn. Any thread may call it.
"""

import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import msgspec

Json = dict[str, Any]

HEADER = "flashover-store"  # tells a router which replica the ids with this mark lead to

_PER_ITEM, _PER_MENTION, _PER_RESPONSE = 400, 8, 600  # bytes of Python's own


@dataclass(frozen=True)
class Stored:
    """All of it is JSON."""

    fields: bytes  # the response but for its output
    input: list[bytes]
    output: list[bytes]

    @property
    def items(self) -> list[bytes]:
        return self.input + self.output

    @property
    def own_size(self) -> int:
        return _PER_RESPONSE + len(self.fields) + _PER_MENTION * (len(self.input) + len(self.output))


@dataclass
class _Shared:
    item: bytes
    name: str | None  # its id, if this server wrote it
    holders: int = 0


class Store:
    def __init__(self, capacity: int, mark: str) -> None:
        self.capacity, self.mark, self.size = capacity, mark, 0
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._shared: dict[bytes, _Shared] = {}
        self._named: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def new_id(self, prefix: str) -> str:
        return prefix + self.mark + secrets.token_hex(16)

    def put(self, response: Json, given: list[bytes]) -> bool:
        """Return False, and drop nothing, if the response alone is larger than the store."""
        fields = msgspec.json.encode(response | {"output": None})
        written = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
        stored = Stored(fields, given, list(written.values()))
        if stored.own_size + sum(len(item) + _PER_ITEM for item in set(stored.items)) > self.capacity:
            return False
        with self._lock:
            output = [self._hold(item, name) for name, item in written.items()]
            self._responses[response["id"]] = Stored(fields, [self._hold(item) for item in given], output)
            self.size += stored.own_size
            while self.size > self.capacity:
                self._release(self._responses.popitem(last=False)[1])
        return True

    def get(self, name: str) -> Stored | None:
        with self._lock:
            if name in self._responses:
                self._responses.move_to_end(name)
            return self._responses.get(name)

    def item(self, name: str) -> bytes | None:
        """An item lasts as long as any response that has it."""
        return self._named.get(name)

    def delete(self, name: str) -> bool:
        with self._lock:
            if stored := self._responses.pop(name, None):
                self._release(stored)
            return stored is not None

    def _hold(self, item: bytes, name: str | None = None) -> bytes:
        if item not in self._shared:
            self._shared[item] = _Shared(item, name)
            self.size += len(item) + _PER_ITEM
        shared = self._shared[item]
        shared.holders += 1
        if name:
            shared.name, self._named[name] = name, shared.item
        return shared.item

    def _release(self, stored: Stored) -> None:
        self.size -= stored.own_size
        for item in stored.items:
            shared = self._shared[item]
            shared.holders -= 1
            if not shared.holders:
                del self._shared[item]
                self._named.pop(shared.name or "", None)
                self.size -= len(item) + _PER_ITEM
