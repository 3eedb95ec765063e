"""Chooses which of one node's cards to use, where the settings leave that open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from flashover.plan import planner, speed
from flashover.plan.memory import weight_bytes
from flashover.plan.stages import stages_asked
from flashover.plan.types import RankDevice
from flashover.spec.census import Census
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings

_MOST_KINDS = 3  # that are tried in every combination. Kinds with less memory are used only if all cards are


def ranks_asked(settings: Settings) -> int | None:
    widths, stages = settings.tensor_parallel_size, stages_asked(settings)
    if widths is None and stages is None:
        return None
    return sum(widths) if isinstance(widths, tuple) else (widths or 1) * (stages or 1)


def largest(cards: Sequence[RankDevice]) -> int:
    return max(range(len(cards)), key=lambda card: cards[card].total, default=0)


def serving_cards(census: Census, cards: Sequence[RankDevice], settings: Settings) -> list[int]:
    """`serve` takes as many as the flags say. Otherwise it takes one if the model leaves most of that free."""
    if (count := ranks_asked(settings)) or not cards:
        return list(range(count or 1))
    weights = weight_bytes(census)
    return useful_cards(census, cards, settings) if weights > cards[largest(cards)].total / 4 else [largest(cards)]


def useful_cards(census: Census, cards: Sequence[RankDevice], settings: Settings) -> list[int]:
    """Take every card, unless fewer give a longer context or faster answers."""
    best, best_merit = list(range(len(cards))), (0, 0.0)
    if ranks_asked(settings) or len(cards) == 1:
        return best
    for chosen in _subsets(cards):
        own = [planner.with_speeds(cards[card]) for card in chosen]
        with suppress(SettingsError):
            plan = planner.first_fit(census, own, settings)
            rate = speed.rate(plan)
            if (merit := (plan.capacity.max_model_len, rate)) > best_merit:
                best, best_merit = chosen, merit
    if not best_merit[0]:  # the planner's remedies should then speak of the largest kind
        return _kinds(cards)[0]
    return best


def _kinds(cards: Sequence[RankDevice]) -> list[list[int]]:
    """The cards of each kind, with the largest kind first."""
    names = dict.fromkeys(card.name for card in sorted(cards, key=lambda card: -card.total))
    return [[at for at, card in enumerate(cards) if card.name == name] for name in names]


def _subsets(cards: Sequence[RankDevice]) -> Iterator[list[int]]:
    """Of each kind take all, as many as form one stage, or none. The whole set comes first."""
    kinds = _kinds(cards)
    options = [[kind, kind[: 1 << len(kind).bit_length() - 1], []] for kind in kinds[:_MOST_KINDS]]
    subsets = (tuple(sorted(card for kind in each for card in kind)) for each in product(*options))
    yield from (list(subset) for subset in dict.fromkeys([tuple(range(len(cards))), *subsets]) if subset)
