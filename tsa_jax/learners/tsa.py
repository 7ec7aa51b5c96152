"""Task-similarity-aware meta-learning (Zhou et al. 2021) around any gradient-based learner.

TSA keeps one initialization for each cluster of tasks. A *route* picks one from the support set
alone, and the base learner does the rest. The routes here differ in what "nearest" means.
"""

import jax
import jax.numpy as jnp

from tsa_jax.k_means import nearest
from tsa_jax.types import (
    Batch,
    Clustered,
    Learner,
    LossFn,
    Metrics,
    PyTree,
    Route,
    Signature,
    Task,
)


def tsa(base: Learner, route: Route) -> Learner:
    """Wraps `base` so that each task starts from the initialization that `route` picks.

    Its parameters are a `Clustered`, which `cluster_tasks` makes from a trained `base` and
    `cluster_update` trains. `adapt` returns `(cluster, adapted)`.
    """

    def init(key: jax.Array, support: Batch) -> Clustered:
        """One cluster, which makes the wrapper equal to `base`."""
        params = base.init(key, support)
        return Clustered(jax.tree.map(lambda x: x[None], params), params, jnp.zeros((1, 1)))

    def adapt(params: Clustered, key: jax.Array, support: Batch) -> tuple[jax.Array, PyTree]:
        cluster = params.choose(route, key, support)
        return cluster, base.adapt(params.initialization(cluster), key, support)

    def loss(params: Clustered, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        cluster = params.choose(route, key, task.support)
        return base.loss(params.initialization(cluster), key, task)

    def predict(adapted: tuple[jax.Array, PyTree], inputs: jax.Array) -> jax.Array:
        return base.predict(adapted[1], inputs)

    return Learner(init, adapt, loss, predict)


def route_by_centroid(signature: Signature) -> Route:
    """Picks the fixed k-means centroid nearest to the task's signature, as the authors' code."""

    def route(params: Clustered, key: jax.Array, support: Batch) -> jax.Array:
        return nearest(signature(params.reference, key, support), params.centroids)

    return route


def route_by_initialization(learner: Learner) -> Route:
    """Adapts θ* and picks the current initialization nearest to the result, as the paper's text.

    Parameters that adaptation leaves alone do not count towards the distance.
    """

    def route(params: Clustered, key: jax.Array, support: Batch) -> jax.Array:
        def distances(stack: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
            squares = jnp.square(stack - end).reshape(len(stack), -1)
            return jnp.where(jnp.any(end != start), squares.sum(1), 0)

        adapted = learner.adapt(params.reference, key, support).params
        parts = jax.tree.map(distances, params.initializations, params.reference, adapted)
        return jnp.argmin(sum(jax.tree.leaves(parts)))

    return route


def route_by_support_loss(learner: Learner, loss_fn: LossFn) -> Route:
    """Adapts every current initialization and picks the one that fits the support set best.

    Tasks change cluster as training goes. The cost grows with the number of clusters.
    """

    def route(params: Clustered, key: jax.Array, support: Batch) -> jax.Array:
        def misfit(start: PyTree) -> jax.Array:
            outputs = learner.predict(learner.adapt(start, key, support), support.inputs)
            return loss_fn(outputs, support.targets)

        return jnp.argmin(jnp.nan_to_num(jax.vmap(misfit)(params.initializations), nan=jnp.inf))

    return route
