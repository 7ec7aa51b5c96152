"""Detecting training images in held-out data by their content, whatever they are called."""

import base64
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsa_jax.data.images.dataset import ImageDataset

KEPT = 2**14  # The most image hashes that a model stores.


class Overlap(NamedTuple):
    """How much of a held-out class was in the training data.

    Attributes:
        name: The class's name.
        leaked: How many of the checked images were training images.
        checked: How many of its images the stored hashes could decide on.
    """

    name: str
    leaked: int
    checked: int

    @property
    def is_copy(self) -> bool:
        """Whether most of the class is training images, rather than just a few."""
        return self.leaked > max(1, self.checked / 2)


def digests(dataset: ImageDataset) -> str:
    """Returns the hashes of the training images in base 64, for a model to store.

    Only the smallest `KEPT` are included, which makes a uniform sample of a large dataset.
    """
    each = [dataset.hashes("train", i) for i in range(len(dataset.classes("train")))]
    kept = np.unique(np.concatenate([np.zeros(0, np.uint64), *each]))[:KEPT]
    return base64.b64encode(kept.astype("<u8").tobytes()).decode()


def overlaps(stored: str, dataset: ImageDataset, split: str) -> Iterator[Overlap]:
    """Yields the classes of a split that hold training images. `stored` is from `digests`."""
    known = np.frombuffer(base64.b64decode(stored), "<u8")
    members = set(known.tolist())
    for i, name in enumerate(dataset.classes(split)):
        hashes = np.unique(dataset.hashes(split, i))
        if len(known) == KEPT:  # A sample says nothing about hashes above its largest.
            hashes = hashes[hashes <= known[-1]]
        if leaked := len(members.intersection(hashes.tolist())):
            yield Overlap(name, leaked, len(hashes))
