"""Knowing by content, under any name, which held-out images a model was trained on."""

import base64
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsa_jax.data.images.dataset import ImageDataset

KEPT = 2**14


class Overlap(NamedTuple):
    """Of a class's images that could be `checked`, how many were `seen` in training."""

    name: str
    leaked: int
    checked: int

    @property
    def is_copy(self) -> bool:
        """Whether the class is mostly training images, and does not just hold a few strays."""
        return self.leaked > max(1, self.checked / 2)


def digests(dataset: ImageDataset) -> str:
    """The hashes of the training images, in base 64. The smallest `KEPT` are a fair sample."""
    each = [dataset.hashes("train", i) for i in range(len(dataset.classes("train")))]
    kept = np.unique(np.concatenate([np.zeros(0, np.uint64), *each]))[:KEPT]
    return base64.b64encode(kept.astype("<u8").tobytes()).decode()


def overlaps(stored: str, dataset: ImageDataset, split: str) -> Iterator[Overlap]:
    """The classes of a split that hold any of the images that `digests` stands for."""
    known = np.frombuffer(base64.b64decode(stored), "<u8")
    members = set(known.tolist())
    for i, name in enumerate(dataset.classes(split)):
        hashes = np.unique(dataset.hashes(split, i))
        if len(known) == KEPT:  # Above the largest of a sample, nothing is known.
            hashes = hashes[hashes <= known[-1]]
        if leaked := len(members.intersection(hashes.tolist())):
            yield Overlap(name, leaked, len(hashes))
