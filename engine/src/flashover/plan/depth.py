"""The sizes of decode steps, and how many drafts each size can verify."""

DEFAULT_DRAFTS = 4
ROUND_TOKENS = 64  # past this, the experts that drafts add to a step cost more than the accepted ones save
# Only drafts that were looked up go this deep, and only where every row of the step has them, which is rare in a crowd.
# One more would double DeltaNet's rings, which every slot and snapshot has.
_LOOKUP_DEPTH, _LOOKUP_ROWS = 12, 2
LOOKUP_TOKENS = _LOOKUP_ROWS * (_LOOKUP_DEPTH + 1)


def step_sizes(slots: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, then `slots`. Padding wastes at most a third of a batch."""
    sizes = {size for power in range(slots.bit_length()) for size in (1 << power, 3 << power) if size < slots}
    return [*sorted(sizes), slots]


def most_drafts(drafts: int, only_lookups: bool = False) -> int:
    """The most in any round, where the MTP layer makes up to `drafts`."""
    return _LOOKUP_DEPTH if drafts or only_lookups else 0


def depths(slots: int, step_tokens: int, drafts: int, only_lookups: bool = False) -> dict[int, list[int]]:
    """For each size of step, the rising numbers of drafts that its rows can have.

    Each costs graphs, and near the best depth the rate changes little, so there are few. A lone sequence has one more.
    """
    found = {}
    for size in step_sizes(slots):
        room = max(0, min(ROUND_TOKENS, step_tokens) // size - 1)
        looked_up = min(most_drafts(drafts, only_lookups), room) if size <= _LOOKUP_ROWS else 0
        if only_lookups:
            found[size] = sorted({0, min(DEFAULT_DRAFTS, looked_up), looked_up})
        else:
            quarters = (2, 3, 4) if size == 1 else (2, 4)
            found[size] = sorted({0, *(min(drafts, room) * each // 4 for each in quarters), looked_up})
    return found


def overshoot(depth: int) -> int:
    """How far past its end a sequence can run, in two rounds in flight and their drafts, before it is stopped."""
    return 3 * (depth + 1) if depth else 0
