"""Divides what the weights leave among workspace, slots and pages. The tightest stage decides for all."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from flashover.plan.memory import RankFootprint, page_size
from flashover.plan.types import Capacity
from flashover.spec.config import ModelConfig
from flashover.spec.errors import SettingsError
from flashover.spec.naming import setting
from flashover.spec.settings import Settings

MOST_SLOTS = 64  # unless the user asks for more
_SMALLEST_STEP, LARGEST_STEP = 256, 8192
# Of the room that the weights leave, a step's workspace may take this much. Slots then take up to one part in 3 of the
# rest, and snapshots one in 16.
WORKSPACE_SHARE, SLOT_PARTS, SNAPSHOT_PARTS = 0.4, 3, 16
_CACHED_CONTEXTS = 8  # that pages are allocated for, beside those of the slots, where memory is plentiful
MOST_SNAPSHOTS = 4  # on the cards


def least_capacity(
    config: ModelConfig, settings: Settings, page: int, context: int = 1, slots: int = 1, step: int = _SMALLEST_STEP
) -> Capacity:
    """What the settings demand, with the given figures where they are silent. `page` is the largest stage's.

    Settings that name no number of drafts get only lookups.
    """
    size = page_size(config)
    length, slots = settings.max_model_len or context, settings.max_num_seqs or slots
    pages = max(ceil(length / size), (settings.kv_cache_memory_bytes or 0) // page)
    step = settings.max_num_batched_tokens or max(step, slots)
    drafts = settings.speculative_tokens
    return Capacity(slots + 1, pages + 1, size, length, step, drafts or 0, only_lookups=drafts is None)


def largest_capacity(config: ModelConfig, settings: Settings) -> Capacity:
    """What the settings would get on cards with memory to spare, but with pages for only one sequence."""
    return least_capacity(
        config, replace(settings, kv_cache_memory_bytes=None), 1, config.positions, MOST_SLOTS, LARGEST_STEP
    )


def choose_capacity(
    footprints: Sequence[RankFootprint], budgets: Sequence[int], settings: Settings, step: int
) -> Capacity:
    """The least capacity must fit. `step` is the most tokens in a step that the cards would like."""
    config, page = footprints[0].census.config, largest_page(footprints)
    least = least_capacity(config, settings, page)
    spare = [budget - sum(footprint.fixed.values()) for footprint, budget in zip(footprints, budgets, strict=True)]

    def crowds(tokens: int) -> bool:
        wanted = replace(least, step_tokens=tokens)
        return any(
            footprint.text_workspace(tokens) > WORKSPACE_SHARE * spare[index]
            or sum(footprint.usage(wanted).values()) > budgets[index]
            for index, footprint in enumerate(footprints)
        )

    while step > least.step_tokens and crowds(step):
        step //= 2
    step = settings.max_num_batched_tokens or max(step, least.step_tokens)
    rooms = [(footprint, spare[index] - footprint.workspace(step)) for index, footprint in enumerate(footprints)]

    affordable = min(
        min(room // SLOT_PARTS, room - least.pages * footprint.page) // footprint.slot for footprint, room in rooms
    )
    slots = settings.max_num_seqs or max(1, min(MOST_SLOTS, step, affordable - 1))
    rooms = [(footprint, room - (slots + 1) * footprint.slot) for footprint, room in rooms]
    snapshots = min(
        min(room // SNAPSHOT_PARTS, room - least.pages * footprint.page) // footprint.snapshot
        for footprint, room in rooms
    )
    snapshots = max(0, min(snapshots, MOST_SNAPSHOTS)) if settings.enable_prefix_caching else 0
    if settings.kv_cache_memory_bytes:
        pages = settings.kv_cache_memory_bytes // page
        if pages < ceil(least.max_model_len / least.page_size):
            raise SettingsError(
                f"{setting('kv_cache_memory_bytes')} is too small for one sequence. "
                f"Raise it to {(least.pages - 1) * page:,}"
                + (f", or lower {setting('max_model_len')}." if settings.max_model_len else ".")
            )
    else:
        fits = [
            (room - snapshots * footprint.snapshot) // footprint.page - 1 for footprint, room in rooms if footprint.page
        ]
        pages = min(fits, default=slots * config.positions)
    length = settings.max_model_len or min(config.positions, pages * least.page_size)
    cached = _CACHED_CONTEXTS if settings.enable_prefix_caching else 0
    pages = min(pages, (slots + cached) * ceil(length / least.page_size))
    return replace(least, slots=slots + 1, pages=pages + 1, max_model_len=length, step_tokens=step, snapshots=snapshots)


def largest_page(footprints: Sequence[RankFootprint]) -> int:
    return max(1, *(footprint.page for footprint in footprints))
