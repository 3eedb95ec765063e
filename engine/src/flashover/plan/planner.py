"""Turns a checkpoint's census, the cards and the settings into a plan. `serve` and `plan` both call it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import ceil, inf
from operator import ge
from typing import Any

from flashover.plan import offloading, roofline, snapshots, speed, tiers
from flashover.plan.capacity import LARGEST_STEP, MOST_SNAPSHOTS, choose_capacity, largest_page, least_capacity
from flashover.plan.depth import DEFAULT_DRAFTS
from flashover.plan.memory import RankFootprint
from flashover.plan.stages import Ranks, deal_layers, groupings, listed_layers
from flashover.plan.tower import picture_tokens
from flashover.plan.types import Capacity, Plan, RankDevice, StagePlan
from flashover.spec.cards import LINKS, recognise
from flashover.spec.census import Census
from flashover.spec.errors import CheckpointError, SettingsError
from flashover.spec.formats import NVFP4, ExpertFormats
from flashover.spec.naming import setting
from flashover.spec.settings import Settings
from flashover.spec.units import gib

_MORE_CARDS = 15  # how many to try adding, when nothing fits
_LEAST_GAIN = 1.05  # that drafts must promise, where their misses make the estimate uncertain
_LOOKUPS_COST = 1.02  # the most that a plain step may take, where lookups take the room of some experts
_UNIFIED_EXTRA = 24 << 30  # that a card takes beyond the weights, where the rest caches the table's files
_UNIFIED_LEFT = 12 << 30  # that it leaves to the host in any case
_WORTH_ROWS = 1 << 30  # the least spare memory of a card that is given to a table's rows
_KEPT_PAGES = 0.97  # the least share of the pages that the tower leaves
_GROWS_WITH = {
    "max_model_len": lambda capacity: capacity.max_model_len,
    "max_num_seqs": None,
    "max_num_batched_tokens": lambda capacity: capacity.step_tokens,
    "kv_cache_memory_bytes": None,
    "gpu_memory_utilization": None,
    "ple_device_memory": None,
    "expert_device_memory": None,
    "stage_layers": None,
    "speculative_tokens": lambda capacity: capacity.drafts,
}


class _Shortfall(SettingsError):
    """The cards are too small. `plan` adds what would fit."""


def plan(census: Census, rank_devices: Sequence[RankDevice], settings: Settings, explain: bool = True) -> Plan:
    """Use every machine and fill in whatever the settings leave open, or say what is missing and what would fit."""
    if (settings.max_model_len or 0) > census.config.positions:
        raise SettingsError(
            f"{setting('max_model_len')} is {settings.max_model_len:,}, but the model has "
            f"{census.config.positions:,} positions. Lower it, or raise max_position_embeddings (with YaRN) "
            f"through {setting('hf_overrides')}."
        )
    rank_devices = [with_speeds(rank_device) for rank_device in rank_devices]
    try:
        return first_fit(census, rank_devices, settings)
    except _Shortfall as short:
        if settings.max_image_tokens is None and picture_tokens(census, settings):
            # A tower that nobody asked for gives way, and is not what a refusal is about.
            return plan(census, rank_devices, replace(settings, language_model_only=True), explain)
        if not explain:
            raise
        changes = list(_remedies(census, rank_devices, settings))
        remedy = f"It would fit with {', or with '.join(changes)}." if changes else "Use cards with more memory."
        raise SettingsError(f"{short} {remedy}") from None


def drafts_to_try(census: Census, settings: Settings) -> tuple[int, ...]:
    """Speculation that nobody asked for gives way, if the MTP layer is what does not fit."""
    asked = settings.speculative_tokens
    if asked != 0 and census.mtp_fault:
        raise CheckpointError(
            f"{census.mtp_fault} To serve without the MTP layer, pass {setting('speculative_tokens')} 0."
        )
    if asked and not census.mtp:
        raise SettingsError(
            f"This checkpoint has no MTP layer to draft with. Leave {setting('speculative_tokens')} out."
        )
    return (DEFAULT_DRAFTS, 0) if asked is None and census.mtp else (asked or 0,)


def with_speeds(rank_device: RankDevice) -> RankDevice:
    """A card that the catalogue lacks is taken for a middling one, or for a slow one if it has little memory."""
    if rank_device.bandwidth:
        return rank_device
    card = recognise(rank_device.name, rank_device.total)
    share = min(1.0, rank_device.total / (24 << 30)) if rank_device.gpu else 1.0
    guess = share * 1e12, share * 150e12, LINKS[4]
    bandwidth, products, link = (card.bandwidth, card.products, card.link) if card else guess
    return replace(rank_device, bandwidth=bandwidth, products=products, link=link)


def footprint_of(
    census: Census, rank_device: RankDevice, settings: Settings, width: int, layers: range
) -> RankFootprint:
    on_device = {
        layer: rows * census.ple_tables[layer].row_bytes for layer, rows in tiers.device_rows(census, settings).items()
    }
    dtype = choose_dtype(census, rank_device, settings)
    savings = settings.dense_dtype == "int8", settings.kv_cache_dtype == "int8", settings.draft_vocabulary
    return RankFootprint(
        census, layers, width, dtype, rank_device.gpu, on_device, settings.speculative_tokens or 0, *savings,
        picture_tokens=picture_tokens(census, settings), tower_on_card=not rank_device.gpu,
        only_lookups=settings.speculative_tokens is None,
    )  # fmt: skip


def with_drafts_of(plan: Plan, settings: Settings) -> Settings:
    """No number stands for lookups alone, since 0 turns those off too."""
    return replace(settings, speculative_tokens=None if plan.capacity.only_lookups else plan.capacity.drafts)


def footprints_of(
    census: Census, rank_devices: Sequence[RankDevice], settings: Settings, plan: Plan
) -> list[RankFootprint]:
    """Those of a finished plan, one for each stage."""
    settings = replace(with_drafts_of(plan, settings), language_model_only=not plan.picture_tokens)
    settings = settings if plan.capacity.head_copy else _without_head_copy(census, settings)
    on_device = {layer: split.device * census.ple_tables[layer].row_bytes for layer, split in plan.tables.items()}
    return [
        replace(
            footprint_of(census, rank_devices[stage.ranks[0]], settings, len(stage.ranks), stage.layers),
            table_bytes=on_device,
            experts=stage.experts,
            tower_on_card=stage.tower_on_card,
        )
        for stage in plan.stages
    ]


def first_fit(census: Census, rank_devices: Sequence[RankDevice], settings: Settings) -> Plan:
    """`plan`, for machines that have their speeds, without its slow search for remedies."""
    found = _place_experts(census, rank_devices, settings)
    if found.capacity.drafts or settings.speculative_tokens == 0:
        return found
    return _with_lookups(census, rank_devices, settings, found)


def _with_lookups(census: Census, rank_devices: Sequence[RankDevice], settings: Settings, plain: Plan) -> Plan:
    """They may take the room of a few experts or sequences, but none of the context's."""
    cached = settings.expert_device_memory is not None or any(stage.experts for stage in plain.stages)
    tries = [replace(settings, max_model_len=plain.capacity.max_model_len)]
    if settings.max_num_seqs is None and plain.capacity.slots > offloading.SLOTS:
        tries.append(replace(tries[0], max_num_seqs=offloading.SLOTS - 1))
    for own in tries:
        with suppress(SettingsError):
            found = _fit(census, rank_devices, own, [stage.ranks for stage in plain.stages], cached)
            if _hardly_worse(found, plain):
                # The pages hold more than before, if sequences gave way.
                length = settings.max_model_len or min(found.capacity.context_tokens, census.config.positions)
                return replace(found, capacity=replace(found.capacity, max_model_len=length))
    return plain


