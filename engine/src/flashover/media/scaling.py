"""The size at which the model is shown an image or a video's frames, as Qwen's processors choose and reach it."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from math import ceil, floor, sqrt

from PIL import Image

from flashover.spec.errors import InvalidRequest
from flashover.wire.media import RATIO

_STRIPS = 6
_THREADS = ThreadPoolExecutor(_STRIPS)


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


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Give the very pixels of Pillow's bicubic filter, on several cores.

    That scales each row and each column by itself, so strips of them can be scaled apart.
    """
    if min(image.size) < 512:
        return image.resize(size, Image.Resampling.BICUBIC)
    # The order changes the rounding. This one is Pillow 13's.
    columns_first = image.height - size[1] > max(0, 2 * (image.width - size[0]))
    for upright in columns_first, not columns_first:
        step = (image.width, size[1]) if upright else (size[0], image.height)
        image = image if image.size == step else _in_strips(image, step, upright)
    return image


def _in_strips(image: Image.Image, size: tuple[int, int], upright: bool) -> Image.Image:
    whole, length = Image.new(image.mode, size, None), image.width if upright else image.height

    def scale(ends: tuple[int, int]) -> None:
        first, stop = ends
        box = (first, 0, stop, image.height) if upright else (0, first, image.width, stop)
        own = (stop - first, size[1]) if upright else (size[0], stop - first)
        whole.paste(image.crop(box).resize(own, Image.Resampling.BICUBIC), box[:2])

    list(_THREADS.map(scale, pairwise(length * strip // _STRIPS for strip in range(_STRIPS + 1))))
    return whole
