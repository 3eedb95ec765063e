"""Which nodes are of which type. A node is of none whose image cannot run there, and the reason is kept."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from flashover.spec.cards import CardType, read_cards, recognise, why_too_old
from flashover.spec.units import in_units
from flashover_operator.api.names import Object, dig
from flashover_operator.api.values import AMD, NVIDIA, NodeType, Values
from flashover_operator.reconcile import labels
from flashover_operator.reconcile.labels import Offer
from flashover_operator.reconcile.nodes import selects

_MIDDLING = 900e9  # bytes a second, for a card that the catalogue lacks
_USABLE = 0.97  # of the memory in a label
_OLDEST_DRIVER = {"cuda12": 525, "cuda13": 580}
_ARCHITECTURE = "kubernetes.io/arch"


class Found(NodeType):
    """A type that discovery made. It has the card itself, since a card's figures in words leave out some facts."""

    card: CardType

    @cached_property
    def listed(self) -> list[CardType]:
        return [self.card]


class Slice(Found):
    """Part of a card, by MIG. NCCL cannot join slices, so a replica can have only one."""


class Fleet:
    def __init__(self, values: Values, nodes: Mapping[str, Object]) -> None:
        """A named type hides discovery, which sees one kind of card a node."""
        self._values, self.types = values, dict(values.node_types)
        self.members: dict[str, list[str]] = {name: [] for name in self.types}
        self.faults = {name: fault for name, kind in self.types.items() if (fault := kind.fault(name))}
        self.passed_over: dict[str, str] = {}  # by node: why
        self.unfit: dict[str, str] = {}  # likewise, for members that the planner finds too small for the spec
        self._found: dict[tuple[Offer, bool], tuple[str, NodeType]] = {}
        for name, node in sorted(nodes.items()):
            facts = dig(node, "metadata", "labels", default={})
            named = {its: kind for its, kind in values.node_types.items() if selects(kind.selector, node)}
            for its, kind in named.items():
                why = self._wrong_machine(facts, kind) or (its not in self.faults and _belies(facts, its, kind))
                self._admit(name, its, why)
            # A faulty type without a selector would take the discovered types from the whole cluster.
            hiding = [kind for its, kind in named.items() if kind.selector or its not in self.faults]
            if values.discovery.enabled and all(kind.cards is None for kind in hiding):
                self._discover(name, facts, dig(node, "status", "allocatable", default={}))

    def _admit(self, node: str, node_type: str, why_not: str | bool | None) -> None:
        if isinstance(why_not, str):
            self.passed_over.setdefault(node, why_not)
        else:
            self.members.setdefault(node_type, []).append(node)

    def _discover(self, node: str, facts: Mapping[str, str], allocatable: Object) -> None:
        if not (offers := labels.offers(facts)) and any(allocatable.get(each, "0") != "0" for each in (NVIDIA, AMD)):
            self.passed_over.setdefault(node, "no label says what the cards are. Name a type in the chart's nodeTypes.")
        for offer in offers:
            if why := _unusable(offer) or _unplannable(offer):
                self.passed_over.setdefault(node, why)
                continue
            name, kind = self._type_of(offer, facts.get(_ARCHITECTURE) == "arm64" and offer.resource != AMD)
            if name in self._values.node_types:
                why = f"the cards are of type {name}, and the chart's type of that name does not select this node."
            elif self.types.get(name, kind).image != kind.image:
                why = f"other nodes of type {name} have another processor. Name a type in the chart's nodeTypes."
            if not (why := why or self._wrong_machine(facts, kind) or _wrong_image(facts, offer, kind)):
                # Cards of one name differ, as with ECC on, and a plan must fit them all.
                self.types[name] = min(self.types.get(name, kind), kind, key=lambda each: each.listed[0].memory)
            self._admit(node, name, why)

    def _type_of(self, offer: Offer, cuda13: bool) -> tuple[str, NodeType]:
        if (offer, cuda13) not in self._found:
            card, shared = _identify(offer), self._values.discovery.model_dump(exclude={"enabled"})
            if cuda13:
                shared["variant"] = "cuda13"
            kind = Slice if offer.sevenths else Found
            self._found[offer, cuda13] = (
                card.name,
                kind(cards=card.name, card=card, resource_name=offer.resource, **shared),
            )
        return self._found[offer, cuda13]

    def _wrong_machine(self, facts: Mapping[str, str], kind: NodeType) -> str | None:
        built, own = self._values.image.built_for, facts.get(_ARCHITECTURE)
        if (system := facts.get("kubernetes.io/os", "linux")) != "linux":
            return f"the system is {system}, and the images are for Linux."
        if own and own not in built and _ARCHITECTURE not in kind.selector:
            return f"the processor is {own}, and the images are for {' and '.join(built)}. See image.architectures."
        if own == "arm64" and kind.image in ("cuda12", "rocm"):
            return (
                f"the processor is arm64, for which there is no {kind.image} image. NVIDIA's cards take cuda13 there."
            )
        return None