def _hardly_worse(ours: Plan, theirs: Plan) -> bool:
    """For text that repeats nothing."""

    def has(plan: Plan) -> tuple[int, ...]:
        own = plan.capacity
        return (
            own.step_tokens,
            min(own.slots, offloading.SLOTS),
            min(own.snapshots + own.host_snapshots, MOST_SNAPSHOTS),
            any(stage.experts and stage.experts.staging for stage in plan.stages),
            not any(stage.experts and stage.experts.in_files for stage in plan.stages),
            not any(table.file for table in plan.tables.values()),
        )

    fast = ours.costs.seconds(1, 0, 0) <= _LOOKUPS_COST * theirs.costs.seconds(1, 0, 0)
    return fast and all(map(ge, has(ours), has(theirs)))


def _place_experts(census: Census, rank_devices: Sequence[RankDevice], settings: Settings) -> Plan:
    """All stay on the cards if that costs nothing else. Otherwise the cards keep a cache of them."""
    drafts = drafts_to_try(census, settings)
    if settings.expert_device_memory is not None:
        return _with_whole_context(census, rank_devices, settings, _with_cache(census, rank_devices, settings, drafts))
    if not rank_devices[0].gpu:
        return _first_grouping(census, rank_devices, settings, drafts, cached=False)
    try:
        plain = _first_grouping(census, rank_devices, settings, drafts, cached=False)
    except _Shortfall:
        return _with_cache(census, rank_devices, settings, drafts)
    if _lacks_nothing(plain.capacity, census, settings, drafts[0]):
        return plain
    # The sequences' slots may have taken the context's room, or the head's copy that of either.
    whole = replace(
        settings, max_model_len=settings.max_model_len or census.config.positions, speculative_tokens=drafts[0]
    )
    untried = [] if settings.max_model_len else [whole]
    for leaner in *untried, _without_head_copy(census, whole):
        if found := _refit(census, rank_devices, settings, leaner, plain, cached=False):
            return found
    with suppress(SettingsError):
        cached = _with_cache(census, rank_devices, settings, drafts)
        return cached if cached.capacity.max_model_len >= plain.capacity.max_model_len else plain
    return plain


