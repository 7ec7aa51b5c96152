"""Choosing the size at which a network is trained from scratch on a user's images."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tsa_jax.data.images import pictures
from tsa_jax.data.images.examples import Contents, decoded
from tsa_jax.data.images.pictures import Picture

SMALLEST = 32
_LARGEST_QUICK, _LARGEST_FOR_MANY, _PAPER_SIZE = 64, 48, 84
# With more images, the fast preset's warm start at 64 pixels takes longer than on CIFAR-FS.
_MANY_IMAGES = 10_000
_MEASURED, _LISTED = 15, 3000  # About 15 images are measured, from among the first 3,000.


class Survey(NamedTuple):
    """The size of a dataset and of its images, estimated from a sample.

    Attributes:
        side: The median of their shorter sides. It is exact only up to twice the paper's size.
        images: How many images the dataset has, if its files say.
    """

    side: int
    images: int | None


def measure(contents: Contents) -> Survey:
    """Decodes a few evenly spaced images. Unreadable ones are left for the loader to report."""

    def read(source: Any, size: int, name: str, bits: int | None) -> Picture:
        return pictures.read(source, name, bits, size)

    listed = min(contents.total or _MEASURED, _LISTED)
    sample = itertools.islice(contents.examples, 0, listed, max(1, listed // _MEASURED))
    found = (picture for _, picture in decoded(sample, 2 * _PAPER_SIZE, None, read))
    sides = [min(picture.image.size) for picture in found if isinstance(picture, Picture)]
    return Survey(statistics.median_low(sides) if sides else SMALLEST, contents.total)


def suitable_size(surveys: Sequence[Survey], quick: bool) -> int:
    """Chooses the largest standard size that needs no upscaling and fits the time budget.

    Args:
        quick: Whether the budget is the fast preset's. The paper trains on photos at 84 pixels.
    """
    most = _PAPER_SIZE
    if quick:
        many = sum(survey.images or _MANY_IMAGES + 1 for survey in surveys) > _MANY_IMAGES
        most = _LARGEST_FOR_MANY if many else _LARGEST_QUICK
    most = min(most, max(survey.side for survey in surveys))
    sizes = (_LARGEST_FOR_MANY, _LARGEST_QUICK, _PAPER_SIZE)
    return max((size for size in sizes if size <= most), default=SMALLEST)
