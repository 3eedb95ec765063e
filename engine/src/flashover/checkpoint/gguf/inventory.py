"""Accounts for every tensor of a GGUF model, under the names and in the layouts that safetensors would have."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

from flashover.checkpoint.files import Files
from flashover.checkpoint.gguf.finding import Gguf, read_model, side_files
from flashover.checkpoint.gguf.header import Array, OtherArchitecture, row_bytes
from flashover.checkpoint.gguf.keys import HASH_KEYS, Keys, count_layers
from flashover.checkpoint.gguf.mmproj import PATCHES, find_mmproj, mmproj_name, vision_config
from flashover.checkpoint.gguf.names import JOINED, gguf_name
from flashover.checkpoint.inventory import Inventory
from flashover.checkpoint.ledger import FLOATS
from flashover.checkpoint.recognise import Layout, Pair
from flashover.checkpoint.safetensors import Stored
from flashover.checkpoint.stacks import Stack, check_gate_and_up
from flashover.checkpoint.tables import TABLE_TYPES, Table
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.config import ModelConfig
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE, NVFP4, Format, TableShape
from flashover.spec.shapes import (
    EMBEDDING,
    HASH_CONSTANTS,
    HEAD,
    Shapes,
    dense_shapes,
    expert_shapes,
    mtp_shapes,
    ple_embedding,
    ple_table,
)
from flashover.spec.vision import tower_shapes

_TABLE = "per_layer_token_embd"
_INDEXER, _FUSION = "indexer.index_qk_proj.weight", ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight")


class _Dense(NamedTuple):
    plain: dict[str, Stored]
    linears: dict[str, Stack]
    made_of: dict[str, tuple[str, ...]]


def take_inventory(files: Files, model: Gguf, config: ModelConfig) -> Inventory:
    claims, shapes = _Claims(model, config), dense_shapes(config)
    if config.tied_embedding and "output.weight" not in model.tensors:
        del shapes[HEAD]
    tables = {EMBEDDING: claims.table("token_embd", config.hidden, config.vocabulary)}
    constants: dict[str, Stored] = {}
    for layer in config.ple.layers:
        tables[ple_table(layer)] = table = claims.table(_TABLE, config.ple.row_width)
        names = [f"{ple_embedding(layer)}.{name}" for name in HASH_CONSTANTS]
        constants |= zip(names, _hash_constants(model, [shapes.pop(name)[0] for name in names], table), strict=True)
    dense, experts = claims.dense(shapes), [claims.experts(layer) for layer in range(config.layers)]

    sizes, count, fault, left = dict(model.sizes), len(model.tensors), "", [claims]
    try:  # a faulty MTP layer stops only a start that would use it, so it is claimed whole or not at all
        if (own := model if claims.has_mtp else _mtp_file(files, model)) is not None:
            trial = _Claims(own, config, claims.unclaimed if own is model else None)
            more, more_experts = trial.dense(mtp_shapes(config)), trial.experts(trial.mtp_block)
            dense = _Dense(dense.plain | more.plain, dense.linears | more.linears, dense.made_of | more.made_of)
            experts.append(more_experts)
            left = [trial] if own is model else [claims, trial]
            sizes, count = sizes | own.sizes, count + len(own.tensors) * (own is not model)
    except CheckpointError as error:
        fault = str(error)
    skipped = left[0].skip_the_rest() + Counter(unused=sum(t.bytes for c in left[1:] for t in c.unclaimed.values()))
    inventory = Inventory(
        dense.plain | constants, dense.linears, tuple(experts), tables, dict(skipped), sizes, count, fault,
        container="gguf", made_of=dense.made_of,
    )  # fmt: skip
    try:
        return _with_tower(inventory, file, config) if (file := find_mmproj(files, model, config.hidden)) else inventory
    except CheckpointError as error:  # text is served without it
        return replace(inventory, vision_fault=str(error))


def _with_tower(inventory: Inventory, file: Gguf, config: ModelConfig) -> Inventory:
    shapes = tower_shapes(vision := vision_config(file), config.hidden)
    hidden, colours, _, *patch = shapes.pop(PATCHES)
    frames = PATCHES, f"{PATCHES}.1"
    claims = _Claims(file, config, mtp_block=0)
    plain, linears = claims.named(shapes | dict.fromkeys(frames, (hidden, colours, 1, *patch)), mmproj_name)
    if claims.unclaimed:
        raise CheckpointError(f"The tower has no place for the tensor {min(claims.unclaimed)} in {file.first}.")
    return replace(
        inventory, plain=inventory.plain | plain, linears=inventory.linears | linears, vision=vision,
        made_of=inventory.made_of | {PATCHES: frames}, files=inventory.files | file.sizes,
        tensors=inventory.tensors + len(file.tensors),
    )  # fmt: skip


def _mtp_file(files: Files, model: Gguf) -> Gguf | None:
    for name in side_files(files, model.first, "mtp-"):
        try:
            return read_model(files, name)
        except OtherArchitecture:  # a folder may hold many models
            continue
    return None


def _hash_constants(model: Gguf, counts: list[int], table: Table) -> list[Stored]:
    """They are keys, whose bytes are read like any tensor's."""
    keys, found = Keys(model), []
    for name, count in zip(HASH_KEYS, counts, strict=True):
        array = keys.get(name, Array)
        if array.letter not in ("Q", "q") or array.count < count:
            raise keys.refuse(name, f"does not hold {count} numbers of 64 bits")
        found.append(Stored("I64", (count,), (0, 8 * count), array.file, array.start))
    sizes, offsets = (keys.list_of(name, int)[: counts[1]] for name in HASH_KEYS[1:])
    if (needed := max(map(sum, zip(sizes, offsets, strict=True)))) > table.shape.rows:
        raise keys.refuse(HASH_KEYS[1], f"needs a table of {needed:,} rows, and the file's has {table.shape.rows:,}")
    return found


