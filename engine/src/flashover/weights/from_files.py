"""Weights from a checkpoint's safetensors files."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from flashover.checkpoint.inventory import Inventory
from flashover.spec.config import ModelConfig
from flashover.spec.dense import Form
from flashover.spec.errors import CheckpointError
from flashover.spec.shapes import EMBEDDING, HASH_CONSTANTS, HEAD, ple_embedding, ple_table
from flashover.weights.hash_bounds import check_hash_bounds
from flashover.weights.packed import Packed, table_values
from flashover.weights.reader import Bundle, Held, Reader
from flashover.weights.repack import repack
from flashover.weights.source import ExpertRun, Piece, Projection, check_table_memory, cut
from flashover.weights.stepped import Stepped
from flashover.weights.window import find_window

_SLAB = 1 << 24  # values unpacked at a time; the whole head would need several GB of float32


class FileWeights:
    def __init__(
        self, folder: Path, inventory: Inventory, config: ModelConfig, device: torch.device, held: Held = None
    ) -> None:
        self.device, self._inventory, self._reader = device, inventory, Reader(folder, device, held)
        self._expected: OrderedDict[Piece | ExpertRun, list[Bundle]] = OrderedDict()
        self._ahead: Iterator[Tensor] = iter(())  # a stack for each bundle of those
        self._early: dict[Piece | ExpertRun, list[Tensor]] = {}  # what was expected before what was asked for
        for layer in config.ple.layers:
            module = ple_embedding(layer)
            constants = [self._reader.on_host(inventory.plain[f"{module}.{name}"]).tolist() for name in HASH_CONSTANTS]
            check_hash_bounds(module, config, inventory.tables[ple_table(layer)].shape.rows, *constants)

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        if name in self._inventory.linears:
            stack = self._inventory.linears[name]
            return _unpack(repack(stack.layout, self._read(Piece(name))), stack.shape, dtype)
        if name == HEAD:  # the files have no head, so it is tied to the embedding
            table = self._inventory.tables[EMBEDDING]
            rows = self._reader.stacks([table.shards])[0][0].view(torch.uint8)
            slabs = rows.split(_SLAB // table.shape.width)
            return torch.cat([(table_values(each, table.shape) * self._scale(EMBEDDING)).to(dtype) for each in slabs])
        return self._read(Piece(name))[0][0].to(dtype)

    def piece(self, name: str, dtype: torch.dtype, axis: int, which: range) -> Tensor:
        if name not in self._inventory.linears:
            return cut(self.tensor(name, dtype), axis, which)
        packed, shape, within = self._around(Piece(name, axis, which))
        return cut(_unpack(packed, shape, dtype), axis, within)

    def stepped(self, piece: Piece, form: Form, dtype: torch.dtype) -> Stepped:
        packed, shape, within = self._around(piece)
        return cut(Stepped.of(packed, form, shape, dtype), piece.axis, within)

    def experts(self, layer: int, projection: Projection, which: range) -> Packed:
        layout = self._inventory.experts[layer][projection].layout
        return repack(layout, self._read(ExpertRun(layer, projection, which)))

    def expect(self, order: list[Piece | ExpertRun]) -> None:
        asks = (self._widened(ask) if isinstance(ask, Piece) else ask for ask in order)
        self._expected = OrderedDict((ask, self._bundles(ask)) for ask in asks)
        self._ahead = self._reader.stream([bundle for bundles in self._expected.values() for bundle in bundles])

    def fill_table(self, name: str, rows: Tensor, first: int = 0) -> float:
        table = self._inventory.tables[name]
        check_table_memory(rows, table.shape, first)
        scale = self._scale(name)
        if not table.tails:
            self._reader.fill(table.shards, rows, first * table.shape.row_bytes)
            return scale
        tail, count = table.tails[0].shape[1], _SLAB // table.shape.row_bytes
        for done in range(0, len(rows), count):
            own = rows[done : done + count]
            for stored, columns in (table.shards, own[:, :-tail]), (table.tails, own[:, -tail:]):
                self._reader.fill(stored, read := columns.new_empty(columns.shape), (first + done) * columns.shape[1])
                columns.copy_(read)
        return scale

    def _around(self, piece: Piece) -> tuple[Packed, tuple[int, int], range | None]:
        """Read the window that holds a piece. Return it with its shape, and where in it the piece lies."""
        stack, window, which = self._inventory.linears[piece.name], self._widened(piece), piece.which
        packed = repack(stack.layout, self._read(window))
        if window.which is None or which is None:
            return packed, stack.shape, which
        size, skipped = len(window.which), window.which.start
        shape = (stack.shape[0], size) if piece.axis else (size, stack.shape[1])
        return packed, shape, range(which.start - skipped, which.stop - skipped)

    def _widened(self, piece: Piece) -> Piece:
        """Return what has to be read for a piece."""
        stack = self._inventory.linears.get(piece.name)
        if stack is None or piece.which is None or len(piece.which) == stack.shape[piece.axis]:
            return Piece(piece.name)
        return piece._replace(which=find_window(stack, piece.axis, piece.which).covers)

    def _bundles(self, ask: Piece | ExpertRun) -> list[Bundle]:
        if isinstance(ask, ExpertRun):
            parts = self._inventory.experts[ask.layer][ask.projection].parts
            return [part[ask.which.start : ask.which.stop] for part in parts]
        stack = self._inventory.linears.get(ask.name)
        if stack is None:
            return [[self._inventory.plain[ask.name]]]
        if ask.which is None:
            return list(stack.parts)
        return [[part] for part in find_window(stack, ask.axis, ask.which).parts]

    def _read(self, ask: Piece | ExpertRun) -> list[Tensor]:
        while ask in self._expected:
            first, bundles = self._expected.popitem(last=False)
            self._early[first] = [next(self._ahead) for _ in bundles]
        return self._early.pop(ask, None) or self._reader.stacks(self._bundles(ask))

    def _scale(self, name: str) -> float:
        table = self._inventory.tables[name]
        stored = torch.ones(1) if table.scale is None else self._reader.on_host(table.scale).float()
        scale = float(stored.reciprocal() if table.divides else stored)
        if not math.isfinite(scale):
            raise CheckpointError(f"{name}.weight_scale is {scale}. The checkpoint is damaged, so download it again.")
        return scale


def _unpack(packed: Packed, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Return the values of a stack of one weight, unpacked a few whole blocks of rows at a time."""
    if packed.format.kind == "dense":
        return packed.codes[0].to(dtype)
    weight, block = torch.empty(shape, dtype=dtype, device=packed.codes.device), packed.format.block[0]
    step = max(_SLAB // (block * shape[1]), 1) * block
    for first in range(0, shape[0], step):
        weight[first : first + step] = packed.rows(first, first + step).unpack()[0]
    return weight
