"""A plan as plain data, with the memory and the speeds that follow from it."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import TypedDict

from flashover.plan import exchanges, experts, roofline, snapshots, speed, tiers
from flashover.plan.memory import RankFootprint
from flashover.plan.planner import footprints_of, with_speeds
from flashover.plan.types import Plan, RankDevice
from flashover.spec.cards import CardType
from flashover.spec.census import Census
from flashover.spec.settings import Settings

VERSION = 1
PROMPT = 8192  # tokens in the prompt whose prefill is estimated
CONTEXT = 530 << 20  # what CUDA takes of a card for each process
_IMPORTS = 1 << 30  # host memory that a rank has taken by the time it surveys
_SYSTEM = 3 << 30  # what the system takes, where card and host share their memory


class StageDescription(TypedDict):
    """Sizes are those of one of the stage's cards."""

    first_layer: int
    layers: int
    ranks: list[int]
    card: str
    dtype: str
    card_memory: int
    peak_memory: int
    memory: dict[str, int]  # the peak, by what takes it
    decode_bytes: int  # read for one token
    replicated_bytes: int  # those of them that every rank of the stage reads alike
    exchanges: exchanges.Exchanges


class TierBytes(TypedDict):
    device: int
    pinned: int
    file: int


class ExpertBytes(TypedDict):
    """The routed experts of all ranks, apart from the MTP layer's. Those on a card may also have a home off it."""

    total: int
    device: int  # while contexts are short and no prompt is being read
    least_device: int  # when all pages and the whole workspace are in use
    pinned: int
    file: int


class SnapshotCounts(TypedDict):
    device: int
    host: int


class PrefixBytes(TypedDict):
    pinned: int
    file: int


class Vision(TypedDict):
    """The tower, which the first rank runs."""

    bytes: int
    on_card: bool  # or else in pinned host memory
    max_image_tokens: int


class Roofline(TypedDict):
    decode: float
    prefill: float


class Estimate(TypedDict):
    """The rooflines, with the time between cards and that of fetching experts added. Seconds are for one token."""

    decode: float
    prefill: float
    exchange_seconds: float
    link_seconds: float
    file_seconds: float
    hit_rate: float


class AssumedLinks(TypedDict):
    latency: float  # seconds
    hop_latency: float  # seconds
    bandwidth: float  # bytes a second
    host_link: float  # the same, from pinned memory to the slowest card
    files: float


class PlanDescription(TypedDict):
    """What `flashover plan --json` prints. Sizes are bytes, and rates are tokens a second."""

    version: int
    stages: list[StageDescription]
    ple: TierBytes
    experts: ExpertBytes
    host_memory: int
    context_tokens: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    speculative_tokens: int
    lookups: bool
    prefixes: PrefixBytes
    snapshots: SnapshotCounts
    vision: Vision | None
    roofline: Roofline
    estimate: Estimate
    assumed: AssumedLinks


def expected_devices(cards: Sequence[CardType], host_memory: int | None) -> list[RankDevice]:
    """What the ranks of one idle node would find."""
    if host_memory is None:
        host_memory = next((card.memory - _SYSTEM for card in cards if card.unified), 1 << 62)
    host = max(0, host_memory - len(cards) * _IMPORTS)
    return [
        RankDevice(
            True, card.memory, card.memory - CONTEXT, host, card.name, card.bfloat16, 0, card.bandwidth, card.products,
            card.link, card.unified,
        )
        for card in cards
    ]  # fmt: skip


