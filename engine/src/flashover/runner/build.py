"""Builds one rank's runner: joins the other ranks, loads its stage, and warms it up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path

import torch

from flashover.checkpoint.fingerprint import fingerprint, last_changes
from flashover.checkpoint.opening import Checkpoint
from flashover.comm.group import Group
from flashover.comm.world import World
from flashover.kernels.compile_cache import CompileCache
from flashover.kernels.kernel_set import Kernels
from flashover.kernels.select import kernels_for
from flashover.model.expert_cache import ExpertCache
from flashover.model.loading import Loader
from flashover.model.stage import Stage
from flashover.model.tower import Tower
from flashover.offload.expert_store import ExpertStore
from flashover.offload.opening import open_tables
from flashover.offload.pinned import finish_work
from flashover.plan.snapshots import DISK_SIZE
from flashover.plan.types import Place, Plan, StagePlan
from flashover.runner.device import choose_device, device_name
from flashover.runner.lanes import Lanes, Progress
from flashover.runner.measure.imposed import Imposer
from flashover.runner.prefix_files import FORMAT, PrefixFiles
from flashover.runner.runner import Runner
from flashover.runner.viewer import Viewer
from flashover.spec.settings import Settings
from flashover.spec.units import gib
from flashover.weights import open_weights
from flashover.wire.activity import WAITING
from flashover.wire.copies import Entry
from flashover.wire.startup import NOTHING_IMPOSED, Imposed


@dataclass(frozen=True)
class Built:
    runner: Runner
    cache: CompileCache
    summary: list[str]  # sentences for the log
    warm: bool  # the compile cache had everything that this boot needed
    token_seconds: float  # in the warm-up's largest step, and 0 on a CPU
    files: PrefixFiles | None
    entries: list[Entry]


def build(
    settings: Settings,
    checkpoint: Checkpoint,
    progress: Progress,
    plan: Plan,
    place: Place,
    kernels: Kernels | None = None,
    imposed: Imposed = NOTHING_IMPOSED,
) -> Built:
    """It returns once every rank of the plan is ready."""
    device, own = choose_device(settings.device, place.position), plan.stage_of(place.rank)
    cache, dtype, gpu = CompileCache(settings.cache_dir), getattr(torch, own.dtype), device.type == "cuda"
    kernels = kernels or kernels_for(device, checkpoint.census, settings, cache)
    world = World(plan, place, device, shared_card=settings.shared_card)
    sums_summary, check_sums = choose_sums(world, checkpoint.config.hidden, dtype, device)
    source = open_weights(checkpoint, device)
    tables = open_tables(checkpoint, source, plan, place, device)
    always_drafted = checkpoint.special_tokens() if settings.draft_vocabulary else frozenset()
    experts = _open_experts(checkpoint, own, world.group, kernels, device)
    loader = Loader(checkpoint.census, source, dtype, kernels, tables, world.group, settings, always_drafted, experts)
    stage = Stage(loader, own.layers, plan.capacity, progress)
    vision, viewer = checkpoint.census.vision if plan.picture_tokens else None, None
    if vision and place.rank == 0:
        tower = Tower(vision, checkpoint.config.hidden, source, dtype, own.tower_on_card)
        viewer = Viewer(tower, checkpoint.config.hidden, plan.picture_tokens)
    del source, loader  # and with them the pinned buffers that the weights came through
    lanes = Lanes(stage, plan.capacity, device, pictures=vision is not None)
    runner = Runner(lanes, world, tables, plan, place.rank, check_sums, vision, viewer)
    if imposed != NOTHING_IMPOSED:
        Imposer(runner.lanes, imposed)
    files, entries = _open_prefixes(settings, checkpoint, plan, place, runner)

    token_seconds = _warm_up(runner, progress) if gpu else 0.0
    if runner.lanes.lending:
        runner.lanes.lending.start()
        finish_work(device)
    check_sums()
    world.sum_on_host(torch.zeros(1))
    if gpu:
        warm = not cache.compiled
    else:
        warm = settings.cache_dir is not None and cache.record_boot(f"{checkpoint.census} {own} {place.rank}")
    compiled = f"Kernels: {cache.compiled} compiled, {cache.reused} from the cache" if gpu else ""
    cached = experts.store.describe(experts.size) if experts else ""
    summary = [*_describe(runner), viewer.summary if viewer else "", cached, tables.summary, sums_summary, compiled]
    return Built(runner, cache, list(filter(None, summary)), warm, token_seconds, files, entries)


def choose_sums(world: World, hidden: int, dtype: torch.dtype, device: torch.device) -> tuple[str, Callable[[], None]]:
    """Give the group the faster way to add. Return a sentence on it, and a check that raises if a sum failed."""
    if world.group.width == 1 or device.type != "cuda" or torch.version.hip:
        return "", lambda: None
    from flashover.comm.peer_trial import PeerTrial
    from flashover.comm.small_sums import SmallSums
    from flashover.kernels.gpu.card import Card  # Triton is not installed beside a CPU build of torch

    sums = SmallSums(world.group, Card.of(device), hidden, dtype, device)
    with WAITING:
        summary = PeerTrial(sums).run()
    world.group = replace(world.group, small_sum=sums)
    return summary, sums.check


def _open_experts(
    checkpoint: Checkpoint, stage: StagePlan, group: Group, kernels: Kernels, device: torch.device
) -> ExpertCache | None:
    if stage.experts is None:
        return None
    held, dtype = group.share(checkpoint.config.experts.count), getattr(torch, stage.dtype)
    store = ExpertStore(checkpoint.census, stage.layers, held, stage.experts, kernels.arrange_experts, dtype, device)
    if store.files:
        store.files.start(checkpoint, stage.dtype)
    return ExpertCache(store, kernels)


def _open_prefixes(
    settings: Settings, checkpoint: Checkpoint, plan: Plan, place: Place, runner: Runner
) -> tuple[PrefixFiles | None, list[Entry]]:
    """The identity is the same on all of a node's ranks. The tenant is in each entry's own hashes."""
    if settings.prefix_cache_dir is None:
        return None, []
    capacity = plan.capacity
    identity = (
        FORMAT,
        fingerprint(checkpoint),
        last_changes(checkpoint),
        runner.device.type,
        settings.dense_dtype,
        settings.kv_cache_dtype,
        [(stage.first_layer, stage.layer_count, len(stage.ranks), stage.dtype) for stage in plan.stages],
        (capacity.drafts, capacity.page_size, capacity.snapshot_cells, capacity.cell_bytes),
        *["lookups"] * capacity.only_lookups,  # their rings are longer
    )
    digest = blake2b(repr(identity).encode(), digest_size=16).hexdigest()
    files = PrefixFiles(
        Path(settings.prefix_cache_dir).expanduser(), digest, place.rank, runner.snapshots.cells.numpy()
    )
    entries = files.scan()
    if place.card == 0:
        cells = sum(capacity.snapshot_cells if entry.key else len(entry.links) for entry in entries)
        files.share_with_strangers(settings.prefix_cache_size or DISK_SIZE, cells / capacity.disk_cells)
    return files, entries


def _warm_up(runner: Runner, progress: Progress) -> float:
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # torch 2.10 has no public name for it
    runner.world.group.meet()  # a sum through peer memory would not outwait another rank's slow disk
    with WAITING:  # from here on, only a finished part of the warm-up or a compilation shows progress
        if runner.viewer:
            runner.viewer.warm_up()
        token_seconds = runner.lanes.warm_up(progress)
        torch.cuda.synchronize()
    return token_seconds


def _describe(runner: Runner) -> list[str]:
    limits = runner.limits
    disk = f", and {gib(limits.disk_cells * limits.cell_bytes)} on disk" * bool(limits.disk_cells)
    by_layer = f"up to {limits.drafts} drafts a round, and more from the prompt"
    return [
        f"{device_name(runner.device)} in {runner.dtype}: up to {limits.slots} sequences of "
        f"{limits.max_model_len:,} tokens, sharing keys for {limits.pages * limits.page_size:,}",
        f"Speculation: {by_layer if limits.drafts else 'drafts from the prompt only' if limits.depth else 'off'}",
        f"Prefix reuse: {limits.snapshots} snapshot{'s' * (limits.snapshots != 1)} on the device, "
        f"{gib(limits.host_snapshots * limits.snapshot_cells * limits.cell_bytes)} in host memory{disk}",
    ]