def _with_whole_context(census: Census, rank_devices: Sequence[RankDevice], settings: Settings, found: Plan) -> Plan:
    """Beside a cache of a given size, the sequences' slots may have taken the context's room."""
    if settings.max_model_len or found.capacity.max_model_len == census.config.positions:
        return found
    whole = replace(settings, max_model_len=census.config.positions, speculative_tokens=found.capacity.drafts)
    return _refit(census, rank_devices, settings, whole, found, cached=True) or found


def _refit(
    census: Census, rank_devices: Sequence[RankDevice], settings: Settings, leaner: Settings, first: Plan, cached: bool
) -> Plan | None:
    """Plan the first plan's stages again with `leaner` settings. Return that only if it lacks nothing."""
    with suppress(SettingsError):
        found = _fit(census, rank_devices, leaner, [stage.ranks for stage in first.stages], cached)
        if _lacks_nothing(found.capacity, census, settings, leaner.speculative_tokens or 0):
            return found
    return None


def _without_head_copy(census: Census, settings: Settings) -> Settings:
    """Drafts that have a vocabulary read the head itself."""
    return replace(settings, draft_vocabulary=settings.draft_vocabulary or census.config.vocabulary)


def _lacks_nothing(capacity: Capacity, census: Census, settings: Settings, drafts: int) -> bool:
    """Whether each limit is either as it was asked for, or as good as a cache of experts could make it."""
    whole = capacity.max_model_len == census.config.positions
    return bool(
        (whole or settings.max_model_len or settings.kv_cache_memory_bytes)
        and (capacity.step_tokens >= offloading.GOOD_STEP or settings.max_num_batched_tokens)
        and (capacity.slots > offloading.SLOTS or settings.max_num_seqs)
        and capacity.drafts == drafts
    )


