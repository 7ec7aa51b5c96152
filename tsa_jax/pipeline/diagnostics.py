"""What the plots show besides scores: curves against inner steps, and regression fits."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.losses import mean_over, outputs_on
from tsa_jax.core.types import Clustered, PyTree, Task, TaskSource
from tsa_jax.data.curves import X_RANGE, RegressionTasks
from tsa_jax.io.results import Record
from tsa_jax.learners.tsa import tsa
from tsa_jax.pipeline.forecasting import Forecast, answer
from tsa_jax.pipeline.plan import Plan
from tsa_jax.training import batches
from tsa_jax.training.evaluation import estimate
from tsa_jax.training.task_mapper import map_over_tasks

_CURVE_EPISODES, _MIXED_EPISODES = 60, 600
_FITS_PER_DOMAIN = 2


def inner_curves(
    plan: Plan,
    tasks: TaskSource,
    models: Mapping[str, PyTree],
    *,
    steps: list[int] | None = None,
    split: str = "val",
    episodes: int | None = None,
) -> Record | None:
    """Support loss and query score after each number of `steps`; None with no inner loop.

    Args:
        models: Parameters by label.
        episodes: How many episodes in all. By default a few, for a quick look.
    """
    config, problem = plan.config, plan.problem
    if not plan.takes_steps:
        return None
    if steps is None:
        steps = sorted({0, 1, 2, config.test_steps // 2, config.test_steps, 2 * config.test_steps})
    if episodes is None:
        most = config.val_episodes * len(tasks.domains)
        dear = plan.images or plan.network.pretrained
        most = min(most, _MIXED_EPISODES) if config.mixed else most
        episodes = max(2, min(most, _CURVE_EPISODES) if dear else most)

    def trace(params: PyTree, key: jax.Array, task: Task) -> PyTree:
        mixed = config.mixed and isinstance(params, Clustered)
        if isinstance(params, Clustered) and not mixed:
            params = params.initialization(params.choose(plan.route(), key, task.support))

        def after(count: Any) -> tuple[jax.Array, jax.Array]:
            learner = plan.adapting_for(count)
            learner = tsa(learner, plan.route()) if mixed else learner
            adapted = learner.adapt(params, key, task.support)
            fitted, answers = (outputs_on(learner, adapted, batch) for batch in task)
            return (
                mean_over(problem.loss_fn, fitted, task.support),
                mean_over(problem.metric_fn, answers, task.query),
            )

        if plan.method.traced_steps:
            return jax.lax.map(after, jnp.array(steps))
        return tuple(map(jnp.stack, zip(*map(after, steps), strict=True)))

    collect, found = map_over_tasks(trace, config.task_chunk), {}
    for label, params in models.items():
        title = f"Inner-step curve of {label}"
        found[label] = collect(params, tasks, split, episodes, config.seed, title)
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
    return {"steps": steps[:kept], "split": split, "episodes": episodes, "curves": curves}


def fits(plan: Plan, tasks: TaskSource, models: Mapping[str, PyTree]) -> list[Record] | None:
    """The first test tasks of each regression family, with every model's fit and 90% interval.

    Curves are given at evenly spaced points of `X_RANGE`.
    """
    if not isinstance(tasks, RegressionTasks):
        return None
    domains, x = tasks.domains, np.linspace(*X_RANGE, 61, dtype=np.float32)
    indices = np.arange(_FITS_PER_DOMAIN * len(domains))
    support = tasks.sample("test", indices).support

    @jax.jit
    def fit_all(params: PyTree) -> Forecast:
        fit = functools.partial(answer, plan.learner_for(params), 0.9, params, inputs=x[:, None])
        keys = batches.task_keys(batches.stream(plan.config.seed, "test"), jnp.asarray(indices))
        return jax.vmap(fit)(keys, support)

    found = {label: jax.device_get(fit_all(params)) for label, params in models.items()}
    return [
        {
            "domain": domains[i % len(domains)],
            "truth": _rounded(tasks.curve("test", int(i), x)),
            "support_x": _rounded(support.inputs[i]),
            "support_y": _rounded(support.targets[i]),
            "curves": {label: _rounded(one.mean[i]) for label, one in found.items()},
            "bands": {
                label: [_rounded(one.low[i]), _rounded(one.high[i])]
                for label, one in found.items()
                if one.low is not None
            },
        }
        for i in indices
    ]


def _rounded(values: np.ndarray) -> list[float | None]:
    return [round(float(x), 3) if np.isfinite(x) else None for x in values.ravel()]
