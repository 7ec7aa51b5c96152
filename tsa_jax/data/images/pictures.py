"""Decoding a file, an array or a Pillow image into an upright, opaque, 8-bit picture."""

import enum
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.data.images.bit_depth import to_uint8
from tsa_jax.data.readers import picture_files, sensor_files, trees

if TYPE_CHECKING:
    from PIL import Image

MAX_FILE_BYTES = 2**30

_UPRIGHT = {  # By EXIF orientation.
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_STRIP = 32  # Above this aspect ratio, an array is more likely a signal than a picture.


class ImageIssue(enum.Enum):
    """Information that decoding lost. Each value is a notice, with `{}` for the images' names."""

    PAGES = "Only the first page or frame is used of {}. Save the one that you want on its own."
    BANDS = "Bands past the third are dropped from {}. Save the three that you want as RGB."
    SHAPE = (
        "Laid on white, as transparent images are, nothing is left to see of {}. Save such images "
        "on a background."
    )
    OPACITY = (
        "The last band of {} is read as opacity, and washes the picture with white. If it is "
        "something else, such as infrared, give one band or three."
    )
    STRIP = (
        "A thin strip, more like a signal than a picture, is stretched to a square in {}. An array "
        "of images is [images, height, width] or [images, height, width, channels]."
    )
    RANGE = "Values above the bit depth in use are cut off in {}."


class Picture(NamedTuple):
    """A decoded image.

    Attributes:
        image: A Pillow image in mode RGB or L, or its pixels once it has been resized.
        peak: Its largest original value, if it had integers of more than 8 bits.
        issues: What was lost in decoding it.
    """

    image: Any
    peak: int | None
    issues: tuple[ImageIssue, ...]


def read(source: Any, name: str, bits: int | None = None, side: int | None = None) -> Picture:
    """Opens a path, the bytes of a file, an array or a Pillow image.

    Args:
        name: What errors call it.
        bits: The bit depth, if it is above 8. By default, the smallest that holds the picture.
        side: A large JPEG may be decoded at a reduced scale, down to this many pixels a side.
    """
    from PIL import Image

    if isinstance(source, str | os.PathLike):
        source = trees.disk_file(source).read(MAX_FILE_BYTES)
    if not isinstance(source, bytes | Image.Image):
        return _from_array(np.asarray(source), name, bits)
    data = source if isinstance(source, bytes) else b""
    try:
        if not isinstance(source, bytes):
            return _from_image(source, None, name, bits)
        if tiff := sensor_files.read_tiff(data, name):
            return _from_sensor(tiff, name, bits)
        image = picture_files.open_file(data, name)
        if side:
            image.draft(None, (side, side))
        return _from_image(image, sensor_files.wide_colour(image, data, name), name, bits)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise picture_files.failure(error, data, name) from error


def _from_array(array: np.ndarray, name: str, bits: int | None) -> Picture:
    from PIL import Image

    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise UserError(
            f"{name} has shape {array.shape}. Give [height, width] or [height, width, channels], "
            "with up to 4 channels last."
        )
    array, peak = to_uint8(array, bits, name)
    # An array does not say that its last channel is opacity, so report any transparency.
    washed = array.ndim == 3 and array.shape[2] != 3 and array[..., -1].min() < 255
    return _opaque(Image.fromarray(array), peak, bits, [ImageIssue.OPACITY] if washed else [])


def _from_sensor(sensor: sensor_files.SensorImage, name: str, bits: int | None) -> Picture:
    from PIL import Image

    height, width, bands = sensor.values.shape
    pixels, peak = to_uint8(sensor.values[..., 0] if bands == 1 else sensor.values, bits, name)
    pixels = pixels.reshape(height, width, bands)
    if sensor.white_is_zero:  # After scaling, so that white is the sensor's own largest value.
        colours = 3 if bands >= 3 else 1
        pixels = np.dstack([255 - pixels[..., :colours], pixels[..., colours:]])
    mode = ("L", "LA", "RGB", "RGBA")[bands - 1]
    stored_as = mode.replace("A", "a") if sensor.premultiplied else mode
    image = Image.frombytes(stored_as, (width, height), pixels.tobytes()).convert(mode)
    if upright := _UPRIGHT.get(sensor.orientation):
        image = image.transpose(Image.Transpose[upright])
    possible = {ImageIssue.PAGES: sensor.more_pages, ImageIssue.BANDS: sensor.more_bands}
    return _opaque(image, peak, bits, [issue for issue, happened in possible.items() if happened])


def _from_image(image: Any, wide: np.ndarray | None, name: str, bits: int | None) -> Picture:
    """Converts a Pillow image. `wide` holds its full-depth values if Pillow would truncate them."""
    from PIL import Image

    image.load()
    # Not `ImageOps.exif_transpose`, which also rewrites the other tags and fails on odd ones.
    upright, peak, issues = _UPRIGHT.get(image.getexif().get(0x0112, 1)), None, []
    # Phones save ordinary photos as MPO, which has several frames.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        issues.append(ImageIssue.PAGES)
    if image.format == "TIFF" and image.tag_v2.get(277, 1) > len(image.mode.replace("X", "")) > 2:
        issues.append(ImageIssue.BANDS)
    if wide is None and image.mode.startswith(("I", "F")):
        wide = np.asarray(image)
        if (clear := image.info.get("transparency")) is not None:
            wide = np.dstack([wide, (wide != clear) * np.uint16(2**16 - 1)])
    if wide is not None:
        pixels, peak = to_uint8(wide, bits, name)
        image = Image.fromarray(pixels)
    if upright:
        image = image.transpose(Image.Transpose[upright])
    return _opaque(image, peak, bits, issues)


def _opaque(
    image: "Image.Image", peak: int | None, bits: int | None, issues: list[ImageIssue]
) -> Picture:
    """Composites any transparency on white, converts to RGB or L, and notes further issues."""
    from PIL import Image

    if image.has_transparency_data:
        image = image.convert("RGBA")
        levels = image.getchannel("A").histogram()
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if sum(levels[:255]) and not any(image.convert("L").histogram()[:240]):
            issues.append(ImageIssue.SHAPE)
        elif sum(levels[8:248]) > sum(levels) / 2:  # A cut-out is translucent only at its edges.
            issues.append(ImageIssue.OPACITY)
    if image.mode not in ("RGB", "L"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if max(image.size) > _STRIP * min(image.size) or min(image.size) <= 4 < max(image.size) / 8:
        issues.append(ImageIssue.STRIP)
    if bits and peak and peak >> bits:
        issues.append(ImageIssue.RANGE)
    return Picture(image, peak, tuple(dict.fromkeys(issues)))
