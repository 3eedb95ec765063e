"""What the vision tower takes: on the card, in host memory and in time. `tokens` are those of the largest picture."""

from functools import cache
from math import prod

from flashover.spec.census import Census
from flashover.spec.settings import Settings
from flashover.spec.vision import FRAMES, MERGE, VisionConfig, part_shapes

USUAL_TOKENS = 4096
PATCHES_AT_ONCE = 8192  # in all but attention
HELD_PICTURES = 2  # the room for the tower's output, in pictures of the largest size


def picture_tokens(census: Census, settings: Settings) -> int:
    """The most that the tower takes at once, or 0 if it is not loaded."""
    if (vision := census.vision) is None or settings.language_model_only:
        return 0
    return max(1, min(settings.max_image_tokens or USUAL_TOKENS, vision.image_pixels[1] // vision.side**2))


@cache
def part_parameters(config: VisionConfig, width: int) -> list[int]:
    return [sum(map(prod, part_shapes(config, width, part).values())) for part in range(config.parts)]


def lasting_bytes(config: VisionConfig, width: int, tokens: int, itemsize: int) -> int:
    """What stays from step to step: a picture that is on its way through the tower, and those that are through."""
    return tokens * (MERGE**2 * 4 * (config.hidden + config.hidden // config.heads) + HELD_PICTURES * width * itemsize)


def passing_bytes(config: VisionConfig, width: int, tokens: int, itemsize: int, on_card: bool) -> int:
    """An upper bound on what one part needs besides. From host memory, its weights and the next part's pass through."""
    patches, hidden = tokens * MERGE**2, config.hidden
    at_once, pixels = min(patches, PATCHES_AT_ONCE), 3 * FRAMES * config.patch**2
    table = 8 * config.table_side**2 * hidden  # of positions, in float32, and its copy in the order that is scaled
    embedding = table + patches * (2 * pixels + 8 * hidden) + at_once * pixels * (4 + itemsize)
    block = patches * 4 * hidden * itemsize + at_once * (config.inner * itemsize + 8 * hidden)
    return max(embedding, block) + (0 if on_card else 2 * max(part_parameters(config, width)) * itemsize)


def part_operations(config: VisionConfig, tokens: int, spans: int) -> int:
    """Those of one block, for so many images or pairs of frames that have `tokens` each."""
    patches, hidden = tokens * MERGE**2, config.hidden
    return spans * patches * hidden * (8 * hidden + 4 * config.inner + 4 * patches)
