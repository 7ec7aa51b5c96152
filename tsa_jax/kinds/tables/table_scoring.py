"""Scoring a table's model, its control and the simple rivals on the same episodes, task by task."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core import parallel
from tsa_jax.core.distributions import Probabilistic
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import outputs_on
from tsa_jax.core.notices import notice, some
from tsa_jax.core.types import Clustered, Learner, PyTree, Task
from tsa_jax.data.tables.table_episodes import TableTasks
from tsa_jax.io.results import Record
from tsa_jax.kinds.tables.baselines import fit_baselines, one_thread
from tsa_jax.kinds.tables.metrics import episode_scores, row_mean, task_scores
from tsa_jax.kinds.tables.table_kind import Tables
from tsa_jax.pipeline.plan import Plan
from tsa_jax.training.evaluation import estimate
from tsa_jax.training.task_mapper import map_over_tasks

_BLOCK_NUMBERS = 1 << 23
_MEMBERSHIP_EPISODES = 10


def score_fold(
    plan: Plan,
    data: Tables,
    split: str,
    params: PyTree,
    control: PyTree,
    among: Tables | None = None,
) -> Record:
    """The names of one split's tasks, and each contender's score on each; None where undefined.

    Args:
        among: What `data` is a fold of. Its folds share the run's episodes.
    """
    config, began = plan.config, time.monotonic()
    tasks = data.tasks(config).for_scoring()
    count = len(data.fold.tasks[split])
    if split == "train" or not count:
        raise UserError(f"A table's {split} tasks cannot be scored here. Use --split=test.")
    every = sum(len(fold.tasks[split]) for fold in (among or data).folds) or count
    indices = np.arange(count * -(-config.episodes // every))
    names = [data.table.tasks[task] for task in data.fold.tasks[split]]

    answers = {}
    for name, weights in (("model", params), ("control", control)):
        if weights is not None:
            collect = _answerer(plan.learner_for(weights), data.classify, config.task_chunk)
            answers[name] = collect(weights, tasks, split, len(indices), config.seed, None)
            if not np.isfinite(answers[name]["predictions"]).all():
                raise UserError(f"Adaptation of the {name} diverged. Lower --inner_lr.")

    def score() -> dict[str, np.ndarray]:
        rivals, parts = _rivals(data, tasks, config.val_episodes, config.seed), []
        for block in _blocks(tasks, indices):
            support, query = tasks.sample(split, block)
            said = {name: answer["predictions"][block] for name, answer in answers.items()}
            said |= {name: rival(support, query.inputs) for name, rival in rivals.items()}
            parts.append({name: episode_scores(data.metric, x, query) for name, x in said.items()})
            if "inside" in answers["model"]:
                parts[-1]["coverage90"] = row_mean(answers["model"]["inside"][block], query.mask)
        return jax.tree.map(lambda *x: task_scores(np.concatenate(x), count), *parts)

    with one_thread():
        scores = parallel.from_leader(score)
    coverage, unit = scores.pop("coverage90", None), data.fold.encoding.scale**2
    record: Record = {
        "tasks": names,
        "episodes": len(indices),
        "scores": {k: [None if np.isnan(x) else x * unit for x in v] for k, v in scores.items()},
        "seconds": round(time.monotonic() - began, 1),
    }
    if coverage is not None:
        record["coverage90"] = coverage.tolist()
    if "cluster" in answers["model"]:
        record["clusters"] = len(params.centroids)
        record["cluster_in_fold"] = _votes(answers["model"]["cluster"], count).argmax(1).tolist()
    return record


def pool(folds: Sequence[Record], data: Tables) -> Record:
    """The part of `results.json` that these folds give. `per_episode` has one entry a task."""

    def joined(key: str) -> list[Any]:
        return [x for fold in folds for x in fold[key]]

    each = {
        name: np.array([x for fold in folds for x in fold["scores"][name]], float)
        for name in folds[0]["scores"]
    }
    scored = ~np.isnan(each["model"])
    if scored.sum() < 2:
        raise UserError(
            "Under two tasks have more than one class among the rows to predict, so the AUC "
            "cannot be measured. The model is kept, and can predict."
        )
    if not scored.all():
        names = some(np.array(joined("tasks"), object)[~scored])
        notice(f"These tasks have only one class to predict, and so no AUC: {names}.")
    ours = each.pop("model")[scored]

    def compared(theirs: np.ndarray) -> Record:
        difference = estimate(ours - theirs)
        paired = {"difference": difference.mean, "difference_ci95": difference.ci95}
        return estimate(theirs)._asdict() | paired

    def of_scored(values: list[Any]) -> list[Any]:
        return [value for value, kept in zip(values, scored, strict=True) if kept]

    table: Record = {"folds": len(folds), "tasks": of_scored(joined("tasks"))}
    table["fold"] = of_scored([i for i, fold in enumerate(folds) for _ in fold["tasks"]])
    if "clusters" in folds[0]:
        table["cluster_in_fold"] = of_scored(joined("cluster_in_fold"))
        table["clusters"] = [fold["clusters"] for fold in folds]
    results: Record = {
        "metric": data.metric,
        "maximize": data.classify,
        "val_metric": "Log loss" if data.classify else "MSE of the standardized target",
        **estimate(ours)._asdict(),
        "episodes": sum(fold["episodes"] for fold in folds),
        "by_domain": {"all": estimate(ours)._asdict()},
        "per_episode": ours.tolist(),
        "table": table,
    }
    if "coverage90" in folds[0]:
        results["coverage90"], results["coverage90_ci95"] = estimate(np.array(joined("coverage90")))
    if "control" in each:
        theirs = each.pop("control")[scored]
        by_domain = {"all": compared(theirs)}
        results["control"] = compared(theirs) | {"by_domain": by_domain}
        results["control"]["per_episode"] = theirs.tolist()
    if each:
        results["baselines"] = {name: compared(scores[scored]) for name, scores in each.items()}
    return results


def together(plan: Plan, data: Tables, params: Clustered) -> list[dict[str, float]]:
    """For each cluster its tasks, each with the share of its episodes that went there."""
    usable = np.sort(np.concatenate(list(data.fold.tasks.values())))
    everything = data.within(data.fold._replace(tasks={"test": usable}))
    tasks, config = everything.tasks(plan.config).for_scoring(), plan.config
    repeats = min(_MEMBERSHIP_EPISODES, -(-config.episodes // len(usable)))
    collect = _answerer(plan.learner_for(params), data.classify, config.task_chunk)
    answers = collect(params, tasks, "test", repeats * len(usable), config.seed, None)
    groups: list[dict[str, float]] = [{} for _ in params.centroids]
    for task, votes in zip(usable, _votes(answers["cluster"], len(usable)), strict=True):
        groups[votes.argmax()][data.table.tasks[task]] = round(float(votes.max()), 2)
    return groups


def _votes(clusters: np.ndarray, tasks: int) -> np.ndarray:
    """`[tasks, clusters]`: the share of each task's episodes that went to each cluster."""
    return np.eye(clusters.max() + 1)[clusters.reshape(-1, tasks)].mean(0)


