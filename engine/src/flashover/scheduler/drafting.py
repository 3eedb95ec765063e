"""Chooses each step's depth: that which is likely to give its sequences the most tokens a second."""

from collections.abc import Iterator

from flashover.plan.depth import depths
from flashover.scheduler.outlook import Outlook
from flashover.scheduler.sequence import Sequence
from flashover.wire.requests import Request
from flashover.wire.steps import Limits

# Where lookups are the only drafts, each failure is a loss against plain decoding, so a round must promise this gain.
_LEAST_GAIN = 1.15


class Drafting:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._depths = depths(limits.slots, limits.step_tokens, limits.drafts, limits.only_lookups)
        self.steady = False  # the MTP layer makes all the drafts that it can, as the benchmark of a round needs

    def outlook_for(self, request: Request) -> Outlook | None:
        return Outlook(request.prompt) if self._limits.depth else None

    def to_verify(self, sequences: list[Sequence], room: int) -> int:
        """`room` is for the drafts of them all."""
        if not sequences:
            return 0
        ready = min(room // len(sequences), *map(self._worth_verifying, sequences))
        return max(depth for depth in self._depths_of(len(sequences)) if depth <= ready)

    def to_make(self, sequences: list[Sequence]) -> int:
        """Also settle whose drafts are looked up. Their rows have been planned."""
        outlooks = [each.outlook for each in sequences if each.outlook]
        if not outlooks:
            return 0
        if self.steady:
            depth = max(each for each in self._depths_of(len(outlooks)) if each <= self._limits.drafts)
            looks = [False] * len(outlooks)
        else:
            _, depth, looks = max(self._choices(outlooks))
        for outlook, look in zip(outlooks, looks, strict=True):
            outlook.distance = outlook.repeats_at * look
        return depth

    def _choices(self, outlooks: list[Outlook]) -> Iterator[tuple[float, int, list[bool]]]:
        """Yield the likely tokens a second, a depth, and whose drafts would be looked up."""
        costs, count = self._limits.costs, len(outlooks)
        for depth in self._depths_of(count):
            by_layer = depth <= self._limits.drafts
            looked_up = [each.from_lookup(depth) for each in outlooks]
            # A deep round has a mask for each draft, which a grammar that has been late would not have in time.
            if all(looked_up) and (by_layer or all(each.punctual for each in outlooks)):
                rate = (count + sum(looked_up)) / costs.seconds(count, depth, 0)
                yield rate if self._limits.drafts else rate / _LEAST_GAIN, depth, [True] * count
            if by_layer:
                both = list(zip(looked_up, (each.from_layer(depth) for each in outlooks), strict=True))
                rate = (count + sum(map(max, both))) / costs.seconds(count, depth, depth)
                yield rate, depth, [found > made for found, made in both]

    def _depths_of(self, sequences: int) -> list[int]:
        return next(own for size, own in self._depths.items() if size >= sequences)

    def _worth_verifying(self, sequence: Sequence) -> int:
        """Deep drafts from a repeat that has since ended would only cost time."""
        outlook = sequence.outlook
        ended = outlook and outlook.distance != outlook.repeats_at
        return 0 if ended and sequence.drafted > self._limits.drafts else sequence.drafted