class _Claims:
    def __init__(
        self, model: Gguf, config: ModelConfig, unclaimed: dict[str, Stored] | None = None, mtp_block: int | None = None
    ) -> None:
        self._first, self._config = model.first, config
        self.mtp_block = count_layers(model) if mtp_block is None else mtp_block
        self.unclaimed = dict(model.tensors if unclaimed is None else unclaimed)

    @property
    def has_mtp(self) -> bool:
        return any(name.startswith(f"blk.{self.mtp_block}.") for name in self.unclaimed)

    def dense(self, shapes: Shapes) -> _Dense:
        """The file holds the indexer's projection as two matrices, and the MTP layer's two side by side as one."""
        config, stored, made_of = self._config, dict(shapes), dict[str, tuple[str, ...]]()
        for name in shapes:
            if name.endswith(_INDEXER):
                del stored[name]
                made_of[name] = queries, keys = tuple(name.replace("index_qk", x) for x in "qk")
                stored[queries] = config.attention.index_heads * config.attention.index_width, config.hidden
                stored[keys] = config.attention.index_width, config.hidden
            elif name in _FUSION:
                del stored[name]
                made_of[name], stored["mtp.fc.weight"] = ("mtp.fc.weight",), (config.hidden, 2 * config.hidden)
        self._part_joined({gguf_name(name, self.mtp_block): shape for name, shape in stored.items()})
        return _Dense(*self.named(stored, lambda name: gguf_name(name, self.mtp_block)), made_of)

    def named(self, shapes: Shapes, their_name: Callable[[str], str]) -> tuple[dict[str, Stored], dict[str, Stack]]:
        """Claim tensors that the file holds under other names. Return the plain ones, and the matrices."""
        plain, linears = {}, {}
        for name, shape in shapes.items():
            if len(shape) == 2:
                linears[name] = self._stack(their_name(name), (shape[0], shape[1]))
            elif (tensor := self._take(their_name(name), shape)).dtype in FLOATS:
                plain[name] = tensor
            else:
                raise self._mismatch(their_name(name), tensor, "a type that is not quantised")
        return plain, linears

    def experts(self, block: int) -> dict[str, Stack]:
        count, shapes, stacks = self._config.experts.count, expert_shapes(self._config), {}
        if (joined := f"blk.{block}.ffn_gate_up_exps.weight") in self.unclaimed:
            both = self._stack(joined, shapes["gate_proj"], count, pieces=2)
            for piece, name in enumerate(("gate_proj", "up_proj")):
                stacks[name] = Stack(both.layout, both.shape, tuple(part[piece::2] for part in both.parts))
        for name, shape in shapes.items():
            if name not in stacks:
                stacks[name] = self._stack(f"blk.{block}.ffn_{name.removesuffix('_proj')}_exps.weight", shape, count)
        check_gate_and_up(f"Layer {block} of {self._first}", stacks)
        return stacks

    def table(self, module: str, width: int, rows: int | None = None) -> Table:
        name = f"{module}.weight"
        rows = rows or (self.unclaimed[name].shape[0] if name in self.unclaimed else 0)
        tensor = self._take(name, (rows, width))
        scale = self._scales(name, 1)
        shape = TableShape(rows, width, TABLE_TYPES.get(tensor.dtype, tensor.dtype))
        return Table(shape, _cut(tensor, (rows, width), 1), scale[0] if scale else None)

    def skip_the_rest(self) -> Counter[str]:
        skipped: Counter[str] = Counter()
        for name, tensor in sorted(self.unclaimed.items()):
            first, _, rest = name.partition(".")
            number = rest.partition(".")[0]
            block = int(number) if first == "blk" and number.isdecimal() and len(number) < 9 else -1
            if block >= self.mtp_block:
                skipped["mtp"] += tensor.bytes
            elif block >= self._config.layers or (first == _TABLE and not self._config.ple.layers):
                skipped["further layers"] += tensor.bytes
            elif name.endswith(".input_scale"):
                skipped["unused"] += tensor.bytes
            else:
                raise CheckpointError(
                    f"The model that {self._first} describes has no place for the tensor {name[:80]}, and skipping "
                    "weights could change its answers. Use a GGUF from llama.cpp's own converter and quantiser."
                )
        return skipped

    def _part_joined(self, shapes: Shapes) -> None:
        for name in list(self.unclaimed):
            block, _, kind = name.removesuffix(".weight").rpartition(".")
            halves = [f"{block}.{half}.weight" for half in JOINED.get(kind, ())]
            if halves and all(half in shapes and half not in self.unclaimed for half in halves):
                (above, columns), (below, _) = (shapes[half] for half in halves)
                whole, start = self._take(name, (above + below, columns)), 0
                for half, rows in zip(halves, (above, below), strict=True):
                    size = rows * row_bytes(whole.dtype, columns)
                    self.unclaimed[half] = Stored(
                        whole.dtype, (rows, columns), (0, size), whole.file, whole.start + start
                    )
                    start += size

    def _stack(self, name: str, shape: Pair, count: int = 1, pieces: int = 1) -> Stack:
        """Claim `count` weights, each of which is `pieces` matrices of this shape."""
        whole = self._take(name, (count, pieces * shape[0], shape[1]))
        weights = _cut(whole, shape, count * pieces)
        if whole.dtype in FLOATS:
            return Stack(Layout("plain", DENSE, ("weight",)), shape, (weights,))
        if whole.dtype not in ("NVFP4", "F8_E4M3"):
            return Stack(Layout("gguf", Format.of_blocks(whole.dtype), ("weight",)), shape, (weights,))
        scales = [scale for scale in self._scales(name, count) for _ in range(pieces)]
        parts = (weights, scales) if scales else (weights,)
        format = NVFP4 if whole.dtype == "NVFP4" else Format("fp8", shape)
        return Stack(Layout("gguf", format, ("weight", "scale")[: len(parts)]), shape, parts)

    def _scales(self, weight: str, count: int) -> list[Stored]:
        """A weight may have one factor for all its values."""
        if (name := f"{weight.removesuffix('.weight')}.scale") not in self.unclaimed:
            return []
        if (scale := self._take(name, (count,))).dtype not in FLOATS:
            raise self._mismatch(name, scale, "a float")
        return _cut(scale, (1, 1), count)

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The converter drops axes of 1, and may spell a norm over all streams as a matrix."""
        if (tensor := self.unclaimed.pop(name, None)) is None:
            raise CheckpointError(
                f"The tensor {name} is missing from {self._first}. Download the model again. If this is an MTP or "
                "mmproj file, name the model's own file, and leave this one beside it."
            )
        theirs, ours = ([side for side in each if side != 1] for each in (tensor.shape, shape))
        if theirs != ours and (len(shape) > 1 or prod(tensor.shape) != shape[0]):
            raise self._mismatch(name, tensor, str(ours))
        return Stored(tensor.dtype, shape, tensor.data_offsets, tensor.file, tensor.start)

    def _mismatch(self, name: str, tensor: Stored, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"The tensor {name} in {tensor.file} is {tensor.describe()}, but the model needs {wanted}. Check any "
            "--hf-overrides, or download the file again."
        )


def _cut(whole: Stored, shape: Pair, count: int) -> list[Stored]:
    """Return the matrices that a tensor holds one after another. Blocks are given as rows of bytes."""
    size, blocks = whole.bytes // count, whole.dtype in GGUF_TYPES
    dtype, own = ("U8", (shape[0], row_bytes(whole.dtype, shape[1]))) if blocks else (whole.dtype, shape)
    return [Stored(dtype, own, (0, size), whole.file, whole.start + place * size) for place in range(count)]
