"""Deterministic subsets of a dataset, for work that is too slow to do on every image."""

import dataclasses
import hashlib
import json

import numpy as np

from tsa_jax.data.images.dataset import ClassTable, ImageDataset
from tsa_jax.data.images.splits import SPLITS


def capped(dataset: ImageDataset, images: int = 0, classes: int = 0) -> ImageDataset:
    """Keeps at most `classes` classes in each split, and `images` distinct images in each class.

    A cap of 0 means no limit. The classes and images with the smallest hashes are kept, so the
    subset depends on no seed or file order, and a larger cap gives a superset.
    """
    tables = {split: _sample(dataset._table(split), images, classes) for split in SPLITS}
    content = json.dumps([dataset.fingerprint, images, classes]).encode()
    fingerprint = hashlib.sha256(content).hexdigest()[:16]
    return dataclasses.replace(dataset, fingerprint=fingerprint, _tables=tables)


def class_keys(dataset: ImageDataset, split: str, index: int) -> np.ndarray:
    """Identifies each image of a class by its pixel hash and its rotation: `[images, 2]`."""
    hashes, turns = dataset.hashes(split, index), dataset._table(split).turns[index]
    return np.stack([hashes, np.full_like(hashes, turns)], 1)


def _sample(table: ClassTable, images: int, classes: int) -> ClassTable:
    if not table.names:
        return table
    order = [hashlib.sha256(json.dumps(name).encode()).hexdigest() for name in table.names]
    kept = np.sort(np.argsort(order)[: classes or None])
    places = [
        start + np.unique(table.hashes[start:][:count], return_index=True)[1][: images or None]
        for start, count in zip(table.starts[kept], table.counts[kept], strict=True)
    ]
    counts, chosen = np.array([len(x) for x in places]), np.concatenate(places)
    return ClassTable(
        names=tuple(table.names[i] for i in kept),
        counts=counts,
        starts=np.cumsum(counts) - counts,
        turns=table.turns[kept],
        rows=table.rows[chosen],
        hashes=table.hashes[chosen],
        distinct=counts,
    )
