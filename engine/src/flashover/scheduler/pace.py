"""How many prompt tokens a step may take while answers are streaming, learnt from how long steps really take."""

from math import inf

from flashover.wire.steps import Limits

_GAP = 0.11  # seconds between two tokens of a stream
_LEAST_STEPS = 3  # a step may always last this many of decoding alone, so that prompts get two thirds of the time
_PASSES = 1.25  # times that wait
_LEAST_PATIENCE = 0.002  # seconds
_FIRST, _LEAST = 256, 32  # tokens


class Pace:
    def __init__(self, limits: Limits) -> None:
        # In a pipeline, a token passes every stage behind another step's chunk, and waits for one more to start.
        self._seconds = _GAP / (limits.stages + 1 if limits.stages > 1 else 1)
        # A step that waits for its experts is hardly shorter with few tokens, so it may as well have many.
        self._seconds = max(self._seconds, _PASSES * limits.pass_seconds)
        self._most, self._stages = limits.step_tokens, limits.stages
        self._decoding, self._last_result, self._shortest = 0.0, 0.0, inf
        self.tokens, self._bottomed = _FIRST, False

    @property
    def patience(self) -> float:
        """Seconds that a step may wait for a grammar's masks. Its forward pass takes longer, and runs meanwhile."""
        return max(_LEAST_PATIENCE, self._decoding / 2)

    def budget(self, decoding: int) -> int:
        """Steps come in few sizes, since cuBLAS pauses to load kernels for new ones. The warm-up meets the usual ones.

        A crowd of streams does not make the rounding coarser, or it would leave the prompts nothing.
        """
        total = self.tokens + decoding
        return total - total % (1 << min(total, 2 * self.tokens).bit_length() - 4) - decoding

    def record(self, prompt_tokens: int, sent: float, now: float, forward: bool = True) -> None:
        """Take in a step's result. One that only draws has no `forward` pass, and says nothing of the others."""
        # A step that found a pipeline empty passed the stages one by one, with no other step beside it.
        queued = self._last_result > sent
        seconds = max(now - self._last_result if queued else (now - sent) / self._stages, 1e-6)
        self._last_result = now
        if prompt_tokens:
            self.tokens = max(_LEAST, min(self._adjust(prompt_tokens, seconds), self._most))
        elif forward:
            self._decoding += (min(seconds, 2 * self._decoding or seconds) - self._decoding) / 8

    def record_looking(self, prompt_tokens: int, sent: float, now: float) -> None:
        """The tower's work is only estimated in tokens, so a step that has some can lower the pace but not raise it."""
        tokens, shortest, bottomed = self.tokens, self._shortest, self._bottomed
        self.record(prompt_tokens, sent, now)
        self.tokens, self._shortest, self._bottomed = min(tokens, self.tokens), shortest, bottomed

    def _adjust(self, tokens: int, seconds: float) -> int:
        """Part of a step's time is fixed, so scaling gives too few tokens from below and too many from above."""
        if tokens > _LEAST // 2:
            self._shortest = min(self._shortest, seconds)
            self._bottomed |= tokens <= self.tokens == _LEAST
        # A host may need all the time just to launch a step. Then a smaller one is no shorter.
        allowed = max(self._seconds, _LEAST_STEPS * self._decoding, 1.5 * self._shortest if self._bottomed else 0)
        scaled = int(tokens * allowed / seconds)
        if seconds > 2 * allowed:
            return int(0.7 * scaled)
        return min(self.tokens, scaled) if seconds > allowed else max(self.tokens, min(scaled, 2 * tokens))
