"""Small programs whose answers must be the same on every platform."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import tsa_jax
from experiments.benchmarks.checked import stage
from tsa_jax import learners
from tsa_jax.core import formulations, linalg
from tsa_jax.core.mapping import map_tasks
from tsa_jax.core.types import Batch, Learner, Padded, PyTree, Task
from tsa_jax.learners.frozen_head import frozen_head
from tsa_jax.learners.mixed_effects import mixed_effects
from tsa_jax.models import MLP, ConvNet

_TASKS, _WAYS, _ROWS = 4, 3, 9
# Of an answer's norm. Products in TF32 would exceed the first, and in bfloat16 the second, which
# leaves room for a TPU's coarser logarithms. In a network, rounding moves the odd ReLU or pool to
# its other side, and bfloat16 moves many.
_SOLVE, _EVIDENCE, _NETWORK, _ROUNDED = 2e-4, 2e-3, 1e-2, 0.3


class Part(NamedTuple):
    """A program and how it is computed on the device. The CPU's answer is always the plain one.

    Attributes:
        make: `dtype -> (function, argument)`. The function returns a dict of answers.
        precision: Of products; None is the platform's default.
    """

    make: Callable[[Any], tuple[Callable[[PyTree], PyTree], PyTree]]
    tolerance: float
    precision: str | None = None
    formulation: str = "auto"
    dtype: Any = None


def _tasks(*shape: int, classify: bool = True) -> Task:
    """Noisy copies of a pattern for each class. The last support row is padding."""
    rng, labels = np.random.default_rng(0), np.arange(_ROWS) % _WAYS
    patterns = rng.normal(size=(_TASKS, _WAYS, *shape))[:, labels]
    x = (patterns + rng.normal(size=(2, *patterns.shape))).astype(np.float32)
    y = np.broadcast_to(np.eye(_WAYS, dtype=np.float32)[labels], (2, _TASKS, _ROWS, _WAYS))
    y = y if classify else np.sin(x[..., :1])
    real = np.tile(np.arange(_ROWS) < _ROWS - 1, (_TASKS, 1))
    return Task(Padded(x[0], y[0], real), Batch(x[1], y[1]))


def _learning(learner: Learner, tasks: Task, predict: bool = True) -> tuple[Any, PyTree]:
    """Each task's loss, meta-gradient and predictions, mapped over tasks as in training."""

    key, rng = jax.random.key(0), np.random.default_rng(1)
    shapes = jax.eval_shape(learner.init, key, jax.tree.map(lambda x: x[0], tasks.support))
    # Drawn by NumPy, since platforms round JAX's normal draws differently.
    start = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype), shapes)

    def program(given: tuple[PyTree, Task]) -> PyTree:
        params, tasks = given

        def one(task: Task) -> PyTree:
            loss, gradient = jax.value_and_grad(lambda p: learner.loss(p, key, task)[0])(params)
            found = {"loss": loss, "gradient": gradient} if params else {}
            if predict:
                adapted = learner.adapt(params, key, task.support)
                found["predictions"] = learner.predict(adapted, task.query.inputs)
            return found

        return map_tasks(one, tasks)

    return program, (start, tasks)


def _maml(dtype: Any) -> tuple[Any, PyTree]:
    network = ConvNet(_WAYS, depth=2, features="mean", scale=True, dtype=dtype)
    options: dict[str, Any] = {"inner_lr": 0.1, "inner_steps": 2, "bn_mode": "transductive"}
    return _learning(
        learners.maml(network, tsa_jax.cross_entropy, **options), _tasks(9, 8, 3), False
    )


def _kmeans(dtype: Any) -> tuple[Any, np.ndarray]:
    rng = np.random.default_rng(0)
    points = 3 + rng.normal(size=(5, 300))[np.arange(2000) % 5] + rng.normal(size=(2000, 300))

    def program(points: jax.Array) -> PyTree:
        found = tsa_jax.kmeans(jax.random.key(0), points, 5)
        return {"centres": found.centroids[found.labels] - 3, "inertia": found.inertia}

    return program, points.astype(np.float32)


