"""Divides a card that cannot hold every expert beside the whole context, and gives the experts their homes.

Pages and workspace hold experts while they are not in use. A long context and a large step therefore cost nothing
until they come, and only the sequences' own state is kept small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

from flashover.plan import experts, roofline, snapshots, tiers
from flashover.plan.capacity import (
    MOST_SLOTS,
    MOST_SNAPSHOTS,
    SLOT_PARTS,
    SNAPSHOT_PARTS,
    WORKSPACE_SHARE,
    largest_page,
    least_capacity,
)
from flashover.plan.memory import RankFootprint
from flashover.plan.types import Capacity, ExpertSplit, Plan, RankDevice
from flashover.spec.errors import SettingsError, blame
from flashover.spec.naming import setting
from flashover.spec.settings import Settings
from flashover.spec.units import gib

LARGEST_CACHED_STEP = 16384  # tokens, where the card has a cache of experts
GOOD_STEP = 2048  # the smallest that reads prompts at most of the full speed when all experts are on the card
SLOTS = 4  # the fewest, unless the context needs their room
_LEAST_BERTHS = 0.01  # of the experts, that stay beside the longest context
_LONG_CONTEXT = 1 << 16  # tokens. Where the whole context is out of reach, this much is worth a smaller step
_PRODUCT_SHARE = 0.4  # of a card's rate of products, that a prefill reaches


def least_split(footprint: RankFootprint, settings: Settings) -> ExpertSplit | None:
    """The cache that the settings demand, or the smallest. It is None if they give room to every expert."""
    count = len(footprint.layers) * footprint.held
    if settings.expert_device_memory is None:
        return ExpertSplit(ceil(_LEAST_BERTHS * count), footprint.held, borrows=True)
    berths = settings.expert_device_memory // footprint.record
    return None if berths >= count else ExpertSplit(berths, footprint.held)


def wanted_step(footprints: Sequence[RankFootprint], budgets: Sequence[int], card: RankDevice, usual: int) -> int:
    """A step pays for every missing expert, so it should compute for as long as those take to arrive.

    Where none is missing, it is halved only if the experts that it pushes out cost more than a second step.
    """
    step = usual
    for own, budget in zip(footprints, budgets, strict=True):
        spare = _spare(own, budget)
        if own.experts and not own.experts.borrows:
            spare = (own.experts.berths - len(own.layers) * own.held) * own.record
        if spare > 0:
            while step > GOOD_STEP and 2 * _overhead(own, card, spare, step // 2) < _overhead(own, card, spare, step):
                step //= 2
            continue
        rate = _PRODUCT_SHARE * card.products
        while card.gpu and step < LARGEST_CACHED_STEP:
            if roofline.layer_operations(own.config, step, own.width) / rate >= -spare / card.link:
                break
            step *= 2
    return step


def _spare(footprint: RankFootprint, budget: int) -> int:
    """What would be left beside the weights, if all the experts were on the card."""
    return budget - sum(replace(footprint, experts=None).fixed.values())


def _overhead(footprint: RankFootprint, card: RankDevice, spare: int, tokens: int) -> float:
    """The seconds in which a step reads every expert, and fetches those that its workspace pushed off the card."""
    pushed = replace(footprint, experts=None).workspace(tokens) + (SLOTS + 1) * footprint.slot - spare
    return len(footprint.layers) * footprint.held * footprint.record / card.bandwidth + max(0, pushed) / card.link


def with_staging(footprint: RankFootprint, berths: int) -> RankFootprint:
    """Add buffers for streaming what a cache of so many berths lacks."""
    if (split := footprint.experts) is None:
        return footprint
    layers, most = len(footprint.layers), replace(split, staging=footprint.held)
    staging = experts.staging_berths(most, experts.STREAMED_STEP, layers * footprint.held - berths, layers)
    return replace(footprint, experts=replace(split, staging=staging))


def borrowing_capacity(
    footprints: Sequence[RankFootprint], budgets: Sequence[int], settings: Settings, step: int, snapshots: int
) -> tuple[Capacity, list[RankFootprint]]:
    """Return the capacity, with at least so many snapshots on the cards, and the footprints with their caches.

    The least capacity must fit.
    """
    config = footprints[0].census.config
    least = least_capacity(config, settings, largest_page(footprints))
    whole = settings.max_model_len or config.positions
    choices = list(_choices(footprints, budgets, settings, least, step, snapshots))
    lengths = [capacity.context_tokens for capacity, _ in choices]
    for enough in whole, _LONG_CONTEXT, max(lengths) // 2:
        # Without the whole context, the buffers for streaming are not worth their room.
        fit = (each for each, length in zip(choices, lengths, strict=True) if length >= min(whole, enough))
        if found := next((each for each in fit if enough == whole or not _streams(each[1])), None):
            break
    assert found is not None  # the last choice is the least capacity
    capacity, chosen = found
    capacity = replace(capacity, max_model_len=min(whole, capacity.context_tokens))
    return capacity, [_filled(own, budget, capacity) for own, budget in zip(chosen, budgets, strict=True)]


def give_homes(
    plan: Plan, footprints: Sequence[RankFootprint], rank_devices: Sequence[RankDevice], settings: Settings
) -> Plan:
    """Pin twice the experts that may have to leave a card, so that the cache can choose the least used of them.

    Only the first half comes before prefixes. A node that cannot pin even that leaves the rest in the files.
    """
    stages, census = list(plan.stages), footprints[0].census
    set_aside = snapshots.set_aside(plan, footprints, rank_devices, settings)
    for node, snapshot in snapshots.node_bytes(plan, footprints, rank_devices).items():
        own = {
            index: (footprint, footprint.experts)
            for index, footprint in enumerate(footprints)
            if footprint.experts and rank_devices[stages[index].ranks[0]].node == node
        }
        if not own:
            continue
        # These are bytes for one expert of every layer, on every rank, and then the experts of a layer that must leave.
        rows = {index: each.width * len(each.layers) * each.record for index, (each, _) in own.items()}
        leave = {index: max(0, each.held - split.berths // len(each.layers)) for index, (each, split) in own.items()}
        needed = sum(rows[index] * leave[index] for index in own)
        room = tiers.room_to_pin(census, rank_devices, plan, node)
        if (asked := settings.expert_host_memory) is None:
            tables = tiers.table_bytes(census, rank_devices, plan, node, settings)
            if settings.ple_host_memory is not None:  # what a flag gives to others comes first
                room, tables = room - tables, 0
            least = min(needed, max(0, room - snapshots.before_experts(snapshot, settings)))
            spare = room - set_aside[node]
            allowed = max(least, min(2 * needed, spare - tables if spare - tables >= needed else spare))
        else:
            allowed = min(asked, sum(rows[index] * each.held for index, (each, _) in own.items()))
        for index, (each, split) in own.items():
            pinned = min(each.held, leave[index] * allowed // needed if needed else 0)
            if pinned < leave[index] and asked is None:  # the reader and its landing then need some of the room
                reader = each.width * (tiers.READER + 2 * (each.held - pinned + 16) * max(each.records))
                pinned = max(0, pinned - ceil(reader / rows[index]))
            stages[index] = replace(
                stages[index], experts=replace(split, pinned=pinned, in_files=pinned < leave[index])
            )
        plan = replace(plan, stages=tuple(stages))
        if asked and tiers.host_besides_tables(census, rank_devices, plan, node) > tiers.free_on_node(
            rank_devices, node
        ):
            error = SettingsError(
                f"{setting('expert_host_memory')} is {gib(asked)}, and node {node} has {gib(room)} to spare. "
                "Lower it, or leave it out."
            )
            raise blame(node if rank_devices[-1].node else None, error)
    return plan


def _choices(
    footprints: Sequence[RankFootprint], budgets: Sequence[int], settings: Settings, least: Capacity, step: int,
    snapshots: int,
) -> Iterator[tuple[Capacity, Sequence[RankFootprint]]]:  # fmt: skip
    """Yield capacities, from the fastest to the leanest, each with as many pages as fit."""
    positions, size = footprints[0].census.config.positions, least.page_size
    # What would be left beside all the experts goes to sequences, in the usual shares. A large step borrows the rest.
    spares = [(own, _spare(own, budget)) for own, budget in zip(footprints, budgets, strict=True)]
    rooms = [(own, spare - min(own.workspace(step), int(WORKSPACE_SHARE * spare))) for own, spare in spares]
    slots = min(MOST_SLOTS, max(SLOTS, min(room // SLOT_PARTS // own.slot - 1 for own, room in rooms)))
    snapshots = min(MOST_SNAPSHOTS, max(snapshots, min(room // SNAPSHOT_PARTS // own.snapshot for own, room in rooms)))
    steps = [each for halvings in range(8) if (each := step >> halvings) >= experts.SMALL_STEP]
    wishes = [(each, True, slots, snapshots) for each in steps if each >= min(step, 2 * GOOD_STEP)]
    wishes += [(each, False, slots, snapshots) for each in steps if min(step, GOOD_STEP) <= each < LARGEST_CACHED_STEP]
    wishes += [(each, False, 1, min(snapshots, 2)) for each in steps if each == GOOD_STEP]
    for tokens, streams, sequences, saved in [*wishes, (least.step_tokens, False, 1, 0)]:
        tokens = settings.max_num_batched_tokens or max(tokens, least.step_tokens)
        sequences = settings.max_num_seqs or min(sequences, tokens)
        capacity = replace(
            least, slots=sequences + 1, step_tokens=tokens, snapshots=saved * settings.enable_prefix_caching
        )
        if not settings.kv_cache_memory_bytes:
            length = settings.max_model_len or positions
            capacity = replace(capacity, pages=ceil(min(sequences * length, positions) / size) + 1)
        chosen = [
            with_staging(own, _berths(own, budget, capacity)) if streams else own
            for own, budget in zip(footprints, budgets, strict=True)
        ]
        short = [(own, sum(own.usage(capacity).values()) - budget) for own, budget in zip(chosen, budgets, strict=True)]
        pages = capacity.pages - max(ceil(max(0, excess) / max(1, own.page)) for own, excess in short)
        if pages >= least.pages:
            yield replace(capacity, pages=pages), chosen


def _streams(footprints: Sequence[RankFootprint]) -> bool:
    return any(own.experts and own.experts.staging for own in footprints)


def _berths(footprint: RankFootprint, budget: int, capacity: Capacity) -> int:
    assert footprint.experts is not None
    return footprint.experts.berths + (budget - sum(footprint.usage(capacity).values())) // footprint.record


def _filled(footprint: RankFootprint, budget: int, capacity: Capacity) -> RankFootprint:
    """Give the cache all that the capacity leaves. A stage with room for all its experts needs none."""
    assert footprint.experts is not None
    if sum((plain := replace(footprint, experts=None)).usage(capacity).values()) <= budget:
        return plain
    kept = plain.text_workspace(experts.SMALL_STEP) + plain.sent_bytes(capacity.step_tokens)
    lent = max(0, plain.workspace(capacity.step_tokens) - kept) // plain.record
    split = replace(footprint.experts, berths=_berths(footprint, budget, capacity), workspace=lent)
    return replace(footprint, experts=split)
