"""Reading image files whose values Pillow would truncate or misread.

Pillow holds colour in 8 bits a band. It also misreads TIFFs that keep 16-bit bands in separate
planes, or that store white as zero. Cameras, microscopes and satellites write all of these.
"""

import io
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.data.readers import picture_files

# TIFF tags, and the values of them that matter here.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION, _SAMPLES_PER_PIXEL = 258, 262, 274, 277
_EXTRA_SAMPLES = 338
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED_OPACITY, _OPACITY = 1, 2


class SensorImage(NamedTuple):
    """A file's values as they are stored, and what the file says about them.

    Attributes:
        values: `[height, width, bands]`: one or three bands of colour, then perhaps opacity.
        white_is_zero: Larger values are darker.
        premultiplied: The colours have been multiplied by the opacity.
        orientation: The EXIF orientation; 1 is upright.
        more_bands: The file has other bands, which are left out.
        more_pages: The file has other pages, which are left out.
    """

    values: np.ndarray
    white_is_zero: bool = False
    premultiplied: bool = False
    orientation: int = 1
    more_bands: bool = False
    more_pages: bool = False


def read_tiff(data: bytes, name: str) -> SensorImage | None:
    """Reads a TIFF with over 8 bits a band or several grey bands. Other files give None."""
    tags = picture_files.tiff_tags(data)
    photometric, samples = tags.get(_PHOTOMETRIC), tags.get(_SAMPLES_PER_PIXEL, 1)
    is_wide = max(tags.get(_BITS_PER_SAMPLE, (1,))) > 8
    is_multispectral = photometric != _RGB and samples > 1
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return None
    if not is_wide and not is_multispectral:
        return None

    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        picture_files.check_size(page.imagewidth, page.imagelength, name, samples)
        # The axes are planes, depth, height, width and interleaved bands.
        values = page.asarray(squeeze=False)[:, 0]
        more_pages = len(file.pages) > 1 or page.imagedepth > 1
    values = values.transpose(1, 2, 0, 3).reshape(*values.shape[1:3], samples)

    last_band = (0, *tags.get(_EXTRA_SAMPLES, ()))[-1]
    opacity = [samples - 1] if last_band in (_PREMULTIPLIED_OPACITY, _OPACITY) else []
    kept = ([0, 1, 2] if samples - len(opacity) >= 3 else [0]) + opacity
    return SensorImage(
        values[..., kept],
        white_is_zero=photometric == _WHITE_IS_ZERO,
        premultiplied=last_band == _PREMULTIPLIED_OPACITY,
        orientation=tags.get(_ORIENTATION, 1),
        more_bands=len(kept) < samples,
        more_pages=more_pages,
    )


def wide_colour(image: Any, data: bytes, name: str) -> np.ndarray | None:
    """The values of a colour PNG, PPM or JPEG 2000 of more than 8 bits a band; otherwise None.

    Args:
        image: The file `data`, as Pillow has opened it but not yet decoded it.
    """
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    tile = image.tile[0]
    if image.format == "PPM" and tile.args[-1] == 2**16 - 1:
        # Its values are those of a grey image three times as wide, which Pillow reads whole.
        magic = b"P2" if data.startswith(b"P3") else b"P5"
        header = b"%s %d %d 65535\n" % (magic, 3 * image.width, image.height)
        grey = picture_files.open_file(header + data[tile.offset :], name)
        return np.asarray(grey).reshape(image.height, image.width, 3)
    if image.format == "JPEG2000" or (image.format == "PNG" and ";16" in tile.args):
        import imagecodecs

        decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        values = decode(data)
        return values if values.itemsize > 1 else None
    return None
