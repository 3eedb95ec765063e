"""The control links between node 0 and the other nodes: msgpack over ZeroMQ, with CURVE.

CURVE encrypts a link and stops replays, and node 0's key comes from the shared secret. CURVE admits any client that
knows that key's public half, so each message to node 0 also carries a token that only the secret gives. Nothing is
decoded before both checks.
"""

import hashlib
import hmac
import logging
import re
import socket
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zmq
from msgspec import Struct
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from flashover.plan.types import RankDevice
from flashover.spec.errors import EngineError, FlashoverError, SettingsError, blame
from flashover.spec.settings import NodeSettings
from flashover.spec.sockets import in_url
from flashover.wire.copies import Filed
from flashover.wire.health import INTERVAL, SILENCE, Advance, Effort, Fetches
from flashover.wire.reports import Report, ReportRequest
from flashover.wire.startup import Assign, Failure, Progress, Ready, Write, Written
from flashover.wire.steps import Masks, StepPlan, StepResult

log = logging.getLogger("flashover")

_SHORTEST_SECRET = 16  # bytes
_LARGEST_MESSAGE = 1 << 27  # bytes; also the most that a stranger can have allocated for one connection
_FLUSH = 1000  # milliseconds for last words to leave
_WARNING_INTERVAL = 60.0  # seconds
_ACCEPTED = zmq.EVENT_HANDSHAKE_SUCCEEDED
_DROPPED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL

Terms = dict[str, str]  # what all nodes must agree on, by name


class Join(Struct, frozen=True, tag=True):
    """Repeated for as long as the node lives, as its heartbeat. Every version must be able to read it."""

    node: int
    terms: Terms
    card_sizes: list[int]


class Beat(Struct, frozen=True, tag=True):
    """Node 0's heartbeat."""


class Welcome(Struct, frozen=True, tag=True):
    """All nodes have joined."""

    ranks: list[int]  # how many each node runs


class RankDevices(Struct, frozen=True, tag=True):
    node: int
    rank_devices: list[RankDevice]


class FromRunner(Struct, frozen=True, tag=True):
    """From a runner, for the scheduler."""

    message: Ready | StepResult | Report | Filed


class Serving(Struct, frozen=True, tag=True):
    """The whole engine can generate."""

    warm: bool


class Drain(Struct, frozen=True, tag=True):
    """A node got SIGTERM. It tells node 0, which tells all the others, and sends `Stop` once its requests end."""


class Stop(Struct, frozen=True, tag=True):
    """Node 0 was shut down on purpose."""


class Secret:
    def __init__(self, path: str) -> None:
        remedy = "Make one with `openssl rand -hex 32`, and give every node the same file."
        try:
            with Path(path).expanduser().open("rb") as file:
                secret = file.read(1 << 16).removeprefix(BOM_UTF8).strip()
        except OSError as error:
            raise SettingsError(f"The link secret {path} cannot be read: {error.strerror}. {remedy}") from None
        if len(secret) < _SHORTEST_SECRET:
            raise SettingsError(f"The link secret in {path} is shorter than {_SHORTEST_SECRET} characters. {remedy}")
        derived = hashlib.pbkdf2_hmac("sha512", secret, b"flashover link", 100_000)
        self.key, self.token = z85.encode(derived[:32]), derived[32:]


class _End(ABC):
    """For one thread at a time. Its owner calls `tend` several times a second."""

    def __init__(self, kind: int, nodes: NodeSettings, messages: Any) -> None:
        self._address = f"{in_url(nodes.master_addr)}:{nodes.master_port}"
        self._decoder = msgspec.msgpack.Decoder(messages)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()  # its own, because only ending one flushes it
        self.socket = self._context.socket(kind)
        self.socket.sndhwm = self.socket.rcvhwm = 0
        # Set before `bind`, whose listener keeps a copy. With the default, a connection that breaks just as the socket
        # closes would wait for ever to deliver its last message, and so would `term`.
        self.socket.linger = _FLUSH
        self.socket.maxmsgsize = _LARGEST_MESSAGE
        self._monitor = self.socket.get_monitor_socket(_ACCEPTED | _DROPPED | _REJECTED)
        self._now, self._beaten = 0.0, -INTERVAL

    def close(self, last_words: Failure | Stop) -> None:
        if not self.socket.closed:
            self.send(last_words)
            self.socket.disable_monitor()
            self._monitor.close(0)
            self.socket.close()
            self._context.term()

    @abstractmethod
    def send(self, message: Struct) -> None: ...

    def _beat(self, now: float, message: Struct) -> None:
        self._now = now
        if now - self._beaten >= INTERVAL:
            self._beaten = now
            self.send(message)

    def _handshakes(self) -> list[int]:
        events = []
        while self._monitor.poll(0):
            events.append(int(recv_monitor_message(self._monitor)["event"]))
        return events


