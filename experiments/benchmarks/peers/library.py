"""This library's step, through the trainer and the JAX settings that `tsa-jax train` uses.

The variants are `auto`, the defaults; a formulation's name, with `_vmap` to run a device's tasks at
once on a CPU too; and `m3`, `m11` and so on, TSA with that many clusters.
"""

import time
from contextlib import AbstractContextManager

import jax
import numpy as np
import optax

from experiments.benchmarks.peers.problem import (
    DEPTH,
    FILTERS,
    INNER_LR,
    INNER_STEPS,
    OUTER_LR,
    WAYS,
    Episodes,
    Pause,
    Problem,
    Weights,
)
from tsa_jax import formulation, signatures
from tsa_jax.cli import runtime
from tsa_jax.clustering.routes import route_by_centroid
from tsa_jax.core import parallel
from tsa_jax.core.losses import cross_entropy
from tsa_jax.core.types import Batch, Clustered, Learner, PyTree, Task, TaskSource
from tsa_jax.learners.maml import maml
from tsa_jax.models import ConvNet
from tsa_jax.training.loop import train
from tsa_jax.training.updates import Update, cluster_update, meta_update

_TURNS = 100_000  # Never reached, so every timed step also samples the next one's tasks.
PLACES = {
    "head": ("head", "kernel"),
    "bias": ("head", "bias"),
    **{f"kernel{i}": (f"block{i}", "kernel") for i in range(DEPTH)},
    **{f"offset{i}": (f"block{i}", "norm_offset") for i in range(DEPTH)},
}


def _formulation(variant: str) -> AbstractContextManager[None]:
    return formulation(None if variant.startswith("m") else variant.removesuffix("_vmap"))


def _learner(problem: Problem, steps: int = INNER_STEPS) -> Learner:
    net = ConvNet(WAYS, FILTERS, DEPTH, "flatten" if problem.flatten else "mean")
    return maml(net, cross_entropy, inner_lr=INNER_LR, inner_steps=steps, bn_mode="transductive")


def nest(weights: Weights, places: dict[str, tuple[str, str]]) -> PyTree:
    """Named weights, as `ConvNet` holds them."""
    tree: dict[str, Weights] = {}
    for name, (layer, leaf) in places.items():
        tree.setdefault(layer, {})[leaf] = weights[name]
    return tree


def _update(
    variant: str, problem: Problem, optimizer: optax.GradientTransformation, dtype: type
) -> tuple[Update, PyTree]:
    learner, params = _learner(problem), {"weights": nest(problem.weights(dtype), PLACES)}
    if not variant.startswith("m"):
        chunk = problem.tasks if variant.endswith("_vmap") else None
        return meta_update(learner, optimizer, task_chunk=chunk), params
    clusters = int(variant[1:])
    route = route_by_centroid(signatures.magnitude(_learner(problem, steps=1)))
    width = sum(leaf.size for leaf in jax.tree.leaves(params))
    centroids: np.ndarray = np.random.default_rng(0).normal(-7, 1, (clusters, width)).astype(dtype)
    starts = jax.tree.map(lambda x: np.stack([x] * clusters), params)
    update = cluster_update(learner, route, optimizer, gather=problem.tasks)
    return update, Clustered(starts, params, centroids)


def meta_gradient(variant: str, problem: Problem, episodes: Episodes) -> Weights:
    """The meta-gradient at the starting weights, in float64: one outer step of unit ascent."""
    with jax.enable_x64(), _formulation(variant):
        update, params = _update(variant, problem, optax.scale(1.0), np.float64)
        keys = jax.random.split(jax.random.key(0), problem.tasks)
        tasks = Task(Batch(*episodes[:2]), Batch(*episodes[2:]))
        state, _ = jax.device_get(jax.jit(update.step)(update.init(params), keys, tasks))
    change = jax.tree.map(np.subtract, state.params, params)["weights"]
    return {name: change[layer][leaf] for name, (layer, leaf) in PLACES.items()}


def run(variant: str, problem: Problem, episodes: list[Episodes], steps: int, pause: Pause) -> None:
    """Trains in turns of `steps` steps until `pause` ends the process. Samples its own episodes."""
    runtime.prepare()
    with _formulation(variant):
        update, params = _update(variant, problem, optax.adam(OUTER_LR), np.float32)
        take_turns(update, params, problem.source(), problem.tasks, steps, pause)


def take_turns(
    update: Update, params: PyTree, source: TaskSource, tasks: int, steps: int, pause: Pause
) -> None:
    """Runs the trainer, which calls `pause` before each turn of `steps` steps."""

    def validate(params: PyTree) -> float:
        pause()
        return 0.0

    total = steps * _TURNS
    train(
        update, params, source, steps=total, meta_batch=tasks, validate=validate, validations=_TURNS
    )


def matmul_rate(size: int = 2048, repeats: int = 7) -> tuple[float, str]:
    """The best FLOP/s of square float32 products on all devices at once, and the devices."""
    runtime.prepare()
    square = parallel.Program(lambda x: x @ x)
    matrix = parallel.Program(lambda x: x)(parallel.replicate(np.ones((size, size), np.float32)))
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        square(matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    devices = jax.local_devices()
    described = f"{len(devices)} x {devices[0].device_kind}, jax {jax.__version__}"
    return 2 * size**3 * len(devices) / min(seconds), described
