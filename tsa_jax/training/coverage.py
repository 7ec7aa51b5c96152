"""How often a learner's predictive intervals hold their targets."""

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.distributions import Probabilistic
from tsa_jax.core.padding import fill, mean_of_rows
from tsa_jax.core.types import Learner, PyTree, Task, TaskSource
from tsa_jax.training.task_mapper import map_over_tasks


def coverage(
    learner: Learner,
    params: PyTree,
    tasks: TaskSource,
    level: float,
    *,
    split: str,
    episodes: int,
    seed: int = 0,
    task_chunk: int | None = None,
) -> np.ndarray | None:
    """Each episode's share of query targets inside the central interval of probability `level`.

    The episodes are `evaluate`'s. A learner that gives no intervals has None.
    """
    if not isinstance(predict := learner.predict, Probabilistic):
        return None

    def share(params: PyTree, key: jax.Array, task: Task) -> jax.Array:
        adapted, query = learner.adapt(params, key, task.support), task.query
        found = predict.distribution(adapted, fill(query.inputs, query.mask))
        inside = jnp.abs(found.cdf(query.targets) - 0.5) <= level / 2
        return mean_of_rows(inside.mean(1), query.mask)

    count = episodes * len(tasks.domains)
    return map_over_tasks(share, task_chunk)(params, tasks, split, count, seed, None).astype(
        np.float64
    )
