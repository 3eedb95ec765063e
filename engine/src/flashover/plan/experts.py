"""The arithmetic of the expert cache: what a step borrows from it, and how often decoding misses."""

from bisect import bisect_left
from collections.abc import Sequence
from math import ceil

from flashover.plan import sizes
from flashover.plan.types import ExpertSplit
from flashover.spec.formats import RECORD_UNIT

SMALL_STEP = 256  # tokens whose workspace is never lent to experts
STREAMED_STEP = 1024  # tokens. So many use nearly every expert, and so need not wait for the router to name them
FILE_BANDWIDTH = 1e9  # bytes a second, assumed for an NVMe disk and the reader's repacking together
# How many times as dear a miss is when its expert is in the files: 7 ms for the disk and repacking, against 0.055.
FILE_COST = 128.0

# The share of choices that hit, by the share of experts that are cached. The second point is a user's report. The
# others are from the model of mixed routing that `flashover bench --routing mixed` imposes.
_HITS = ((0.0, 0.0), (0.042, 0.31), (0.122, 0.70), (0.244, 0.83), (0.366, 0.89), (0.895, 0.993), (1.0, 1.0))
_FOR_FILES = 0.8  # about the most of the berths that go to experts from the files


def mean_record(sizes: Sequence[int]) -> int:
    """The bytes that a berth counts as, given those of a record of each layer. Berths have those sizes in turn."""
    return ceil(sum(sizes) / len(sizes) / RECORD_UNIT) * RECORD_UNIT


def staging_room(staging: int, sizes: Sequence[int]) -> int:
    """The berths' worth of memory that both buffers take. Each must hold so many records of any layer."""
    return ceil(2 * staging * max(sizes) / mean_record(sizes))


def workspace_berths(split: ExpertSplit, tokens: int, step_tokens: int, record: int) -> int:
    """The berths' worth of workspace that a step needs. It grows with the tokens, apart from the indexer's scores."""
    if tokens <= SMALL_STEP:
        return 0
    return min(split.workspace, ceil(split.workspace * tokens / step_tokens + 4 * sizes.SCORES_AT_ONCE / record))


def staging_berths(split: ExpertSplit, tokens: int, missing: int, layers: int) -> int:
    """The size of each buffer through which a step streams, or 0. Some layers lack more experts than the mean."""
    return min(split.staging, ceil(1.3 * missing / layers) + 8) if tokens >= STREAMED_STEP and missing > 0 else 0


def misses(split: ExpertSplit, berths: int, layers: int, held: int) -> tuple[float, float]:
    """Estimate the shares of a token's experts that come from pinned memory and from the files."""
    count = layers * held
    if berths >= count:
        return 0.0, 0.0
    pinned = layers * min(split.pinned, held)
    others = count - pinned
    kept = min(others, max(berths - pinned, _FOR_FILES * berths)) if split.in_files else others
    return _missed(berths - kept, pinned) / count, _missed(kept, others) / count


def _missed(berths: float, experts: int) -> float:
    if berths >= experts:
        return 0.0
    share = berths / experts
    after = max(1, bisect_left(_HITS, (share,)))
    (low, least), (high, most) = _HITS[after - 1 : after + 1]
    return experts * (1 - least - (most - least) * (share - low) / (high - low))
