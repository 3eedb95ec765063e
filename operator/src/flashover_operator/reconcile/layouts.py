"""The sets of cards that a replica could take. A layout has one entry for each pod."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import combinations

from flashover.plan.memory import weight_bytes
from flashover.spec.cards import CardType
from flashover.spec.census import Census
from flashover_operator.api.quantities import Amounts
from flashover_operator.api.spec import Spec, Stage
from flashover_operator.reconcile.discovery import Slice
from flashover_operator.reconcile.observed import Obstacle
from flashover_operator.reconcile.placement import Cluster

Layout = list[Stage]

NEARLY_ALL = 0.95  # of the experts. Cards that hold so many are as fast as if they held all
_MOST_NODES = 8  # that a chosen layout spans


class Layouts:
    def __init__(self, spec: Spec, cluster: Cluster, census: Census) -> None:
        self._spec, self._cluster, self._census = spec, cluster, census

    def by_nodes(self, free: dict[str, Amounts], open_only: bool) -> Iterator[list[Layout]]:
        """Yield the choices on one node, then on two, and so on. Within each, fewer and faster cards come first."""
        if self._spec.stages:
            yield [self._spec.stages]
            return
        types = self._cluster.types
        if self._spec.model.demo:
            yield [[Stage(node_type=name)] for name, kind in types.items() if not kind.resource]

        def sum_of(layout: Layout, figure: str) -> float:
            return sum(getattr(card, figure) for stage in layout for card in self.cards(stage))

        offers = sorted(self.offers(free, open_only), key=lambda offer: -sum_of([offer], "memory"))
        joinable = [offer for offer in offers if not isinstance(types[offer.node_type], Slice)]
        for count in range(1, min(len(offers), _MOST_NODES) + 1):
            layouts = [list(each) for each in combinations(joinable[:_MOST_NODES] if count > 1 else offers, count)]
            if count == 1:
                divisible = [offer for offer in offers if not types[offer.node_type].mixed]
                layouts += [[Stage(node_type=o.node_type, gpus=n)] for o in divisible for n in range(1, o.gpus or 1)]
            alike = {str(each): each for each in layouts if len({types[stage.node_type].image for stage in each}) == 1}
            yield sorted(alike.values(), key=lambda each: (sum(s.gpus or 1 for s in each), -sum_of(each, "bandwidth")))

    def offers(self, free: dict[str, Amounts], open_only: bool) -> Iterator[Stage]:
        """Each node's free cards."""
        own = self._spec.pod_overrides.spec
        for name, kind in self._cluster.types.items():
            with suppress(Obstacle):
                members = self._cluster.members[name] if kind.cards else []
                if open_only and members:
                    tolerations = kind.tolerates + [each.dump() for each in own.tolerations or []]
                    members = self._cluster.open_nodes(name, tolerations, own.node_selector or {})
                most = 1 if isinstance(kind, Slice) else 64
                for count in (min(free[node][kind.resource or ""], most) for node in members):
                    if count >= (len(kind.listed) if kind.mixed else 1):
                        yield Stage(node_type=name, gpus=len(kind.listed) if kind.mixed else count)

    def may_hold(self, layout: Layout) -> bool:
        """Whether its cards may hold the experts, by their size alone. Stages that the user listed always pass."""
        cards = [] if self._spec.stages else [card for stage in layout for card in self.cards(stage)]
        return not cards or sum(card.memory for card in cards) >= NEARLY_ALL * self._weights

    def on_small_node(self, layout: Layout) -> bool:
        """A replica waits for a large node's other cards, and does not settle for a few of them."""
        idle = self.offers(self._cluster.allocatable, open_only=False)
        alike = (offer for offer in idle if offer.node_type == layout[0].node_type)
        return not self.may_hold(layout) and any(
            (offer.gpus or 1) >= (layout[0].gpus or 1) and not self.may_hold([offer]) for offer in alike
        )

    @cached_property
    def _weights(self) -> int:
        return weight_bytes(self._census)

    def cards(self, stage: Stage) -> list[CardType]:
        kind = self._cluster.kind(stage.node_type)
        if kind.mixed and stage.gpus not in (None, len(kind.listed)):
            raise Obstacle(
                "InvalidSpec",
                f"A node of type {stage.node_type} has several kinds of card, and none can be asked for by its kind. "
                f"Take all {len(kind.listed)}, or leave gpus out.",
            )
        return kind.listed if kind.mixed else kind.listed[:1] * (stage.gpus or 1)
