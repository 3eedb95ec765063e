"""The geometry of the vision tower, the sizes that it is shown, and the name and shape of each of its tensors."""

from dataclasses import dataclass

from flashover.spec.shapes import Shapes

TOWER = "visual"
FRAMES = 2  # that the tower takes together. A still image stands for both
MERGE = 2  # patches along each side of a token


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden: int
    heads: int
    inner: int  # the width of a block's MLP
    patch: int  # pixels along a side
    table_side: int  # of the learned positions
    base: float  # of the rotary frequencies
    mean: tuple[float, ...]  # this and the next are for each colour, on a scale of 0 to 1
    deviation: tuple[float, ...]
    image_pixels: tuple[int, int]  # the least and the most
    video_pixels: tuple[int, int]  # the same, in all of a video's frames

    @property
    def side(self) -> int:
        """The pixels along a side of a token."""
        return MERGE * self.patch

    @property
    def parts(self) -> int:
        """The tower runs, and moves, in parts: the patches' embedding, each block, and the merger."""
        return self.depth + 2


def part_shapes(config: VisionConfig, width: int, part: int) -> Shapes:
    """`width` is the text model's."""
    hidden, joined = config.hidden, config.hidden * MERGE**2
    modules: Shapes
    if part == 0:
        prefix, modules = "", {"patch_embed.proj": (hidden, 3, FRAMES, config.patch, config.patch)}
    elif part <= config.depth:
        prefix = f"blocks.{part - 1}."
        modules = {"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
        modules |= {"norm2": (hidden,), "mlp.linear_fc1": (config.inner, hidden)}
        modules |= {"mlp.linear_fc2": (hidden, config.inner)}
    else:
        prefix, modules = "merger.", {"norm": (hidden,), "linear_fc1": (joined, joined), "linear_fc2": (width, joined)}
    shapes: Shapes = {}
    for module, shape in modules.items():
        shapes |= {f"{TOWER}.{prefix}{module}.weight": shape, f"{TOWER}.{prefix}{module}.bias": shape[:1]}
    return shapes if part else shapes | {f"{TOWER}.pos_embed.weight": (config.table_side**2, hidden)}


def tower_shapes(config: VisionConfig, width: int) -> Shapes:
    return {name: shape for part in range(config.parts) for name, shape in part_shapes(config, width, part).items()}
