"""Weights from a checkpoint's safetensors files."""

import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from flashover.spec.config import ModelConfig
from flashover.spec.errors import CheckpointError
from flashover.spec.headers import Stored
from flashover.spec.inventory import Inventory
from flashover.spec.shapes import EMBEDDING, HASH_CONSTANTS, HEAD, ple_embedding, ple_table
from flashover.spec.stacks import Stack
from flashover.weights.hash_bounds import check_hash_bounds
from flashover.weights.packed import Packed, decode_e4m3
from flashover.weights.reader import Reader
from flashover.weights.repack import repack
from flashover.weights.source import Projection, check_table_memory, cut
from flashover.weights.window import find_window

_SLAB = 1 << 24  # values unpacked at a time; the whole head would need several GB of float32


class FileWeights:
    def __init__(self, folder: Path, inventory: Inventory, config: ModelConfig, device: torch.device) -> None:
        self.device, self._inventory, self._reader = device, inventory, Reader(folder, device)
        self._expected: deque[tuple[int, Projection, range]] = deque()
        self._ahead: Iterator[list[Tensor]] = iter(())
        for layer in config.ple.layers:
            module = ple_embedding(layer)
            constants = [self._reader.on_host(inventory.plain[f"{module}.{name}"]).tolist() for name in HASH_CONSTANTS]
            check_hash_bounds(module, config, inventory.tables[ple_table(layer)].shape.rows, *constants)

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        if name in self._inventory.linears:
            stack = self._inventory.linears[name]
            return _unpack(self._read(stack, range(1)), stack.shape, dtype)
        if name in (HEAD, f"{EMBEDDING}.weight"):
            table = self._inventory.tables[EMBEDDING]
            rows = self._reader.stacks([table.shards])[0][0]
            return (rows if table.scale is None else decode_e4m3(rows).mul_(self._scale(EMBEDDING))).to(dtype)
        return self._reader.stacks([[self._inventory.plain[name]]])[0][0].to(dtype)

    def piece(self, name: str, dtype: torch.dtype, axis: int, which: range) -> Tensor:
        stack = self._inventory.linears.get(name)
        if stack is None or len(which) == stack.shape[axis]:
            return cut(self.tensor(name, dtype), axis, which)
        window = find_window(stack, axis, which)
        parts = [
            part.view(1, *shape) for part, shape in zip(self._reader.stacks(window.runs), window.shapes, strict=True)
        ]
        size, skipped = len(window.covers), window.covers.start
        values = _unpack(repack(stack.layout, parts), (stack.shape[0], size) if axis else (size, stack.shape[1]), dtype)
        return cut(values, axis, range(which.start - skipped, which.stop - skipped))

    def experts(self, layer: int, projection: Projection, which: range) -> Packed:
        stack = self._inventory.experts[layer][projection]
        if not self._expected or self._expected[0] != (layer, projection, which):
            return self._read(stack, which)
        self._expected.popleft()
        return repack(stack.layout, next(self._ahead))

    def expect(self, layer: int, pieces: list[tuple[Projection, range]]) -> None:
        stacks = self._inventory.experts[layer]
        self._expected = deque((layer, *piece) for piece in pieces)
        self._ahead = self._reader.stream(_groups(stacks[projection], which) for projection, which in pieces)

    def fill_table(self, name: str, rows: Tensor, first: int = 0) -> float:
        table = self._inventory.tables[name]
        check_table_memory(rows, table.shape, first)
        scale = self._scale(name)
        self._reader.fill(table.shards, rows, first * table.shape.row_bytes)
        return scale

    def _read(self, stack: Stack, which: range) -> Packed:
        return repack(stack.layout, self._reader.stacks(_groups(stack, which)))

    def _scale(self, name: str) -> float:
        stored = self._inventory.tables[name].scale
        scale = 1.0 if stored is None else float(self._reader.on_host(stored))
        if not math.isfinite(scale):
            raise CheckpointError(f"{name}.weight_scale is {scale}. The checkpoint is damaged, so download it again.")
        return scale


def _groups(stack: Stack, which: range) -> list[list[Stored]]:
    return [part[which.start : which.stop] for part in stack.parts]


def _unpack(packed: Packed, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if packed.scales is None:
        return packed.codes[0].to(dtype)
    weight, block = torch.empty(shape, dtype=dtype, device=packed.codes.device), packed.format.block[0]
    step = max(_SLAB // (block * shape[1]), 1)
    for first in range(0, packed.scales.shape[1], step):
        blocks, rows = slice(first, first + step), slice(first * block, (first + step) * block)
        zeros = None if packed.zeros is None else packed.zeros[:, blocks]
        slab = Packed(packed.format, packed.codes[:, rows], packed.scales[:, blocks], zeros, packed.factor)
        weight[rows] = slab.unpack()[0]
    return weight
