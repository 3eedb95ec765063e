"""How much of the prompts a step may take while answers are streaming, learnt from how long steps really take."""

from math import inf

from flashover.scheduler.decode_time import DecodeTime
from flashover.wire.steps import PACED_BITS, Leg, Limits

_GAP = 0.11  # seconds between two tokens of a stream
_LEAST_STEPS = 3  # a step may always last this many of decoding alone, so that prompts get two thirds of the time
_PASSES = 1.25  # times that wait
_LEAST_PATIENCE = 0.002  # seconds
_FIRST, _LEAST = 256, 32  # tokens
_LEG_GAP = 0.05  # seconds between two tokens of a stream, during a haul
_LEAST_LEG_STEPS = 5  # a step with a leg may always last this many of decoding alone
_WAITING_LAYERS = 4  # the least in a leg that waits for experts, since little overlaps its first layer's wait
_HAUL_STEPS = 5  # a haul has at most the tokens of so many paced steps, since other long prompts wait for its end


class Pace:
    def __init__(self, limits: Limits) -> None:
        # In a pipeline, a token passes every stage behind another step's chunk, and waits for one more to start.
        self._seconds = _GAP / (limits.stages + 1 if limits.stages > 1 else 1)
        # A step that waits for its experts is hardly shorter with few tokens, so it may as well have many.
        self._seconds = max(self._seconds, _PASSES * limits.pass_seconds)
        self._most, self._stages = limits.step_tokens, limits.stages
        self.decoding, self._last_result, self._shortest = DecodeTime(), 0.0, inf
        self.tokens, self._bottomed = int(_FIRST * max(1, self._seconds / _GAP)), False
        self._pass_seconds, self._waits = limits.pass_seconds, self._seconds > _GAP
        # A pipeline is kept busy by consecutive chunks, and all of a haul's rows from files would hold up one leg.
        self._may_haul = limits.stages == 1 < limits.layers and (self._waits or not limits.rows_in_files)
        self._layer_seconds, self._leg_tokens = _LEG_GAP, limits.step_tokens  # in the latest leg
        self._haul_seconds = 0.0

    @property
    def patience(self) -> float:
        """Seconds that a step may wait for a grammar's masks. Its forward pass takes longer, and runs meanwhile."""
        return max(_LEAST_PATIENCE, self.decoding.seconds / 2)

    @property
    def hauls(self) -> bool:
        """Whether legs would give much shorter gaps than chunks, beside which decoding costs little."""
        return self._may_haul and self._leg_seconds < 0.6 * self._seconds

    @property
    def short(self) -> int:
        """The most tokens of a prompt that are not worth a haul."""
        return _LEAST if self._waits else self.tokens // 2

    @property
    def haul_tokens(self) -> int:
        """The warm-up meets every power of two."""
        return self._most if self._waits else min(self._most, 1 << (_HAUL_STEPS * self.tokens).bit_length() - 1)

    @property
    def _leg_seconds(self) -> float:
        return max(_LEG_GAP, _LEAST_LEG_STEPS * self.decoding.seconds)

    def leg_layers(self, tokens: int) -> int:
        least = _WAITING_LAYERS if self._waits else 1
        return max(least, round((self._leg_seconds - self.decoding.seconds) / self._layer_bound(tokens)))

    def budget(self, decoding: int) -> int:
        """Steps come in few sizes, since cuBLAS pauses to load kernels for new ones. The warm-up meets the usual ones.

        A crowd of streams does not make the rounding coarser, or it would leave the prompts nothing.
        """
        total = self.tokens + decoding
        return total - total % (1 << min(total, 2 * self.tokens).bit_length() - PACED_BITS) - decoding

    def record(self, prompt_tokens: int, sent: float, now: float, forward: bool = True) -> None:
        """Take in a step's result. One that only draws has no `forward` pass, and says nothing of the others."""
        seconds = self._lap(sent, now)
        if prompt_tokens:
            self._learn(prompt_tokens, seconds)
        elif forward:
            self.decoding.record(seconds, now)

    def record_looking(self, prompt_tokens: int, sent: float, now: float) -> None:
        """The tower's work is only estimated in tokens, so a step that has some can lower the pace but not raise it."""
        tokens, shortest, bottomed = self.tokens, self._shortest, self._bottomed
        self.record(prompt_tokens, sent, now)
        self.tokens, self._shortest, self._bottomed = min(tokens, self.tokens), shortest, bottomed

    def record_leg(self, leg: Leg, sent: float, now: float) -> None:
        """Layers differ, so legs grow at most fourfold. A whole haul says as much as one step with its tokens."""
        seconds = max(0.0, self._lap(sent, now) - self.decoding.seconds)
        self._layer_seconds = max(seconds / (leg.stop - leg.first), self._layer_bound(leg.tokens) / 4, 1e-6)
        self._leg_tokens, self._haul_seconds = leg.tokens, seconds + (self._haul_seconds if leg.first else 0.0)
        if leg.last:
            self._learn(leg.tokens, self.decoding.seconds + self._haul_seconds)

    def _lap(self, sent: float, now: float) -> float:
        """A step that found a pipeline empty passed the stages one by one, with no other step beside it."""
        last, self._last_result = self._last_result, now
        return max(now - last if last > sent else (now - sent) / self._stages, 1e-6)

    def _layer_bound(self, tokens: int) -> float:
        """Part of a layer's time is fixed, so fewer tokens may take as long as those of the latest leg."""
        return self._layer_seconds * max(1.0, tokens / self._leg_tokens)

    def _learn(self, tokens: int, seconds: float) -> None:
        self.tokens = max(_LEAST, min(self._adjust(tokens, seconds), self._most))

    def _adjust(self, tokens: int, seconds: float) -> int:
        """Part of a step's time is fixed, so scaling gives too few tokens from below and too many from above."""
        if tokens > _LEAST // 2:
            self._shortest = min(self._shortest, seconds)
            self._bottomed |= tokens <= self.tokens == _LEAST
        if self._waits and seconds < 1.1 * self._pass_seconds:  # its tokens were free
            return max(self.tokens, 2 * tokens)
        # A host may need all the time just to launch a step. Then a smaller one is no shorter.
        allowed = max(
            self._seconds, _LEAST_STEPS * self.decoding.seconds, 1.5 * self._shortest if self._bottomed else 0
        )
        fixed = min(self.decoding.seconds, seconds / 2)  # no step is shorter than one that only decodes
        scaled = int(tokens * (allowed - fixed) / (seconds - fixed))
        if seconds > 2 * allowed:
            return int(0.7 * scaled)
        return min(self.tokens, scaled) if seconds > allowed else max(self.tokens, min(scaled, 2 * tokens))