def _with_cache(
    census: Census, rank_devices: Sequence[RankDevice], settings: Settings, drafts: tuple[int, ...]
) -> Plan:
    """Drafts that nobody asked for stay only as far as they cost no context, and pay for their misses."""
    fit = partial(_first_grouping, census, rank_devices, settings, cached=True)
    found = fit(drafts)
    if len(drafts) == 1 or not found.capacity.drafts or not any(stage.experts for stage in found.stages):
        return found
    plain, misses = fit((0,)), found.costs.misses
    best = max(range(1, drafts[0] + 1), key=partial(speed.rate, found)) if misses else drafts[0]
    pays = not misses or speed.rate(found, best) >= _LEAST_GAIN * speed.rate(plain)
    if not pays or plain.capacity.max_model_len > found.capacity.max_model_len:
        return plain
    return found if best == drafts[0] else fit((best,))


def _first_grouping(
    census: Census, rank_devices: Sequence[RankDevice], settings: Settings, drafts: tuple[int, ...], cached: bool
) -> Plan:
    shortfalls = []
    for count in drafts:
        for groups in groupings(census.config, rank_devices, settings):
            try:
                return _fit(census, rank_devices, replace(settings, speculative_tokens=count), groups, cached)
            except _Shortfall as short:
                shortfalls.append(short)
    raise shortfalls[-1]


def _fit(
    census: Census, rank_devices: Sequence[RankDevice], settings: Settings, groups: list[Ranks], cached: bool
) -> Plan:
    cards = [rank_devices[ranks[0]] for ranks in groups]
    budgets = [min(_budget(census, rank_devices, rank, settings) for rank in ranks) for ranks in groups]
    footprints = _deal(census, cards, budgets, settings, groups, cached)
    least = least_capacity(census.config, settings, largest_page(footprints))
    stage = max(range(len(groups)), key=lambda stage: sum(footprints[stage].usage(least).values()) - budgets[stage])
    usage = footprints[stage].usage(least)
    if (missing := sum(usage.values()) - budgets[stage]) > 0:
        parts = ", ".join(f"{gib(size)} of {name}" for name, size in usage.items() if size >= 10 << 20)
        raise _Shortfall(
            f"The model does not fit: rank {groups[stage][0]} ({cards[stage].name}) would need "
            f"{gib(missing)} more than the {gib(budgets[stage])} that it may use, for {parts}."
        )
    step = _step_tokens(rank_devices, len(groups))
    finish = partial(_finish, rank_devices, settings, groups, budgets)
    if any(own.experts for own in footprints):
        step = offloading.wanted_step(footprints, budgets, cards[0], step)
    if not cached or settings.expert_device_memory is not None:
        streaming = [offloading.with_staging(own, own.experts.berths if own.experts else 0) for own in footprints]
        if all(sum(own.usage(least).values()) <= budget for own, budget in zip(streaming, budgets, strict=True)):
            footprints = streaming
        return finish(*_place_tower(footprints, budgets, settings, step))
    found = finish(*offloading.borrowing_capacity(footprints, budgets, settings, step, 0))
    if settings.enable_prefix_caching and found.capacity.host_snapshots < snapshots.FEW:
        return finish(*offloading.borrowing_capacity(footprints, budgets, settings, step, MOST_SNAPSHOTS))
    return found


def _place_tower(
    footprints: list[RankFootprint], budgets: list[int], settings: Settings, step: int
) -> tuple[Capacity, list[RankFootprint]]:
    """The tower leaves host memory only for a card on which it costs nothing but a few spare pages."""
    capacity, first = choose_capacity(footprints, budgets, settings, step), footprints[0]
    moved = [replace(first, tower_on_card=True), *footprints[1:]]
    fewer = replace(
        capacity,
        pages=capacity.pages - ceil(max(0, sum(moved[0].usage(capacity).values()) - budgets[0]) / max(1, first.page)),
    )
    needed = max(_KEPT_PAGES * capacity.pages, capacity.max_model_len / capacity.page_size + 2)
    spare = fewer.pages >= needed and not settings.kv_cache_memory_bytes and first.page
    return (fewer, moved) if first.vision and (fewer == capacity or spare) else (capacity, footprints)


