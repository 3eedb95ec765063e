"""Finds where a sequence repeats its own earlier tokens, as it does when it copies a file from its prompt."""

from collections import deque
from math import log

_KEY, _STRIDE = 8, 4  # every fourth run of 8 tokens is indexed, so a repeat is found by its eleventh token
_INDEXED_AT_ONCE = 1024  # tokens of the prompt, which take a tenth of a millisecond
_MEASURED = 256  # the most of a new repeat's length that is counted
_USUAL_EXPONENT = 1.5


class Lookup:
    """A repeat that has lasted n tokens lasts k more with a chance of (n / (n + k)) ** exponent.

    The exponent is estimated from how the sequence's own repeats have ended.
    """

    def __init__(self, prompt: list[int]) -> None:
        self.distance = 0  # how far back the latest tokens stood before, if they did
        self._length = 0  # of that repeat
        self._tokens = list(prompt)
        self._ends: dict[int, int] = {}  # where each indexed run last ended, by its hash
        self._unindexed = len(prompt) // _STRIDE * _STRIDE  # from the end back, so that a run's last place stays
        self._ended, self._lasted = _USUAL_EXPONENT, 1.0

    def extend(self, tokens: list[int]) -> None:
        while self.index_some():  # what is found must not depend on how much time there was
            pass
        own = self._tokens
        for token in tokens:
            own.append(token)
            if self.distance and token == own[-1 - self.distance]:
                self._lasted += log(1 + 1 / self._length)
                self._length += 1
            elif self.distance:
                self.distance, self._ended = 0, self._ended + 1
            if len(own) >= _KEY:
                key = self._key(len(own))
                if not self.distance and key in self._ends:
                    self._follow(self._ends[key])
                if len(own) % _STRIDE == 0:
                    self._ends[key] = len(own)

    def likely(self, count: int, after: int) -> float:
        """How many of `count` drafts are likely to stand, if they follow `after` tokens that are not known yet."""
        if not self.distance:
            return 0.0
        length, exponent = self._length, self._ended / self._lasted
        return float(sum((length / (length + after + place + 1)) ** exponent for place in range(count)))

    def index_some(self) -> bool:
        """Index more of the prompt, or return False if it is done.

        The keys are those of `_key`, made from columns of tokens, which is faster than a loop in Python.
        """
        if not self._unindexed:
            return False
        stop = max(self._unindexed - _INDEXED_AT_ONCE, 0)
        if ends := range(self._unindexed, max(stop, _KEY - 1), -_STRIDE):
            columns = (self._tokens[ends[-1] - back : ends[0] : _STRIDE][: len(ends)] for back in range(_KEY, 0, -1))
            deque(map(self._ends.setdefault, map(hash, zip(*map(reversed, columns), strict=True)), ends), maxlen=0)
        self._unindexed = stop
        return True

    def _key(self, end: int) -> int:
        return hash(tuple(self._tokens[end - _KEY : end]))

    def _follow(self, end: int) -> None:
        own, most = self._tokens, min(end, _MEASURED)
        length = next((back for back in range(most) if own[end - 1 - back] != own[-1 - back]), most)
        if length >= _KEY:
            self.distance, self._length = len(own) - end, length
