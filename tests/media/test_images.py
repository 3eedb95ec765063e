"""Image files as their users save them, against transformers' processor and against what a viewer shows."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from flashover.media.process import decode
from flashover.media.scaling import resized, scaled_size
from flashover.wire.media import Decode, Sizes
from tests.pictures import noise, saved

SIZES = Sizes(32, (1024, 4096 * 1024), (4096, 25_165_824))
PHOTO = noise(96, 64)


def seen(data, in_base64=False):
    answer, pixels = decode(Decode("image", in_base64, SIZES), data)
    if not pixels:
        return answer.reason
    return np.frombuffer(pixels[0], np.uint8).reshape(32 * answer.rows, 32 * answer.columns, 3).astype(int)


def difference(data, image):
    return np.abs(seen(data) - np.asarray(image.convert("RGB"))).mean()


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([64, 4096, 16384]))
def test_sizes_are_the_processor_s_and_never_past_the_most(width, height, tokens):
    if max(width, height) <= 200 * min(width, height):
        found = scaled_size(width, height, 32, 65536, tokens * 1024)
        expected = smart_resize(height, width, 32, 65536, tokens * 1024)[::-1]
        assert found[0] * found[1] <= tokens * 1024
        assert found == expected or expected[0] * expected[1] > tokens * 1024


@pytest.mark.parametrize(
    "size", [(701, 544), (704, 533), (128, 96), (1024, 800), (704, 512), (691, 513), (691, 512), (900, 96)]
)
def test_scaling_in_strips_gives_pillow_s_own_pixels(size):
    image = noise(701, 533)
    assert resized(image, size).tobytes() == image.resize(size, Image.Resampling.BICUBIC).tobytes()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_each_format_gives_its_picture(format):
    assert difference(saved(PHOTO, format, quality=98, subsampling=0 if format == "JPEG" else "4:4:4"), PHOTO) < 10


@pytest.mark.parametrize(
    "mode, format", [("L", "PNG"), ("L", "JPEG"), ("1", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")]
)
def test_each_mode_gives_its_picture(mode, format):
    assert difference(saved(PHOTO.convert(mode), format, quality=98), PHOTO.convert(mode)) < 3


@pytest.mark.parametrize("format, dtype", [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "<f4")])
def test_deep_greys_are_scaled_and_not_clipped(format, dtype):
    grey = np.asarray(PHOTO.convert("L"))
    deep = Image.fromarray((grey / 255 if "f" in dtype else grey.astype(int) * 257).astype(dtype))
    assert difference(saved(deep, format), PHOTO.convert("L")) == 0


def tiff(planes, bits, photometric):
    """One of 32 by 32 pixels, of a kind that Pillow cannot write. Each plane is a strip."""
    sizes, lists = [len(plane) for plane in planes], b""
    fields = {256: [32], 257: [32], 258: [bits] * len(planes), 259: [1], 262: [photometric]}
    fields |= {273: [256 + sizes[0] * at for at in range(len(planes))], 277: [len(planes)], 278: [32], 279: sizes}
    fields[284] = [1 if len(planes) == 1 else 2]
    head = struct.pack("<2sHIH", b"II", 42, 8, len(fields))
    for tag, values in fields.items():
        head += struct.pack("<HHII", tag, 3, len(values), values[0] if len(values) == 1 else 192 + len(lists))
        lists += struct.pack(f"<{len(values)}H", *values) * (len(values) > 1)
    return head.ljust(192, b"\0") + lists.ljust(64, b"\0") + b"".join(planes)


@pytest.mark.parametrize(
    "planes, bits, photometric, colour",
    [
        ([b"\x33" * 1536], 12, 1, [0x33] * 3),
        ([b"\x33" * 2048], 16, 0, [0xCC] * 3),
        ([b"\0\x11" * 1024, b"\0\x22" * 1024, b"\0\x33" * 1024], 16, 2, [0x11, 0x22, 0x33]),
    ],
    ids=["12 bits", "0 is white", "planes"],
)
def test_an_instrument_s_tiff_has_its_colours(planes, bits, photometric, colour):
    assert (seen(tiff(planes, bits, photometric)) == colour).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_set_upright(format, orientation):
    tagged = PHOTO.copy()
    tagged.getexif()[0x0112] = orientation
    data = saved(PHOTO, format, exif=tagged.getexif(), quality=98, subsampling=0, lossless=True)
    assert difference(data, ImageOps.exif_transpose(tagged)) < 3


def test_a_photo_with_damaged_exif_is_shown_as_it_is():
    assert difference(saved(PHOTO, "PNG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"), PHOTO) == 0


@pytest.mark.parametrize(
    "mode, format, options",
    [
        ("RGBA", "PNG", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        ("LA", "PNG", {}),
        ("P", "PNG", {"transparency": 0}),
        ("P", "GIF", {"transparency": 0}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        ("I;16", "PNG", {"transparency": 0}),
    ],
)
def test_what_is_transparent_is_white(mode, format, options):
    image = Image.new(mode, (64, 32), 0)
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    ink = {"RGBA": (9, 9, 9, 255), "LA": (9, 255), "P": 1, "RGB": (9, 9, 9), "I;16": 9 * 257}[mode]
    image.paste(Image.new(mode, (32, 32), ink))
    pixels = seen(saved(image, format, **options))
    assert (pixels[:, :32] == 9).all() and (pixels[:, 32:] == 255).all()


def test_an_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    assert difference(saved(red, "GIF", save_all=True, append_images=[blue]), red) == 0


@pytest.mark.parametrize("spell", [base64.encodebytes, lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")])
def test_base64_is_read_as_clients_write_it(spell):
    assert (seen(spell(saved(PHOTO)), in_base64=True) == np.asarray(PHOTO)).all()


@pytest.mark.slow
def test_a_photo_of_200_megapixels_is_scaled_to_the_most():
    assert seen(saved(Image.new("L", (16320, 12240), 77), "JPEG")).shape == (55 * 32, 73 * 32, 3)


def claiming(width, height):
    """A PNG whose header claims a size."""
    data = bytearray(saved(PHOTO))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


UNUSABLE = {
    "not a PNG": [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", b"\0\0\0\x18ftypheic"],
    "damaged or cut off": [saved(PHOTO)[:2000], saved(PHOTO, "JPEG")[:1000]],
    "the limit is 64,000,000": [claiming(60_000, 60_000)],
    "only 200 times": [claiming(2010, 10)],
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_an_unusable_file_says_why(reason):
    for data in UNUSABLE[reason]:
        assert reason in seen(data)