def _belies(facts: Mapping[str, str], name: str, kind: NodeType) -> str | None:
    """A named type is taken at its word, unless the node's own labels show that it cannot be true."""
    offer = next((each for each in labels.offers(facts) if each.resource == kind.resource), None)
    if not offer or not kind.cards:
        return None
    if 0 < offer.memory < 0.9 * (least := min(card.memory for card in kind.listed)):
        return (
            f"{offer.product} has {in_units(offer.memory)}, and the type {name} says {in_units(least)}. "
            "Correct its cards or its selector."
        )
    return _unusable(offer) or _wrong_image(facts, offer, kind)


@lru_cache(maxsize=256)
def _unusable(offer: Offer) -> str | None:
    return why_too_old(offer.product, offer.architecture)


def _unplannable(offer: Offer) -> str | None:
    if offer.shared:
        return f"{offer.product} is shared between pods, so its memory is not one pod's to plan."
    if offer.resource == AMD and not offer.architecture:
        return f"{offer.product} is neither gfx90a nor gfx942, which are what the rocm image is for."
    if not offer.memory:
        return f"no label gives the memory of {offer.product}. Name a type in the chart's nodeTypes."
    return None


def _wrong_image(facts: Mapping[str, str], offer: Offer, kind: NodeType) -> str | None:
    if (offer.resource == AMD) != (kind.image == "rocm"):
        return f"{offer.product} cannot run the {kind.image} image. Correct its type's variant."
    if kind.image == "cuda13" and (offer.architecture == "sm_70" or "v100" in offer.product.lower()):
        return f"{offer.product} cannot run the cuda13 image. Give its type the variant cuda12."
    if (driver := labels.driver(facts)) and driver < (oldest := _OLDEST_DRIVER.get(kind.image, 0)):
        return f"the driver is {driver}, and the {kind.image} image needs {oldest} or later."
    return None


def _identify(offer: Offer) -> CardType:
    """The card has its type's name. One that the catalogue knows keeps every fact that the labels do not correct."""
    name = re.sub(r"[^a-z0-9]+", "-", offer.product.lower()).strip("-")[:63].rstrip("-")
    if not (card := recognise(offer.product, offer.memory)):
        bfloat16 = not (offer.architecture or "").startswith("sm_7")
        (card,) = read_cards(f"1GiB:{_MIDDLING / 1e9:.0f}GB/s" + ":bf16" * bfloat16)
    elif not offer.sevenths and 0.9 < offer.memory / card.memory < 1.15:
        if offer.memory > 0.99 * card.memory:
            return card
        name = card.name
    part, memory = (offer.sevenths or 7) / 7, int(_USABLE * offer.memory)
    return replace(card, name=name, memory=memory, bandwidth=card.bandwidth * part, products=card.products * part)
