"""Building this host's share of a batch of numbered tasks."""

import jax
import numpy as np

from tsa_jax.core.types import Array, PyTree, TaskSource

_STREAMS = {"init": 0, "train": 1, "val": 2, "test": 3}


def build(tasks: TaskSource, split: str, indices: np.ndarray) -> PyTree:
    """The tasks with these indices; every leaf starts with the shape of `indices`."""
    flat = tasks.sample(split, indices.ravel())
    return jax.tree.map(lambda x: np.asarray(x).reshape(indices.shape + x.shape[1:]), flat)


def stream(seed: int, name: str) -> np.ndarray:
    """The raw key of a split's randomness, or of `"init"`."""
    return np.array([_STREAMS[name], seed], np.uint32)


def task_keys(raw_key: Array, indices: jax.Array) -> jax.Array:
    """A key for each task, the same on whichever device the task lands."""
    key = jax.random.wrap_key_data(raw_key, impl="threefry2x32")
    return jax.vmap(lambda index: jax.random.fold_in(key, index))(indices)


def task_size(tasks: TaskSource, split: str) -> int:
    """How many numbers one task holds."""
    return sum(np.size(x) for x in jax.tree.leaves(tasks.sample(split, np.zeros(1, int))))
