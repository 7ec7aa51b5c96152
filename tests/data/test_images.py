import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.helpers import PIXELS, encode, layout, write, zipped
from tsa_jax.core.errors import UserError
from tsa_jax.data.images.image_files import decode_image, list_images
from tsa_jax.data.readers.support import decode_support, support_examples

RED, GREY, WHITE = (255, 0, 0), (128, 128, 128), (255, 255, 255)


def plain(mode, colour, size=(40, 24)):
    return Image.new(mode, size, colour)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        *[(plain("RGB", RED), f, {}, RED) for f in ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")],
        (plain("RGB", RED, (2000, 1500)), "JPEG", {"progressive": True}, RED),
        (plain("L", 128), "JPEG", {}, GREY),
        (plain("1", 1), "PNG", {}, WHITE),
        (palette(), "PNG", {}, RED),
        (palette(), "PNG", {"transparency": 1}, WHITE),
        (plain("RGBA", (*RED, 255)), "PNG", {}, RED),
        (plain("RGBA", (*RED, 128)), "PNG", {}, (255, 127, 127)),
        (plain("LA", (0, 0)), "PNG", {}, WHITE),
        (plain("CMYK", (0, 255, 255, 0)), "JPEG", {}, RED),
        (plain("CMYK", (0, 255, 255, 0)), "TIFF", {}, RED),
        *[(plain("I;16", 128 * 257), f, {}, GREY) for f in ("PNG", "TIFF", "PPM")],
        (plain("I;16B", 128 * 256), "TIFF", {}, GREY),
        (plain("I;16", 200), "PNG", {}, (200, 200, 200)),
        (plain("F", 0.502), "TIFF", {}, GREY),
    ],
)
def test_every_mode_and_format_keeps_its_colour(image, format, options, expected):
    pixels = decode_image(encode(image, format, **options), 8)
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    lossy = format in ("JPEG", "WEBP")
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (8, 8, 3)), atol=2 * lossy)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_rotation_is_applied(format):
    a = np.kron([[240, 160], [80, 0]], np.ones((32, 16))).astype(np.uint8)
    stored = [a, a[:, ::-1], a[::-1, ::-1], a[::-1], a.T, a.T[::-1], a.T[::-1, ::-1], a.T[:, ::-1]]
    for orientation, image in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        pixels = decode_image(encode(image, format, exif=exif), 2)
        np.testing.assert_allclose(pixels[..., 0], [[240, 160], [80, 0]], atol=35)


def test_files_arrays_and_pillow_images_agree():
    image = PIXELS["ant"][0][:20]
    expected = np.asarray(Image.fromarray(image).resize((8, 8), Image.Resampling.LANCZOS))
    np.testing.assert_array_equal(decode_image(encode(image), 8), expected)
    for same in (image, Image.fromarray(image), image / 255, image.astype(np.uint16) * 257):
        np.testing.assert_array_equal(decode_image(same, 8), expected)


def claiming(width, height):
    png = encode(plain("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><title>404</title>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "is not an image.*JPEG or PNG"),
        (encode(PIXELS["ant"][0])[:900], "is damaged"),
        (encode(PIXELS["ant"][0], "JPEG")[:900], "is damaged"),
        (claiming(20_000, 20_000), "is 20000 x 20000 pixels, over the limit of 250 megapixels"),
    ],
    ids=range(7),
)
def test_unreadable_images_are_named(data, message):
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UserError, match=f"^holiday.jpg {message}"):
        decode_image(data, 8, name="holiday.jpg")
    assert limit == Image.MAX_IMAGE_PIXELS


def test_listing_is_sorted_and_says_what_it_leaves_out(tmp_path, caplog):
    png = encode(PIXELS["ant"][0])
    names = ["b/2.PNG", "a.jpg", "b/no_extension", "._a.jpg", ".ipynb_checkpoints/a.jpg"]
    write(tmp_path, dict.fromkeys(names, png) | {"notes.txt": "x", "Thumbs.db": "x"})
    found = list_images([tmp_path, tmp_path / "a.jpg"])
    assert found == [tmp_path / name for name in ("a.jpg", "b/2.PNG", "b/no_extension", "a.jpg")]
    assert "notes.txt" in caplog.text and "Thumbs" not in caplog.text
    with pytest.raises(UserError, match="gone does not exist"):
        list_images([tmp_path / "gone"])


@pytest.mark.parametrize("source", ["support", "support.zip"])
def test_support_has_unequal_classes_in_a_wrapping_folder(tmp_path, source):
    files = layout("photos/{name}/{file}")
    write(tmp_path / "support", files)
    write(tmp_path, {"support.zip": zipped(files)})
    with support_examples(tmp_path / source) as examples:
        names, images, labels, _ = decode_support(examples, 32)
    np.testing.assert_equal({name: images[:][labels == i] for i, name in enumerate(names)}, PIXELS)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.png"], "only the class cat"),
        (["1.png", "2.png"], "no class folders"),
        (["cat/1.png", "dog/1.png", "eel/.DS_Store"], "no images: eel"),
    ],
)
def test_bad_support_is_explained(tmp_path, names, message):
    folder = write(tmp_path, dict.fromkeys(names, encode(PIXELS["ant"][0])))
    with pytest.raises(UserError, match=message), support_examples(folder):
        pass
