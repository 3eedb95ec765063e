"""How many of one sequence's drafts are likely to stand, going by its own past.

The result of its latest row may or may not have come when the next is planned. That one is always left out, so that
timing decides nothing, and a request that runs alone always takes the same steps.
"""

from collections import deque
from dataclasses import dataclass

from flashover.scheduler.lookup import Lookup

# The chance that a draft stands, before any was tried, and how many trials that counts for. It is high, so that drafts
# are tried wherever any text could make them pay.
_HOPE, _HOPE_WEIGHT = 0.95, 1.5
_KEPT_A_ROUND = 0.96  # of the weight of earlier trials
_KEPT_A_STEP = 0.99  # likewise, which has a sequence that stopped drafting try again after some 40 tokens


@dataclass
class _Row:
    verified: int
    distance: int  # of its drafts, if they were looked up
    tokens: list[int] | None = None


class Outlook:
    def __init__(self, prompt: list[int]) -> None:
        self.distance = 0  # of the drafts that the device will have ready, if they are looked up
        self.punctual = True  # its masks have never been late
        self.lookup = Lookup(prompt)
        self._rows: deque[_Row] = deque()  # that sample, and have not been learnt from
        self._accepted = self._rejected = 0.0

    @property
    def repeats_at(self) -> int:
        """How far back its latest tokens stood before, or 0."""
        return self.lookup.distance

    def expect(self, verified: int) -> None:
        self._rows.append(_Row(verified, self.distance))

    def miss(self) -> None:
        """The latest row draws nothing."""
        self._rows.pop()
        self.punctual = False

    def record(self, tokens: list[int]) -> None:
        next(row for row in self._rows if row.tokens is None).tokens = tokens

    def learn(self) -> None:
        """Call it before each row is planned."""
        while len(self._rows) > 1 and (tokens := self._rows[0].tokens):
            row, kept = self._rows.popleft(), _KEPT_A_STEP
            if row.verified and not row.distance:
                self._accepted += len(tokens) - 1
                self._rejected += len(tokens) <= row.verified
                kept *= _KEPT_A_ROUND
            self._accepted, self._rejected = self._accepted * kept, self._rejected * kept
            self.lookup.extend(tokens)

    def from_layer(self, count: int) -> float:
        """Rounds in flight count as rejected, so that a sequence on the verge tries one round, and not three."""
        doubts = sum(1 for row in self._rows if row.verified and not row.distance)
        trials = _HOPE_WEIGHT + self._accepted + self._rejected + doubts
        chance = (_HOPE_WEIGHT * _HOPE + self._accepted) / trials
        return chance * (1 - chance**count) / (1 - chance)

    def from_lookup(self, count: int) -> float:
        return self.lookup.likely(count, sum(1 + row.verified for row in self._rows))
