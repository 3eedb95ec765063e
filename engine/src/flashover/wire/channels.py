"""One-way channels between the processes of one host: msgpack over ZeroMQ.

Every process has an inbox, a socket file in a folder that only its user can enter. Queues are unbounded, so a send
never blocks or drops, and two processes that send to each other cannot deadlock.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec
import zmq

from flashover.wire.copies import Filed
from flashover.wire.health import Effort, Fetches, Pulse
from flashover.wire.pictures import Pixels
from flashover.wire.reports import Report, ReportRequest
from flashover.wire.requests import Abort, Submit, Updates
from flashover.wire.startup import Assign, Failure, Progress, Ready, Start, Survey, Write, Written
from flashover.wire.steps import Masks, StepPlan, StepResult

Role = Literal["launcher", "client", "scheduler", "runner", "rendezvous"]

_ORDERS = Assign | StepPlan | Masks | ReportRequest  # these and the answers pass through launchers, between nodes
_ANSWERS = Ready | StepResult | Report | Filed

MESSAGES: dict[Role, Any] = {
    "launcher": Survey | Write | Progress | Pulse | Effort | Fetches | Failure | _ORDERS | _ANSWERS,
    "client": Updates | Report,  # a second inbox of node 0's launcher, so that tokens never wait for its loop
    "scheduler": Assign | Submit | Abort | Pixels | ReportRequest | _ANSWERS,
    "rendezvous": Written,  # a second inbox of each runner, where there are several hosts
    "runner": Start | _ORDERS,
}


class Inbox:
    """For one thread at a time."""

    def __init__(self, folder: Path, role: Role, card: int = 0) -> None:
        self._decoder = msgspec.msgpack.Decoder(MESSAGES[role])
        self.socket = _open(zmq.PULL)
        self.socket.bind(f"ipc://{folder / role}{card or ''}")

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or None after `timeout` seconds without one."""
        if timeout is not None and not self.socket.poll(round(timeout * 1000)):
            return None
        # Pixels stay where they arrived. Copies of their size are given new pages, which cost more than the copying.
        return self._decoder.decode(self.socket.recv(copy=False).buffer)

    def close(self) -> None:
        self.socket.close()


class Outbox:
    """For one thread at a time. What is sent before the role's inbox exists is delivered once it does."""

    def __init__(self, folder: Path, role: Role, card: int = 0) -> None:
        self._socket = _open(zmq.PUSH)
        self._socket.connect(f"ipc://{folder / role}{card or ''}")

    def send(self, message: msgspec.Struct) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def close(self) -> None:
        self._socket.close()


def _open(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    socket.reconnect_ivl = 20  # milliseconds
    return socket
