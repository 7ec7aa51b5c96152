"""Getting numbered tasks onto this host's devices, in one of three ways with equal results.

| Way | The devices hold | The host sends |
|---|---|---|
| `resident` | The split's bytes | Row numbers and moves |
| `streamed` | | The examples' bytes, and moves |
| `host` | | Finished tasks |
"""

import functools
import os
import weakref
from collections.abc import Callable, Hashable

import jax
import numpy as np

from tsa_jax.core import parallel, rehearsal, target
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree, TaskSource
from tsa_jax.data.images.episode_indices import Arrange, gathering_of
from tsa_jax.data.images.example_store import Shelf
from tsa_jax.training import batches, memory

WAYS = ("resident", "streamed", "host")
_SHARE = 8  # A resident split takes at most one part in this many of a device's memory.
_KEPT = 3
_held: dict[Hashable, PyTree] = {}  # The most recently used comes last.


class Feed:
    """One split of a source.

    Attributes:
        way: One of `WAYS`. Every host chooses alike, from sizes and `TSA_JAX_FEED`.
        stored, arrange: What `finish` needs besides the tasks' `parts`.
    """

    def __init__(self, tasks: TaskSource, split: str) -> None:
        self._tasks, self._split = tasks, split
        way = os.environ.get("TSA_JAX_FEED", "")
        if way not in ("", *WAYS):
            raise UserError(f"TSA_JAX_FEED must be one of {', '.join(WAYS)}, not {way!r}.")
        # CPU devices share the host's cores and memory, and NumPy moves pixels faster than XLA.
        on_host = way == "host" or (not way and target.platform() == "cpu")
        self._gathering = None if on_host else gathering_of(tasks, split)
        self.way, self.stored, self.arrange = "host", None, None
        if self._gathering:
            shelf, _, self.arrange = self._gathering
            self.way = way or ("resident" if _fits(shelf) else "streamed")
            self.stored = _resident(shelf) if self.way == "resident" else None

    def parts(self, indices: np.ndarray) -> PyTree:
        """Starts sending what is needed for the tasks with `indices [local devices, ...]`."""
        with jax.profiler.TraceAnnotation("feed tasks"):
            if not self._gathering:
                return parallel.upload(batches.build(self._tasks, self._split, indices))
            picks = self._gathering.pick(indices.ravel())
            if self.way == "streamed":
                picks = picks._replace(rows=self._gathering.shelf.take(picks.rows))
            return parallel.upload(
                jax.tree.map(lambda x: x.reshape(indices.shape + x.shape[1:]), picks)
            )

    def __call__(self, indices: np.ndarray) -> PyTree:
        """The tasks with `indices [local devices, tasks]`, made by a small program of its own.

        So a program that uses them is compiled once for all splits.
        """
        parts = self.parts(indices)
        return _program(self.arrange)(self.stored, parts) if self.arrange else parts


def finish(arrange: Arrange | None, stored: PyTree, parts: PyTree) -> PyTree:
    """On a device, a stack of tasks from their parts."""
    if arrange is None:
        return parts
    examples = parts.rows
    if stored is not None:
        examples = jax.tree.map(lambda x: x.take(parts.rows, axis=0, mode="clip"), stored)
    # Otherwise XLA may gather again for each use that a step makes of the inputs.
    return jax.lax.optimization_barrier(jax.vmap(arrange)(examples, parts))


def resident_splits() -> list[PyTree]:
    """What the devices hold now."""
    return list(_held.values())


def _fits(shelf: Shelf) -> bool:
    size = shelf.rows * memory.size_of(shelf.take(np.zeros(1, int)))
    return size * _SHARE <= (memory.on_device() or memory.on_host() // jax.local_device_count())


def _resident(shelf: Shelf) -> PyTree:
    """Every row on every device, uploaded once for all the phases and sweeps that use it."""
    key = id(shelf.owner), shelf.name, rehearsal.active()
    if (stored := _held.pop(key, None)) is None:
        for old in list(_held)[: 1 - _KEPT]:
            _held.pop(old, None)
        stored = parallel.upload(parallel.replicate(shelf.take(np.arange(shelf.rows))))
        weakref.finalize(shelf.owner, _held.pop, key, None)
    _held[key] = stored
    return stored


@functools.lru_cache(maxsize=16)
def _program(arrange: Arrange) -> Callable[..., PyTree]:
    def gather_tasks(stored: PyTree, parts: PyTree) -> PyTree:
        return finish(arrange, stored, parts)

    return parallel.pmap(gather_tasks)
