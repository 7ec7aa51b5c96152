"""Counter-based random numbers in NumPy, with keys that split as JAX's do.

Each number is a hash of a stream's name, a task's index and a counter. There is no generator state,
so thousands of tasks can be drawn in a few array operations, and they are the same in any order, on
any host and with any version of NumPy.
"""

import hashlib
from typing import Any

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014). It overwrites `x`."""
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def keys(indices: np.ndarray, *stream: object) -> np.ndarray:
    """Returns one uint64 key for each index. `stream` names the use, as in `seed, split, "x"`."""
    digest = hashlib.blake2b("/".join(map(str, stream)).encode(), digest_size=8).digest()
    start = np.uint64(int.from_bytes(digest, "little"))
    return _mix(start + np.atleast_1d(indices).astype(np.uint64) * _GOLDEN)


def split(keys: np.ndarray, n: int) -> np.ndarray:
    """Splits each key into `n`, along a new last axis. The first keys do not depend on `n`."""
    return _mix(keys[..., None] + np.arange(1, n + 1, dtype=np.uint64) * _GOLDEN)


def nth(keys: np.ndarray, n: int) -> np.ndarray:
    """Returns `split(keys, n + 1)[..., n]` without computing the other keys."""
    return _mix(keys + np.uint64((n + 1) * int(_GOLDEN) % 2**64))


def uniform(keys: np.ndarray) -> np.ndarray:
    """Draws one float64 in [0, 1) for each key."""
    return (keys >> np.uint64(11)).view(np.int64) * 2.0**-53


def below(keys: np.ndarray, sizes: np.ndarray | int, dtype: Any) -> np.ndarray:
    """Draws one integer in `[0, size)` for each key.

    The result is exactly `floor(uniform(keys) * sizes)`, computed in fewer passes over the array.
    """
    return ((keys >> np.uint64(11)).view(np.int64) * (sizes * 2.0**-53)).astype(dtype)


def between(keys: np.ndarray, low: int, high: int) -> np.ndarray:
    """Draws one integer for each key, from `low` to `high` inclusive."""
    return low + below(keys, high - low + 1, np.int64)


def distinct(keys: np.ndarray, sizes: np.ndarray | int, n: int) -> np.ndarray:
    """Samples `n` integers from `range(size)` without replacement, for each key.

    The result has shape `[*keys.shape, n]`. The cost does not depend on the size: draw `i` is a
    rank among the `size - i` values that are left, and is then shifted past those already taken.
    """
    # The draw axis comes first, so that the loop below works on long contiguous rows.
    slots = np.arange(n).reshape(n, *[1] * keys.ndim)
    drawn = _mix(keys + (slots + 1).astype(np.uint64) * _GOLDEN)
    narrow = np.int16 if np.all(sizes < 2**15) else np.int64
    values = below(drawn, sizes - slots.astype(float), narrow)
    for i in range(n - 2, -1, -1):
        values[i + 1 :] += values[i + 1 :] >= values[i]
    return np.moveaxis(values, 0, -1).astype(np.int64)
