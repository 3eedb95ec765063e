"""Seeded random weights, made where they are needed.

Each weight has its own seed, so its values depend on its name and the kind of device, and not on the order or
the ranges in which weights are asked for. No product raises the variance of its input, so float16 stays finite.
"""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

from flashover.checkpoint.config.ngram_hash import ngram_hashes, primes_from
from flashover.checkpoint.opening import Checkpoint
from flashover.checkpoint.synthetic import dense_formats
from flashover.spec.dense import Form
from flashover.spec.formats import DENSE, Format, TableShape
from flashover.spec.shapes import (
    EMBEDDING,
    HASH_CONSTANTS,
    HEAD,
    dense_shapes,
    expert_shapes,
    mtp_shapes,
    ple_embedding,
    ple_table,
)
from flashover.spec.vision import tower_shapes
from flashover.weights.packed import Packed, table_values
from flashover.weights.random_codes import random_packed
from flashover.weights.reader import THREADS
from flashover.weights.source import ExpertRun, Piece, Projection, check_table_memory, cut
from flashover.weights.stepped import Stepped

_EXPERTS_A_SEED = 32
_BLOCK = 1 << 24  # values of a table that are drawn; the rest repeats them
_FP8_TABLE_SCALE = 1 / 32  # e4m3 ends at 448, which is then 14 standard deviations away

# Part of what these add to the streams is the same for every token: SiLU has a mean, and mixers average. At full
# gain that part tilts the later routers, and a favoured expert gets forty times the tokens of a neglected one.
_QUIET = ("linear_attn.out_proj.weight", "self_attn.o_proj.weight", "ple.conv1d.weight")
_QUIET_GAIN = 1 / 8
_CENTRED_ON_ONE = ("linear_attn.norm.weight", "norm1.weight", "norm2.weight", "merger.norm.weight")


class SyntheticWeights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.device, self._census, config = device, checkpoint.census, checkpoint.config
        self._shapes = dense_shapes(config) | mtp_shapes(config)
        if vision := self._census.vision:
            self._shapes |= tower_shapes(vision, config.hidden)
        self._dense = dense_formats(checkpoint.location, config)
        self._tables = {ple_table(layer): shape for layer, shape in self._census.ple_tables.items()}
        self._tables[EMBEDDING] = self._census.embedding
        self._block = lru_cache(maxsize=1)(_table_block)  # a table may be filled in hundreds of runs
        self._constants = {
            f"{ple_embedding(layer)}.{name}": values
            for layer, hashed in ngram_hashes(checkpoint.raw_config, config).items()
            for name, values in zip(HASH_CONSTANTS, (hashed.multipliers, hashed.sizes, hashed.offsets), strict=True)
        }

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        if name in self._constants:
            return torch.tensor(self._constants[name], dtype=dtype, device=self.device)
        if name == HEAD and self._census.config.tied_embedding:
            block = table_values(_table_block(EMBEDDING, self._census.embedding), self._census.embedding)
            block = block.to(self.device, dtype)
            return block[torch.arange(self._census.embedding.rows, device=self.device) % len(block)]
        if self._dense.get(name, DENSE) != DENSE:
            return self._packed(name).unpack()[0].to(dtype)
        values = torch.empty(self._shapes[name], dtype=torch.bfloat16, device=self.device)
        generator = _generator(name, self.device)
        if name.endswith("A_log"):
            values.uniform_(0.0, math.log(16), generator=generator)
        elif name.endswith("dt_bias"):  # steps of 0.001 to 0.1 after the softplus
            values.uniform_(math.log(0.001), math.log(0.1), generator=generator)
        elif values.ndim == 1:
            values.normal_(1.0 if name.endswith(_CENTRED_ON_ONE) else 0.0, 0.02, generator=generator)
        else:
            gain = _QUIET_GAIN if name.endswith(_QUIET) else 1.0
            values.normal_(0.0, gain * values[0].numel() ** -0.5, generator=generator)
        return values.to(dtype)

    def piece(self, name: str, dtype: torch.dtype, axis: int, which: range) -> Tensor:
        return cut(self.tensor(name, dtype), axis, which)

    def stepped(self, piece: Piece, form: Form, dtype: torch.dtype) -> Stepped:
        rows, columns = self._shapes[piece.name]
        return cut(Stepped.of(self._packed(piece.name), form, (rows, columns), dtype), piece.axis, piece.which)

    def _packed(self, name: str) -> Packed:
        (rows, columns), gain = self._shapes[name], _QUIET_GAIN if name.endswith(_QUIET) else 1.0
        return random_packed(self._dense[name], (1, rows, columns), _generator(name, self.device), gain)

    def experts(self, layer: int, projection: Projection, which: range) -> Packed:
        config, format = self._census.config, self._census.formats_of(layer).of(projection)
        pieces = []
        for first in range(which.start - which.start % _EXPERTS_A_SEED, which.stop, _EXPERTS_A_SEED):
            shape = min(_EXPERTS_A_SEED, config.experts.count - first), *expert_shapes(config)[projection]
            piece = random_packed(format, shape, _generator(f"{layer}.{first}.{projection}", self.device))
            pieces.append(piece[max(which.start - first, 0) : which.stop - first])
        return pieces[0] if len(pieces) == 1 else Packed.join(pieces)

    def expect(self, order: list[Piece | ExpertRun]) -> None:
        pass

    def fill_table(self, name: str, rows: Tensor, first: int = 0) -> float:
        table = self._tables[name]
        check_table_memory(rows, table, first)
        block, memory = self._block(name, table).numpy(), rows.numpy()

        def repeat_at(start: int) -> None:
            memory[max(start, 0) : start + len(block)] = block[max(-start, 0) : len(rows) - start]

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(repeat_at, range(-(first % len(block)), len(rows), len(block))))
        return _FP8_TABLE_SCALE if table.dtype == "float8_e4m3fn" else 1.0


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _table_block(name: str, table: TableShape) -> Tensor:
    """Return a table's first rows as host bytes. Their number is prime, so no stride soon meets one twice."""
    rows = min(table.rows, next(primes_from(_BLOCK // table.width)))
    generator = _generator(name, torch.device("cpu"))
    if table.block_type:
        format = Format.of_blocks(table.dtype, table.width)
        return random_packed(format, (1, rows, table.width), generator, table.width**0.5).codes[0]
    values = torch.randn(rows, table.width, generator=generator)
    if table.dtype == "float8_e4m3fn":
        values /= _FP8_TABLE_SCALE
    return values.to(getattr(torch, table.dtype)).view(torch.uint8)
