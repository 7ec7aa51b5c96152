"""A split's examples as numbered rows, for code that keeps them all in one array."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.data.images.dataset import ImageDataset


class ExampleStore(NamedTuple):
    """Examples by row.

    Attributes:
        owner: A copy of the rows is of no use once this is gone.
        name: Tells the owner's shelves apart.
        rows: How many there are.
        take: `rows [...] -> arrays [..., *example]`.
    """

    owner: Any
    name: Hashable
    rows: int
    take: Callable[[np.ndarray], Any]


def image_store(datasets: Sequence[ImageDataset], split: str) -> ExampleStore:
    """The flattened pixels of one dataset after another. Turned classes share their rows."""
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
    """The first row of each of these classes of a dataset, and its anticlockwise right angles."""
    table = datasets[domain]._table(split)
    return _dataset_offsets(datasets, split)[domain] + table.starts[classes], table.turns[classes]


def has_rotations(datasets: Sequence[ImageDataset], split: str) -> bool:
    """Whether any class is another's images, turned."""
    return any(dataset._table(split).turns.any() for dataset in datasets)


def has_duplicates(
    dataset: ImageDataset, split: str, classes: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Whether the images at `positions [..., n]` of each of `classes [...]` include two copies."""
    table = dataset._table(split)
    found = (table.distinct < table.counts)[classes]
    hashes = np.sort(table.hashes[table.starts[classes[found], None] + positions[found]])
    found[found.copy()] = (hashes[:, 1:] == hashes[:, :-1]).any(1)
    return found


def _dataset_offsets(datasets: Sequence[ImageDataset], split: str) -> np.ndarray:
    return np.cumsum([0, *(len(dataset._table(split).rows) for dataset in datasets)])
