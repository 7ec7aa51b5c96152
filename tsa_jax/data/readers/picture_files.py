"""Opening an image file with Pillow, or saying why that cannot be done."""

import contextlib
import io
import struct
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason
from tsa_jax.data.readers import trees

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 250_000_000  # Above the 200 megapixels of the largest phone cameras.

# Not all that Pillow knows: some of its other plug-ins start external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA", "HEIF")
_HEIF = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_USUAL_CODECS = {1, 2, 3, 4, 5, 7, 8, 32773, 32946}  # Every build of Pillow reads these TIFFs.
_OTHER_CODECS = {
    **dict.fromkeys((33003, 33005, 34712), "JPEG 2000"),
    **dict.fromkeys((50002, 52546), "JPEG XL"),
    **{34887: "LERC", 34925: "LZMA", 50000: "Zstandard", 50001: "WebP"},
}
_COMPRESSION = 259  # The number of a TIFF tag.
_OPENING = threading.Lock()


def open_file(data: bytes, name: str) -> "Image.Image":
    """Opens an image lazily, applying `MAX_PIXELS` in place of Pillow's global size limit."""
    from PIL import Image

    with _OPENING:
        Image.init()
        if data[4:11] in _HEIF:
            with contextlib.suppress(ImportError):
                import pillow_heif

                pillow_heif.register_heif_opener()
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS * 100
        try:
            image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    check_size(image.width, image.height, name)
    return image


def check_size(width: int, height: int, name: str, bands: int = 1) -> None:
    """Refuses an image that is too large to decode. Every four bands count as one image."""
    if width * height * max(1, bands / 4) > MAX_PIXELS:
        raise UserError(
            f"{name} is {width} x {height} pixels, over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Shrink or remove it."
        )


def failure(error: Exception, data: bytes, name: str) -> UserError:
    """Returns an error that explains why Pillow could not read a file, and what to do."""
    from PIL import Image

    if (codec := tiff_tags(data).get(_COMPRESSION, 1)) not in _USUAL_CODECS:
        return UserError(
            f"{name} is a TIFF compressed with {_OTHER_CODECS.get(codec, f'method {codec}')}, and "
            "Pillow's codec for that is missing or cannot read it. Save it with LZW or Deflate."
        )
    if not isinstance(error, Image.UnidentifiedImageError):
        return UserError(f"{name} is damaged ({reason(error)}). Replace or remove it.")
    what = trees.describe(data[:512]) or "is not an image in a format that can be read"
    if data[4:11] in _HEIF and "HEIF" not in Image.OPEN:
        what += " (the HEIC codec is missing: pip install 'tsa-jax[heic]')"
    elif data[8:12] in (b"WEBP", b"avif") and data[8:12].decode().upper() not in Image.SAVE:
        what += f" (Pillow's {data[8:12].decode().upper()} codec is missing)"
    return UserError(f"{name} {what}. Replace it with a JPEG or PNG, or remove it.")


def tiff_tags(data: bytes) -> Mapping[int, Any]:
    """The tags of a TIFF's first page, by number. Any other file, or a damaged one, has none."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with contextlib.suppress(SyntaxError, OSError, ValueError, OverflowError, struct.error):
        tags = ImageFileDirectory_v2(data[: 16 if data[2:3] == b"+" else 8])
        stream = io.BytesIO(data)
        stream.seek(tags.next)
        tags.load(stream)
        return tags
    return {}
