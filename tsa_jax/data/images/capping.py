"""A fixed sample of a dataset, for work that is too slow to do on every image."""

import dataclasses
import hashlib
import json

import numpy as np

from tsa_jax.data.images.dataset import ClassTable, ImageDataset
from tsa_jax.data.images.splits import SPLITS


def capped(dataset: ImageDataset, images: int = 0, classes: int = 0) -> ImageDataset:
    """At most `classes` classes of each split, and `images` different images of each; 0 is all.

    Those with the smallest hashes are kept. So the sample depends on no seed and no order of
    files, and a larger cap only adds to it.
    """
    tables = {split: _sample(dataset._table(split), images, classes) for split in SPLITS}
    content = json.dumps([dataset.fingerprint, images, classes]).encode()
    fingerprint = hashlib.sha256(content).hexdigest()[:16]
    return dataclasses.replace(dataset, fingerprint=fingerprint, _tables=tables)


def class_keys(dataset: ImageDataset, split: str, index: int) -> np.ndarray:
    """`[images, 2]` integers that identify a class's pixels: each one's hash, and its turn."""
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
