"""What a checkpoint is, as plain data."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from flashover.checkpoint.inventory import Inventory
from flashover.checkpoint.opening import Checkpoint
from flashover.checkpoint.stacks import Stack
from flashover.checkpoint.synthetic import dense_formats
from flashover.spec.shapes import EMBEDDING, MTP
from flashover.spec.vision import TOWER


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return JSON values. `storage` is None for a synthetic checkpoint, which has no files."""
    census, inventory = checkpoint.census, checkpoint.inventory
    layers: dict[tuple[str, str], list[int]] = {}
    for layer, formats in enumerate(census.experts):
        layers.setdefault((formats.gate_up.label, formats.down.label), []).append(layer)
    if inventory is None:
        dense = {format.label for format in dense_formats(checkpoint.location, checkpoint.config).values()}
    else:
        dense = {stack.layout.format.label for stack in inventory.linears.values()}
    return {
        "name": checkpoint.name,
        "location": checkpoint.location,
        "config": asdict(checkpoint.config) | {"layers": checkpoint.config.layers},
        "experts": [{"layers": which, "gate_up": gate_up, "down": down} for (gate_up, down), which in layers.items()],
        "dense_formats": sorted(dense),
        "ple_tables": [
            {"layer": layer, **asdict(table), "bytes": table.bytes} for layer, table in census.ple_tables.items()
        ],
        "has_vision": checkpoint.has_vision,
        "vision_fault": census.vision_fault or None,
        "has_mtp": checkpoint.has_mtp,
        "mtp_fault": census.mtp_fault or None,
        "stop_tokens": sorted(checkpoint.stop_tokens),
        "storage": None if inventory is None else _storage(inventory, checkpoint.config.layers),
    }


def _storage(inventory: Inventory, layers: int) -> dict[str, Any]:
    tables = {
        name: table.shape.bytes + (table.scale.bytes if table.scale else 0) for name, table in inventory.tables.items()
    }
    stacks, mtp_stacks = (
        [stack for layer in part for stack in layer.values()]
        for part in (inventory.experts[:layers], inventory.experts[layers:])
    )
    dense = {name: _bytes([stack]) for name, stack in inventory.linears.items()}
    dense |= {name: tensor.bytes for name, tensor in inventory.plain.items()}
    mtp = _bytes(mtp_stacks) + sum(dense.pop(name) for name in list(dense) if name.startswith(f"{MTP}."))
    vision = sum(dense.pop(name) for name in list(dense) if name.startswith(f"{TOWER}."))
    return {
        "files": len(inventory.files),
        "tensors": inventory.tensors,
        "bytes": sum(inventory.files.values()),
        "layouts": sorted({stack.layout.spelling for stack in (*stacks, *inventory.linears.values())}),
        "loaded": {
            "experts": _bytes(stacks),
            "dense": sum(dense.values()),
            "embedding": tables.pop(EMBEDDING),
            "ple": sum(tables.values()),
        }
        | ({"mtp": mtp} if mtp else {})
        | ({"vision": vision} if vision else {}),
        "skipped": dict(sorted(inventory.skipped.items())),
    }


def _bytes(stacks: Iterable[Stack]) -> int:
    return sum(len(part) * part[0].bytes for stack in stacks for part in stack.parts)
