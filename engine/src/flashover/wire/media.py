"""Messages between the server and a process that decodes images and videos, and the limits that the process keeps."""

from io import BufferedIOBase
from typing import IO, Literal

from msgspec import Struct

Kind = Literal["image", "video"]

FILE_BYTES = 48 << 20
JPEG_PIXELS, OTHER_PIXELS = 256_000_000, 64_000_000  # a JPEG can be decoded at a fraction of its size
RATIO = 200  # of the longer side to the shorter
VIDEO_FRAMES = 54_000
SECONDS = {"image": 30, "video": 120}  # to decode one
MEMORY = 3 << 30  # of one process


class Sizes(Struct, frozen=True):
    """What a file is scaled to. Ranges are the least and the most pixels."""

    side: int  # of a token
    image: tuple[int, int]
    video: tuple[int, int]  # in all the frames that are taken


class Decode(Struct, frozen=True):
    """The file follows."""

    kind: Kind
    base64: bool
    sizes: Sizes


class Decoded(Struct, frozen=True, tag=True):
    """The pixels of each picture follow."""

    rows: int
    columns: int
    spans: list[int]  # in each picture
    seconds: list[float] = []  # the time of each pair of a video's frames


class Unusable(Struct, frozen=True, tag=True):
    reason: str  # a clause, such as "it is cut off"


def write_frames(pipe: IO[bytes] | BufferedIOBase, *frames: bytes) -> None:
    for frame in frames:
        pipe.write(len(frame).to_bytes(8, "little"))
        pipe.write(frame)
    pipe.flush()


def read_frame(pipe: IO[bytes] | BufferedIOBase) -> bytes:
    head = pipe.read(8)
    if len(head) == 8 and len(frame := pipe.read(size := int.from_bytes(head, "little"))) == size:
        return frame
    raise EOFError
