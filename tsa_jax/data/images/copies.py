"""Finding images that occur more than once, by a hash of their decoded pixels."""

import collections
import hashlib
from collections.abc import Mapping

import numpy as np

from tsa_jax.core.notices import counted, some


def image_hash(pixels: bytes) -> bytes:
    """Hashes pixels to eight bytes. Exported models store these hashes, so never change this."""
    return hashlib.sha256(pixels).digest()[:8]


def notices(
    source: str, hashes: Mapping[str, np.ndarray], split_of: Mapping[str, str]
) -> list[str]:
    """Returns messages about duplicate images across splits, across classes and within a class.

    Args:
        source: What the messages call the data.
        hashes: The image hashes of each class, by class name.
        split_of: The split of each class.
    """
    distinct = {name: np.unique(values) for name, values in hashes.items()}
    names = np.repeat(np.arange(len(distinct)), [len(values) for values in distinct.values()])
    values = np.concatenate(list(distinct.values()))
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    earlier, labels = names[first][inverse], list(distinct)
    shared = collections.Counter(
        (labels[earlier[i]], labels[names[i]]) for i in np.flatnonzero(earlier != names)
    )
    leaks = {f"{a} = {b}": n for (a, b), n in shared.items() if split_of[a] != split_of[b]}
    clashes = {f"{a} = {b}": n for (a, b), n in shared.items() if split_of[a] == split_of[b]}
    repeats = {name: len(hashes[name]) - len(distinct[name]) for name in hashes}
    found = {
        "has the same images in classes of different splits": leaks,
        "has the same images under different labels": clashes,
        "has copies of an image within its class": {name: n for name, n in repeats.items() if n},
    }
    return [f"{source} {what}: {_largest(counts)}." for what, counts in found.items() if counts]


def _largest(counts: Mapping[str, int]) -> str:
    listed = some(
        (f"{key} ({counts[key]:,})" for key in sorted(counts, key=lambda k: -counts[k])), 3
    )
    return f"{listed}; {counted(sum(counts.values()), 'image')} in all"
