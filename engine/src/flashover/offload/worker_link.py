"""A rank's link to its node's PLE worker. Only a plan with file rows imports this."""

import os
import shutil
import socket
import tempfile
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
import torch
import zmq

from flashover.checkpoint.opening import Checkpoint
from flashover.checkpoint.safetensors import Stored
from flashover.offload.mailbox import Mailbox
from flashover.offload.table import HostTable, staged
from flashover.plan.types import Place, Plan
from flashover.spec.errors import EngineError, FlashoverError, SettingsError
from flashover.spec.shapes import HASH_CONSTANTS, ple_embedding, ple_table
from flashover.spec.units import gib
from flashover.weights.source import WeightSource
from flashover.wire import descriptors
from flashover.wire.ple import Endpoint, Extent, FileTable, Hashing, Prefetch, Register, Registered
from flashover.wire.startup import Failure

_ARRIVAL = 60.0  # seconds for the worker to start


class WorkerLink:
    """It lasts as long as the rank, so it keeps no weight source, which would keep the loader's buffers."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, place: Place) -> None:
        self._checkpoint, self._ranks = checkpoint, plan.stage_of(place.rank).ranks
        self._leads, self._endpoint = place.rank == self._ranks[0], Endpoint.within(Path(place.folder))
        self._tokens = max(plan.capacity.step_tokens, plan.capacity.slots)
        self._ending: Future[FlashoverError] = Future()
        self._mailboxes: list[Mailbox] = []
        self._descriptors: list[int] = []
        self.scratch_files: list[IO[bytes]] = []  # a synthetic model's, in place of shards
        self._name = os.urandom(8).hex().encode()
        self._control: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._control.setsockopt(zmq.ROUTING_ID, self._name)
        self._control.setsockopt(zmq.SNDHWM, 0)
        self._control.setsockopt(zmq.LINGER, 0)
        weakref.finalize(self, self._control.close)

    def add(self, layer: int, table: HostTable, source: WeightSource) -> None:
        multipliers, sizes, offsets = (
            source.tensor(f"{ple_embedding(layer)}.{name}", torch.int64).tolist() for name in HASH_CONSTANTS
        )
        hashing = Hashing(multipliers, sizes, offsets, self._checkpoint.config.ple.boundary_token)
        rows, row_bytes = range(table.shape.rows - table.split.file, table.shape.rows), table.shape.row_bytes
        described = FileTable(layer, row_bytes, rows.start, self._tokens, hashing, [])
        if self._leads:
            described = self._located(described, source, rows)
        table.attach(mailbox := Mailbox(described, source.device, self._ending))
        self._mailboxes.append(mailbox)
        self._descriptors += [
            mailbox.descriptor,
            *(self.scratch_files[-1].fileno() for e in described.extents if not e.path),
        ]

    def register(self) -> int:
        """Wait until every rank of the stage has registered, and return the worker's count of them."""
        connection = descriptors.connect(self._endpoint.files, "The PLE worker", _ARRIVAL)
        with suppress(ConnectionError):  # the watcher reports it
            socket.send_fds(connection, [self._name], self._descriptors)
        threading.Thread(target=_watch, args=(connection, self._ending), name="ple-watcher", daemon=True).start()
        weakref.finalize(self, _hang_up, connection)
        self._control.connect(self._endpoint.control)
        self._control.send(msgspec.msgpack.encode(Register(self._ranks, [each.table for each in self._mailboxes])))
        while not self._control.poll(50):
            self.check()
        return msgspec.msgpack.decode(self._control.recv(), type=Registered).count

    def prefetch(self, tokens: list[int]) -> None:
        self.check()
        if self._leads:
            self._control.send(msgspec.msgpack.encode(Prefetch(tokens)))

    def check(self) -> None:
        for mailbox in self._mailboxes:
            mailbox.check()

    def _located(self, table: FileTable, source: WeightSource, rows: range) -> FileTable:
        folder, inventory, name = self._checkpoint.folder, self._checkpoint.inventory, ple_table(table.layer)
        if folder is None or inventory is None:
            self.scratch_files.append(self._write_out(source, name, rows, table.row_bytes))
            return msgspec.structs.replace(table, extents=[Extent("", 0, len(rows))])
        stored = inventory.tables[name]
        extents, tails = (_extents(folder, each, rows.start) for each in (stored.shards, stored.tails))
        tail_bytes = stored.tails[0].shape[1] if stored.tails else 0
        return msgspec.structs.replace(table, extents=extents, tails=tuple(tails), tail_bytes=tail_bytes)

    def _write_out(self, source: WeightSource, name: str, rows: range, row_bytes: int) -> IO[bytes]:
        size, free = len(rows) * row_bytes, shutil.disk_usage(tempfile.gettempdir()).free
        if size > free:
            raise SettingsError(
                f"The synthetic PLE table's file rows need {gib(size)} in {tempfile.gettempdir()}, which "
                f"has {gib(free)} free. Point TMPDIR at a larger disk, or raise --ple-host-memory."
            )
        file = tempfile.TemporaryFile(prefix="flashover-ple-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        for _, run in staged(partial(source.fill_table, name), rows, row_bytes):
            file.write(run.numpy().data)
        file.flush()
        return file


def _extents(folder: Path, shards: list[Stored], skip: int) -> list[Extent]:
    extents = []
    for shard in shards:
        if skip < (rows := shard.shape[0]):
            extents.append(Extent(str(folder / shard.file), shard.start + skip * (shard.bytes // rows), rows - skip))
        skip = max(0, skip - rows)
    return extents


def _watch(connection: socket.socket, ending: Future[FlashoverError]) -> None:
    with connection:
        last_words, _ = descriptors.receive(connection)
    if last_words:
        ending.set_result(msgspec.msgpack.decode(last_words, type=Failure).error())
    else:
        ending.set_result(
            EngineError("The PLE worker ended. Unless it was killed, the host ran out of memory or a shard is damaged.")
        )


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # the watcher has closed it, if the worker went first
        connection.shutdown(socket.SHUT_RDWR)
