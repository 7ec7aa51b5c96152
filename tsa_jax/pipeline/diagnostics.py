"""How a model's loss and score change with the number of inner steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.config import Config
from tsa_jax.core.losses import mean_over
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Clustered, PyTree, Task, TaskSource
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import TaskKind
from tsa_jax.learners.tsa import tsa
from tsa_jax.pipeline.plan import Fitted, Plan
from tsa_jax.training.evaluation import estimate
from tsa_jax.training.inference import answer_adapted
from tsa_jax.training.task_mapper import TaskCollector, map_over_tasks

_IMAGE_EPISODES, _MIXED_EPISODES = 60, 600


def quick_episodes(config: Config, data: TaskKind, tasks: TaskSource) -> int:
    """How many episodes a run spends on its curves: fewer, where each is costly."""
    limits = [config.val_episodes * len(tasks.domains)]
    limits += [_MIXED_EPISODES] if config.mixed else []
    limits += [_IMAGE_EPISODES] if data.images else []
    return max(2, min(limits))


def inner_curves(
    models: Mapping[str, Fitted],
    tasks: TaskSource,
    *,
    episodes: int,
    steps: Sequence[int] | None = None,
    split: str = "val",
) -> Record | None:
    """Support loss and query score after each number of `steps`; None with no inner loop.

    Args:
        models: By the label of their curve.
        episodes: How many episodes in all.
    """
    first = next(iter(models.values())).plan
    if not first.takes_steps:
        return None
    steps, found = tuple(steps or _usual_steps(first.config)), {}
    for label, (plan, params, _) in models.items():
        title = f"Inner-step curve of {label}"
        found[label] = _curve_collector(plan, steps)(
            params, tasks, split, episodes, plan.config.seed, title
        )

    # More steps than in training can diverge; the curves end before that.
    finite = np.all([np.isfinite(x).all(0) for x in jax.tree.leaves(found)], axis=0)
    kept = int(np.cumprod(finite).sum())
    curves = {
        label: {
            "support_loss": losses[:, :kept].mean(0, dtype=np.float64).tolist(),
            "query_metric": [estimate(column).mean for column in scores.T[:kept]],
            "ci95": [estimate(column, len(tasks.domains)).ci95 for column in scores.T[:kept]],
        }
        for label, (losses, scores) in found.items()
    }
    return {"steps": list(steps[:kept]), "split": split, "episodes": episodes, "curves": curves}


def inner_curve_calls(model: Fitted, tasks: TaskSource) -> list[Call]:
    """The programs that a run's `inner_curves` would run for this model."""
    if not model.plan.takes_steps:
        return []
    return _curve_collector(model.plan, _usual_steps(model.plan.config)).calls(
        model.params, tasks, "val"
    )


def _usual_steps(config: Config) -> tuple[int, ...]:
    usual = config.test_steps
    return tuple(sorted({0, 1, 2, usual // 2, usual, 2 * usual}))


def _curve_collector(plan: Plan, steps: tuple[int, ...]) -> TaskCollector:
    problem = plan.problem

    def trace(params: PyTree, key: jax.Array, task: Task) -> PyTree:
        if isinstance(params, Clustered) and not plan.config.mixed:  # Route once for all counts.
            params = params.initialization(params.choose(plan.route(), key, task.support))

        def after(count: Any) -> tuple[jax.Array, jax.Array]:
            learner = plan.adapting_for(count)
            learner = tsa(learner, plan.route()) if isinstance(params, Clustered) else learner
            adapted = learner.adapt(params, key, task.support)
            on_support, on_query = (
                answer_adapted(learner, params, adapted, batch.inputs, batch.mask).outputs
                for batch in task
            )
            return (
                mean_over(problem.loss_fn, on_support, task.support),
                mean_over(problem.metric_fn, on_query, task.query),
            )

        if plan.method.traced_steps:
            return jax.lax.map(after, np.array(steps, np.int32))
        return tuple(map(jnp.stack, zip(*map(after, steps), strict=True)))

    return plan.cached(("curve", steps), lambda: map_over_tasks(trace, plan.config.task_chunk))
