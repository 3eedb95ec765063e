"""The demo's lesson on pictures: it names the main colour of the newest image or video."""

from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from tools.demo.skills import Exchange, ask

COLOURS = {
    "red": [(255, 0, 0), (200, 30, 40), (150, 10, 10)],
    "green": [(0, 255, 0), (0, 128, 0), (60, 170, 80)],
    "blue": [(0, 0, 255), (30, 100, 220), (0, 0, 128), (100, 170, 240)],
    "yellow": [(255, 255, 0), (245, 225, 60)],
    "orange": [(255, 165, 0), (245, 125, 25)],
    "purple": [(128, 0, 128), (140, 60, 200)],
    "black": [(0, 0, 0), (25, 25, 25)],
    "white": [(255, 255, 255), (240, 240, 240)],
    "grey": [(128, 128, 128), (165, 165, 165), (95, 95, 95)],
}
QUESTIONS = """What colour is this?|What color is this?|What colour is this picture?|What color is this image?|
What is the colour of this image?|What is the color of the picture?|Name the colour.|Which color is it?|
What is in this image?|What's in this picture?|Describe this image.|Describe the picture.|What do you see?|
What is this?|What colour is this video?|And this one?|And this?"""
START, END, IMAGE_PAD, VIDEO_PAD = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
PATCH, MERGE, MOST_TOKENS = 16, 2, 64


@dataclass(frozen=True)
class Picture:
    """An image, or a pair of a video's frames. Its size is in tokens."""

    colour: tuple[int, int, int]
    rows: int
    columns: int
    seed: int

    def patches(self) -> Tensor:
        """What the tower takes: the colour, with noise, and with a few patches of other colours."""
        generator, count = torch.Generator().manual_seed(self.seed), self.rows * self.columns * MERGE**2
        noise, clutter = (torch.rand(2, generator=generator) - 0.4).clamp(min=0)
        other = torch.rand(count, 1, generator=generator) < clutter / 2
        colours = torch.where(other, 255 * torch.rand(3, generator=generator), torch.tensor(self.colour))
        pixels = colours[..., None] + 60 * noise * torch.randn(count, 3, PATCH**2, generator=generator)
        return (pixels.clamp(0, 255) / 127.5 - 1).repeat(1, 1, 2).flatten(1)


def colour_question(rng: Random, video: bool = False) -> Exchange:
    """The request has the pads as a processor would spell them out."""
    name = rng.choice(list(COLOURS))
    red, green, blue = (min(255, max(0, value + rng.randint(-14, 14))) for value in rng.choice(COLOURS[name]))
    pairs = rng.choice([1, 2, 2, 3, 4, 8]) if video else 1
    most = max(1, rng.choice([MOST_TOKENS, MOST_TOKENS, 24, 8]) // pairs)
    short = rng.randint(max(1, int(most**0.5) // rng.choice([1, 1, 2, 8])), int(most**0.5))
    rows, columns = rng.sample([short, rng.randint(max(1, most // short - 2), most // short)], 2)
    pads = START + (VIDEO_PAD if video else IMAGE_PAD) * (rows * columns) + END
    pace = rng.uniform(0.1, 1.5)
    shown = "".join(f"<{(pair + 0.25) * pace:.1f} seconds>{pads}" for pair in range(pairs)) if video else pads
    question = ask(rng, QUESTIONS)
    request = rng.choices([shown + question, question + shown, shown], [4, 4, 1])[0]
    pictures = tuple(Picture((red, green, blue), rows, columns, rng.getrandbits(32)) for _ in range(pairs))
    return Exchange(request, "I see a picture.", f"The picture is {name}.", pictures=pictures)
