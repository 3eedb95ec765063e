"""Fits a spec to one layout with the engine's own planner, and makes the revision that would run there."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import NamedTuple

import msgspec
from pydantic.alias_generators import to_camel

from flashover.plan import planner, snapshots, tiers
from flashover.plan.description import PlanDescription, TierBytes, describe, expected_devices
from flashover.plan.types import Plan, RankDevice
from flashover.spec.census import Census
from flashover.spec.errors import FlashoverError
from flashover.spec.kinds import Bytes
from flashover.spec.naming import as_flag, settings_spelled
from flashover.spec.settings import Settings, declarations
from flashover.spec.units import in_units
from flashover_operator.api import status
from flashover_operator.api.names import Object, dig, name_of
from flashover_operator.api.quantities import amount, limits, mebibytes, requests
from flashover_operator.api.records import Inspection, Revision
from flashover_operator.api.spec import Engine, Spec, Stage, Storage, intent, rolled_out
from flashover_operator.api.values import Values
from flashover_operator.reconcile.discovery import Slice
from flashover_operator.reconcile.layouts import NEARLY_ALL, Layout, Layouts
from flashover_operator.reconcile.observed import Obstacle
from flashover_operator.reconcile.placement import Cluster
from flashover_operator.render.pods import Sizing, engine_template
from flashover_operator.render.podspec import CACHE

_LAUNCHER = 1 << 30  # host memory beside the ranks: the server, the scheduler and the PLE worker
_SHARED_MEMORY = 256 << 20  # NCCL's buffers, for each rank
_SIZES = [name for name, declared in declarations(Settings).items() if isinstance(declared.kind, Bytes)]
_USEFUL_CONTEXT = 32_768  # tokens. Requests that the other replicas take would be refused by one with fewer
_SNAPSHOTS = 32  # their room is all that prefixes get unasked, since other pods could use what a pod requests


class Fit(NamedTuple):
    revision: Revision
    facts: PlanDescription
    starved: str | None  # why the user's limit or request is too low for it

    @property
    def merit(self) -> tuple[float, ...]:
        facts, experts = self.facts, self.facts["experts"]
        if self.revision.small:
            return facts["max_model_len"], facts["estimate"]["decode"]
        always = experts["least_device"] == experts["total"]
        return not facts["ple"]["file"], facts["max_model_len"], always, len(facts["stages"]) == 1


class Fitter:
    def __init__(self, resource: Object, spec: Spec, inspection: Inspection, cluster: Cluster, values: Values) -> None:
        self._resource, self._spec, self._inspection = resource, spec, inspection
        self._cluster, self._images = cluster, values.image
        given = spec.engine.model_dump(include={each.name for each in fields(Settings)}, exclude_none=True)
        given |= {name: str(amount(given[name])) for name in _SIZES if name in given}
        if spec.engine.prefix_cache_size:
            given["prefix_cache_dir"] = f"{CACHE}/prefixes"
        try:
            with settings_spelled(_as_field):
                self._census = inspection.census(spec.engine.hf_overrides)
                self.settings = Settings(**given)
        except FlashoverError as error:
            raise Obstacle("InvalidSpec", str(error)) from None
        self.layouts = Layouts(spec, cluster, self._census)
        self._made: dict[str, Fit] = {}  # one pass may ask for the same layout beside many sets of replicas
        self.outline = _outline(resource, spec, inspection, values)

    def fit(self, listed: Layout, order: list[int], settings: Settings, explain: bool = False) -> Fit:
        """`order` arranges the listed pods. With `explain`, a refusal also says what would fit."""
        if (key := repr((listed, order, settings))) not in self._made:
            self._made[key] = self._make(listed, order, settings, explain)
        return self._made[key]

    def _make(self, listed: Layout, order: list[int], settings: Settings, explain: bool) -> Fit:
        layout, source = [listed[at] for at in order], self.outline.source
        rank_devices = [
            rank_device for pod, stage in enumerate(layout) for rank_device in self._rank_devices(stage, pod)
        ]
        kinds, gpu = [self._cluster.types[stage.node_type] for stage in layout], rank_devices[0].gpu
        if len({kind.cards and kind.resource for kind in kinds}) > 1:
            raise Obstacle("InvalidSpec", "The stages must all be on one maker's GPUs, or all on CPUs.")
        if len(rank_devices) > 1 and any(isinstance(kind, Slice) for kind in kinds):
            raise Obstacle("InvalidSpec", "MIG slices cannot work together. Ask for one, or for whole cards.")
        settings = replace(settings, device="cuda" if gpu else "cpu")
        if (listed_stages := len(settings.stage_layers or ())) and len(rank_devices) % listed_stages:
            raise Obstacle(
                "DoesNotFit",
                f"engine.stageLayers lists {listed_stages} stages, and {len(rank_devices)} "
                f"card{'s' * (len(rank_devices) > 1)} cannot be shared evenly among them. Correct it, or leave it out.",
            )
        if isinstance(plan := _plan(msgspec.json.encode(self._census), tuple(rank_devices), settings, explain), str):
            raise Obstacle("DoesNotFit", plan)
        if settings.snapshot_host_memory is None:
            capacity = replace(plan.capacity, host_snapshots=min(plan.capacity.host_snapshots, _SNAPSHOTS))
            plan = replace(plan, capacity=capacity)
        facts = describe(self._census, rank_devices, settings, plan)
        settings, memory = self._host_memory(rank_devices, settings, plan, facts["host_memory"])
        if not any(kind.mixed for kind in kinds):  # where they are mixed, only the engine learns the cards' order
            widths, layers = zip(*((len(stage.ranks), stage.layer_count) for stage in plan.stages), strict=True)
            settings = replace(settings, tensor_parallel_size=widths, stage_layers=layers)

        templates, pods, starved, in_files = [], [], None, facts["ple"]["file"] + facts["experts"]["file"]
        for pod, (stage, kind) in enumerate(zip(layout, kinds, strict=True)):
            own = [each for each in facts["stages"] if rank_devices[each["ranks"][0]].node == pod]
            gpus = len(self.layouts.cards(stage)) or stage.gpus or 1
            shared = _SHARED_MEMORY * gpus
            needed = memory[pod] + _LAUNCHER + shared if gpu else amount(kind.memory)
            # What a unified card takes is the node's memory too. The engine sizes that by what it finds, or by a limit.
            unified = sum(each["peak_memory"] for each in own if rank_devices[each["ranks"][0]].unified)
            capped = not (gpu and (in_files or unified))
            sizing = Sizing(stage.node_type, kind, gpus, needed + unified, shared, capped)
            templates.append(engine_template(name_of(self._resource), self._spec, settings, sizing, self._images))
            starved = starved or _overridden(templates[-1].spec, sizing, memory[pod] if gpu else 0)
            needed = requests(templates[-1].spec)["memory"]
            pods.append(
                status.PlannedPod(
                    node_type=stage.node_type,
                    gpus=gpus if kind.resource else 0,
                    layers=[f"{each['first_layer']}-{each['first_layer'] + each['layers'] - 1}" for each in own],
                    card_memory=in_units(max(each["peak_memory"] for each in own)),
                    host_memory=in_units(needed),
                )
            )
        if source.claim_names:
            source = source.model_copy(update={"claim_names": [source.claim_names[at] for at in order]})
        experts = facts["experts"]
        shown = status.Plan(
            summary=",".join(f"{pod.gpus}x{pod.node_type}" if pod.gpus else pod.node_type for pod in pods),
            stages=pods,
            ple=_tiers(facts["ple"]),
            experts=None if experts["device"] >= NEARLY_ALL * experts["total"] else _tiers(experts),
            max_model_len=facts["max_model_len"],
            max_num_seqs=facts["max_num_seqs"],
            context_tokens=facts["context_tokens"],
        )
        least = min(_USEFUL_CONTEXT, settings.max_model_len or self._census.config.positions)
        if shown.experts and not self._spec.stages and shown.max_model_len < least:
            raise Obstacle(
                "DoesNotFit",
                f"A replica on {shown.summary} would have only {shown.max_model_len:,} tokens of context. "
                "To accept that, set engine.maxModelLen to no more, or list the stages.",
            )
        revision = self.outline.model_copy(update={"source": source, "plan": shown, "templates": templates})
        return Fit(revision, facts, starved)

    def _host_memory(
        self, rank_devices: Sequence[RankDevice], settings: Settings, plan: Plan, total: int
    ) -> tuple[Settings, list[int]]:
        """Return settings that hold the engine to the plan's host memory, and each pod's part of the total."""
        census, held = self._census, planner.with_drafts_of(plan, settings)
        footprints = planner.footprints_of(census, rank_devices, settings, plan)
        saved = [
            plan.capacity.host_snapshots * size
            for size in snapshots.node_bytes(plan, footprints, rank_devices).values()
        ]
        pinned = [0] * len(saved)
        for layer, split in plan.tables.items():
            home = next(rank_devices[stage.ranks[0]].node for stage in plan.stages if layer in stage.layers)
            pinned[home] += split.pinned * census.ple_tables[layer].row_bytes
        own = [tiers.host_besides_tables(census, rank_devices, plan, pod) + rows for pod, rows in enumerate(pinned)]
        each_rank = (total - sum(own) - sum(saved)) // len(rank_devices)
        for rank_device in rank_devices:
            own[rank_device.node] += each_rank
        if not rank_devices[0].gpu:  # the engine divides a CPU pod's limit by itself
            return settings, own
        held = replace(held, ple_host_memory=max(pinned), snapshot_host_memory=max(saved))
        experts = [0] * len(saved)
        for stage in plan.stages:
            experts[rank_devices[stage.ranks[0]].node] += tiers.pinned_experts(census, stage)
        if any(stage.experts for stage in plan.stages):
            held = replace(held, expert_host_memory=max(experts))
        # Each flag is one figure, which every node must have room for.
        return held, [size + max(saved) + max(experts) - pinned for size, pinned in zip(own, experts, strict=True)]

    def _rank_devices(self, stage: Stage, pod: int) -> list[RankDevice]:
        """Host memory is taken to be ample here. Placement is what holds it against the nodes."""
        if cards := self.layouts.cards(stage):
            return [replace(rank_device, node=pod) for rank_device in expected_devices(cards, None)]
        memory = max(1, amount(self._cluster.types[stage.node_type].memory) - _LAUNCHER)
        return [RankDevice(gpu=False, total=memory, free=memory, host_free=memory, node=pod)]


def _tiers(sizes: TierBytes) -> str:
    return ", ".join(f"{tier} {in_units(sizes[tier])}" for tier in ("file", "pinned", "device") if sizes[tier])


def _outline(resource: Object, spec: Spec, inspection: Inspection, values: Values) -> Revision:
    """What all revisions of the spec share. The chart's storage class is written in, and holds until a rollout."""
    source, cache = spec.model, spec.cache
    if name := values.storage_class_name:
        storage = source.storage or Storage()
        storage = storage.model_copy(update={"storage_class_name": storage.storage_class_name or name})
        source = source.model_copy(update={"storage": storage})
        cache = cache.model_copy(update={"storage_class_name": cache.storage_class_name or name})
    if prefixes := spec.engine.prefix_cache_size:
        cache = cache.model_copy(update={"size": mebibytes(amount(cache.size) + amount(prefixes))})
    return Revision(
        intent=intent(resource["spec"]),
        spec=rolled_out(resource["spec"]),
        values=values.digest,
        inspected=spec.model.identity,
        source=source,
        commit=inspection.commit,
        size=inspection.size,
        cache=cache,
        plan=status.Plan(summary="", stages=[], ple="", max_model_len=0, max_num_seqs=0, context_tokens=0),
        templates=[],
    )


