"""The vision tower of a GGUF model, which has a file of its own: which one, and what its keys and names stand for."""

import re
from collections.abc import Iterator
from typing import Any

from flashover.checkpoint.config.vision import parse_vision
from flashover.checkpoint.files import Files
from flashover.checkpoint.gguf.finding import Gguf, read_model, side_files
from flashover.checkpoint.gguf.header import Array, OtherArchitecture
from flashover.spec.errors import CheckpointError
from flashover.spec.vision import TOWER, VisionConfig

PATCHES = f"{TOWER}.patch_embed.proj.weight"  # the file has one tensor of it for each frame

_PROJECTOR = "qwen3vl_merger"
_INTEGERS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "num_heads": "attention.head_count",
    "intermediate_size": "feed_forward_length",
    "patch_size": "patch_size",
    "image_size": "image_size",
}
_NAMES = {
    "blocks": "v.blk",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
_NAME = re.compile("|".join(map(re.escape, _NAMES)))


def mmproj_name(name: str) -> str:
    return _NAME.sub(lambda found: _NAMES[found[0]], name.removeprefix(f"{TOWER}."))


def find_mmproj(files: Files, model: Gguf, width: int) -> Gguf | None:
    """A folder may hold other models' too. The tower runs in 16 bits, so a file that is not quantised is preferred."""

    def rank(file: Gguf) -> tuple[bool, bool]:
        quantised = any(tensor.dtype not in ("F32", "F16", "BF16") for tensor in file.tensors.values())
        return file.keys.get("general.name") != model.keys.get("general.name"), quantised

    faults: list[CheckpointError] = []
    found = min(
        (file for file in _readable(files, model, faults) if _suits(file, model, width)), key=rank, default=None
    )
    if found is None and faults:
        raise faults[0]
    return found


def vision_config(file: Gguf) -> VisionConfig:
    """The file does not say how large a picture may be, so that is as Qwen published it."""
    tower: dict[str, Any] = {ours: file.keys.get(f"clip.vision.{theirs}") for ours, theirs in _INTEGERS.items()}
    if wrong := [ours for ours, value in tower.items() if not isinstance(value, int) or value < 1]:
        raise CheckpointError(f"{file.first} has no valid clip.vision.{_INTEGERS[wrong[0]]}. Download it again.")
    tower["num_position_embeddings"] = (tower["image_size"] // tower["patch_size"]) ** 2
    arrays = {key: file.keys.get(f"clip.vision.{key}") for key in ("image_mean", "image_std")}
    colours = {key: array.values() for key, array in arrays.items() if isinstance(array, Array)}
    return parse_vision({"vision_config": tower}, colours=colours)


def _readable(files: Files, model: Gguf, faults: list[CheckpointError]) -> Iterator[Gguf]:
    for name in side_files(files, model.first, ".*mmproj"):
        try:
            yield read_model(files, name, "clip")
        except OtherArchitecture:
            continue
        except CheckpointError as error:
            faults.append(error)


def _suits(file: Gguf, model: Gguf, width: int) -> bool:
    """Another of Qwen's models can be as wide, and its tower would load and show this one nonsense."""
    published, named = parse_vision({}), file.keys.get("general.name") == model.keys.get("general.name")
    geometry = tuple(file.keys.get(f"clip.vision.{_INTEGERS[key]}") for key in ("depth", "hidden_size"))
    if not named and geometry != (published.depth, published.hidden):
        return False
    projector = file.keys.get("clip.projector_type") or file.keys.get("clip.vision.projector_type")
    deepstack = any(".deepstack" in name for name in file.tensors)
    return projector == _PROJECTOR and file.keys.get("clip.vision.projection_dim") == width and not deepstack
