"""Pytrees as flat dicts of named arrays, which is how they are stored."""

import hashlib
from collections.abc import Mapping

import jax
import numpy as np

from tsa_jax.core.types import PyTree


def flatten(tree: PyTree) -> dict[str, np.ndarray]:
    """Returns the leaves by dotted path, made C-contiguous because safetensors assumes that."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf, order="C")
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unflatten(like: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Rebuilds a tree shaped as `like`. Raises `KeyError` unless the names match exactly."""
    paths, structure = jax.tree.flatten_with_path(like)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    if odd := set(names) ^ set(arrays):
        raise KeyError(min(odd))
    return jax.tree.unflatten(structure, [arrays[name] for name in names])


def digest(arrays: Mapping[str, np.ndarray]) -> str:
    """A checksum of names, shapes, types and values."""
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        total.update(f"{name} {array.shape} {array.dtype}".encode())
        total.update(array.tobytes())
    return total.hexdigest()
