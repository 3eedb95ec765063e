"""Unix sockets that carry open files between the processes of one node, which ZeroMQ cannot do."""

import socket
import time
from pathlib import Path

from flashover.spec.errors import EngineError


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    path.unlink(missing_ok=True)
    listener.bind(str(path))
    listener.listen()
    return listener


def connect(path: Path, whom: str, seconds: float) -> socket.socket:
    """Wait for the listener, since processes start in any order."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            time.sleep(0.02)
        else:
            return connection
    raise EngineError(f"{whom} did not open {path} within {seconds:g} seconds. Look for its error in this node's log.")


def receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """Return one message and its descriptors. The message is empty once the other end has gone."""
    try:
        return socket.recv_fds(connection, 1 << 16, 253)[:2]
    except ConnectionError:
        return b"", []
