"""A split's examples as numbered rows, so that a device can hold them all in one array."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.data.images.dataset import ImageDataset


class ExampleStore(NamedTuple):
    """The examples of one split, addressed by row number.

    Attributes:
        owner: The object that holds the data. Copies on devices are freed when it is collected.
        name: Identifies this store among those of the same owner.
        rows: The number of examples.
        take: `rows [...] -> arrays [..., *example]`.
    """

    owner: Any
    name: Hashable
    rows: int
    take: Callable[[np.ndarray], Any]


def image_store(datasets: Sequence[ImageDataset], split: str) -> ExampleStore:
    """Returns the flattened images of all datasets in order. Rotated classes share their rows."""
    offsets, width = _dataset_offsets(datasets, split), 3 * datasets[0].image_size ** 2

    def take(rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((*rows.shape, width), np.uint8)
        for dataset, first, end in zip(datasets, offsets, offsets[1:], strict=False):
            chosen = (first <= rows) & (rows < end)
            stored = dataset._table(split).rows[rows[chosen] - first]
            pixels[chosen] = dataset._pixels.take(stored, axis=0).reshape(-1, width)
        return pixels

    name = split, *(dataset.fingerprint for dataset in datasets)
    return ExampleStore(datasets[0], name, int(offsets[-1]), take)


def locate_classes(
    datasets: Sequence[ImageDataset], domain: int, split: str, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first store row and the rotation of these classes of `datasets[domain]`."""
    table = datasets[domain]._table(split)
    return _dataset_offsets(datasets, split)[domain] + table.starts[classes], table.turns[classes]


def has_rotations(datasets: Sequence[ImageDataset], split: str) -> bool:
    """Returns whether any class is a rotation of another."""
    return any(dataset._table(split).turns.any() for dataset in datasets)


def has_duplicates(
    dataset: ImageDataset, split: str, classes: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """For each of `classes [...]`, whether any two images at `positions [..., n]` are equal."""
    table = dataset._table(split)
    found = (table.distinct < table.counts)[classes]
    hashes = np.sort(table.hashes[table.starts[classes[found], None] + positions[found]])
    found[found.copy()] = (hashes[:, 1:] == hashes[:, :-1]).any(1)
    return found


def _dataset_offsets(datasets: Sequence[ImageDataset], split: str) -> np.ndarray:
    return np.cumsum([0, *(len(dataset._table(split).rows) for dataset in datasets)])
