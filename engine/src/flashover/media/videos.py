"""Frames of a video file, chosen and scaled as Qwen's video processor does it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from flashover.media.images import on_white, open_image
from flashover.media.scaling import check_shape, resized, scaled_size
from flashover.spec.errors import InvalidRequest
from flashover.spec.vision import FRAMES
from flashover.wire.media import OTHER_PIXELS, VIDEO_FRAMES, Decoded, Sizes

_RATE, _FEWEST, _MOST = 2, 4, 768  # frames that are taken: in a second, and in all
_GUESSED_RATE, _RATE_OF_IMAGES = 24, 1
# A playlist would have FFmpeg open the files and addresses that it names.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(OTHER_PIXELS),
}


def decode_video(data: bytes, sizes: Sizes) -> tuple[Decoded, list[bytes]]:
    count, rate, width, height = _survey(data)
    chosen, size = _choose(count, rate, width, height, sizes)
    frames: list[bytes] = []
    for frame, repeats in _frames(data, chosen):
        if not frames and round(frame.rotation / 90) % 2:
            size = size[::-1]
        frames += [resized(_as_shown(frame), size).tobytes()] * repeats
    return _as_pictures(frames, chosen, rate, size, sizes)


def decode_frames(files: list[bytes], sizes: Sizes) -> tuple[Decoded, list[bytes]]:
    """For a video that comes as an image for each frame. All are scaled to the shape of the first."""

    def opened(number: int) -> Image.Image:
        check_shape(*(image := open_image(files[number])).size, OTHER_PIXELS)
        return image

    _check_count(len(files))
    chosen, size = _choose(len(files), _RATE_OF_IMAGES, *opened(0).size, sizes)
    frames = [resized(on_white(opened(number)), size).tobytes() for number in chosen]
    return _as_pictures(frames, chosen, _RATE_OF_IMAGES, size, sizes)


def _check_count(frames: int) -> None:
    if frames > VIDEO_FRAMES:
        raise InvalidRequest(f"it has more than {VIDEO_FRAMES:,} frames")


def _choose(count: int, rate: float, width: int, height: int, sizes: Sizes) -> tuple[list[int], tuple[int, int]]:
    """Return the frames that are taken, and the size that they are scaled to."""
    wanted = min(max(int(count / rate * _RATE), _FEWEST), _MOST, count, max(1, sizes.video[1] // sizes.side**2))
    chosen = np.linspace(0, count - 1, wanted).round().astype(int).tolist()
    chosen += chosen[-1:] * (-len(chosen) % FRAMES)
    if (shorter := min(width, height)) < sizes.side:
        width, height = (int(length * (sizes.side / shorter)) for length in (width, height))
    most = min(sizes.video[1], len(chosen) * sizes.image[1])
    return chosen, scaled_size(width, height, sizes.side, sizes.video[0], most, len(chosen))


def _as_pictures(
    frames: list[bytes], chosen: list[int], rate: float, size: tuple[int, int], sizes: Sizes
) -> tuple[Decoded, list[bytes]]:
    together = FRAMES * max(1, sizes.image[1] // (size[0] * size[1]))
    pictures = [frames[first : first + together] for first in range(0, len(frames), together)]
    seconds = [
        (first / rate + last / rate) / 2 for first, last in zip(chosen[::FRAMES], chosen[1::FRAMES], strict=True)
    ]
    decoded = Decoded(size[1] // sizes.side, size[0] // sizes.side, [len(each) // FRAMES for each in pictures], seconds)
    return decoded, list(map(b"".join, pictures))


def _open(data: bytes) -> InputContainer:
    try:
        container = av.open(BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        raise InvalidRequest("it is not a whole MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg or GIF file") from None
    if not container.streams.video:
        raise InvalidRequest("it has no video in it")
    return container


def _survey(data: bytes) -> tuple[int, float, int, int]:
    """Return the frames, their rate and their size, with none decoded. Only some formats' headers have the count."""
    with _open(data) as container:
        stream, count, times = container.streams.video[0], 0, []
        check_shape(stream.width, stream.height, OTHER_PIXELS)
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                count += 1
                times += [] if packet.pts is None else [packet.pts]
            _check_count(count)
        if not count:
            raise InvalidRequest("it has no frames")
        # A browser's recording names no rate, or that of its clock.
        lasts = (max(times) - min(times)) * (stream.time_base or 0) if len(times) == count else 0
        named, measured = float(stream.average_rate or 0), float((count - 1) / lasts) if lasts else 0.0
        rate = named if named and (not measured or abs(named - measured) < measured / 100) else measured
        return count, rate or _GUESSED_RATE, stream.width, stream.height


def _frames(data: bytes, chosen: list[int]) -> Iterator[tuple[av.VideoFrame, int]]:
    """Yield each chosen frame, and how often it is chosen."""
    left, frame, number = Counter(chosen), None, -1
    with _open(data) as container:
        for number, frame in enumerate(_decoded(container)):
            if repeats := left.pop(number, 0):
                yield frame, repeats
        if frame is None or number < 0.9 * chosen[-1]:
            raise InvalidRequest("it is damaged")
        if left:  # a stream that was cut between key frames has a few packets that give no frame
            yield frame, left.total()


def _decoded(container: InputContainer) -> Iterator[av.VideoFrame]:
    """As a player does, it passes over a packet that is damaged, or empty because the picture has not changed."""
    stream = container.streams.video[0]
    stream.thread_type, stream.thread_count = "AUTO", 4
    for packet in chain((each for each in container.demux(stream) if each.size), [None]):  # None drains the decoder
        with suppress(av.InvalidDataError):
            yield from stream.decode(packet)


def _as_shown(frame: av.VideoFrame) -> Image.Image:
    """Upright, and on white."""
    clear = any(component.is_alpha for component in frame.format.components)
    image = on_white(Image.fromarray(frame.to_ndarray(format="rgba"))) if clear else frame.to_image()
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = memoryview(matrix).cast("i")[:5]
        if a * d < b * c:  # it mirrors, as a front camera's may. The rotation is then that of the other reflection
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    quarters = round(frame.rotation / 90) % 4
    return image.rotate(90 * quarters, expand=True) if quarters else image
