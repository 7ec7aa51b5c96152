"""Choosing the number of clusters after training, on validation tasks.

A soft route's clusters do not depend on each other, so any of them can be dropped and the rest
still make a model. They are dropped from the least used on, for as long as that does no harm.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.clustering.routes import SoftRoute
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import MASKED_LOGIT, mean_over
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Clustered, Learner, LossFn, PyTree, Route, Task, TaskSource
from tsa_jax.learners.tsa import tsa
from tsa_jax.training.inference import answer_adapted
from tsa_jax.training.task_mapper import TaskCollector, map_over_tasks

_NEGLIGIBLE = 1e-3  # Of the score: a harm this small is none, however surely it is measured.


def prune_clusters(
    base: Learner,
    route: Route,
    params: Clustered,
    tasks: TaskSource,
    metric: LossFn,
    *,
    maximize: bool = False,
    episodes: int = 200,
    seed: int = 0,
    task_chunk: int | None = None,
) -> Clustered:
    """The fewest clusters that score as well as all, within a standard error; most used first.

    Args:
        route: A soft route.
        maximize: Whether a higher `metric` is better.
        episodes: Validation tasks for each domain.
    """
    if not isinstance(route, SoftRoute):
        raise UserError("Only a soft route's clusters can be pruned.")
    count, total = len(params.centroids), episodes * len(tasks.domains)
    try_subsets = _subset_scorer(tsa(base, route), metric, task_chunk)

    def try_nested(order: np.ndarray) -> PyTree:
        subsets = np.argsort(order) <= np.arange(count)[:, None]
        return try_subsets((params, subsets), tasks, "val", total, seed, None)

    order = np.argsort(-try_nested(np.arange(count))[0].sum(0), kind="stable")
    scores = try_nested(order)[1].astype(np.float64)
    kept = order[: _fewest(-scores if maximize else scores)]
    stack, centroids = jax.tree.map(
        lambda x: np.asarray(x)[kept], (params.initializations, params.centroids)
    )
    return Clustered(stack, params.reference, centroids)


def pruning_calls(
    learner: Learner, params: Clustered, tasks: TaskSource, metric: LossFn, task_chunk: int | None
) -> list[Call]:
    """The programs that `prune_clusters` would run, where `learner` is the TSA learner."""
    subsets = np.tri(len(params.centroids), dtype=bool)
    return _subset_scorer(learner, metric, task_chunk).calls((params, subsets), tasks, "val")


def _subset_scorer(learner: Learner, metric: LossFn, task_chunk: int | None) -> TaskCollector:
    """For each task: the clusters' weights, and its score with each given subset of clusters."""

    def trial(inputs: tuple[Clustered, jax.Array], key: jax.Array, task: Task) -> PyTree:
        params, subsets = inputs
        cluster, mixed = learner.adapt(params, key, task.support)

        def score(kept: jax.Array) -> jax.Array:
            log_weights = jax.nn.log_softmax(jnp.where(kept, mixed.log_weights, 2 * MASKED_LOGIT))
            adapted = cluster, mixed._replace(log_weights=log_weights)
            found = answer_adapted(learner, params, adapted, task.query.inputs, task.query.mask)
            return mean_over(metric, found.outputs, task.query)

        return jnp.exp(mixed.log_weights), jax.vmap(score)(subsets)

    return map_over_tasks(trial, task_chunk)


def _fewest(errors: np.ndarray) -> int:
    """`errors[task, k - 1]` is a task's error with `k` clusters."""
    errors = errors[np.isfinite(errors[:, -1])]
    if len(errors) < 2:
        return errors.shape[1]
    harm = errors - errors[:, -1:]
    allowed = harm.std(0, ddof=1) / np.sqrt(len(harm)) + _NEGLIGIBLE * abs(errors[:, -1].mean())
    return int(np.argmax(harm.mean(0) <= allowed)) + 1
