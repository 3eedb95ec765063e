"""Claims the tensors of a table: the input embedding, or a PLE table in shards."""

import math
from dataclasses import dataclass, field

from flashover.checkpoint.config.ngram_hash import NgramHash
from flashover.checkpoint.ledger import FLOATS, Ledger, mismatch, missing
from flashover.checkpoint.recognise import unknown_format
from flashover.checkpoint.safetensors import Stored
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import TableShape

TABLE_TYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
}


@dataclass(frozen=True)
class Table:
    shape: TableShape
    shards: list[Stored]  # in the order of their rows
    scale: Stored | None
    tails: list[Stored] = field(default_factory=list)  # if the files keep the end of each row apart, as its scales
    divides: bool = False  # whether values are divided by the scale, and not multiplied


def claim_embedding(ledger: Ledger, module: str, rows: int, width: int) -> Table:
    return _table(ledger, module, [_take_rows(ledger, f"{module}.weight", width, rows=rows)])


def claim_ple_table(ledger: Ledger, module: str, expected: NgramHash, width: int) -> Table:
    codes = (
        "weight_packed"
        if f"{module}.weight_packed" in ledger or f"{module}.shard_0.weight_packed" in ledger
        else "weight"
    )
    if f"{module}.{codes}" in ledger:
        names = [f"{module}.{codes}"]
    else:
        names = [f"{module}.shard_0.{codes}"]
        while f"{module}.shard_{len(names)}.{codes}" in ledger:
            names.append(f"{module}.shard_{len(names)}.{codes}")
    nvfp4 = width % 16 == 0 and all(name in ledger and ledger.unclaimed[name].dtype == "U8" for name in names)
    shards = [
        _take_rows(ledger, name, width // 2, ("U8",)) if nvfp4 else _take_rows(ledger, name, width) for name in names
    ]
    for name, shard in zip(names, shards, strict=True):
        if shard.dtype != shards[0].dtype:
            raise mismatch(name, shard, f"{shards[0].dtype}, like the first shard")
    rows = sum(shard.shape[0] for shard in shards)
    if rows < expected.rows and len(shards) < expected.shards and "shard_" in names[0]:
        context = f", so the PLE table stops at row {rows:,} of {expected.rows:,}"
        raise missing(f"{module}.shard_{len(shards)}.weight", context)
    if rows < sum(expected.sizes):
        shortest = min(zip((shard.shape[0] for shard in shards), names, strict=True))[1]
        raise CheckpointError(
            f"The PLE table has {rows:,} rows, but its heads need {sum(expected.sizes):,}; its shortest part is "
            f"{shortest}. Download the checkpoint again, or check ngram_vocab_size_base in config.json."
        )
    if not nvfp4:
        return _table(ledger, module, shards)
    tails = [
        ledger.take(f"{name.rpartition('.')[0]}.weight_scale", ("F8_E4M3",), (shard.shape[0], width // 16))
        for name, shard in zip(names, shards, strict=True)
    ]
    divides = f"{module}.weight_global_scale" in ledger  # as compressed-tensors has it
    scale = _one_scale(ledger, f"{module}.{'weight_global_scale' if divides else 'weight_scale_2'}")
    return Table(TableShape(rows, width, "nvfp4 rows"), shards, scale, tails, divides)


def _take_rows(
    ledger: Ledger, name: str, width: int, dtypes: tuple[str, ...] = tuple(TABLE_TYPES), rows: int | None = None
) -> Stored:
    if name in ledger and ledger.unclaimed[name].dtype not in dtypes:
        raise unknown_format(name, f"a table of {ledger.unclaimed[name].describe()}")
    tensor = ledger.take(name, dtypes, None if rows is None else (rows, width))
    if tensor.shape[1:] != (width,):
        raise mismatch(name, tensor, f"rows of {width}")
    return tensor


def _table(ledger: Ledger, module: str, shards: list[Stored]) -> Table:
    shape = TableShape(sum(shard.shape[0] for shard in shards), shards[0].shape[1], TABLE_TYPES[shards[0].dtype])
    return Table(
        shape, shards, _one_scale(ledger, f"{module}.weight_scale") if shape.dtype == "float8_e4m3fn" else None
    )


def _one_scale(ledger: Ledger, name: str) -> Stored:
    scale = ledger.take(name, FLOATS)
    if math.prod(scale.shape) != 1:
        raise mismatch(name, scale, "one scale for the whole table")
    return scale
