"""The room for prefix reuse in host memory and on disk. Both are divided into cells, which hold pages and snapshots."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from flashover.plan import sizes, tiers
from flashover.plan.memory import RankFootprint
from flashover.plan.types import Capacity, Plan, RankDevice
from flashover.spec.errors import SettingsError
from flashover.spec.naming import setting
from flashover.spec.settings import Settings
from flashover.spec.units import gib

# These count in snapshots. With the published model, the keys of 4,400 tokens take as much as one.
_LEAST_FOR_DISK = 2  # since whatever is written or read passes through the host
FEW = 12  # below this, conversations that take turns lose theirs, since a turn makes two or three
_BEFORE_TABLES = 24  # what is worth more than the tables' rows: a history of 64K, and eight snapshots
_USUAL = 32  # beside the pages below, unless the user gives the memory
_MOST_ASKED = 8192

# The most by default: in the model's whole contexts, in the longest sequences, and in bytes on a node.
_CONTEXTS, _HISTORIES, _MOST_USUAL = 4, 16, 32 << 30
DISK_SIZE = 64 << 30  # unless the user gives it
_STEP_SECONDS = 0.025  # that copies may take beside a step's rows
_HEADER = 512  # bytes of a file, for each cell, that are enough for what is not its cells


def snapshot_cells(footprints: Sequence[RankFootprint]) -> int:
    """So many that a cell is about as large as a page."""
    pages = sum(own.width * own.page for own in footprints)
    return ceil(sum(own.width * own.snapshot for own in footprints) / pages) if pages else 1


def node_bytes(plan: Plan, footprints: Sequence[RankFootprint], rank_devices: Sequence[RankDevice]) -> dict[int, int]:
    """What the cells of one snapshot take on each node. Every rank keeps its own part."""
    found, cells = dict.fromkeys((rank_device.node for rank_device in rank_devices), 0), snapshot_cells(footprints)
    for stage, own in zip(plan.stages, footprints, strict=True):
        found[rank_devices[stage.ranks[0]].node] += own.width * cells * sizes.cell_bytes(own.snapshot, own.page, cells)
    return found


def before_experts(size: int, settings: Settings) -> int:
    """The bytes that a node's experts leave to prefixes, where one snapshot takes `size`."""
    if settings.snapshot_host_memory is not None:
        return settings.enable_prefix_caching * settings.snapshot_host_memory
    return (settings.prefix_cache_dir is not None) * (_LEAST_FOR_DISK + 1) * size


def set_aside(
    plan: Plan, footprints: Sequence[RankFootprint], rank_devices: Sequence[RankDevice], settings: Settings
) -> dict[int, int]:
    """The bytes on each node that the tables leave to prefixes.

    A tower in host memory takes its room from these, so that it sends no table to its files.
    """
    asked, tower = settings.snapshot_host_memory, tiers.pinned_tower(footprints[0].census, plan, plan.stages[0])
    return {
        node: settings.enable_prefix_caching
        * (max(0, _BEFORE_TABLES * size - tower * (node == 0)) if asked is None else asked)
        for node, size in node_bytes(plan, footprints, rank_devices).items()
    }


def with_room(
    plan: Plan, footprints: Sequence[RankFootprint], rank_devices: Sequence[RankDevice], settings: Settings
) -> Capacity:
    """Return the plan's capacity, with what it keeps off the cards."""
    if not settings.enable_prefix_caching:
        return plan.capacity
    cells, on_nodes = snapshot_cells(footprints), node_bytes(plan, footprints, rank_devices)
    count, largest = _on_host(plan, footprints, rank_devices, settings), max(on_nodes.values())
    links = (
        rank_devices[stage.ranks[0]].link / sizes.cell_bytes(own.snapshot, own.page, cells)
        for stage, own in zip(plan.stages, footprints, strict=True)
    )
    capacity = replace(
        plan.capacity, host_snapshots=count, snapshot_cells=cells, step_cells=ceil(_STEP_SECONDS * min(links)),
        cell_bytes=sum(on_nodes.values()) // cells,
    )  # fmt: skip
    if settings.prefix_cache_dir is None:
        return capacity
    if count < _LEAST_FOR_DISK:
        raise SettingsError(
            f"{setting('prefix_cache_dir')} needs host memory for its files to pass through. "
            f"Set {setting('snapshot_host_memory')} to {ceil(_LEAST_FOR_DISK * largest / 2**20)}Mi or more."
        )
    filed = largest // cells + _HEADER * len(rank_devices)
    if (disk_cells := (settings.prefix_cache_size or DISK_SIZE) // filed) < _LEAST_FOR_DISK * cells:
        raise SettingsError(
            f"{setting('prefix_cache_size')} is too small for any prefix. "
            f"Raise it to {ceil(_LEAST_FOR_DISK * cells * filed / 2**20)}Mi or more."
        )
    return replace(capacity, disk_cells=disk_cells)


def _on_host(
    plan: Plan, footprints: Sequence[RankFootprint], rank_devices: Sequence[RankDevice], settings: Settings
) -> int:
    """By default prefixes take half of what the experts and tables leave, or a quarter if files need the page cache."""
    census, asked = footprints[0].census, settings.snapshot_host_memory
    tokens = min(_CONTEXTS * census.config.positions, _HISTORIES * plan.capacity.max_model_len)
    pages = ceil(tokens / plan.capacity.page_size)
    count = _USUAL + pages // snapshot_cells(footprints) if asked is None else _MOST_ASKED
    for node, size in node_bytes(plan, footprints, rank_devices).items():
        stages = [stage for stage in plan.stages if rank_devices[stage.ranks[0]].node == node]
        tables = {at: plan.tables[at] for stage in stages for at in stage.layers if at in plan.tables}
        rows = sum(split.pinned * census.ple_tables[at].row_bytes for at, split in tables.items())
        left = (
            tiers.free_on_node(rank_devices, node) - tiers.host_besides_tables(census, rank_devices, plan, node) - rows
        )
        if asked is not None and asked > left:
            raise SettingsError(
                f"{setting('snapshot_host_memory')} is {gib(asked)}, and the experts and tables leave node {node} only "
                f"{gib(left)}. Lower it, or lower {setting('ple_host_memory')} or {setting('expert_host_memory')}."
            )
        in_files = any(split.file for split in tables.values()) or any(x.experts and x.experts.in_files for x in stages)
        room = max(0, tiers.room_to_pin(census, rank_devices, plan, node) - rows)
        usual = min(room, _MOST_USUAL, max(left // (4 if in_files else 2), _BEFORE_TABLES * size))
        count = min(count, (usual if asked is None else asked) // size)
    return count
