"""Reads long prompts beside streams, by giving each step a few layers of many tokens.

A step with few tokens still reads every expert, so small chunks are slow. A haul reads each expert once for a large
chunk, and the streams get a token after each of its legs.

Part of the way through, a slot's layers stand at different lengths. It can then be neither saved nor given to another
sequence, so a haul always runs to its end, and its sequences keep their memory until then.
"""

from math import ceil

from msgspec.structs import replace

from flashover.scheduler.dealing import deal
from flashover.scheduler.pace import Pace
from flashover.scheduler.sequence import Sequence
from flashover.scheduler.sight import Sight
from flashover.wire.steps import Leg, Limits


class Hauling:
    def __init__(self, limits: Limits, pace: Pace, sight: Sight) -> None:
        self._limits, self._pace, self._sight = limits, pace, sight
        self.sequences: list[Sequence] = []  # of the haul that is under way
        self._tokens = self._read = self._done = 0  # its size, the tokens that it is the first to run, and its layers
        self._had_turn = False  # in the latest step that read anything

    @property
    def step_tokens(self) -> int:
        """The most for a step's own rows. A haul's streams take less than half of the workspace between its legs."""
        return self._limits.step_tokens // (2 if self.sequences else 1)

    def plan(
        self, readers: list[Sequence], paced: bool, decoding: bool, looking: bool
    ) -> tuple[list[Sequence], Leg | None]:
        """Return the readers that may have rows in this step, or its leg. Short prompts and legs take turns."""
        had_turn, self._had_turn = self._had_turn, False
        if not self.sequences and (looking or not (paced and decoding and self._pace.hauls)):
            return readers, None
        long = [each for each in readers if each.readable > self._pace.short and not each.needs_scores]
        short = [each for each in readers if each not in long]
        if (short and paced and had_turn) or not (self.sequences or long):
            return short, None
        self._had_turn = True
        return [], self._go_on(paced) if self.sequences else self._begin(long)

    def read_by(self, leg: Leg) -> int:
        """The latest leg's share of the prompt tokens that had not been run before."""
        layers = self._limits.layers
        return self._read * leg.stop // layers - self._read * leg.first // layers

    def take_ended(self) -> list[Sequence]:
        """Return the haul's sequences, if its last leg has been planned."""
        if self._done < self._limits.layers:
            return []
        ended, self.sequences, self._done = self.sequences, [], 0
        for sequence in ended:
            sequence.hauled = False
        return ended

    def _begin(self, readers: list[Sequence]) -> Leg:
        """No row samples. A prompt's last token is left for a step, where it decodes with the streams."""
        dealt = deal(readers, self._pace.haul_tokens)
        counts = {each: min(count, each.known - each.length - 1) for each, count in dealt.items()}
        self.sequences, self._tokens, self._read = list(counts), sum(counts.values()), 0
        pastes, rows = list(self._sight.pastes(counts, {})), []
        for sequence, count in counts.items():
            rows.append(sequence.advance(count))
            self._read += sequence.note_read(sequence.length - count)
            sequence.hauled = True
        return replace(self._go_on(paced=True), rows=rows, pastes=pastes)

    def _go_on(self, paced: bool) -> Leg:
        first, left = self._done, self._limits.layers - self._done
        legs = ceil(left / self._pace.leg_layers(self._tokens)) if paced else 1
        self._done += ceil(left / legs)
        return Leg(self._tokens, first, self._done, last=legs == 1)
