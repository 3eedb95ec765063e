"""How long a step takes that only decodes. While prompts are read, no such step comes unless it is asked for."""

from collections import deque
from statistics import median_low

_KEPT = 3  # timings, none older than so many intervals
_LEAST_INTERVAL = 1.0  # seconds
_INTERVAL_STEPS = 100  # of decoding, so that timing costs the prompts little on slow cards too


class DecodeTime:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._timings = deque[tuple[float, float]](maxlen=_KEPT)  # when each ended, and its seconds
        self._latest: float | None = None  # when such a step last ended or was asked for

    def is_due(self, now: float) -> bool:
        """Whether the step that is being planned should only decode. If so, it is taken to."""
        if self._latest is None:
            self._latest = now
        if due := now - self._latest > self._interval:
            self._latest = now
        return due

    def record(self, seconds: float, now: float) -> None:
        while self._timings and now - self._timings[0][0] > _KEPT * self._interval:
            self._timings.popleft()
        self._timings.append((now, seconds))
        self.seconds, self._latest = median_low(each for _, each in self._timings), now

    @property
    def _interval(self) -> float:
        return max(_LEAST_INTERVAL, _INTERVAL_STEPS * self.seconds)
