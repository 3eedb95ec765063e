"""Where the rows of the PLE tables live, and what else a node's host memory must hold.

Host memory goes first to the processes, then to experts, then to some conversations, and then to the tables.
"""

from collections.abc import Sequence

from flashover.plan.memory import record_of, records_of
from flashover.plan.sharding import share
from flashover.plan.tower import part_parameters
from flashover.plan.types import Plan, RankDevice, StagePlan, TableSplit
from flashover.spec.census import Census
from flashover.spec.errors import SettingsError, blame
from flashover.spec.formats import item_size
from flashover.spec.naming import setting
from flashover.spec.settings import Settings
from flashover.spec.units import gib

_GPU_PROCESS, _CPU_PROCESS = 1536 << 20, 64 << 20  # host memory that a rank still takes after it has surveyed
READER = 768 << 20  # that of the process which reads a rank's experts from files
_RESERVE, _RESERVE_SHARE = 2 << 30, 16  # the most that is left unpinned, and for a smaller host one part in so many


def device_rows(census: Census, settings: Settings) -> dict[int, int]:
    """None by default: the GPU reads pinned rows almost as fast, and its memory is worth more as pages."""
    return _deal(
        census, {layer: table.rows for layer, table in census.ple_tables.items()}, settings.ple_device_memory or 0
    )


def split_tables(
    census: Census, rank_devices: Sequence[RankDevice], plan: Plan, settings: Settings, spare: Sequence[int],
    set_aside: dict[int, int],
) -> dict[int, TableSplit]:  # fmt: skip
    """By default a node pins all its rows or none. Cached pages of the files keep the rows that text really uses.

    Rows that cannot be pinned go to a stage's cards as far as those have `spare` bytes. `set_aside` is by node.
    """
    splits: dict[int, TableSplit] = {}
    for node in dict.fromkeys(rank_device.node for rank_device in rank_devices):
        rest = _rows_off_cards(census, rank_devices, plan, node, settings)
        room = room_to_pin(census, rank_devices, plan, node) - set_aside[node]
        allowed = settings.ple_host_memory
        if allowed is None and settings.ple_device_memory is None and _bytes(census, rest) > room:
            for stage, own in zip(plan.stages, spare, strict=True):
                moved = _deal(census, {layer: rest[layer] for layer in rest if layer in stage.layers}, own)
                rest |= {layer: rest[layer] - rows for layer, rows in moved.items()}
        if allowed is None:
            allowed = whole if (whole := _bytes(census, rest)) <= room else 0
        pinned = _deal(census, rest, allowed)
        left = free_on_node(rank_devices, node) - host_besides_tables(census, rank_devices, plan, node)
        if (missing := _bytes(census, pinned) - left) > 0:
            remedy = f"Lower {setting('ple_host_memory')} to {left >> 20}Mi, free" if left > 0 else "Free"
            error = SettingsError(
                f"Node {node} needs {gib(missing)} more host memory than it has. "
                f"{remedy} some memory, or raise the limit of the container or job."
            )
            raise blame(node if rank_devices[-1].node else None, error)
        for layer, rows in rest.items():
            splits[layer] = TableSplit(census.ple_tables[layer].rows - rows, pinned[layer], rows - pinned[layer])
    return splits


def table_bytes(census: Census, rank_devices: Sequence[RankDevice], plan: Plan, node: int, settings: Settings) -> int:
    """What a node would like to pin of its tables."""
    whole = _bytes(census, _rows_off_cards(census, rank_devices, plan, node, settings))
    return whole if settings.ple_host_memory is None else min(whole, settings.ple_host_memory)


def room_to_pin(census: Census, rank_devices: Sequence[RankDevice], plan: Plan, node: int) -> int:
    """What a default may still take. Pinned memory cannot be reclaimed, so a full host would kill a process."""
    free = free_on_node(rank_devices, node)
    return max(0, free - min(_RESERVE, free // _RESERVE_SHARE) - host_besides_tables(census, rank_devices, plan, node))


def pinned_experts(census: Census, stage: StagePlan) -> int:
    """The bytes of a stage's experts that have their home in pinned memory, on all its ranks."""
    if (split := stage.experts) is None:
        return 0
    count = sum(min(split.pinned, held) for held in _held(census, stage))
    return count * stage.layer_count * record_of(census, stage.layers, item_size(stage.dtype))


def free_on_node(rank_devices: Sequence[RankDevice], node: int) -> int:
    """Each rank surveys the host by itself, and the least figure holds."""
    return min(rank_device.host_free for rank_device in rank_devices if rank_device.node == node)


def host_besides_tables(census: Census, rank_devices: Sequence[RankDevice], plan: Plan, node: int) -> int:
    processes = sum(
        _GPU_PROCESS if rank_device.gpu else _CPU_PROCESS for rank_device in rank_devices if rank_device.node == node
    )
    stages = _stages_on(rank_devices, plan, node)
    embedding = sum(map(plan.embeds, stages)) * census.embedding.bytes
    tower = sum(pinned_tower(census, plan, stage) for stage in stages)
    return (
        processes + embedding + tower + sum(pinned_experts(census, stage) + _readers(census, stage) for stage in stages)
    )


def pinned_tower(census: Census, plan: Plan, stage: StagePlan) -> int:
    if not (census.vision and plan.picture_tokens) or stage.first_layer or stage.tower_on_card:
        return 0
    return sum(part_parameters(census.vision, census.config.hidden)) * item_size(stage.dtype)


def _readers(census: Census, stage: StagePlan) -> int:
    """Each has a landing for two layers' experts."""
    if not (split := stage.experts) or not split.in_files:
        return 0
    record = max(records_of(census, stage.layers, item_size(stage.dtype)))
    return sum(READER + 2 * (held - split.pinned) * record for held in _held(census, stage) if held > split.pinned)


def _held(census: Census, stage: StagePlan) -> list[int]:
    return [len(share(census.config.experts.count, rank, len(stage.ranks))) for rank in range(len(stage.ranks))]


def _stages_on(rank_devices: Sequence[RankDevice], plan: Plan, node: int) -> list[StagePlan]:
    return [stage for stage in plan.stages if rank_devices[stage.ranks[0]].node == node]


def _rows_off_cards(
    census: Census, rank_devices: Sequence[RankDevice], plan: Plan, node: int, settings: Settings
) -> dict[int, int]:
    on_device = device_rows(census, settings)
    layers = [layer for stage in _stages_on(rank_devices, plan, node) for layer in stage.layers]
    return {layer: table.rows - on_device[layer] for layer, table in census.ple_tables.items() if layer in layers}


def _deal(census: Census, rows: dict[int, int], budget: int) -> dict[int, int]:
    dealt = {}
    for layer, count in rows.items():
        row = census.ple_tables[layer].row_bytes
        dealt[layer] = min(count, budget // row)
        budget -= dealt[layer] * row
    return dealt


def _bytes(census: Census, rows: dict[int, int]) -> int:
    return sum(count * census.ple_tables[layer].row_bytes for layer, count in rows.items())
