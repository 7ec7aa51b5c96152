"""Getting tasks onto this host's devices. The three modes give identical tasks.

- `resident`: the devices hold the whole split, and the host sends row numbers and augmentation
  codes.
- `streamed`: the host sends the examples' raw bytes and the augmentation codes.
- `host`: the host builds finished tasks with the source's `sample`, and sends those.
"""

import functools
import os
import weakref
from collections.abc import Hashable

import jax
import numpy as np

from tsa_jax.core import parallel, target
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree, TaskSource
from tsa_jax.data.images.episode_indices import Arrange, gather_plan_of
from tsa_jax.data.images.example_store import ExampleStore
from tsa_jax.training import batches, memory

MODES = ("resident", "streamed", "host")
_SHARE = 8  # A resident split may take at most an eighth of a device's memory.
KEPT_SPLITS = 3  # The most splits that are resident at once.
_resident_splits: dict[
    Hashable, PyTree
] = {}  # The resident splits, with the most recently used last.


class Feed:
    """Sends the tasks of one split of a task source to the devices.

    Attributes:
        mode: One of `MODES`. It follows from the platform, the split's size and `TSA_JAX_FEED`, so
            every host chooses the same.
        arrange: The function that `build_tasks` builds a task with; None in `host` mode.
    """

    def __init__(self, tasks: TaskSource, split: str) -> None:
        self._tasks, self._split = tasks, split
        mode = os.environ.get("TSA_JAX_FEED", "")
        if mode not in ("", *MODES):
            raise UserError(f"TSA_JAX_FEED must be one of {', '.join(MODES)}, not {mode!r}.")
        # CPU devices share the host's cores and memory, and NumPy augments faster than XLA.
        on_host = mode == "host" or (not mode and target.platform() == "cpu")
        self._gather_plan = None if on_host else gather_plan_of(tasks, split)
        self.mode, self.arrange, self._resident = "host", None, None
        if self._gather_plan:
            store, _, self.arrange = self._gather_plan
            self.mode = mode or ("resident" if _fits(store) else "streamed")
            self._resident = store if self.mode == "resident" else None

    @functools.cached_property
    def stored(self) -> PyTree:
        """The split's examples on the devices, if they are resident."""
        return _upload(self._resident) if self._resident else None

    def parts(self, indices: np.ndarray) -> PyTree:
        """Starts uploading what `build_tasks` needs for `indices [local devices, ...]`."""
        with jax.profiler.TraceAnnotation("feed tasks"):
            return parallel.upload(self._parts_on_host(indices))

    def __call__(self, indices: np.ndarray) -> PyTree:
        """Returns the tasks with `indices [local devices, tasks]`, on the devices.

        A small separate program builds them, so that a program which consumes them does not depend
        on the split's size and is compiled only once.
        """
        parts = self.parts(indices)
        return _program(self.arrange)(self.stored, parts) if self.arrange else parts

    def placeholders(self, shape: tuple[int, ...]) -> tuple[PyTree, PyTree]:
        """Returns abstract arrays for `stored`, and for the `parts` of indices of this shape."""
        parts = parallel.placeholders(self._parts_on_host(np.zeros((), int)), *shape)
        if not self._resident:
            return None, parts
        example = self._resident.take(np.zeros((), int))
        return parallel.placeholders(example, shape[0], self._resident.rows), parts

    def resident(self) -> tuple[Hashable, int] | None:
        """Returns the key and the size in bytes of the resident split, or None if there is none."""
        return (_name(self._resident), _bytes(self._resident)) if self._resident else None

    def calls(self, shape: tuple[int, ...]) -> list[parallel.Call]:
        """The program, if any, that calling the feed with indices of this shape would run."""
        if not self.arrange:
            return []
        args = self.placeholders(shape)
        return [parallel.Call("gather_tasks", _program(self.arrange), args, self.resident())]

    def _parts_on_host(self, indices: np.ndarray) -> PyTree:
        if not self._gather_plan:
            return batches.build(self._tasks, self._split, indices)
        episode = self._gather_plan.draw_indices(indices.ravel())
        if self.mode == "streamed":
            episode = episode._replace(rows=self._gather_plan.store.take(episode.rows))
        return jax.tree.map(lambda x: x.reshape(indices.shape + x.shape[1:]), episode)


def build_tasks(arrange: Arrange | None, stored: PyTree, parts: PyTree) -> PyTree:
    """Builds a stack of tasks on a device from `Feed.arrange`, `Feed.stored` and `Feed.parts`."""
    if arrange is None:
        return parts
    examples = parts.rows
    if stored is not None:
        examples = jax.tree.map(lambda x: x.take(parts.rows, axis=0, mode="clip"), stored)
    # Without the barrier, XLA may repeat the gather for each use of the inputs in a step.
    return jax.lax.optimization_barrier(jax.vmap(arrange)(examples, parts))


def _name(store: ExampleStore) -> Hashable:
    return id(store.owner), store.name


def _bytes(store: ExampleStore) -> int:
    return store.rows * memory.size_of(store.take(np.zeros(1, int)))


def _fits(store: ExampleStore) -> bool:
    room = target.device_memory() or memory.on_host() // jax.local_device_count()
    return _bytes(store) * _SHARE <= room


def _upload(store: ExampleStore) -> PyTree:
    """Copies a whole split to every device, or returns the copy that is already there."""
    key = _name(store)
    if (stored := _resident_splits.pop(key, None)) is None:
        for old in list(_resident_splits)[: 1 - KEPT_SPLITS]:
            _resident_splits.pop(old, None)
        stored = parallel.upload(parallel.replicate(store.take(np.arange(store.rows))))
        weakref.finalize(store.owner, _resident_splits.pop, key, None)
    _resident_splits[key] = stored
    return stored


@functools.lru_cache(maxsize=16)
def _program(arrange: Arrange) -> parallel.Program:
    def gather_tasks(stored: PyTree, parts: PyTree) -> PyTree:
        return build_tasks(arrange, stored, parts)

    return parallel.Program(gather_tasks)
