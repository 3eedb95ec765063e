"""The process that reads a rank's missing experts from the checkpoint's files, and turns them into records.

It never touches the card, and shares no lock with the rank. It can therefore answer while the card waits for it.
"""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product
from typing import NoReturn

import msgspec
import torch

from flashover.checkpoint.held import HeldFile
from flashover.checkpoint.opening import reopen_checkpoint
from flashover.kernels.twins import experts as twin
from flashover.offload.records import PROJECTIONS, Arrange, RecordLayout
from flashover.spec.errors import FlashoverError
from flashover.spec.formats import Format
from flashover.spec.shapes import expert_shapes
from flashover.weights import open_weights
from flashover.weights.shuffle import Shuffle
from flashover.weights.source import Projection, WeightSource
from flashover.wire.experts import ANSWERED, ASKED, LAYER, PULSE, Landing, ReaderOrder
from flashover.wire.fence import fence
from flashover.wire.startup import Failure

_THREADS = min(8, os.cpu_count() or 1)
_BUSY = 0.5  # seconds after a request in which the next is looked for often
_SHORT_SLEEP, _LONG_SLEEP = 2e-5, 5e-3  # seconds


class ExpertReader:
    def __init__(self, order: ReaderOrder) -> None:
        self._order, self._dtype = order, getattr(torch, order.dtype)
        self._checkpoint = reopen_checkpoint(order.location, order.raw_config)
        folder, inventory = self._checkpoint.folder, self._checkpoint.inventory
        self._held = {name: HeldFile(folder / name) for name in inventory.files} if folder and inventory else None
        self._landing = Landing(order.shared, order.experts, order.record)
        self._records = torch.from_numpy(self._landing.records)
        self._arrange: Arrange = twin.arrange_experts
        self._shuffles: dict[tuple[Format, Projection], Shuffle] = {}
        config, kinds = self._checkpoint.config, set(map(self._checkpoint.census.formats_of, order.layers))
        if order.gpu and order.scratch is None:
            from flashover.kernels.gpu import planes, unpack  # Triton is not installed beside a CPU build of torch

            self._arrange = unpack.arrange_experts
            for formats, name in product(kinds, PROJECTIONS):
                if (format := formats.of(name)).kind == "blocks":
                    self._shuffles[format, name] = planes.shuffle_of(format, expert_shapes(config)[name][1])
        self._layouts = {formats: RecordLayout.of(config, formats, self._arrange, self._dtype) for formats in kinds}
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(_THREADS)

    def serve(self) -> NoReturn:
        header, busy = self._landing.header, 0.0
        header[PULSE] += 1
        while True:
            if (ticket := header.item(ASKED)) == header.item(ANSWERED):
                time.sleep(_SHORT_SLEEP if time.monotonic() - busy < _BUSY else _LONG_SLEEP)
                continue
            fence()
            layer, wanted = header.item(LAYER), self._landing.wanted.nonzero()[0].tolist()
            if self._order.scratch is None:
                reads = [self._pool.submit(self._convert, layer, at, name) for at in wanted for name in PROJECTIONS]
            else:
                reads = [self._pool.submit(self._copy, self._order.scratch, layer, at) for at in wanted]
            for read in as_completed(reads):
                read.result()
                header[PULSE] += 1
            fence()
            header[ANSWERED], busy = ticket, time.monotonic()

    def _source(self) -> WeightSource:
        """A source serves one thread."""
        if not hasattr(self._own, "source"):
            self._own.source = open_weights(self._checkpoint, torch.device("cpu"), self._held)
        return self._own.source

    def _convert(self, layer: int, at: int, projection: Projection) -> None:
        index, expert = self._order.layers[layer], self._order.first_expert + at
        piece = self._source().experts(index, projection, range(expert, expert + 1))
        layout = self._layouts[self._checkpoint.census.formats_of(index)]
        if shuffle := self._shuffles.get((piece.format, projection)):
            shuffle(piece.codes, self._landing.records[layer % 2, at, layout.bytes_of(projection, "codes")])
        else:
            layout.write(self._records[layer % 2, at : at + 1], projection, self._arrange(piece, self._dtype))

    def _copy(self, file: int, layer: int, at: int) -> None:
        order = self._order
        os.preadv(file, [self._landing.records[layer % 2, at].data], (layer * order.experts + at) * order.record)


def _follow_rank() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=ReaderOrder)
    threading.Thread(target=_follow_rank, name="lifeline", daemon=True).start()
    torch.set_num_threads(1)
    try:
        ExpertReader(order).serve()
    except FlashoverError as error:
        os.write(sys.stdout.fileno(), msgspec.json.encode(Failure.of(error)))
        os._exit(1)


if __name__ == "__main__":
    main()
