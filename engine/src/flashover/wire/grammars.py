"""Messages to and from the processes that work on grammars, and the Unix sockets that carry them.

Each socket joins one asker to one process, so a process that dies closes only its own. Every message gets one reply.
"""

import os
import socket
import struct
from typing import Any, Literal

import msgspec
from msgspec import Struct

SECONDS = 10  # of processor time, for one message
MEMORY = 384 << 20  # bytes that a grammar and one sequence's place in it may take
TOO_COSTLY = f"it needs more than {SECONDS} seconds or {MEMORY >> 20} MiB, or is nested too deeply"

_LENGTH, _CREDENTIALS = struct.Struct("<I"), struct.Struct("3i")


class Tool(Struct, frozen=True):
    name: str
    schema: str  # JSON, as are the other schemas and values here
    # Arguments are left alone, or fit the schema if that compiles, or are promised to fit it.
    arguments: Literal["free", "guided", "strict"]


class Grammar(Struct, frozen=True):
    """What the generated tokens must spell, from the first one on."""

    thinking: bool = False  # the prompt has opened the thinking, which stays free
    schema: str | None = None  # this or the next holds the answer
    regex: str | None = None
    tools: tuple[Tool, ...] = ()
    required: bool = False  # the output is calls alone
    parallel: bool = True
    rules: str | None = None  # in GBNF or Lark. They hold the answer, in place of a schema or a pattern


class Vocabulary(Struct, frozen=True, tag=True):
    tokenizer: bytes  # the contents of tokenizer.json
    size: int


class Indexed(Struct, frozen=True, tag=True):
    """The answer to `Vocabulary`. From then on, each socket that is passed gets a process that awaits `Compile`."""


class Compile(Struct, frozen=True, tag=True):
    grammar: Grammar
    seconds: float  # of processor time, after which the process ends without an answer


class Compiled(Struct, frozen=True, tag=True):
    address: bytes  # each connection to it gets a process of its own, at the grammar's start
    memory: int  # bytes


class Advance(Struct, frozen=True, tag=True):
    """Consume generated tokens, and answer with `Allowed`."""

    tokens: list[int]
    drafts: list[int]
    stop_tokens: frozenset[int]  # allowed wherever the output may end


class Allowed(Struct, frozen=True, tag=True):
    """A mask for the next token, and one after each draft up to the first that cannot be kept."""

    masks: list[bytes]  # a bit for each token, in 32-bit words


class Validate(Struct, frozen=True, tag=True):
    """Check a finished answer, or a strict tool's arguments, and answer with `Valid`."""

    value: str
    tool: str | None = None
    texts: dict[str, str] = {}  # the arguments as the model wrote them


class Valid(Struct, frozen=True, tag=True):
    value: str  # for a tool, the reading of its arguments that fits


class Refused(Struct, frozen=True, tag=True):
    reason: str


_DECODER = msgspec.msgpack.Decoder(
    Compile | Vocabulary | Indexed | Compiled | Advance | Allowed | Validate | Valid | Refused
)


class Line:
    """One end of a socket. On a socket that does not block, `receive` raises until a whole message has come."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._unread = connection, bytearray()

    @classmethod
    def to(cls, address: bytes, blocking: bool = True) -> "Line":
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(blocking)
            connection.connect(address)
            if not is_own(connection):
                raise PermissionError("another user's process has the address")
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def send(self, message: Struct) -> None:
        data = msgspec.msgpack.encode(message)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Raise `ConnectionError` once the other end has gone."""
        self._fill(_LENGTH.size)
        self._fill(_LENGTH.size + _LENGTH.unpack_from(self._unread)[0])
        data, self._unread = self._unread, bytearray()
        return _DECODER.decode(memoryview(data)[_LENGTH.size :])

    def _fill(self, size: int) -> None:
        while len(self._unread) < size:
            if not (piece := self.socket.recv(min(size - len(self._unread), 1 << 20))):
                raise ConnectionResetError
            self._unread += piece


def is_own(connection: socket.socket) -> bool:
    """An address has no file, and so no permissions. Each end checks the other's user instead."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
