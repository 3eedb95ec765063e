"""Estimates of how fast a plan decodes one sequence. They choose among plans, and `flashover plan` shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flashover.plan import exchanges, experts, roofline, sizes
from flashover.plan.memory import RankFootprint
from flashover.plan.types import Capacity, Plan, RankDevice, StepCosts

# Tokens a round for 0 to 7 drafts, as InferenceX published them for sampled coding. The last is not theirs.
TOKENS_A_ROUND = (1.0, 1.65, 2.06, 2.32, 2.47, 2.59, 2.66, 2.7)
_ROOFLINE_SHARE = 0.7  # that decoding reaches on an H100
_VERIFYING_COST = 0.15  # of the time for the dense weights, likewise


@dataclass(frozen=True)
class TokenTime:
    """The seconds that one token takes in a short context, by what they are spent on."""

    card: float = 0.0  # at the roofline
    exchanges: float = 0.0
    link: float = 0.0
    files: float = 0.0
    missed: float = 0.0  # layers' worth of the token's experts

    def __add__(self, other: "TokenTime") -> "TokenTime":
        return TokenTime(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def least(self) -> float:
        return self.card + self.exchanges + self.link + self.files


def rate(plan: Plan, drafts: int | None = None) -> float:
    """The likely tokens a second of one sequence, with so many drafts from the MTP layer, or with the plan's."""
    drafts = plan.capacity.drafts if drafts is None else drafts
    return TOKENS_A_ROUND[drafts] / plan.costs.seconds(1, drafts, drafts)


def token_time(footprints: Sequence[RankFootprint], cards: Sequence[RankDevice], capacity: Capacity) -> TokenTime:
    """`footprints` and `cards` have one entry for each stage."""
    times = (stage_time(own, card, own.idle_berths(capacity)) for own, card in zip(footprints, cards, strict=True))
    return sum(times, TokenTime())


def step_costs(footprints: Sequence[RankFootprint], cards: Sequence[RankDevice], capacity: Capacity) -> StepCosts:
    """`footprints` and `cards` have one entry for each stage."""
    time, config = token_time(footprints, cards, capacity), footprints[0].census.config.experts
    stages = [(replace(own, drafts=0), card.bandwidth) for own, card in zip(footprints, cards, strict=True)]
    dense = sum(own.dense_bytes / bandwidth for own, bandwidth in stages)
    state = sum(2 * sizes.memory_bytes(own.config) / bandwidth for own, bandwidth in stages)
    draft = roofline.draft_bytes(footprints[-1], 0) / cards[-1].bandwidth if capacity.drafts else 0.0
    return StepCosts(
        fixed=dense / _ROOFLINE_SHARE + time.exchanges,
        sequence=state / _ROOFLINE_SHARE,
        experts=(time.card - dense - state) / _ROOFLINE_SHARE,
        misses=time.link + time.files,
        draft=draft / _ROOFLINE_SHARE,
        verifying=_VERIFYING_COST * dense / _ROOFLINE_SHARE,
        spread=config.count / config.active,
    )


def stage_time(footprint: RankFootprint, card: RankDevice, berths: int) -> TokenTime:
    plain, layers = replace(footprint, drafts=0), len(footprint.layers)
    time = TokenTime(roofline.decode_bytes(plain) / card.bandwidth, exchanges.decode_exchanges(plain)["seconds"])
    if footprint.experts is None:
        return time
    pinned, filed = experts.misses(footprint.experts, berths, layers, footprint.held)
    used = plain.expert_bytes * plain.config.experts.active
    link = (pinned + filed) * used / footprint.width / card.link  # each card has its own, and all share the disk
    return replace(time, link=link, files=filed * used / experts.FILE_BANDWIDTH, missed=layers * (pinned + filed))


def pass_seconds(footprint: RankFootprint, card: RankDevice, capacity: Capacity) -> float:
    """The seconds in which a step that uses every expert fetches the missing ones, while the context is short."""
    if (split := footprint.experts) is None:
        return 0.0
    berths = footprint.idle_berths(capacity) - split.borrows * (split.workspace + footprint.staging)
    layers = len(footprint.layers)
    filed = max(0, layers * (footprint.held - split.pinned) - berths) * split.in_files * footprint.width
    missing = max(0, layers * footprint.held - berths)
    return footprint.record * (missing / card.link + filed / experts.FILE_BANDWIDTH)
