"""The one evaluator. It calls `adapt` and `predict`, so a learner never sees query targets."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tsa_jax.clustering import consistency
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import mean_over, outputs_on
from tsa_jax.core.types import Clustered, Learner, LossFn, PyTree, Task, TaskSource
from tsa_jax.training.task_mapper import map_over_tasks


class Estimate(NamedTuple):
    """A mean over episodes, and the half-width of its 95% interval."""

    mean: float
    ci95: float


class Evaluation(NamedTuple):
    """Scores on numbered episodes.

    Attributes:
        mean: The mean score.
        ci95: The half-width of its 95% interval.
        per_episode: The score of each episode; episode `i` is from domain `i % len(domains)`.
        by_domain: The mean and interval of each domain.
        clusters: For TSA, the cluster that each episode was routed to.
    """

    mean: float
    ci95: float
    per_episode: np.ndarray
    by_domain: dict[str, Estimate]
    clusters: np.ndarray | None


def estimate(values: np.ndarray, strata: int = 1) -> Estimate:
    """The mean, with Student's t interval. For a paired comparison, pass the differences.

    Args:
        strata: The domains of a mixture, with value `i` from domain `i % strata`. Each has a fixed
            share of the episodes, so the gaps between their means are no source of error.
    """
    from scipy.special import stdtrit

    values = np.asarray(values, np.float64)
    if len(values) < 2:
        return Estimate(float(values.mean()), float("inf"))
    strata = strata if len(values) >= 2 * strata else 1
    parts = [values[i::strata] for i in range(strata)]
    error = np.sqrt(sum(len(part) * part.var(ddof=1) for part in parts)) / len(values)
    return Estimate(float(values.mean()), float(stdtrit(len(values) - strata, 0.975) * error))


def evaluate(
    learner: Learner,
    params: PyTree,
    tasks: TaskSource,
    metric: LossFn | Mapping[str, LossFn],
    *,
    split: str = "test",
    episodes: int = 600,
    seed: int = 0,
    task_chunk: int | None = None,
    label: str | None = None,
) -> Any:
    """Scores `metric(outputs, targets)` on the first `episodes` tasks of each domain.

    The work is shared among all devices, and every host gets the whole result.

    Args:
        metric: Returns a scalar, or a dict of scalars. It may also be a dict of such functions.
        seed: Seeds the keys that the learner is given. The episodes come from `tasks`.
        task_chunk: How many tasks a device works on at once.
        label: The title of a progress bar.

    Returns:
        An `Evaluation`. For a dict of metrics, a dict of them, from one pass over the episodes.
    """
    if not 1 <= episodes <= 10**6:
        raise UserError(f"episodes must be 1 or more, up to a million, not {episodes}.")
    consistency.check(learner.adapt, params)
    domains = tasks.domains
    hashable = tuple(metric.items()) if isinstance(metric, Mapping) else metric
    collect = _scorer(learner, hashable, task_chunk)
    scores, clusters = collect(params, tasks, split, episodes * len(domains), seed, label)
    if clusters is not None:
        _check_clusters(clusters, len(params.centroids))

    def summarize(values: np.ndarray) -> Evaluation:
        values = values.astype(np.float64).ravel()
        by_domain = {name: estimate(values[i :: len(domains)]) for i, name in enumerate(domains)}
        return Evaluation(*estimate(values, len(domains)), values, by_domain, clusters)

    return jax.tree.map(summarize, scores)


def _check_clusters(clusters: np.ndarray, count: int) -> None:
    if (missing := clusters[(clusters < 0) | (clusters >= count)]).size:
        raise UserError(
            f"The route chose cluster {missing[0]}, but the clusters go from 0 to {count - 1}."
        )


@functools.lru_cache(maxsize=8)
def _scorer(
    learner: Learner, metric: LossFn | tuple[tuple[str, LossFn], ...], task_chunk: int | None
) -> Callable[..., PyTree]:
    def score(params: PyTree, key: jax.Array, task: Task) -> PyTree:
        adapted = learner.adapt(params, key, task.support)
        outputs = outputs_on(learner, adapted, task.query)
        if isinstance(metric, tuple):
            values = {name: mean_over(fn, outputs, task.query) for name, fn in metric}
        else:
            values = mean_over(metric, outputs, task.query)
        if any(np.size(value) != 1 for value in jax.tree.leaves(values)):
            raise UserError(
                "A metric must return a scalar or a dict of scalars, but this one's result has "
                f"shape {jax.tree.map(np.shape, values)}. Take the mean over the examples."
            )
        return values, adapted[0] if isinstance(params, Clustered) else None

    return map_over_tasks(score, task_chunk)