def describe(census: Census, rank_devices: Sequence[RankDevice], settings: Settings, plan: Plan) -> PlanDescription:
    """Work out the plan's memory and speeds. The roofline leaves out the time between cards."""
    stages: list[StageDescription] = []
    cards = [with_speeds(rank_devices[stage.ranks[0]]) for stage in plan.stages]
    footprints, prefill, capacity = footprints_of(census, rank_devices, settings, plan), [], plan.capacity
    for stage, footprint, rank_device in zip(plan.stages, footprints, cards, strict=True):
        memory = footprint.usage(capacity)
        memory["runtime"] += rank_device.total - rank_device.free
        plain = replace(footprint, drafts=0)
        prefill.append(roofline.layer_operations(plain.config, PROMPT, footprint.width) / rank_device.products)
        stages.append(
            {
                "first_layer": stage.first_layer,
                "layers": stage.layer_count,
                "ranks": list(stage.ranks),
                "card": rank_device.name,
                "dtype": stage.dtype,
                "card_memory": rank_device.total,
                "peak_memory": sum(memory.values()),
                "memory": memory,
                "decode_bytes": round(roofline.decode_bytes(plain)),
                "replicated_bytes": _replicated_bytes(plain),
                "exchanges": exchanges.decode_exchanges(plain),
            }
        )
    table = TierBytes(device=0, pinned=0, file=0)
    for layer, split in plan.tables.items():
        row_bytes = census.ple_tables[layer].row_bytes
        table["device"] += split.device * row_bytes
        table["pinned"] += split.pinned * row_bytes
        table["file"] += split.file * row_bytes
    besides = sum(
        tiers.host_besides_tables(census, rank_devices, plan, node) + capacity.host_snapshots * snapshot
        for node, snapshot in snapshots.node_bytes(plan, footprints, rank_devices).items()
    )
    time = speed.token_time(footprints, cards, capacity)
    return {
        "version": VERSION,
        "stages": stages,
        "ple": table,
        "experts": _expert_bytes(plan, footprints),
        "host_memory": table["pinned"] + besides + len(rank_devices) * _IMPORTS,
        "context_tokens": capacity.context_tokens,
        "max_model_len": capacity.max_model_len,
        "max_num_seqs": capacity.slots - 1,
        "max_num_batched_tokens": capacity.step_tokens,
        "speculative_tokens": capacity.drafts,
        "lookups": capacity.depth > 0,
        "prefixes": {
            "pinned": capacity.host_snapshots * capacity.snapshot_cells * capacity.cell_bytes,
            "file": capacity.disk_cells * capacity.cell_bytes,
        },
        "snapshots": {"device": capacity.snapshots, "host": capacity.host_snapshots},
        "vision": Vision(bytes=first.tower_bytes, on_card=first.tower_on_card, max_image_tokens=plan.picture_tokens)
        if (first := footprints[0]).vision
        else None,
        "roofline": {"decode": 1 / time.card, "prefill": PROMPT / max(prefill)},
        "estimate": {
            "decode": 1 / time.least,
            "prefill": PROMPT / max(*prefill, plan.pass_seconds * ceil(PROMPT / capacity.step_tokens)),
            "exchange_seconds": time.exchanges,
            "link_seconds": time.link,
            "file_seconds": time.files,
            "hit_rate": 1 - time.missed / census.config.layers,
        },
        "assumed": {
            "latency": exchanges.LATENCY,
            "hop_latency": exchanges.HOP_LATENCY,
            "bandwidth": exchanges.BANDWIDTH,
            "host_link": min(card.link for card in cards),
            "files": experts.FILE_BANDWIDTH,
        },
    }


def _replicated_bytes(footprint: RankFootprint) -> int:
    """A rank holds the replicated weights whole, and its share of the others."""
    width, whole = footprint.width, replace(footprint, width=1).dense_bytes
    return (width * footprint.dense_bytes - whole) // (width - 1) if width > 1 else 0


def _expert_bytes(plan: Plan, footprints: Sequence[RankFootprint]) -> ExpertBytes:
    found = ExpertBytes(total=0, device=0, least_device=0, pinned=0, file=0)
    for stage, own in zip(plan.stages, footprints, strict=True):
        count, split = own.census.config.experts.count, own.experts
        whole = count * (len(own.layers) * own.record if split else replace(own, drafts=0).expert_bytes)
        pinned, berth = tiers.pinned_experts(own.census, stage), own.width * own.record
        found["total"] += whole
        found["device"] += min(whole, own.idle_berths(plan.capacity) * berth)
        found["least_device"] += min(whole, split.berths * berth) if split else whole
        found["pinned"] += pinned
        found["file"] += whole - pinned if split and split.in_files else 0
    return found
