"""Mapping a function of one task over a stack of tasks, in the way that suits the backend."""

import contextvars
from collections.abc import Callable

import jax
import numpy as np

from tsa_jax.core import formulations, packing, target
from tsa_jax.core.types import PyTree

_SMALL_TASK = 4096  # Numbers in a task below which vmap wins on a CPU too.
_LANES = 128  # The channels that packed tasks fill.

_PACKING = contextvars.ContextVar("packing", default=False)  # Only the outermost map packs.


def map_tasks(fn: Callable[[PyTree], PyTree], tasks: PyTree, chunk: int | None = None) -> PyTree:
    """Computes `vmap(fn)(tasks)`, holding the activations of `chunk` tasks at a time.

    By default all tasks run at once, except large ones on a CPU: those run one at a time, so
    that their activations stay in cache. Take gradients inside `fn` to keep the saving. In the
    `channels` formulation, as many run at once as fill 128 channels.
    """
    leaves = jax.tree.leaves(tasks)
    count = len(leaves[0])
    if formulations.current() == "channels" and count > 1 and chunk != 1 and not _PACKING.get():
        token = _PACKING.set(True)
        try:
            traced = packing.trace(fn, tasks)
        finally:
            _PACKING.reset(token)
        if 0 < (filters := traced.filters()) <= _LANES // 2:
            return _in_packs(traced.packed, tasks, count, min(chunk or count, _LANES // filters))
    if not chunk:
        large = sum(leaf.size for leaf in leaves) > _SMALL_TASK * count
        chunk = 1 if large and target.platform() == "cpu" else count
    if chunk >= count > 1:
        return jax.vmap(fn)(tasks)
    return jax.lax.map(fn, tasks, batch_size=None if chunk == 1 else chunk)


def _in_packs(fn: Callable[[PyTree], PyTree], tasks: PyTree, count: int, most: int) -> PyTree:
    """Calls `fn` on equal stacks of at most `most` tasks. The last is filled up with repeats."""
    if count <= most:
        return fn(tasks)
    packs = -(-count // most)
    order = np.minimum(np.arange(packs * -(-count // packs)), count - 1).reshape(packs, -1)
    results = jax.lax.map(fn, jax.tree.map(lambda x: x[order], tasks))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], results)
