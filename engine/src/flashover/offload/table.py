"""Tables that the device reads a row at a time: from its own memory, from the host's, or through the PLE worker."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from flashover.offload.pinned import HostMemory, finish_work, map_bytes
from flashover.plan.types import TableSplit
from flashover.spec.errors import EngineError
from flashover.spec.formats import TableShape

if TYPE_CHECKING:
    from flashover.offload.mailbox import Mailbox

Fill = Callable[[Tensor, int], float]  # writes the table's rows from a given one on, and returns their scale

_STAGING = 64 << 20  # bytes


class HostTable:
    """Kernels find the rows through `address`, `tiers` and `scale`, so a captured graph outlives a reload or a move."""

    def __init__(
        self, shape: TableShape, device: torch.device, split: TableSplit | None = None, shared: int | None = None
    ) -> None:
        """All rows are pinned, unless `split` says otherwise. `shared` is a memfd of the pinned rows' size."""
        self.shape, self.split = shape, (split := split or TableSplit(0, shape.rows, 0))
        if min(split.device, split.pinned, split.file) < 0 or split.device + split.pinned + split.file != shape.rows:
            raise EngineError(f"{split} does not divide a table of {shape.rows:,} rows. Plan for this checkpoint.")
        self.address = torch.zeros(1, dtype=torch.int64, device=device)  # of the pinned rows
        self.scale = torch.ones(1, dtype=torch.float32, device=device)
        self.device_rows = torch.empty(split.device, shape.row_bytes, dtype=torch.uint8, device=device)
        # The first pinned row, the first file row, and the addresses of the device's rows and of the worker's answers.
        self.tiers = torch.tensor(
            [split.device, split.device + split.pinned, self.device_rows.data_ptr(), 0], device=device
        )
        self.mailbox: Mailbox | None = None
        self._memory = HostMemory(map_bytes(split.pinned * shape.row_bytes, shared), device)

    @property
    def rows(self) -> Tensor:
        """The pinned rows as stored: uint8 [rows, row bytes], on the host."""
        return self._memory.data.view(self.split.pinned, self.shape.row_bytes)

    def load(self, fill: Callable[[Tensor], float]) -> None:
        """Fill the pinned rows where they are. `fill` writes them and returns the table's scale."""
        finish_work(self.address.device)
        self.scale.fill_(fill(self.rows))
        self.address.fill_(self._memory.pin())

    def load_device_rows(self, fill: Fill) -> None:
        for first, rows in staged(fill, range(self.split.device), self.shape.row_bytes):
            self.device_rows[first : first + len(rows)].copy_(rows)

    def attach(self, mailbox: "Mailbox") -> None:
        """Get the file rows through `mailbox`."""
        self.mailbox = mailbox
        self.tiers[3] = mailbox.rows_address


class Worker(Protocol):
    def prefetch(self, tokens: list[int]) -> None: ...

    def check(self) -> None: ...


class HostTables:
    """A process's tables. A name stands for one table, so no layer can read another's rows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[str, HostTable] = {}
        self.worker: Worker | None = None
        self.summary = ""  # empty without a PLE table

    def create(
        self, name: str, shape: TableShape, split: TableSplit | None = None, shared: int | None = None
    ) -> HostTable:
        if name in self._tables:
            raise EngineError(f"A table named {name} exists already. Load that one again, or choose another name.")
        self._tables[name] = HostTable(shape, self._device, split, shared)
        return self._tables[name]

    def __getitem__(self, name: str) -> HostTable:
        return self._tables[name]

    def prefetch(self, tokens: list[int]) -> None:
        """Have the worker bring a prompt's rows into memory. This does not wait for it."""
        if self.worker is not None:
            self.worker.prefetch(tokens)

    def check(self) -> None:
        """Raise what stopped the worker, if anything has. A device cannot raise, and computes NaN from then on."""
        if self.worker is not None:
            self.worker.check()


def staged(fill: Fill, which: range, row_bytes: int) -> Iterator[tuple[int, Tensor]]:
    """Yield runs of rows, each with the number of its first, through one small buffer."""
    step = _STAGING // row_bytes
    buffer = torch.empty(min(step, len(which)), row_bytes, dtype=torch.uint8)
    for first in which[::step]:
        rows = buffer[: which.stop - first]
        fill(rows, first)
        yield first, rows
