"""A runner's warm-up without a card or weights, which fills the compile cache with exactly what a boot will ask for."""

from collections.abc import Container
from dataclasses import replace

import torch
from torch import Tensor

from flashover.comm.group import Group
from flashover.comm.small_sums import SmallSums
from flashover.kernels.compile_cache import CompileCache
from flashover.kernels.kernel_set import Kernels
from flashover.model.expert_cache import ExpertCache
from flashover.model.loading import Loader
from flashover.model.stage import Stage
from flashover.plan.capacity import largest_capacity
from flashover.plan.offloading import LARGEST_CACHED_STEP
from flashover.plan.planner import choose_dtype, drafts_to_try
from flashover.plan.sharding import why_not_shard
from flashover.plan.types import Capacity, Plan, RankDevice, StagePlan, TableSplit
from flashover.precompile.stand_ins import META, ShapeWeights, shape_store, shape_tables
from flashover.precompile.targets import card_for, compiling_card, compiling_kernels
from flashover.runner.lanes import Lanes, Progress
from flashover.spec.census import Census
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings
from flashover.spec.shapes import layer_module


class _Unconnected(Group):
    def sum(self, parts: Tensor) -> Tensor:
        return parts if self.width == 1 else parts.sum(0, keepdim=True, dtype=torch.float32)

    def join_columns(self, own: Tensor, out: Tensor) -> Tensor:
        return out


def compile_ahead(census: Census, architecture: str, settings: Settings, progress: Progress) -> CompileCache:
    """Cover the widths that the settings name, or else every one that the model allows."""
    widths = settings.tensor_parallel_size or tuple(n for n in (1, 2, 4, 8) if not why_not_shard(census.config, n))
    widths = tuple(dict.fromkeys(widths)) if isinstance(widths, tuple) else (widths,)
    for width in widths:
        if reason := why_not_shard(census.config, width):
            raise SettingsError(f"A stage cannot span {width} cards: {reason}. Choose another --tensor-parallel-size.")
    cache, census = CompileCache(settings.cache_dir), distinct_layers(census)
    drafts = drafts_to_try(census, settings)[0] or settings.speculative_tokens
    capacity = largest_capacity(census.config, replace(settings, speculative_tokens=drafts))
    cached_capacity = replace(capacity, step_tokens=settings.max_num_batched_tokens or LARGEST_CACHED_STEP)
    kernels, sm = compiling_kernels(architecture, census, cache, settings), card_for(architecture).sm
    dtype = choose_dtype(census, RankDevice(True, 0, 0, 0, architecture, bfloat16=not 0 < sm < 80), settings)
    runs: list[tuple[int, Container[int]]] = [(width, ()) for width in widths]
    runs.append((widths[0], census.ple_tables))  # rows in files take other kernels, the same at every width
    for done, (width, in_files) in enumerate(runs):
        progress(f"Compiling for {architecture}", done, len(runs))
        rehearse(census, kernels, dtype, width, capacity, in_files, settings)
        if not in_files:  # the card is not known here, and so neither is whether it holds all the experts
            rehearse(census, kernels, dtype, width, cached_capacity, in_files, settings, cached=True)
        if settings.speculative_tokens is None:  # nor whether it has room for any drafts. Without, rings are shorter
            plain = replace(cached_capacity, drafts=0, only_lookups=False)
            rehearse(census, kernels, dtype, width, plain, in_files, settings, cached=True)
        rehearse_sums(architecture, census.config.hidden, dtype, width)
    progress(f"Compiling for {architecture}", len(runs), len(runs))
    return cache


def rehearse_sums(architecture: str, hidden: int, dtype: str, width: int) -> None:
    if width > 1 and (card := compiling_card(architecture)).sm:
        SmallSums(Group(0, width), card, hidden, getattr(torch, dtype), META).compile()


def rehearse(
    census: Census, kernels: Kernels, dtype: str, width: int, capacity: Capacity, in_files: Container[int],
    settings: Settings, cached: bool = False,
) -> Lanes:  # fmt: skip
    """Warm up the first rank of one stage that holds every layer. Other stages need none but its kernels.

    `in_files` names the layers whose PLE rows come through the worker. `cached` keeps the experts in a cache.
    """
    layers = census.config.layers
    splits = {layer: TableSplit(0, 0, int(layer in in_files)) for layer in census.ple_tables}
    tables = shape_tables(census, Plan((StagePlan(0, layers, (0,), dtype),), capacity, splits))
    source, group = ShapeWeights(census), _Unconnected(0, width)
    loader = Loader(census, source, getattr(torch, dtype), kernels, tables, group, settings)
    if cached:
        store = shape_store(census, group.share(census.config.experts.count), kernels, loader.dtype)
        loader = replace(loader, expert_cache=ExpertCache(store, kernels))
    lanes = Lanes(Stage(loader, range(layers), capacity, lambda *_: None), capacity, META)
    lanes.warm_up(lambda *_: None)
    return lanes


def distinct_layers(census: Census) -> Census:
    """Keep one layer of each kind, since like layers share their kernels."""
    config = census.config
    kinds = {}
    for layer, mixer in enumerate(config.mixers):
        dense = census.dense.get(layer_module(config, layer), {})
        kinds[mixer, census.experts[layer], census.ple_tables.get(layer), tuple(dense.items())] = dense
    mixers, experts, tables, _ = zip(*kinds, strict=True)
    ple_tables = {layer: table for layer, table in enumerate(tables) if table}
    config = replace(config, mixers=mixers, ple=replace(config.ple, layers=tuple(ple_tables)))
    moved = {layer_module(config, layer): dense for layer, dense in enumerate(kinds.values()) if census.dense}
    return replace(census, config=config, experts=experts, ple_tables=ple_tables, dense={**census.dense, **moved})