def _deal(
    census: Census, cards: list[RankDevice], budgets: list[int], settings: Settings, groups: list[Ranks], cached: bool
) -> list[RankFootprint]:
    """Balance the stages by time, among the divisions that leave room for the longest context."""
    config = census.config

    @cache
    def footprint(stage: int, layers: range) -> RankFootprint:
        own = footprint_of(census, cards[stage], settings, len(groups[stage]), layers)
        return replace(own, experts=offloading.least_split(own, settings)) if cached else own

    def fill(stage: int, layers: range, wish: tuple[int, ...] = ()) -> float:
        own = footprint(stage, layers)
        return sum(own.usage(least_capacity(config, settings, largest_page([own]), *wish)).values()) / budgets[stage]

    def seconds(stage: int, layers: range, wish: tuple[int, ...]) -> float:
        if fill(stage, layers, wish) > 1:
            return inf
        own = footprint(stage, layers)
        time = roofline.decode_bytes(own) / cards[stage].bandwidth
        if (split := own.experts) is None:
            return time
        spare = (1 - fill(stage, layers, (1, *wish[1:]))) * budgets[stage] // own.record
        # A miss counts for more than its time, so that no card lacks experts while another has room for them.
        return time + 8 * speed.stage_time(own, cards[stage], split.berths + split.borrows * int(spare)).link

    if settings.stage_layers:
        runs = listed_layers(settings.stage_layers)
    else:
        # Each wish is a context, a number of slots and a step. The last asks for nothing.
        for wish in (
            *((config.positions >> halvings, offloading.SLOTS if cached else 8, 2048) for halvings in range(6)),
            (),
        ):
            runs = deal_layers(config.layers, len(groups), partial(seconds, wish=wish))
            if all(fill(stage, run, wish) <= 1 for stage, run in enumerate(runs)):
                break
        else:
            runs = deal_layers(config.layers, len(groups), fill)
    return [footprint(stage, run) for stage, run in enumerate(runs)]


def _finish(
    rank_devices: Sequence[RankDevice], settings: Settings, groups: list[Ranks], budgets: list[int], capacity: Capacity,
    footprints: Sequence[RankFootprint],
) -> Plan:  # fmt: skip
    """Divide the hosts' memory, once the cards' is divided."""
    census, taken = footprints[0].census, [sum(own.usage(capacity).values()) for own in footprints]
    spare = [budget - used for budget, used in zip(budgets, taken, strict=True)]
    rank_devices = list(rank_devices)
    for index, ranks in enumerate(groups):
        if spare[index] < _WORTH_ROWS or rank_devices[ranks[0]].unified or not rank_devices[ranks[0]].gpu:
            spare[index] = 0
        for rank in (rank for rank in ranks if rank_devices[rank].unified):
            rank_devices[rank] = replace(rank_devices[rank], host_free=rank_devices[rank].host_free - taken[index])
    stages = (
        StagePlan(own.layers.start, len(own.layers), ranks, own.dtype, tower_on_card=own.tower_on_card)
        for ranks, own in zip(groups, footprints, strict=True)
    )
    found = offloading.give_homes(
        Plan(tuple(stages), capacity, {}, picture_tokens=footprints[0].picture_tokens),
        footprints,
        rank_devices,
        settings,
    )
    set_aside = snapshots.set_aside(found, footprints, rank_devices, settings)
    found = replace(found, tables=tiers.split_tables(census, rank_devices, found, settings, spare, set_aside))
    capacity = snapshots.with_room(found, footprints, rank_devices, settings)
    capacity = replace(capacity, head_copy=settings.draft_vocabulary is None)
    placed = [replace(own, experts=stage.experts) for own, stage in zip(footprints, found.stages, strict=True)]
    cards = [rank_devices[ranks[0]] for ranks in groups]
    passes = (speed.pass_seconds(own, card, capacity) for own, card in zip(placed, cards, strict=True))
    return replace(found, capacity=capacity, pass_seconds=max(passes), costs=speed.step_costs(placed, cards, capacity))


