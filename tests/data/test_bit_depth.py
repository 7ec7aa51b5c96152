"""Sensor images give the same picture as their 8-bit twins."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.helpers import PIXELS, ROWS, contents, encode, write
from tsa_jax.core.errors import UserError
from tsa_jax.data import dataset_from_arrays, load_dataset
from tsa_jax.data.images.image_files import decode_image
from tsa_jax.data.readers.support import decode_support, support_examples

COLOUR = PIXELS["ant"][0]


def grey(image, name):
    """One class is dim, which a scale for each image would hide."""
    return image[..., 0] // (16 if name == "cat" else 1)


def scans(root, convert, format="TIFF"):
    files = {f"{n}/{f}": encode(convert(grey(image, n)), format) for _, n, f, image in ROWS}
    return write(root, files)


@pytest.mark.parametrize(
    ("bits", "dtype", "format"),
    [
        *[(bits, np.uint16, "TIFF") for bits in (8, 10, 12, 16)],
        *[(12, np.uint16, "PNG"), (12, np.int32, "TIFF"), (20, np.int32, "TIFF")],
    ],
)
def test_a_dataset_has_one_scale(tmp_path, caplog, bits, dtype, format):
    (twin,) = load_dataset(scans(tmp_path / "twin", np.asarray))
    assert twin.bit_depth is None and not caplog.text
    wide = scans(tmp_path / "wide", lambda x: x.astype(dtype) << (bits - 8), format)
    for _ in ("decoded", "cached"):
        caplog.clear()
        (dataset,) = load_dataset(wide)
        assert (dataset.fingerprint, dataset.bit_depth) == (twin.fingerprint, bits)
        assert (f"Read as {bits}-bit" in caplog.text and "ant_0" in caplog.text) == (bits != 16)


def test_arrays_have_one_scale_and_plain_integers_are_no_news(caplog):
    images, labels = np.stack([grey(row[3], row[1]) for row in ROWS]), [row[1] for row in ROWS]
    expected = dataset_from_arrays(images, labels).fingerprint
    assert dataset_from_arrays(images.astype(np.int64), labels).fingerprint == expected
    assert not caplog.text
    assert dataset_from_arrays(images.astype(np.int64) * 16, labels).fingerprint == expected
    assert "Read as 12-bit" in caplog.text


def test_a_hot_pixel_gets_a_notice_and_a_given_depth_overrules_it(tmp_path, caplog):
    root = scans(tmp_path, lambda x: x.astype(np.uint16) * 16)
    write(root, {"ant/hot.png": encode(np.full((32, 32), 65535, np.uint16))})
    assert load_dataset(root)[0].bit_depth == 16 and "nearly black" in caplog.text
    pixels = contents(load_dataset(root, bit_depth=12)[0])
    np.testing.assert_array_equal(pixels["bee"][..., 1], PIXELS["bee"][..., 0])
    assert (pixels["ant"][-1] == 255).all() and "cut off in " in caplog.text
    with pytest.raises(UserError, match="bit_depth must be from 8 to 32"):
        load_dataset(root, bit_depth=4)


def test_support_is_read_at_the_scale_given(tmp_path):
    root = scans(tmp_path, lambda x: x.astype(np.uint16) * 4)
    with support_examples(root) as examples:
        own, given = decode_support(examples, 32), decode_support(examples, 32, 12)
    assert (own.bit_depth, given.bit_depth) == (10, 12)
    np.testing.assert_array_equal(given.pixels[:], own.pixels[:] // 4)


def png(values):
    """16 bits a band, which Pillow cannot write."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def tiff(values, deflate):
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflate else data
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8}
    tags |= {277: bands, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


@pytest.mark.parametrize("shift", [0, 4, 8])
@pytest.mark.parametrize(
    "save",
    [
        png,
        lambda x: tiff(x, False),
        lambda x: tiff(x, True),
        lambda x: b"P6 32 32 65535\n" + x.astype(">u2").tobytes(),
        lambda x: b"P3\n# A camera\n32 32\n65535\n" + " ".join(map(str, x.ravel())).encode(),
        lambda x: imagecodecs.jpeg2k_encode(x, reversible=True),
    ],
)
def test_colour_files_keep_their_low_bytes(save, shift):
    np.testing.assert_array_equal(decode_image(save(COLOUR.astype(np.uint16) << shift), 32), COLOUR)


@pytest.mark.parametrize("bands", [1, 3])
def test_transparent_files_keep_their_range(bands):
    shown = np.arange(32 * 32).reshape(32, 32, 1) % 3 > 0
    wide = np.dstack([COLOUR[..., :bands].astype(np.uint16) * 16, shown * np.uint16(65535)])
    expected = np.broadcast_to(np.where(shown, COLOUR[..., :bands], 255), (32, 32, 3))
    np.testing.assert_array_equal(decode_image(png(wide), 32), expected)


def test_a_transparent_level_is_white_and_sets_no_scale():
    values = np.array([[65535, 4095], [0, 2048]], np.uint16)
    data = encode(Image.fromarray(values), transparency=65535)
    assert decode_image(data, 2)[..., 0].tolist() == [[255, 255], [0, 128]]


def written(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


STORAGE = [
    {},
    {"compression": "lzw", "predictor": True},
    {"compression": "zlib", "byteorder": ">"},
    {"tile": (16, 16)},
]
SCALES = [np.uint8(1), np.uint16(16), np.uint16(257), np.float32(1 / 255)]


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_bands_may_be_planes_or_interleaved(caplog, storage, scale, photometric):
    values, options = COLOUR * scale, storage | {"photometric": photometric}
    planes = written(values.transpose(2, 0, 1), planarconfig="separate", **options)
    for data in (planes, written(values, planarconfig="contig", **options)):
        np.testing.assert_array_equal(decode_image(data, 32), COLOUR)
    assert not caplog.text


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("scale", SCALES)
def test_a_tiff_that_counts_down_from_white_is_no_negative(storage, scale):
    ramp = np.tile(np.linspace(0, 255, 32).astype(np.uint8), (32, 1))
    data = written((255 - ramp) * scale, photometric="miniswhite", **storage)
    np.testing.assert_array_equal(decode_image(data, 32)[..., 0], ramp)


def test_a_premultiplied_tiff_is_laid_on_white():
    red = np.broadcast_to(np.uint16([32768, 0, 0, 32768]), (8, 8, 4))  # Pure red, half opaque.
    data = written(red, photometric="rgb", extrasamples=["assocalpha"])
    assert decode_image(data, 8, bits=16)[0, 0].tolist() == [255, 127, 127]


def test_a_wide_tiff_is_turned_upright_and_names_what_is_left_out(caplog):
    bands = np.dstack([COLOUR, COLOUR]).astype(np.uint16) * 257
    upside_down = [(274, "H", 1, 3)]
    options = {"photometric": "minisblack", "planarconfig": "contig", "extratags": upside_down}
    data = written(np.stack([bands, bands]), **options)
    np.testing.assert_array_equal(decode_image(data, 32), COLOUR[::-1, ::-1])
    assert "Bands past the third" in caplog.text and "Only the first page" in caplog.text