def _blocks(tasks: TableTasks, indices: np.ndarray) -> list[np.ndarray]:
    size = max(1, _BLOCK_NUMBERS // ((tasks.shots + tasks.queries) * tasks.inputs.shape[1]))
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _rivals(data: Tables, tasks: TableTasks, episodes: int, seed: int) -> dict[str, Any]:
    """None on a table that the model was not trained on: they would lack its training data."""
    if not len(data.fold.tasks["train"]):
        return {}
    validation = tasks.sample("val", _blocks(tasks, np.arange(episodes))[0])
    return fit_baselines(tasks, data.metric, validation, seed)


@functools.lru_cache(maxsize=4)
def _answerer(learner: Learner, classify: bool, task_chunk: int | None) -> Callable[..., PyTree]:
    def answer(params: PyTree, key: jax.Array, task: Task) -> PyTree:
        adapted = learner.adapt(params, key, task.support)
        outputs = outputs_on(learner, adapted, task.query).reshape(task.query.targets.shape)
        found = {"predictions": jax.nn.softmax(outputs) if classify else outputs}
        if isinstance(params, Clustered):
            found["cluster"] = adapted[0]
        if isinstance(learner.predict, Probabilistic) and not classify:
            below = learner.predict.distribution(adapted, task.query.inputs).cdf(task.query.targets)
            found["inside"] = jnp.abs(below[:, 0] - 0.5) <= 0.45
        return found

    return map_over_tasks(answer, task_chunk)
