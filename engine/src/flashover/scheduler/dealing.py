"""Divides a number of tokens among the prompts that are being read."""

from flashover.scheduler.sequence import Sequence


def deal(prefilling: list[Sequence], budget: int) -> dict[Sequence, int]:
    """The oldest is sure of half the tokens, so that it cannot starve. The rest go to the shortest first."""
    if not prefilling:
        return {}
    counts = dict.fromkeys(prefilling, 0)
    counts[prefilling[0]] = min(prefilling[0].readable, -(-budget // 2))
    budget -= counts[prefilling[0]]
    for sequence in sorted(prefilling, key=lambda sequence: sequence.readable):
        more = min(sequence.readable - counts[sequence], budget)
        counts[sequence] += more
        budget -= more
    return {sequence: count for sequence, count in counts.items() if count}