def _remedies(census: Census, rank_devices: Sequence[RankDevice], settings: Settings) -> Iterator[str]:
    """Yield single changes, each found by planning again."""
    for name, reached in _GROWS_WITH.items():
        if getattr(settings, name) is not None:
            with suppress(SettingsError):
                unset: dict[str, Any] = {name: None}
                flag, found = setting(name), first_fit(census, rank_devices, replace(settings, **unset))
                if name == "max_num_seqs":  # a default leaves room for the context, and so is far below the most
                    yield f"{flag} {_most_sequences(census, rank_devices, settings, found.capacity.slots - 1)}"
                else:
                    yield f"{flag} {reached(found.capacity)}" if reached else f"no {flag}"
    free = replace(settings, tensor_parallel_size=None, pipeline_parallel_size=None, stage_layers=None)
    for more in range(free == settings, _MORE_CARDS + 1) if rank_devices[0].gpu and ":" not in settings.device else ():
        with suppress(SettingsError):
            first_fit(census, [*rank_devices, *[rank_devices[-1]] * more], free)
            yield f"{more} more {rank_devices[-1].name}" if more else "the parallel sizes left out"
            break
    if settings.dense_dtype != "int8":
        with suppress(SettingsError):
            first_fit(census, rank_devices, replace(settings, dense_dtype="int8"))
            yield f"{setting('dense_dtype')} int8"
    if picture_tokens(census, settings):
        with suppress(SettingsError):
            first_fit(census, rank_devices, replace(settings, language_model_only=True))
            yield setting("language_model_only")
    if any(formats.gate_up.code_bits > NVFP4.code_bits for formats in census.experts):
        with suppress(SettingsError):
            first_fit(
                replace(census, experts=(ExpertFormats(NVFP4, NVFP4),) * len(census.experts)), rank_devices, settings
            )
            yield "a checkpoint whose experts are NVFP4"


def _most_sequences(census: Census, rank_devices: Sequence[RankDevice], settings: Settings, fitting: int) -> int:
    def too_many(count: int) -> bool:
        with suppress(SettingsError):
            return not first_fit(census, rank_devices, replace(settings, max_num_seqs=count))
        return True

    return fitting + bisect_left(range(fitting + 1, settings.max_num_seqs or 0), True, key=too_many)


def _budget(census: Census, rank_devices: Sequence[RankDevice], rank: int, settings: Settings) -> int:
    rank_device = rank_devices[rank]
    neighbours = sum(other.node == rank_device.node for other in rank_devices)
    if not rank_device.gpu:
        tables = census.embedding.bytes + sum(table.bytes for table in census.ple_tables.values())
        return max(1, (rank_device.free - (tables if tables < rank_device.free else 0)) * 3 // 4 // neighbours)
    allowed = min(rank_device.free, int(rank_device.total * (settings.gpu_memory_utilization or 1.0)))
    if rank_device.unified:
        allowed = min(allowed, rank_device.host_free - _UNIFIED_LEFT)
        if settings.gpu_memory_utilization is None and settings.kv_cache_memory_bytes is None:
            whole = footprint_of(census, rank_device, settings, 1, range(census.config.layers))
            allowed = min(allowed, whole.fixed["weights"] + _UNIFIED_EXTRA)
    return max(1, allowed // (neighbours if settings.shared_card else 1))


def choose_dtype(census: Census, rank_device: RankDevice, settings: Settings) -> str:
    if settings.dtype == "bfloat16" and not rank_device.bfloat16:
        raise SettingsError(
            f"{rank_device.name} has no bfloat16. Pass {setting('dtype')} float16, or leave the flag out."
        )
    if settings.dtype != "auto":
        return settings.dtype
    if not rank_device.gpu:
        return "float32"
    wide = rank_device.bfloat16 and census.config.dtype != "float16" and settings.kernels != "v100"
    return "bfloat16" if wide else "float16"


def _step_tokens(rank_devices: Sequence[RankDevice], stages: int) -> int:
    """Larger steps fill the experts' tiles. Smaller ones suit slow cards, and let one prompt keep every stage busy."""
    if not rank_devices[0].gpu:
        return 512
    return 2048 if stages > 1 else LARGEST_STEP if rank_devices[0].products >= 300e12 else 4096