def _overridden(pod: Object, sizing: Sizing, least_memory: int) -> str | None:
    """Refuse resources in podOverrides that cannot work. Where a leaner plan might, return why this one cannot."""
    try:
        requests(pod)
        limits(pod)
    except (ValueError, AttributeError, TypeError) as error:
        raise Obstacle("InvalidSpec", f"podOverrides has resources that cannot be read: {error}") from None
    engine = {"containers": pod["containers"][:1]}
    asked, most = requests(engine), limits(engine)
    if sizing.kind.cards and 0 < (cards := most[sizing.kind.resource or ""]) < sizing.gpus:
        raise Obstacle("InvalidSpec", f"podOverrides leaves {cards} of {sizing.gpus} GPUs. Use stages to choose them.")
    if 0 < (whole := amount(str(dig(pod, "resources", "limits", "memory", default=0)))) < requests(pod)["memory"]:
        words = f"The pod needs {in_units(requests(pod)['memory'])} of memory, above its limit of {in_units(whole)}."
        return f"{words} Raise the limit in podOverrides."
    if not 0 < most["memory"] < (needed := max(asked["memory"], least_memory)):
        if least_memory and asked["memory"] < sizing.memory:  # the node is chosen by the request
            words = f"The engine needs {in_units(sizing.memory)} of memory, and requests {in_units(asked['memory'])}."
            return f"{words} Raise the request in podOverrides."
        return None
    words = f"The engine needs {in_units(needed)} of memory, which is above its limit of {in_units(most['memory'])}."
    if asked["memory"] > max(most["memory"], amount(mebibytes(sizing.memory))):
        raise Obstacle("InvalidSpec", f"{words} Lower the request in podOverrides, or raise the limit with it.")
    return f"{words} Raise the limit in podOverrides."


@lru_cache(maxsize=1024)
def _plan(encoded_census: bytes, rank_devices: tuple[RankDevice, ...], settings: Settings, explain: bool) -> Plan | str:
    """Finding what would fit can take seconds, so it is done only for the layout that is reported, and only once."""
    census = msgspec.json.decode(encoded_census, type=Census)
    try:
        with settings_spelled(_as_field):
            return planner.plan(census, rank_devices, settings, explain)
    except FlashoverError as error:
        return str(error)


def _as_field(name: str) -> str:
    """The reader of the planner's messages has a resource, and no command line."""
    return f"engine.{to_camel(name)}" if name in Engine.model_fields else as_flag(name)
