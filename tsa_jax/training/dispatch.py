"""Keeping the devices busy with outer steps.

Tasks are fed a block of steps at a time, one block ahead. A dispatch takes some steps of a block,
and is queued while the one before still runs. A step's result does not depend on either grouping.
"""

import collections
import functools
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core import interrupts, parallel, target
from tsa_jax.core.types import Metrics, PyTree, TaskSource
from tsa_jax.data.images.episode_indices import Arrange
from tsa_jax.training import batches
from tsa_jax.training.feed import Feed, build_tasks
from tsa_jax.training.updates import TrainState, Update

_MOST_STEPS = 50
# Steps with less data than this are always grouped. On a CPU no others are, as XLA runs
# convolutions slowly inside a loop.
_SMALL_NUMBERS = 50_000
# The most numbers that an accelerator is sent for a block: 32 MB of bytes, or 16 MB of floats.
_BLOCK_NUMBERS = {"streamed": 1 << 25, "host": 1 << 22}
# A dispatch aims to take this long, and none is queued behind one that takes far longer, so that a
# signal is soon obeyed.
_AIM_MICROSECONDS, _SLOW_MICROSECONDS = 250_000, 1_000_000


class DispatchResult(NamedTuple):
    """What one dispatch did.

    Attributes:
        metrics: Those of each step.
        seconds: The wall time since the one before; None for the first, which compiles.
        waiting: The part of that for which the devices were idle while the host made tasks.
    """

    metrics: list[dict[str, float]]
    seconds: float | None
    waiting: float


class _PendingDispatch(NamedTuple):
    results: "futures.Future[tuple[PyTree, float]]"
    rows: slice
    began: float
    feeding: tuple[float, float]  # When the host began and ended making the next block.


class _DispatchArgs(NamedTuple):
    """What changes from one dispatch to the next. It travels as one array, as each is slow to send.

    Attributes:
        stopping, step_time: The host's own. The devices give back the most of any host.
        begin, end: The rows of the block to take.
        first, stride: What the block's first step adds to the tasks' indices, and each later one.
        scales: The schedule's factor for each row.
    """

    stopping: Any
    step_time: Any
    begin: Any
    end: Any
    first: Any
    stride: Any
    scales: Any

    def packed(self) -> np.ndarray:
        numbers = np.array(self[:-1], np.uint32), self.scales.view(np.uint32)
        return parallel.replicate(np.concatenate(numbers))

    @classmethod
    def unpack(cls, words: jax.Array) -> "_DispatchArgs":
        count = len(cls._fields) - 1
        scales = jax.lax.bitcast_convert_type(words[count:], jnp.float32)
        return cls._make([*words[:count], scales])


