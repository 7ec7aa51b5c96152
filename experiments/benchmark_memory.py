"""Memory and time of clustering a large model's tasks, and what rematerialization saves.

    python -m experiments.benchmark_memory

Each measurement runs in a fresh process, and reports that process's peak resident memory.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags

import tsa_jax
from tsa_jax import learners, signatures
from tsa_jax.cli import runtime
from tsa_jax.data import RegressionTasks
from tsa_jax.models import MLP, ConvNet

_TASKS = flags.DEFINE_list("tasks", ["1000", "2500", "10000"], "Numbers of tasks to cluster.")
_INNER_STEPS = flags.DEFINE_integer("inner_steps", 50, "For the rematerialization test.")


def _peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _cluster(count: int) -> str:
    runtime.prepare()
    tasks = RegressionTasks()
    learner = learners.maml(
        MLP((1000, 1000), 1), tsa_jax.mean_squared_error, inner_lr=1e-3, inner_steps=1
    )
    params = tsa_jax.initialize(learner, tasks)
    signature = signatures.projected(signatures.weights(learner), 4096)
    wall, cpu = time.perf_counter(), time.process_time()
    tsa_jax.cluster_tasks(learner, params, tasks, signature, clusters=5, count=count, task_chunk=1)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    size = sum(x.size for x in jax.tree.leaves(params))
    return (
        f"{count:>6,} tasks, {size:,} parameters: {wall:6.1f} s ({cpu:.1f} s of CPU), "
        f"peak {_peak_gigabytes():.2f} GB"
    )


def _meta_step(steps: int, remat: bool) -> str:
    runtime.prepare(spread=False)
    rng = np.random.default_rng(0)

    def examples(each: int) -> tsa_jax.Batch:
        labels = np.tile(np.eye(5, dtype=np.float32), (each, 1))
        return tsa_jax.Batch(rng.random((1, 5 * each, 32, 32, 3), np.float32), labels[None])

    tasks, keys = tsa_jax.Task(examples(5), examples(15)), jax.random.split(jax.random.key(0), 1)
    learner = learners.maml(ConvNet(5), tsa_jax.cross_entropy, inner_steps=steps, remat=remat)
    update = tsa_jax.meta_update(learner, optax.adam(1e-3))
    state = update.init(jax.jit(learner.init)(keys[0], jax.tree.map(lambda x: x[0], tasks.support)))
    step = jax.jit(update.step).lower(state, keys, tasks).compile()
    jax.block_until_ready(step(state, keys, tasks))
    analysis: Any = step.memory_analysis()
    return (
        f"{steps} inner steps, remat={remat!s:5}: scratch {analysis.temp_size_in_bytes / 1e6:,.0f} "
        f"MB a task, peak {_peak_gigabytes():.2f} GB"
    )


def _apart(fn: Callable[..., str], *arguments: Any) -> str:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(fn, *arguments).result()


def main(_: list[str]) -> None:
    for count in _TASKS.value:
        print(_apart(_cluster, int(count)), flush=True)
    for remat in (False, True):
        print(_apart(_meta_step, _INNER_STEPS.value, remat), flush=True)


if __name__ == "__main__":
    app.run(main)
