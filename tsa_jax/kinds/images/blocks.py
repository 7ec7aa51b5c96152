"""Dividing the support and the queries into blocks, in an order that their files cannot affect."""

import numpy as np

from tsa_jax.data.images.copies import image_hash
from tsa_jax.data.images.spool import Spool


def content_ranks(pixels: Spool) -> np.ndarray:
    """Each image's rank in an order that depends on the pixels alone. Copies share a rank."""
    hashes = [image_hash(pixels[[row]].tobytes()) for row in range(len(pixels))]
    return np.unique(hashes, return_inverse=True)[1]


def support_blocks(labels: np.ndarray, most: int) -> np.ndarray:
    """Rows of the support, `[parts, rows]`: at most `most`, unless there are more classes.

    Every part has every class, in its share of the whole, and every image is in a part. A
    class whose images run out starts again from its first.
    """
    if len(labels) <= most:
        return np.arange(len(labels))[None]
    counts = np.bincount(labels)
    blocks = -(-len(labels) // most)
    while (shares := -(-counts // blocks)).sum() > max(most, len(counts)):
        blocks += 1
    each = [
        np.resize(np.flatnonzero(labels == label), (blocks, share))
        for label, share in enumerate(shares)
    ]
    return np.sort(np.hstack(each))


def query_blocks(ranks: np.ndarray, most: int) -> np.ndarray:
    """Rows of queries that share statistics, `[blocks, rows]`. The last may repeat a few.

    They are dealt by their `content_ranks`, as a sorted folder would give a block one class.
    """
    blocks = -(-len(ranks) // most)
    places = np.resize(np.arange(len(ranks)), (blocks, -(-len(ranks) // blocks)))
    return np.argsort(ranks, kind="stable")[np.sort(places)]
