"""What a rank and its expert reader say to each other, and the memory that they share."""

import mmap
import os
from typing import Any

import numpy as np
from msgspec import Struct

ASKED, LAYER, ANSWERED, PULSE, STOPPED = 0, 1, 16, 17, 32  # words of the header; each writer has its own cache line
WANTED = 64  # the word from which there is one for each expert of a layer that has its home in the files
_PAGE = 4096  # bytes


class ReaderOrder(Struct, frozen=True):
    """The one message to the reader, on its standard input. The reader ends when that pipe closes."""

    location: str
    raw_config: dict[str, Any]
    dtype: str
    gpu: bool  # which decides how weights are arranged
    layers: list[int]
    first_expert: int
    experts: int  # of each layer
    record: int  # bytes
    shared: int  # the descriptor of the `Landing`
    scratch: int | None  # that of a file of finished records, which stands in for a synthetic model's files


class Landing:
    """The rank writes LAYER and the WANTED words, and then a new ticket at ASKED.

    The reader writes the wanted records, and then the same ticket at ANSWERED. Even and odd layers have their own
    records, so that one layer's can arrive while the card still reads the other's. PULSE changes while the reader makes
    progress, and STOPPED ends every wait for good.
    """

    def __init__(self, descriptor: int, experts: int, record: int) -> None:
        self.start = -(-8 * (WANTED + experts) // _PAGE) * _PAGE  # of the records, in bytes
        size = self.start + 2 * experts * record
        if os.fstat(descriptor).st_size == 0:
            os.ftruncate(descriptor, size)
        self.memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self.header = self.memory[: self.start].view(np.int64)
        self.wanted = self.header[WANTED : WANTED + experts]
        self.records = self.memory[self.start :].reshape(2, experts, record)
