"""Finding image files, and reading one as pixels, for the cache and for prediction alike."""

import os
import pathlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tsa_jax.core.config import MAX_IMAGE_SIZE
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.data.images import pictures
from tsa_jax.data.images.pictures import Picture
from tsa_jax.data.readers import trees

if TYPE_CHECKING:
    from PIL import Image


_READABLE = "png jpg jpeg jpe jfif mpo bmp gif tif tiff webp ppm pgm pbm pnm avif jp2 tga heic heif"
# These formats cannot be decoded. They count as images so that they are reported, not skipped.
_UNREADABLE = "jxl ico svg psd dng cr2 cr3 nef arw orf raf rw2 dcm exr"
_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_READABLE} {_UNREADABLE}".split())
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")


def has_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def is_image(file: trees.File) -> bool:
    """Tells an image by its extension, or failing that by its first bytes."""
    if has_image_name(file.name):
        return True
    head = file.head()
    return head.startswith(_SIGNATURES) or (head[:4], head[8:12]) == (b"RIFF", b"WEBP")


def list_images(paths: Iterable[str | os.PathLike[str]]) -> list[pathlib.Path]:
    """Expands files and folders into a list of image files. A folder's are sorted by path."""
    found: list[pathlib.Path] = []
    for path in map(pathlib.Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give image files, or folders of them.")
        if not path.is_dir():
            found.append(path)
            continue
        tree = trees.folder_tree(path)
        files = [file for _, file in sorted(tree.files.items())]
        others = {file.name for file in files if not is_image(file)}
        if len(others) == len(files):
            raise UserError(f"{path} holds no images. Give image files, or folders of them.")
        if others:
            notice(f"Left out files that are not images: {some(sorted(others))}.")
        for message in hidden_images(tree):
            notice(message)
        found += [pathlib.Path(file.name) for file in files if file.name not in others]
    return found


def hidden_images(tree: trees.Tree) -> tuple[str, ...]:
    """Returns a notice about images that were skipped because a name starts with a dot."""
    hidden = sorted("/".join(parts) for parts in tree.hidden if has_image_name(parts[-1]))
    message = f"Left out hidden images in {tree.name}: {some(hidden, 3)}. Remove the leading dot."
    return (message,) if hidden else ()


def check_image_size(size: int) -> None:
    if not 1 <= size <= MAX_IMAGE_SIZE:
        raise UserError(f"image_size must be from 1 to {MAX_IMAGE_SIZE} pixels, not {size}.")


def open_image(
    source: Any, name: str | None = None, *, bits: int | None = None, side: int | None = None
) -> "Image.Image":
    """Opens a path, a file's bytes, an array or a Pillow image as a full-size RGB image.

    The picture is turned upright by its EXIF tag, and laid on white if it is transparent. Arrays
    are `[H, W]` or `[H, W, 1 to 4]`, of booleans, integers, or floats from 0 to 1.

    Args:
        name: What errors and notices call it. By default its path.
        bits: The bit depth, if it is above 8. By default, the smallest that holds the image.
        side: A large JPEG may be decoded faster at a reduced scale, down to this many pixels.

    Raises:
        UserError: If it cannot be decoded or is too large.
    """
    name = name or _name(source)
    return _report_issues(pictures.read(source, name, bits, side), name).convert("RGB")


def decode_image(
    source: Any, size: int, name: str | None = None, bits: int | None = None
) -> np.ndarray:
    """Opens an image as `open_image` does, and resizes it to uint8 `[size, size, 3]`."""
    name = name or _name(source)
    return _report_issues(decode_square(source, size, name, bits), name)


def decode_square(source: Any, size: int, name: str, bits: int | None) -> Picture:
    """Does the work of `decode_image`, but returns any issues instead of reporting them."""
    from PIL import Image

    ready = isinstance(source, np.ndarray) and source.dtype == np.uint8
    if ready and source.shape == (size, size, 3):
        return Picture(source, None, ())
    picture = pictures.read(source, name, bits, 4 * size)
    image = picture.image.resize((size, size), Image.Resampling.LANCZOS)
    return picture._replace(image=np.asarray(image.convert("RGB")))


def _name(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "The image"


def _report_issues(picture: Picture, name: str) -> Any:
    for issue in picture.issues:
        notice(issue.value.format(name))
    return picture.image