class LeaderLink(_End):
    """Node 0's end. What it sends goes to every node that has joined."""

    def __init__(self, nodes: NodeSettings, secret: Secret, terms: Terms) -> None:
        news = Progress | Effort | Advance | Fetches
        super().__init__(zmq.ROUTER, nodes, Join | RankDevices | Write | FromRunner | Drain | Failure | news)
        self._count, self._token, self._terms = nodes.nnodes, secret.token, terms
        self._joined: dict[bytes, int] = {}  # by connection. A new connection is a stranger, as messages were lost
        self._heard: dict[int, float] = {}
        self.addresses: dict[int, str] = {}  # from which each node joined
        self._warned = -_WARNING_INTERVAL
        self.socket.curve_server, self.socket.curve_secretkey = True, secret.key
        # A name may stand for another address here than on the other nodes.
        host = "127.0.0.1" if nodes.master_addr == "localhost" else nodes.master_addr
        ipv4 = re.fullmatch(r"[0-9.]+", host)
        self.socket.ipv6 = not ipv4  # which takes both families, and does without IPv6 where there is none
        try:
            self.socket.bind(f"tcp://{in_url(host) if ipv4 or ':' in host else '*'}:{nodes.master_port}")
        except zmq.ZMQError as error:
            self.close(Stop())
            raise SettingsError(
                f"Cannot listen on {self._address}: {zmq.strerror(error.errno or 0)}. "
                "--master-addr must be an address of node 0, and --master-port a free port there."
            ) from None

    def send(self, message: Struct) -> None:
        data = msgspec.msgpack.encode(message)
        for connection in self._joined:
            self.socket.send_multipart([connection, data])

    def receive(self) -> Any:
        """Return a message of a node that has joined, if one is here. Of each node's `Join`s, return the first."""
        if not self.socket.poll(0):
            return None
        parts = self.socket.recv_multipart(copy=False)
        connection, *frames = (part.bytes for part in parts)
        if len(frames) != 2 or not hmac.compare_digest(frames[0], self._token):
            return None
        if (node := self._joined.get(connection)) is not None:
            self._heard[node] = self._now
            message = self._decoder.decode(frames[1])
            return None if isinstance(message, Join) else message
        try:
            join = msgspec.msgpack.decode(frames[1], type=Join)
        except msgspec.DecodeError:
            return None
        return self._admit(connection, join, str(parts[-1].get("Peer-Address")).removeprefix("::ffff:"))

    def tend(self, now: float) -> None:
        self._beat(now, Beat())
        if set(self._handshakes()) - {_ACCEPTED} and now - self._warned >= _WARNING_INTERVAL:
            self._warned = now
            log.warning("Refused a connection to %s that lacks this node's link secret.", self._address)
        for node, heard in self._heard.items():
            if now - heard > SILENCE:
                raise _lost(node)

    def _admit(self, connection: bytes, join: Join, address: str) -> Join | None:
        """A node too many is turned away. One that disagrees stops the start, since either side may be wrong."""
        differences = [
            f"its {name} is {join.terms.get(name)}, and node 0's is {own}"
            for name, own in self._terms.items()
            if join.terms.get(name) != own
        ]
        if join.node in self._heard or len(self._heard) == self._count - 1:
            reason = f"Node {join.node} was refused: its place is taken. Give each node its own --node-rank."
            log.warning("%s", reason)
            self.socket.send_multipart([connection, msgspec.msgpack.encode(Failure.of(SettingsError(reason)))])
            return None
        self._joined[connection], self._heard[join.node] = join.node, self._now
        self.addresses[join.node] = address
        if differences:
            reason = f"Node {join.node} was refused: {'; '.join(differences)}."
            remedy = "Start every node with the same version, checkpoint and engine flags."
            raise blame(join.node, SettingsError(f"{reason} {remedy}"))
        return join


class MemberLink(_End):
    """Another node's end. It waits for node 0 to appear for as long as it takes."""

    def __init__(self, nodes: NodeSettings, secret: Secret, join: Join) -> None:
        orders = Welcome | Assign | Written | Serving | StepPlan | Masks | ReportRequest | Drain | Stop
        super().__init__(zmq.DEALER, nodes, Beat | Failure | orders)
        self._token, self._join = secret.token, join
        self._heard: float | None = None
        self._reached, self._drops = False, 0
        self.socket.curve_serverkey = zmq.curve_public(secret.key)
        self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.reconnect_ivl = 500  # milliseconds
        self.socket.ipv6 = not _has_ipv4(nodes.master_addr)
        self.socket.connect(f"tcp://{self._address}")

    @property
    def joined(self) -> bool:
        return self._heard is not None

    def send(self, message: Struct) -> None:
        with suppress(zmq.Again):  # ZeroMQ gives up a connection whose handshake broke the protocol
            self.socket.send_multipart([self._token, msgspec.msgpack.encode(message)], zmq.NOBLOCK)

    def receive(self) -> Any:
        if not self.socket.poll(0):
            return None
        self._heard = self._now
        message = self._decoder.decode(self.socket.recv())
        return None if isinstance(message, Beat) else message

    def tend(self, now: float) -> None:
        handshakes = self._handshakes()
        self._reached |= _ACCEPTED in handshakes
        if self._reached:  # any sooner, heartbeats would pile up for as long as node 0 stays away
            self._beat(now, self._join)
        if self._heard is not None:
            if now - self._heard > SILENCE:
                raise _lost(0)
            return
        self._drops += handshakes.count(_DROPPED)  # one may be a node 0 that was just ending
        if self._drops >= 3 or _REJECTED in handshakes:
            raise SettingsError(
                f"{self._address} refused this node's link secret. Give every node the same --link-secret-file, "
                "and check that --master-addr and --master-port are node 0's."
            )


def _has_ipv4(host: str) -> bool:
    """Given both families, ZeroMQ would try only IPv6. A name that is not known yet may get either."""
    try:
        return bool(socket.getaddrinfo(host, None, socket.AF_INET))
    except (OSError, UnicodeError):
        return False


def _lost(node: int) -> FlashoverError:
    silence = f"Nothing has come from node {node} for {SILENCE:.0f} seconds."
    return blame(node, EngineError(f"{silence} It was killed or stopped, or the network to it is down."))
