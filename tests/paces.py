"""Paces that no clock decides, and that suit tiny models."""

import time

from flashover.scheduler.pace import Pace


def fix_pace(scheduler, budget, haul_tokens=0, short=4, leg_layers=lambda: 1):
    """Beside streams, a step gets `budget` prompt tokens. With `haul_tokens`, prompts over `short` are hauled."""
    fixed = {"hauls": haul_tokens > 0, "haul_tokens": min(haul_tokens, scheduler.limits.step_tokens), "short": short}
    fixed |= {"budget": lambda *_: budget, "leg_layers": lambda *_: leg_layers()}
    scheduler._pace.__class__ = type("FixedPace", (Pace,), fixed)
    if scheduler._clock is time.monotonic:  # a stall would bring a step that only decodes
        scheduler._pace.decoding.is_due = lambda now: False
