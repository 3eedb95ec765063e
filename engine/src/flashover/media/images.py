"""An image file's pixels, as a person would see them: upright, in 8 bits of RGB, and on white."""

from io import BytesIO

from PIL import Image, ImageChops, TiffImagePlugin, UnidentifiedImageError

from flashover.media.scaling import check_shape, resized, scaled_size
from flashover.spec.errors import InvalidRequest
from flashover.wire.media import JPEG_PIXELS, OTHER_PIXELS, Decoded, Sizes

Image.MAX_IMAGE_PIXELS = None  # the limits are ours
TiffImagePlugin.READ_LIBTIFF = True  # Pillow's own reader garbles planes of 16 bits

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # of the others, some would run outside programs
_ORIENTATION, _BITS, _PHOTOMETRIC = 0x0112, 0x0102, 0x0106
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes) -> Image.Image:
    """Only its header is read."""
    try:
        return Image.open(BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise InvalidRequest("it is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file") from None


def decode_image(data: bytes, sizes: Sizes) -> tuple[Decoded, list[bytes]]:
    """Of an animation, this takes the first frame."""
    image = open_image(data)
    check_shape(*image.size, JPEG_PIXELS if image.format in ("JPEG", "MPO") else OTHER_PIXELS)
    width, height = scaled_size(*image.size, sizes.side, *sizes.image)
    if image.width * image.height > OTHER_PIXELS:
        image.draft(None, (width, height))
        image.load()
    else:
        image.load()  # which already turns a TIFF upright
        width, height = scaled_size(*image.size, sizes.side, *sizes.image)
    orientation, image = _orientation(image), on_white(image)
    if (turn := _UPRIGHT.get(orientation)) is not None:
        image = image.transpose(turn)
        width, height = (height, width) if orientation > 4 else (width, height)
    scaled = resized(image, (width, height))
    return Decoded(height // sizes.side, width // sizes.side, [1]), [scaled.tobytes()]


def _orientation(image: Image.Image) -> int:
    """Viewers show a photo whose EXIF is damaged as it is stored."""
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # Pillow's parser raises errors of many kinds
        return 1


def on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):  # a screenshot is seldom transparent anywhere
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which leaves a deep greyscale image nearly all white."""
    clear, values = image.info.get("transparency"), image.convert("F")
    brightest = values.getextrema()[1]
    assert isinstance(brightest, float)
    tags, white = getattr(image, "tag_v2", {}), next((x for x in (1, 255, 65535) if brightest <= x), brightest)
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(_BITS, [16])[0] - 1
    grey = values.point(lambda value: value * (255 / white) + 0.5).convert("L")
    if tags.get(_PHOTOMETRIC) == 0:  # 0 is white
        grey = ImageChops.invert(grey)
    grey.info.pop("transparency", None)
    if isinstance(clear, int):
        above, below = values.point(lambda x: (x - clear) * 255), values.point(lambda x: (clear - x) * 255)
        grey.putalpha(ImageChops.lighter(above.convert("L"), below.convert("L")))
    return grey
