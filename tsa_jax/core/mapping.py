"""Mapping a function of one task over a stack of tasks, in the way that suits the backend."""

from collections.abc import Callable

import jax

from tsa_jax.core import target
from tsa_jax.core.types import PyTree

_SMALL_TASK = 4096  # With fewer values than this in a task, vmap is faster on a CPU too.


def map_tasks(fn: Callable[[PyTree], PyTree], tasks: PyTree, chunk: int | None = None) -> PyTree:
    """Computes `vmap(fn)(tasks)`, holding the activations of `chunk` tasks at a time.

    By default all tasks run at once, except large ones on a CPU: those run one at a time, so
    that their activations stay in cache. Take gradients inside `fn` to keep the saving.
    """
    leaves = jax.tree.leaves(tasks)
    count = len(leaves[0])
    if not chunk:
        is_large = sum(leaf.size for leaf in leaves) > _SMALL_TASK * count
        chunk = 1 if is_large and target.platform() == "cpu" else count
    if chunk >= count > 1:
        return jax.vmap(fn)(tasks)
    return jax.lax.map(fn, tasks, batch_size=None if chunk == 1 else chunk)
