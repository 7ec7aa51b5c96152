"""Applying a function of one task to many numbered tasks, on all devices, a block at a time."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from tsa_jax.core import interrupts, parallel, progress
from tsa_jax.core.mapping import map_tasks
from tsa_jax.core.types import PyTree, Task, TaskSource
from tsa_jax.training import batches
from tsa_jax.training.feed import Feed

TaskFn = Callable[[PyTree, jax.Array, Task], PyTree]
"""`(params, key, task) -> result`."""

_BLOCK_NUMBERS = 1 << 20  # A device's share of a block holds about this much data,
_BLOCK_WEIGHTS = 1 << 23  # or this many adapted weights.
_BLOCK_TASKS = 256
_BLOCK_TOTAL = 1024  # Over all devices, so that a pod does not score mostly padding.


class TaskMapper:
    """A function of one task, compiled once for every later pass.

    Args:
        fn: What to compute for each task.
        combine: `(results, *extras) -> outputs`, run on each device over its share of a block.
            It may use collectives.
        task_chunk: How many tasks a device works on at once.
    """

    def __init__(
        self, fn: TaskFn, combine: Callable[..., PyTree], task_chunk: int | None = None
    ) -> None:
        def sweep_block(
            params: PyTree,
            stopping: jax.Array,
            key: jax.Array,
            indices: jax.Array,
            tasks: Task,
            extras: tuple[PyTree, ...],
        ) -> PyTree:
            pairs = batches.task_keys(key, indices), tasks
            results = map_tasks(lambda pair: fn(params, *pair), pairs, task_chunk)
            return combine(results, *extras), jax.lax.pmax(stopping, parallel.AXIS)

        sweep_block.__name__ = getattr(fn, "__name__", "sweep")
        self._run = parallel.pmap(sweep_block)

    def __call__(
        self,
        params: PyTree,
        tasks: TaskSource,
        split: str,
        seed: int,
        blocks: list[np.ndarray],
        extras: Callable[[int], tuple[PyTree, ...]] = lambda block: (),
    ) -> Iterator[PyTree]:
        """Yields the outputs for each block of task indices, `[local devices, width]`.

        The next block is under way by then.
        """
        if not blocks:
            return
        feed = Feed(tasks, split)
        params, key = parallel.upload(parallel.replicate((params, batches.stream(seed, split))))

        def send(i: int) -> tuple[PyTree, jax.Array, bool]:
            inputs = blocks[i].astype(np.uint32), feed(blocks[i]), extras(i)
            asked = interrupts.requested()
            outputs, stop = self._run(params, parallel.replicate(np.int32(asked)), key, *inputs)
            # Other hosts learn of a signal only after they have sent one more block.
            return outputs, stop, i + 1 == len(blocks) or (asked and jax.process_count() == 1)

        ahead = send(0)
        for i in range(len(blocks)):
            outputs, stop, last = ahead
            if not last:
                ahead = send(i + 1)
            yield outputs
            if parallel.first(stop):
                jax.block_until_ready(ahead)  # The other hosts need this one's part of it.
                raise interrupts.Interrupted


def block_width(params: PyTree, tasks: TaskSource, split: str) -> int:
    """How many tasks a device takes at a time. It depends on shapes and the devices alone."""
    weights = sum(np.size(x) for x in jax.tree.leaves(params))
    fits = min(_BLOCK_NUMBERS // batches.task_size(tasks, split), _BLOCK_WEIGHTS // max(weights, 1))
    return max(1, min(int(fits), _BLOCK_TASKS, _BLOCK_TOTAL // jax.device_count()))


def map_over_tasks(fn: TaskFn, task_chunk: int | None = None) -> Callable[..., PyTree]:
    """Returns `collect(params, tasks, split, count, seed, label)`, for small results.

    It gives every host the results of tasks `0 .. count - 1`, stacked. The last block is padded,
    and the padding dropped.
    """
    sweep = TaskMapper(fn, lambda x: jax.lax.all_gather(x, parallel.AXIS, tiled=True), task_chunk)

    def collect(
        params: PyTree, tasks: TaskSource, split: str, count: int, seed: int, label: str | None
    ) -> PyTree:
        size = block_width(params, tasks, split) * jax.device_count()
        slots = parallel.local_slots(size)
        blocks = [np.minimum(start + slots, count - 1) for start in range(0, count, size)]
        parts = []
        with progress.bar(label, count, "task") as bar:
            for outputs in sweep(params, tasks, split, seed, blocks):
                parts.append(parallel.first(outputs))
                bar.update(min(size, count - bar.n))
        return jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *parts)

    return collect
