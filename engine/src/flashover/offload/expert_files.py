"""A rank's end of the process that reads experts from the checkpoint's files."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import IO, NoReturn

import msgspec
import torch
from torch import Tensor

from flashover.checkpoint.opening import Checkpoint
from flashover.offload.pinned import HostMemory, new_memfd
from flashover.offload.records import place_of
from flashover.spec.errors import EngineError, FlashoverError, SettingsError
from flashover.spec.formats import RECORD_UNIT
from flashover.spec.units import gib
from flashover.wire.experts import ANSWERED, ASKED, LAYER, PULSE, STOPPED, Landing, ReaderOrder
from flashover.wire.startup import Failure

_ARRIVAL = 300.0  # seconds for the reader to start, which on a cold network disk is mostly importing torch


class ExpertFiles:
    """The home of such an expert is its record in the landing, which holds it only once it has been asked for."""

    patience = 10.0  # seconds without a sign of the reader, after which a wait gives up

    def __init__(self, layers: range, held: range, pinned: int, origin: Tensor) -> None:
        self.layers, self.held, self._origin = layers, len(held), origin
        self.experts = experts = held[pinned:]  # those of each layer whose home is in the files
        self._shared = new_memfd("flashover-expert-landing")
        weakref.finalize(self, os.close, self._shared)
        self.landing = Landing(self._shared, len(experts), len(origin))
        self._memory = HostMemory(torch.from_numpy(self.landing.memory).zero_(), origin.device)
        address, self._units = self._memory.pin(), len(origin) // RECORD_UNIT
        self._first = place_of(address + self.landing.start, origin)
        # The header's address, the landing's first place, and the place after its last.
        self.bounds = torch.tensor([address, self._first, self._home(2)], device=origin.device)
        self.ticket = self.bounds.new_zeros(1)  # of the latest request
        self.health = torch.ones(1, device=origin.device)  # NaN once a wait has given up
        self._reader: subprocess.Popen[bytes] | None = None
        self._scratch: int | None = None
        self._ending, header = Future[FlashoverError](), self.landing.header
        self._ending.add_done_callback(lambda _: header.put(STOPPED, 1))

    @property
    def pulse(self) -> int:
        return int(self.landing.header[PULSE])

    @property
    def synthetic(self) -> bool:
        return self._scratch is not None

    def homes(self, layer: int) -> Tensor:
        return self._home(layer % 2) + self._units * torch.arange(len(self.experts), device=self.bounds.device)

    def at_home(self, place: int, size: int) -> Tensor:
        start = self.landing.start + (place - self._first) * RECORD_UNIT
        return self._memory.data[start : start + size]

    def start(self, checkpoint: Checkpoint, dtype: str) -> None:
        """The reader gets ready while the rank loads its layers."""
        if checkpoint.inventory is None:
            self._scratch = self._new_scratch()
        order = ReaderOrder(
            checkpoint.location, checkpoint.raw_config, dtype, self._origin.is_cuda, list(self.layers),
            self.experts.start, len(self.experts), len(self._origin), self._shared, self._scratch,
        )  # fmt: skip
        self._reader = reader = subprocess.Popen(
            [sys.executable, "-P", "-m", "flashover.runner.expert_reader"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._shared, *filter(None, [self._scratch])],
        )
        weakref.finalize(self, _end, reader)
        Thread(target=_hear_last_words, args=(reader.stdout, self._ending), name="reader", daemon=True).start()
        assert reader.stdin is not None
        reader.stdin.write(msgspec.json.encode(order) + b"\n")
        reader.stdin.flush()

    def write(self, layer: int, first: int, records: Tensor) -> None:
        """Keep a synthetic model's records. `first` counts among `experts`."""
        assert self._scratch is not None
        with open(self._scratch, "r+b", closefd=False) as file:
            file.seek((layer * len(self.experts) + first) * records.shape[1])
            file.write(records.cpu().numpy().data)

    def await_reader(self) -> None:
        deadline = time.monotonic() + _ARRIVAL
        while self._reader and not self.pulse:
            self.landing.header[STOPPED] |= time.monotonic() > deadline
            self.check()
            time.sleep(0.01)

    def check(self) -> None:
        """Raise what stopped the reader, if anything has. A device cannot raise, and computes NaN from then on."""
        stopped = self.landing.header[STOPPED]  # read first, since an ending sets it too
        if self._ending.done():
            raise self._ending.result()
        if stopped:
            raise EngineError(
                f"No expert came from the files for about {self.patience:g} seconds. Check the storage that holds the "
                "checkpoint, or raise --expert-host-memory."
            )

    def watch(self) -> NoReturn:
        """Raise as soon as the reader ends, so that an idle server does not go on passing for healthy."""
        raise self._ending.result()

    def fetch(self, layer: int, wanted: Tensor) -> None:
        """Do on the host what `await_records` does on the device."""
        header, ticket = self.landing.header, int(self.ticket.add_(1))
        self.landing.wanted[:], header[LAYER] = wanted.cpu().numpy(), layer
        header[ASKED] = ticket
        pulse, since = self.pulse, time.monotonic()
        while header[ANSWERED] != ticket:
            if self.pulse != pulse:
                pulse, since = self.pulse, time.monotonic()
            header[STOPPED] |= time.monotonic() - since > self.patience
            self.check()
            time.sleep(5e-5)

    def _home(self, half: int) -> int:
        return self._first + half * len(self.experts) * self._units

    def _new_scratch(self) -> int:
        folder, size = tempfile.gettempdir(), len(self.layers) * len(self.experts) * len(self._origin)
        if size > (free := shutil.disk_usage(folder).free):
            raise SettingsError(
                f"The synthetic experts that stay in files need {gib(size)} in {folder}, which has {gib(free)} free. "
                "Point TMPDIR at a larger disk, or raise --expert-host-memory."
            )
        file = tempfile.TemporaryFile(prefix="flashover-experts-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file.fileno()


def _hear_last_words(output: IO[bytes], ending: Future[FlashoverError]) -> None:
    error: FlashoverError = EngineError("The expert reader ended. Unless it was killed, the host ran out of memory.")
    with suppress(ValueError, msgspec.DecodeError):  # the rank has closed the pipe, or the reader said nothing
        error = msgspec.json.decode(output.read(), type=Failure).error()
    ending.set_result(error)


def _end(reader: subprocess.Popen[bytes]) -> None:
    reader.kill()
    with suppress(OSError), reader:
        pass
