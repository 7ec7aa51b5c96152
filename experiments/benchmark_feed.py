"""Measures what the host does for each outer step, when tasks are fed as on an accelerator.

    python -m experiments.benchmark_feed --dataset=cifar_fs

Eight CPU devices stand in for chips, with 4 tasks each. The state is that of MAML's network under
Adam, but the loss is trivial. Dispatches are as long as they are for steps of a few milliseconds.
The time is the CPU time of the host's Python threads. They sleep while the devices work, as real
chips would not compete with them for cores. Nor would chips empty the host's caches: see `--idle`.
"""

import contextlib
import os
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from absl import app, flags

import tsa_jax
from tsa_jax import learners
from tsa_jax.cli import allocator
from tsa_jax.core import parallel, target
from tsa_jax.core.types import Metrics, PyTree, Task
from tsa_jax.data import ImageTasks, load_dataset
from tsa_jax.models import ConvNet
from tsa_jax.training import dispatch, feed

_DATASET = flags.DEFINE_string("dataset", "cifar_fs", "A name or a path.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "Where named datasets are.")
_SHOTS = flags.DEFINE_integer("shots", 1, "Of 5 ways, with 15 queries.", lower_bound=1)
_FEEDS = flags.DEFINE_list("feeds", list(feed.MODES), "The ways of feeding to measure.")
_AUGMENT = flags.DEFINE_list("augment", ["none", "full"], "The augmentations to measure.")
_REPEATS = flags.DEFINE_integer("repeats", 5, "Timed blocks of each.", lower_bound=1)
_IDLE = flags.DEFINE_bool("idle", False, "The devices skip the steps, and leave the caches warm.")
_DEVICES, _TASKS, _STEPS = 8, 32, 60_000
_UNTIMED = 2


class _Enough(Exception):
    """Ends a run that is long only so that it logs as seldom as a real one."""


class _Meter:
    """Marks the time and the NumPy bytes sent so far, at each dispatch of outer steps."""

    def __init__(self, marks: int) -> None:
        self.marks: list[tuple[float, int]] = []
        self._wanted, self._bytes, self._reading = marks, 0, 0.0

    def counting(self, fn: Callable[..., Any], name: str = "") -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            if name == "outer_steps":
                self.marks.append((time.thread_time() + self._reading, self._bytes))
                if len(self.marks) == self._wanted:
                    raise _Enough
                if _IDLE.value:
                    args = args[0], np.array(args[1]), *args[2:]
                    args[1][:, dispatch._DispatchArgs._fields.index("end")] = 0
            self._bytes += sum(x.nbytes for x in jax.tree.leaves(args) if isinstance(x, np.ndarray))
            return jax.block_until_ready(fn(*args))

        return counted

    def timing(self, fn: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        def timed(tree: PyTree) -> PyTree:
            result = fn(tree)
            if threading.current_thread() is not threading.main_thread():
                self._reading = time.thread_time()
            return result

        return timed


def measure(tasks: ImageTasks, way: str, repeats: int) -> tuple[int, list[float], float]:
    """The steps in a dispatch, each timed one's milliseconds a step, and the kB a step."""

    def loss(params: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        value = task.query.inputs[0].mean() * optax.tree.sum(params)
        return value, {"accuracy": value}

    learner = learners.maml(ConvNet(tasks.ways), tsa_jax.cross_entropy)
    params = tsa_jax.initialize(learner, tasks)
    update = tsa_jax.meta_update(learner._replace(loss=loss), optax.adam(1e-3))
    meter, pmap = _Meter(_UNTIMED + repeats + 1), parallel.Program

    def counted_pmap(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return meter.counting(pmap(fn, **options), fn.__name__)

    with (
        mock.patch.dict(os.environ, TSA_JAX_FEED=way),
        mock.patch.object(dispatch, "_AIM_MICROSECONDS", 10**9),
        mock.patch.object(parallel, "Program", counted_pmap),
        mock.patch.object(parallel, "upload", meter.counting(parallel.upload)),
        mock.patch.object(parallel, "first", meter.timing(parallel.first)),
        target.targeting("tpu"),
        contextlib.suppress(_Enough),
    ):
        turn = dispatch.block_steps(tasks, way, _TASKS)[1]
        tsa_jax.train(update, params, tasks, steps=_STEPS, meta_batch=_TASKS)
    seconds, sent = np.diff(meter.marks[_UNTIMED:], axis=0).T / turn
    return turn, (1e3 * seconds).tolist(), sent.mean() / 1e3


def main(argv: list[str]) -> None:
    allocator.tune()
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    jax.config.update("jax_platforms", "cpu")
    datasets = load_dataset(_DATASET.value, data_dir=_DATA_DIR.value)
    print("| Feed | Augment | Steps a dispatch | Host ms a step: median (range) | kB a step |")
    print("|---|---|---|---|---|")
    for way in _FEEDS.value:
        for augment in _AUGMENT.value:
            tasks = ImageTasks(datasets, shots=_SHOTS.value, augment=augment)
            turn, times, sent = measure(tasks, way, _REPEATS.value)
            spread = f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"
            print(f"| `{way}` | `{augment}` | {turn} | {spread} | {sent:,.1f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
