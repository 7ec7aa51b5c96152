"""The images to be labelled: listing them, and decoding all of them before any is answered."""

import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted, notice
from tsa_jax.data.images.examples import Example, Tally, decoded
from tsa_jax.data.images.image_files import list_images
from tsa_jax.data.images.splits import UNSPLIT
from tsa_jax.data.images.spool import Spool


class Queries(NamedTuple):
    """The images that could be read, in order.

    Attributes:
        paths: Each one's file, or None if it was given in memory.
        skipped: The error message of each unreadable image, by name.
    """

    pixels: Spool
    paths: list[pathlib.Path | None]
    skipped: dict[str, str]


def list_queries(images: Any) -> list[Any]:
    """Flattens files, folders, Pillow images, arrays or lists of them into a list of images."""
    if isinstance(images, str | os.PathLike):
        return list(list_images([images]))
    if hasattr(images, "ndim"):
        one = images.ndim < 3 or (images.ndim == 3 and images.shape[-1] <= 4)
        return [images] if one else list(images)
    if isinstance(images, Iterable) and not isinstance(images, bytes):
        return [item for entry in images for item in list_queries(entry)]
    return [images]


def as_examples(items: Iterable[Any], label: str = "") -> Iterable[Example]:
    """Wraps images as examples, each named by its path or else by its position."""
    for i, item in enumerate(items):
        place = f"Image {i} of {label}" if label else f"Image {i}"
        yield Example(UNSPLIT, label, item, str(item) if isinstance(item, pathlib.Path) else place)


def named_examples(support: Mapping[Any, Any], least_classes: int = 2) -> list[Example]:
    """Turns a dict from class name to images into support examples."""
    groups = {str(name): list_queries(images) for name, images in support.items()}
    if len(groups) < least_classes:
        raise UserError(f"The support needs at least 2 classes, and has {len(groups)}.")
    if empty := [name for name, items in groups.items() if not items]:
        raise UserError(f"These support classes have no images: {', '.join(empty)}.")
    return [example for name, items in groups.items() for example in as_examples(items, name)]


def decode_queries(items: Sequence[Any], size: int, bits: int | None, skip: bool) -> Queries:
    """Decodes what `list_queries` gave.

    Args:
        bits: The bit depth of images with more than 8 bits. With None, each has its own scale.
        skip: Whether to leave out unreadable images instead of raising an error.
    """
    if not items:
        raise UserError("There are no images to label.")
    found, tally = Queries(Spool(size), [], {}), Tally()
    for example, picture in decoded(as_examples(items), size, bits):
        if isinstance(picture, UserError):
            found.skipped[example.name] = str(picture)
            continue
        tally.add(example, picture)
        found.pixels.file.write(picture.image.tobytes())
        found.paths.append(example.image if isinstance(example.image, pathlib.Path) else None)
    for message in tally.notices(bits):
        notice(message)
    tell_unreadable(list(found.skipped.values()), len(items), skip and bool(found.paths))
    return found


def tell_unreadable(causes: Sequence[str], total: int, skip: bool) -> None:
    """Names every image that could not be read: in a notice if `skip`, or else in an error."""
    if not causes:
        return
    share, lines = f"{len(causes):,} of {counted(total, 'image')}", "\n  ".join(["", *causes])
    if not skip:
        remedy = " Add --skip_unreadable to label the rest." if len(causes) < total else ""
        raise UserError(f"Cannot read {share}.{remedy}{lines}")
    notice(f"Left out {share}:{lines}")
