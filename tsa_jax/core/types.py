"""The records and protocols that the rest of the library is written against."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.errors import UserError

PyTree = Any
Array = Any  # A JAX or NumPy array.
Metrics = dict[str, jax.Array]
LossFn = Callable[[PyTree, PyTree], Any]
"""`(outputs, targets) -> scalar`, a mean over examples. A loss may also return `(scalar, aux)`."""


class Batch(NamedTuple):
    """Examples along the first axis.

    The built-in task sources give float32 inputs (images are `[n, height, width, 3]` in
    [0, 1]) and targets `[n, outputs]`. Class labels are one-hot, so that the number of classes
    is part of a task's shape. Learners also take integer labels, and pytrees of arrays that all
    have the rows first.
    """

    inputs: Array
    targets: Array

    @property
    def mask(self) -> Array:
        """None, as every row is real. See `Padded`."""
        return None

    @property
    def classes(self) -> Array:
        """None, as every class is real."""
        return None


class Padded(NamedTuple):
    """A `Batch` with padding, so that tasks of different sizes can be stacked.

    Attributes:
        mask: Boolean `[rows]`, true for the real rows.
        classes: Boolean `[ways]`, true for the real classes; None if all are.
    """

    inputs: Array
    targets: Array
    mask: Array
    classes: Array = None


class Task(NamedTuple):
    """The support set to adapt on and the query set to score on, each a `Batch` or `Padded`."""

    support: Any
    query: Any


class Learner(NamedTuple):
    """A meta-learning method, as four pure functions on one task.

    Training calls `init` and `loss`. Evaluation calls `adapt` and `predict`, so it cannot see
    the query targets.

    Attributes:
        init: `(key, support) -> params`.
        adapt: `(params, key, support) -> adapted`, any pytree.
        loss: `(params, key, task) -> (loss, metrics)`; its gradient is the meta-gradient.
        predict: `(adapted, inputs) -> outputs`: logits, or regression values. If queries can
            influence each other, it also takes their `mask`, as a keyword.
    """

    init: Callable[[jax.Array, Batch], PyTree]
    adapt: Callable[[PyTree, jax.Array, Batch], PyTree]
    loss: Callable[[PyTree, jax.Array, Task], tuple[jax.Array, Metrics]]
    predict: Callable[..., PyTree]


class Adapted(NamedTuple):
    """What a gradient-based learner's `adapt` returns. TSA wraps any learner that does.

    Attributes:
        params: The adapted parameters, with the structure that `init` returns.
        context: Whatever else `predict` needs, such as the support's batch-norm statistics.
    """

    params: PyTree
    context: PyTree = None


class Clustered(NamedTuple):
    """TSA's parameters. Only the initializations are trained; the rest routes tasks to them.

    Attributes:
        initializations: A base learner's parameters, stacked along a first axis of clusters.
        reference: The single initialization θ* that signatures are computed from.
        centroids: The clusters' mean signatures, `[clusters, signature size]`.
    """

    initializations: PyTree
    reference: PyTree
    centroids: Array

    def check_counts(self) -> None:
        """Refuses parameters that do not have one initialization for each centroid."""
        count = len(self.centroids)
        for path, stack in jax.tree.leaves_with_path(self.initializations):
            if np.shape(stack)[:1] != (count,):
                raise UserError(
                    f"This Clustered has {count} centroids, so every array of its initializations "
                    f"needs a first axis of {count}, but initializations"
                    f"{jax.tree_util.keystr(path)} has shape {np.shape(stack)}."
                )

    def choose(self, route: "Route", key: jax.Array, support: Batch) -> jax.Array:
        """The cluster that `route` picks. No gradient flows through the choice."""
        self.check_counts()
        if len(self.centroids) == 1:
            return jnp.zeros((), jnp.int32)
        return route(jax.lax.stop_gradient(self), key, support)

    def initialization(self, cluster: Array) -> PyTree:
        """One cluster's parameters. An index out of range is an error, or gives NaN under `jit`."""

        def row(stack: Array) -> jax.Array:
            if isinstance(cluster, jax.core.Tracer):
                return jnp.asarray(stack).at[cluster].get(mode="fill", wrap_negative_indices=False)
            if np.any((cluster < -len(stack)) | (cluster >= len(stack))):
                raise UserError(
                    f"There are {len(stack)} clusters, so {cluster} is not one of them."
                )
            return jnp.asarray(stack)[cluster]

        return jax.tree.map(row, self.initializations)


Signature = Callable[[PyTree, jax.Array, Batch], jax.Array]
"""`(params, key, support) -> vector`: the description of a task that is clustered."""

Route = Callable[[Clustered, jax.Array, Batch], jax.Array]
"""`(params, key, support) -> index` of the initialization that a task starts from."""


class TaskSource(Protocol):
    """Numbered tasks. A task depends on the source's seed, its split and its index alone."""

    @property
    def domains(self) -> tuple[str, ...]:
        """Names of the datasets or families mixed. Task `i` is from `domains[i % len(domains)]`."""

    def sample(self, split: str, indices: np.ndarray) -> Task:
        """Builds tasks of `"train"`, `"val"` or `"test"`, stacked along a new first axis."""