def _solves(dtype: Any) -> tuple[Any, np.ndarray]:
    def solution(matrix: jax.Array) -> jax.Array:
        return linalg.solve_factored(linalg.cholesky((matrix + matrix.T) / 2), jnp.arange(32.0))

    def program(matrix: jax.Array) -> PyTree:
        gradient = jax.grad(lambda m: jnp.square(solution(m)).sum())(matrix)
        return {"solution": solution(matrix), "gradient": gradient}

    roots = np.random.default_rng(0).normal(size=(_TASKS, 32, 64))
    return jax.vmap(program), (roots @ roots.swapaxes(1, 2)).astype(np.float32)


def _parts() -> dict[str, Part]:
    net, body, loss = ConvNet(_WAYS, 8, 1), ConvNet(None, 8, 1), tsa_jax.cross_entropy
    inner: dict[str, Any] = {"inner_lr": 0.01, "inner_steps": 2, "test_steps": 2}
    on_images = {
        "proto_maml": learners.proto_maml(body, **inner),
        "anil": learners.anil(body, MLP((), _WAYS), loss, **inner),
        "reptile": learners.reptile(
            net, loss, inner_batch=4, test_batch=4, inner_optimizer="sgd", **inner
        ),
        "protonet": learners.protonet(ConvNet(None, 8, 1, "mean")),
        "matching_net": learners.matching_net(body),
        "r2d2": learners.r2d2(body, loss, penalty=1.0),
    }
    # These must reach float32's accuracy whatever the platform's default precision is.
    solving = {
        "alpaca": (learners.alpaca(MLP(()), rank=4), _tasks(16, classify=False)),
        "mixed_effects": (mixed_effects(MLP((), 8), classify=True), _tasks(16)),
        "frozen_head": (frozen_head(), _tasks(2, 16)),
    }

    def making(learner: Learner, tasks: Task) -> Any:
        return lambda dtype: _learning(learner, tasks)

    return {
        **{f"maml/{name}": Part(_maml, _NETWORK, "highest", name) for name in formulations.NAMES},
        "maml/default_precision": Part(_maml, _ROUNDED),
        "maml/bfloat16": Part(_maml, _ROUNDED, formulation="pooled", dtype=jnp.bfloat16),
        "kmeans": Part(_kmeans, _SOLVE),
        "solves": Part(_solves, _SOLVE),
        **{name: Part(making(*pair), _EVIDENCE) for name, pair in solving.items()},
        **{
            name: Part(making(learner, _tasks(4, 4, 3)), _NETWORK, "highest")
            for name, learner in on_images.items()
        },
    }


def _lower(part: Part) -> tuple[Any, PyTree]:
    with tsa_jax.formulation(part.formulation), jax.default_matmul_precision(part.precision):
        program, argument = part.make(part.dtype)
        return jax.jit(program).lower(argument), argument


def _answer(program: Any, argument: PyTree, tolerance: float) -> dict[str, Any]:
    found = {name: jax.tree.leaves(x) for name, x in jax.device_get(program(argument)).items()}
    flat = {name: np.concatenate([np.ravel(x) for x in xs]) for name, xs in found.items()}
    return {"answers": flat, "tolerance": tolerance}


def _compute(parts: dict[str, Part]) -> stage.Results:
    lowerings = {name: functools.partial(_lower, part) for name, part in parts.items()}
    # Each program runs once, and optimizing it would be most of a CPU's time.
    quick = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    for name, found in stage.compiled(lowerings, **quick):
        failed = isinstance(found, str)
        yield name, found if failed else stage.attempt(_answer, *found[:2], parts[name].tolerance)


def on_device(folder: pathlib.Path) -> stage.Results:
    """The answers of JAX's first device, and what that is."""
    parts = _parts()
    yield from dict.fromkeys(parts).items()
    devices = jax.devices()
    about = {"platform": devices[0].platform, "kind": devices[0].device_kind}
    yield "device", about | {"count": len(devices), "jax": jax.__version__}
    yield from _compute(parts)


def reference(folder: pathlib.Path) -> stage.Results:
    """The answers to compare with. Parts that differ only in how they are computed share one."""
    parts = _parts()
    first = {part.make: name for name, part in reversed(parts.items())}
    plain = {
        name: Part(part.make, 0, formulation="plain")
        for name, part in parts.items()
        if first[part.make] == name
    }
    for name, found in _compute(plain):
        yield from ((other, found) for other, part in parts.items() if first[part.make] == name)
