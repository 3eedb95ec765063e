"""Searches layouts, and ever leaner uses of host memory, for the best revision of a spec that can be placed."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from math import ceil

from flashover_operator.api import status
from flashover_operator.api.names import Object
from flashover_operator.api.quantities import Amounts
from flashover_operator.api.records import Inspection, Revision
from flashover_operator.api.spec import Spec, Stage
from flashover_operator.api.status import Replica
from flashover_operator.api.values import Values
from flashover_operator.reconcile.fitting import Fit, Fitter
from flashover_operator.reconcile.layouts import Layout
from flashover_operator.reconcile.observed import Obstacle
from flashover_operator.reconcile.placement import Cluster

_PINNING_STEP = 1 << 30  # bytes. A node that cannot pin all its experts pins a whole number of these


class Planner:
    def __init__(self, resource: Object, spec: Spec, inspection: Inspection, cluster: Cluster, values: Values) -> None:
        self._spec, self._cluster = spec, cluster
        self._fitter = fitter = Fitter(resource, spec, inspection, cluster, values)
        self._layouts, self._settings, self.outline = fitter.layouts, fitter.settings, fitter.outline

    def best(self, beside: Sequence[Replica], avoid: Collection[str], small_nodes: bool) -> Revision | None:
        """Return one that can be placed now.

        Cards that hold the experts are far faster, so they come first. Only `small_nodes` get a replica with fewer.
        """
        free = {node: Amounts() if node in avoid else room for node, room in self._cluster.free(beside).items()}
        has_room, small = partial(self._cluster.fits, beside=beside, avoid=avoid), list[Fit]()
        for layouts in self._layouts.by_nodes(free, open_only=True):
            roomy = filter(self._layouts.may_hold, layouts)
            found = [fit for each in roomy if (fit := self._placeable(each, has_room))]
            if large := [fit for fit in found if not fit.revision.small or self._spec.stages]:
                return max(large, key=lambda each: each.merit).revision
            small = small or found
        if small_nodes:
            alone = filter(self._layouts.on_small_node, next(self._layouts.by_nodes(free, open_only=True), []))
            small += filter(None, (self._placeable(each, has_room) for each in alone))
            if small:
                return max(small, key=lambda each: each.merit).revision
            self._pass_over(free)
        return None

    def last_resort(self) -> Revision:
        """Return the leanest one for the cluster if it were idle, or raise why there is none."""
        if not (idle := list(chain(*self._layouts.by_nodes(self._cluster.allocatable, open_only=False)))):
            raise self._cluster.no_gpus()
        roomy_first = sorted(idle, key=lambda each: not self._layouts.may_hold(each))
        layout = next((each for each in roomy_first if self._placeable(each, lambda _: True)), idle[-1])
        return self._leanest(layout, explain=True)

    def like(self, plan: status.Plan) -> Iterator[Revision]:
        """Those that could have shown this plan."""
        stages = [Stage(node_type=pod.node_type, gpus=pod.gpus or None) for pod in plan.stages]
        layout = self._spec.stages or stages
        yield from (fit.revision for fit in self._variants(layout))
        counts = None, *reversed(self._steps(layout))
        with_prefixes = (self._pinning(layout, steps, prefixes=True) for steps in counts)
        fits = chain(
            takewhile(lambda fit: not fit.facts["experts"]["file"], with_prefixes),
            (self._pinning(layout, steps) for steps in counts),
        )
        yield from (fit.revision for fit in fits if fit.revision.plan.stages == plan.stages)

    def _leanest(self, layout: Layout, explain: bool) -> Revision:
        next(self._variants(layout, explain))  # which raises if the cards are too small
        leanest = self._pinning(layout, 0 if self._steps(layout) else None)
        if leanest.starved:
            raise Obstacle("InvalidSpec", leanest.starved)
        return leanest.revision

    def _pass_over(self, free: dict[str, Amounts]) -> None:
        """Note for the status why the spec cannot use the nodes whose cards are all free."""
        for offer in () if self._spec.stages else self._layouts.offers(free, open_only=True):
            resource = self._cluster.types[offer.node_type].resource or ""
            try:
                self._leanest([offer], explain=False)
            except Obstacle as obstacle:
                for node in self._cluster.members[offer.node_type]:
                    if free[node][resource] == self._cluster.allocatable[node][resource] == offer.gpus:
                        why = f"this spec does not fit {offer.gpus}x{offer.node_type}. {obstacle.message}"
                        self._cluster.fleet.unfit.setdefault(node, why)

    def _placeable(self, layout: Layout, has_room: Callable[[Revision], bool]) -> Fit | None:
        def will_do(fit: Fit) -> bool:
            return not fit.starved and has_room(fit.revision)

        def most_pinned(prefixes: bool) -> Fit | None:
            pinning = partial(self._pinning, layout, prefixes=prefixes)
            if will_do(whole := pinning(None)):
                return whole
            if not (steps := self._steps(layout)) or not will_do(pinning(0)):
                return None
            too_many = bisect_left(steps, True, key=lambda count: not will_do(pinning(count)))
            # One step is left to the node's other pods and to the page cache.
            return next(filter(will_do, map(pinning, reversed(range(max(1, too_many - 1))))))

        with suppress(Obstacle):
            if found := next(filter(will_do, self._variants(layout)), None):
                return found
            # As in the engine's own plans, prefixes come before the experts that need not be pinned.
            if (found := most_pinned(prefixes=True)) and not found.facts["experts"]["file"]:
                return found
            return most_pinned(prefixes=False)
        return None

    def _variants(self, layout: Layout, explain: bool = False) -> Iterator[Fit]:
        """From the most host memory to the least. The first pod holds the PLE table, so each is tried in front."""
        settings, order = self._settings, list(range(len(layout)))
        yield self._fitter.fit(layout, order, settings, explain)
        for first in order[1:] if not settings.stage_layers else ():
            if layout[first] not in layout[:first]:
                with suppress(Obstacle):
                    yield self._fitter.fit(layout, [first, *order[:first], *order[first + 1 :]], settings)
        yield self._fitter.fit(layout, order, replace(settings, ple_host_memory=settings.ple_host_memory or 0))

    def _pinning(self, layout: Layout, steps: int | None, prefixes: bool = False) -> Fit:
        """Unasked, it pins no table, and of the experts so many `steps` on each node, or else all."""
        given = self._settings
        unasked = None if prefixes or given.prefix_cache_dir else 0
        lean = replace(
            given,
            ple_host_memory=given.ple_host_memory or 0,
            snapshot_host_memory=unasked if given.snapshot_host_memory is None else given.snapshot_host_memory,
            expert_host_memory=given.expert_host_memory if steps is None else steps * _PINNING_STEP,
        )
        return self._fitter.fit(layout, list(range(len(layout))), lean)

    def _steps(self, layout: Layout) -> range:
        """The numbers of steps that pin fewer experts than the plan would like."""
        if self._settings.expert_host_memory is not None:
            return range(0)
        return range(ceil(self._pinning(layout, None).facts["experts"]["pinned"] / len(layout) / _PINNING_STEP))
