"""The size at which the model is shown an image or a video's frames, as Qwen's processors choose it."""

from math import ceil, floor, sqrt

from flashover.spec.errors import InvalidRequest
from flashover.wire.media import RATIO


def check_shape(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise InvalidRequest(f"it has {width:,} by {height:,} pixels, and the limit is {most:,} in all")
    if max(width, height) > RATIO * min(width, height) or not width:
        raise InvalidRequest(f"it has {width:,} by {height:,} pixels, and one side may be only {RATIO} times the other")


def scaled_size(width: int, height: int, side: int, least: int, most: int, frames: int = 1) -> tuple[int, int]:
    """Return a width and a height in whole tokens' sides, such that so many frames have `least` to `most` pixels."""
    across, down = round(width / side), round(height / side)
    if (pixels := frames * across * down * side**2) > most:
        shrink = sqrt(frames * width * height / most)
        across, down = floor(width / shrink / side), floor(height / shrink / side)
    elif pixels < least:
        grow = sqrt(least / (frames * width * height))
        across, down = ceil(width * grow / side), ceil(height * grow / side)
    across, down = max(across, 1), max(down, 1)
    # Rounding a thin picture's shorter side up can take it past the most, for which the tower has no room.
    longest = max(1, most // (frames * side**2) // min(across, down))
    return min(across, longest) * side, min(down, longest) * side
