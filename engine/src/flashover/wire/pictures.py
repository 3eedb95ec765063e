"""Messages about pictures. A picture is what the tower takes at once: an image, or some pairs of a video's frames.

A request only names its pictures. The scheduler asks the server for the pixels of those that no cached prefix covers,
and passes them to the first rank.
"""

from msgspec import Struct

NO_PIXELS = memoryview(b"")


class Picture(Struct, frozen=True):
    """Each span, which is the image or a pair of frames, takes `rows * columns` of the prompt's tokens."""

    digest: bytes  # of its content and its size. Pictures with the same digest have the same pixels
    rows: int
    columns: int
    starts: list[int]  # of its spans in the prompt, rising

    @property
    def span(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.span * len(self.starts)

    @property
    def end(self) -> int:
        return self.starts[-1] + self.span


class Pixels(Struct, frozen=True, tag=True):
    """The server's answer to an update that wants a picture."""

    digest: bytes
    data: memoryview  # [spans, 1 or 2 frames, height, width, 3]


class Look(Struct, frozen=True):
    """Take a picture through the tower's parts before `stop`. Its first look brings its pixels."""

    picture: Picture
    stop: int
    cost: int  # as a number of prompt tokens
    pixels: memoryview = NO_PIXELS


class Paste(Struct, frozen=True):
    """Put `count` of a finished picture's rows, from `source` on, in place of the step's tokens from `target` on."""

    digest: bytes
    source: int
    target: int
    count: int


class Viewing(Struct, frozen=True):
    """A step's work on pictures, in the order in which it is done."""

    dropped: list[bytes] = []  # the digests of those that are no longer needed
    looks: list[Look] = []
    pastes: list[Paste] = []

    @property
    def cost(self) -> int:
        return sum(look.cost for look in self.looks)

    def without_pixels(self) -> "Viewing":
        return Viewing(self.dropped, [Look(look.picture, look.stop, look.cost) for look in self.looks], self.pastes)
