"""What the frozen network scores on a run's episodes, and which of them it is left to answer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.losses import mean_over, outputs_on
from tsa_jax.core.types import Array, Clustered, PyTree, Task, TaskSource
from tsa_jax.io.results import Record
from tsa_jax.learners.fallback import STANDINGS, GatedParams
from tsa_jax.learners.frozen_head import frozen_head
from tsa_jax.pipeline.plan import Plan
from tsa_jax.training.task_mapper import map_over_tasks


class Survey(NamedTuple):
    """For each episode: the frozen network's score, its cluster, and that one's `OodGate`'s view."""

    frozen: Array
    clusters: Array
    distances: Array
    standings: Array


def survey(plan: Plan, params: PyTree, tasks: TaskSource, split: str, episodes: int) -> Survey:
    """Goes through the episodes that `evaluate` would."""

    def look(params: PyTree, key: jax.Array, task: Task) -> Survey:
        cluster, frozen = jnp.zeros((), jnp.int32), frozen_head()
        if isinstance(params, Clustered):
            cluster = params.choose(plan.route(), key, task.support)
            params = params.initialization(cluster)
        outputs = outputs_on(frozen, frozen.adapt({}, key, task.support), task.query)
        score, scope = mean_over(plan.problem.metric_fn, outputs, task.query), params.scope
        return Survey(score, cluster, scope.distance(task.support), scope.standing(task.support))

    count, label = episodes * len(tasks.domains), f"Scoring the frozen network on {split}"
    found = map_over_tasks(look, plan.config.task_chunk)(
        params, tasks, split, count, plan.config.seed, label
    )
    return found._replace(frozen=found.frozen.astype(np.float64))


def describe(found: Survey, domains: tuple[str, ...], params: PyTree, control: PyTree) -> Record:
    """The `adapters` of a run's results."""
    stack = params.initializations if isinstance(params, Clustered) else params
    shares = {}
    for i, domain in enumerate(domains):
        counts = np.bincount(found.standings[i :: len(domains)], minlength=len(STANDINGS))
        shares[domain] = dict(zip(STANDINGS, (counts / counts.sum()).tolist(), strict=True))
    record = {"used": (np.atleast_1d(stack.scope.active) > 0).tolist(), "answered": shares}
    sizes = {"parameters": stack, "control_parameters": control}
    return record | {name: size(x) for name, x in sizes.items() if x is not None}


def size(params: GatedParams) -> int:
    """How many parameters are trained."""
    return sum(x.size for x in jax.tree.leaves(params.learned))