class Stepper:
    """Takes a run's steps in order, from `step` on.

    Attributes:
        state: On the devices. A dispatch uses up its buffers, so keep no reference to them.
        scales: The schedule's factor for each step.
    """

    def __init__(
        self,
        update: Update,
        state: TrainState,
        tasks: TaskSource,
        *,
        step: int,
        steps: int,
        meta_batch: int,
        first_task: int,
        seed: int,
        schedule: Callable[[Any], Any] | None,
    ) -> None:
        self.state, self._feed = parallel.place(state), Feed(tasks, "train")
        self._run = _compile(update, self._feed.arrange)
        self._step, self._steps, self._meta_batch = step, steps, meta_batch
        slots = parallel.local_slots(meta_batch)
        self._offsets = first_task + slots % meta_batch
        key = parallel.replicate(batches.stream(seed, "train"))
        constants = parallel.upload((key, slots < meta_batch, self._offsets.astype(np.uint32)))
        self._constants = *constants, self._feed.stored
        scales = schedule(np.arange(steps)) if schedule and steps else 1.0
        self.scales = np.broadcast_to(np.asarray(scales, np.float32), (steps,))

        self._least, self._length = block_steps(tasks, self._feed.mode, meta_batch)
        self._first, self._block = step, self._block_from(step)
        # A step's time as this host last saw it, and the most that any host has told the others.
        # Only the second decides anything, since all hosts must dispatch alike.
        self._own_time = self._step_time = _SLOW_MICROSECONDS
        self._finished: float | None = None

    def until(self, end: int) -> Iterator[DispatchResult]:
        """Takes the steps before `end`, and blocks until every dispatched step has finished."""
        pending: collections.deque[_PendingDispatch] = collections.deque()
        reader, stop, mark = futures.ThreadPoolExecutor(1), False, time.monotonic()
        try:
            while pending or (self._step < end and not stop):
                depth = 2 if self._step_time < _SLOW_MICROSECONDS else 1
                if self._step < end and not stop and len(pending) < depth:
                    asked = interrupts.requested()
                    pending.append(self._send(end, asked, reader))
                    stop = asked and jax.process_count() == 1  # Other hosts learn of it later.
                    continue
                results, rows, began, feeding = pending.popleft()
                (metrics, (stopping, step_time)), finished = results.result()
                stop, self._step_time = stop or bool(stopping), max(1, int(step_time))
                columns = [x[rows].tolist() for x in metrics.values()]
                steps = [dict(zip(metrics, x, strict=True)) for x in zip(*columns, strict=True)]
                before, self._finished = self._finished, finished
                if before is None:
                    yield DispatchResult(steps, None, 0.0)
                    mark = time.monotonic()
                    continue
                each = 1e6 * (finished - max(began, before)) / len(steps)
                self._own_time = int(np.clip(each, 1, _SLOW_MICROSECONDS))
                waiting = max(0.0, feeding[1] - max(feeding[0], finished))
                seconds, mark = time.monotonic() - mark, time.monotonic()
                yield DispatchResult(steps, seconds, waiting)
        finally:
            reader.shutdown(wait=False, cancel_futures=True)
        if stop:
            raise interrupts.Interrupted

    def try_step(
        self, change: Callable[[PyTree], PyTree] = lambda params: params
    ) -> tuple[TrainState, TrainState]:
        """A copy of the state, before and after one step on the first tasks at the full rate.

        Args:
            change: What to do to the copy's parameters first.
        """
        before = parallel.first(self.state)
        before = before._replace(params=change(before.params))
        control = _DispatchArgs(0, 0, 0, 1, 0, 0, np.ones(self._length, np.float32)).packed()
        parts = self._parts(np.zeros(self._length, int))
        after = self._run(parallel.place(before), control, *self._constants, parts)[0]
        return before, parallel.first(after)

    def _send(self, end: int, stopping: bool, reader: futures.Executor) -> _PendingDispatch:
        count = max(self._least, _AIM_MICROSECONDS // self._step_time)
        row = self._step - self._first
        rows = slice(row, min(row + count, end - self._first, self._length))
        (scales, parts), stride = self._block, self._meta_batch
        control = _DispatchArgs(
            stopping, self._own_time, row, rows.stop, self._first * stride, stride, scales
        ).packed()
        began = time.monotonic()
        with jax.profiler.TraceAnnotation("outer_steps", first=self._step, count=rows.stop - row):
            self.state, *outputs = self._run(self.state, control, *self._constants, parts)
        results = reader.submit(lambda: (parallel.first(outputs), time.monotonic()))
        self._step, feeding = self._first + rows.stop, time.monotonic()
        if rows.stop == self._length:
            self._first, self._block = self._step, self._block_from(self._step)
        return _PendingDispatch(results, rows, began, (feeding, time.monotonic()))

    def _block_from(self, step: int) -> tuple[PyTree, ...]:
        if step >= self._steps:
            return ()
        numbers = np.minimum(step + np.arange(self._length), self._steps - 1)
        return self.scales[numbers], self._parts(numbers)

    def _parts(self, numbers: np.ndarray) -> PyTree:
        return self._feed.parts(numbers[:, None] * self._meta_batch + self._offsets[:, None])


def step_call(update: Update, params: PyTree, tasks: TaskSource, meta_batch: int) -> parallel.Call:
    """The program that a `Stepper` would run."""
    feed, slots = Feed(tasks, "train"), parallel.local_slots(meta_batch)
    length = block_steps(tasks, feed.mode, meta_batch)[1]
    state = parallel.placeholders(jax.eval_shape(update.init, params), len(slots))
    control = _DispatchArgs(0, 0, 0, 1, 0, 0, np.ones(length, np.float32)).packed()
    key = parallel.replicate(batches.stream(0, "train"))
    data = feed.placeholders((len(slots), length, slots.shape[1]))
    args = state, control, key, slots < meta_batch, slots.astype(np.uint32), *data
    return parallel.Call("", _compile(update, feed.arrange), args, feed.resident())


def block_steps(tasks: TaskSource, feed_mode: str, meta_batch: int) -> tuple[int, int]:
    """How many steps go together however slow they are, and how many a block holds."""
    numbers = batches.task_size(tasks, "train")
    least = int(np.clip(_SMALL_NUMBERS // (meta_batch * numbers), 1, _MOST_STEPS))
    if target.platform() == "cpu":
        return least, least
    if feed_mode == "resident":
        return least, _MOST_STEPS
    fits = _BLOCK_NUMBERS[feed_mode] // (-(-meta_batch // jax.device_count()) * numbers)
    return least, int(np.clip(fits, least, _MOST_STEPS))


@functools.lru_cache(maxsize=4)
def _compile(update: Update, arrange: Arrange | None) -> parallel.Program:
    def outer_steps(
        state: TrainState,
        words: jax.Array,
        key: jax.Array,
        real: jax.Array,
        offsets: jax.Array,
        stored: PyTree,
        parts: PyTree,
    ) -> tuple[TrainState, Metrics, jax.Array]:
        control = _DispatchArgs.unpack(words)
        scales = control.scales

        def step(state: TrainState, row: PyTree) -> tuple[TrainState, Metrics]:
            scale, numbers, these = row
            keys, batch = batches.task_keys(key, numbers), build_tasks(arrange, stored, these)
            state, metrics = update.step(
                state, keys, batch, mask=real, scale=scale, axis_name=parallel.AXIS
            )
            finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
            return state, {**metrics, "loss": jnp.where(finite, metrics["loss"], jnp.nan)}

        def at(i: Any) -> PyTree:
            numbers = offsets + control.first + jnp.uint32(i) * control.stride
            return scales[i], numbers, jax.tree.map(lambda x: x[i], parts)

        shared = jax.lax.pmax(jnp.stack([control.stopping, control.step_time]), parallel.AXIS)
        if len(scales) == 1:
            state, metrics = step(state, at(0))
            return state, jax.tree.map(lambda x: x[None], metrics), shared

        traced = jax.jit(step, inline=True)  # So that it is traced once.

        def body(i: jax.Array, carry: PyTree) -> PyTree:
            state, metrics = traced(carry[0], at(i))
            return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), carry[1], metrics)

        shapes = jax.eval_shape(traced, state, at(0))[1]
        blank = jax.tree.map(lambda x: jnp.zeros(len(scales), x.dtype), shapes)
        return *jax.lax.fori_loop(control.begin, control.end, body, (state, blank)), shared

    return parallel.Program(outer_steps, donate=(0,))
