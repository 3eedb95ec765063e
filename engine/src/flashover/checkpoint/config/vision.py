"""Reads a `VisionConfig` from config.json and the processor's files. What they leave out is as Qwen published it."""

from math import isqrt
from typing import Any

from flashover.checkpoint.config.fields import Fields
from flashover.checkpoint.files import Files, read_json
from flashover.spec.vision import FRAMES, MERGE, VisionConfig

_IMAGE_PIXELS, _VIDEO_PIXELS = (65_536, 16_777_216), (4096, 25_165_824)


def parse_vision(
    raw: dict[str, Any], files: Files | None = None, colours: dict[str, Any] | None = None
) -> VisionConfig:
    """`colours` stands for the image processor's file, where there are no `files`."""
    tower = Fields(raw).section("vision_config")
    images, videos = Fields(colours or {}, "the mmproj file"), Fields({})
    if files is not None:
        images = _processor(files, "image_processor", "preprocessor_config.json")
        videos = _processor(files, "video_processor", "video_preprocessor_config.json")
    tower.choice("hidden_act", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    for key, value in ("in_channels", 3), ("spatial_merge_size", MERGE), ("temporal_patch_size", FRAMES):
        if tower.integer(key, value) != value:
            raise tower.refuse(key, str(value))
    if tower.integers("deepstack_visual_indexes"):
        raise tower.refuse("deepstack_visual_indexes", "empty")
    config = VisionConfig(
        depth=tower.integer("depth", 27),
        hidden=tower.integer("hidden_size", 1152),
        heads=tower.integer("num_heads", 16),
        inner=tower.integer("intermediate_size", 4304),
        patch=tower.integer("patch_size", 16),
        table_side=isqrt(tower.integer("num_position_embeddings", 2304)),
        base=tower.section("rope_parameters").positive("rope_theta", 10_000),
        mean=_colours(images, "image_mean"),
        deviation=_colours(images, "image_std"),
        image_pixels=_pixels(images, *_IMAGE_PIXELS),
        video_pixels=_pixels(videos, *_VIDEO_PIXELS),
    )
    if config.hidden % (4 * config.heads):
        raise tower.refuse("hidden_size", f"a multiple of four times num_heads ({config.heads})")
    if config.depth > 1024:
        raise tower.refuse("depth", "at most 1,024")
    return config


def _processor(files: Files, section: str, file: str) -> Fields:
    """transformers now saves both processors in one file, and prefers that to their own."""
    both = Fields(read_json(files, "processor_config.json") or {}, "processor_config.json")
    return both.section(section) if section in both else Fields(read_json(files, file) or {}, file)


def _pixels(processor: Fields, least: int, most: int) -> tuple[int, int]:
    size = processor.section("size")
    least = processor.integer("min_pixels", size.integer("shortest_edge", least))
    return least, processor.integer("max_pixels", size.integer("longest_edge", most))


def _colours(processor: Fields, key: str) -> tuple[float, ...]:
    match processor.values.get(key) or [0.5] * 3:
        case [_, _, _] as values if all(type(value) in (int, float) and 0 < value <= 1 for value in values):
            return tuple(map(float, values))
    raise processor.refuse(key, "three numbers, each above 0 and at most 1")
