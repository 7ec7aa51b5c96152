"""Scoring a table's model, its control and the classical baselines, task by task.

The unit of every mean and interval is a task, since episodes of one task share their rows.
"""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tsa_jax.core import parallel
from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.core.types import Clustered, PyTree, Task
from tsa_jax.data.tables.table_episodes import TableTasks
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import MODEL, Contender, Scores
from tsa_jax.kinds.tables.baselines import fit_baselines, one_thread
from tsa_jax.kinds.tables.metrics import episode_scores, task_scores
from tsa_jax.training.evaluation import interval_coverage, measure, measuring_calls
from tsa_jax.training.inference import Answer

if TYPE_CHECKING:
    from tsa_jax.kinds.tables.table_kind import Tables

_BLOCK_NUMBERS = 1 << 23
_MEMBERSHIP_EPISODES = 10


def score_fold(
    data: "Tables", contenders: Mapping[str, Contender], config: Config, split: str
) -> Record:
    """The names of one split's tasks, and each contender's score on each; None where undefined."""
    began, tasks = time.monotonic(), data.tasks(config).for_scoring()
    count = len(data.fold.tasks[split])
    if split == "train" or not count:
        raise UserError(f"A table's {split} tasks cannot be scored here. Use --split=test.")
    # The folds share the run's episodes among them.
    every = sum(len(fold.tasks[split]) for fold in data.all_folds) or count
    indices = np.arange(count * -(-config.episodes // every))
    answers, clusters = {}, {}
    for name, contender in contenders.items():
        answers[name], clusters[name] = _answers(
            data, contender, tasks, split, len(indices), config
        )
        if not np.isfinite(answers[name]["predictions"]).all():
            raise UserError(f"Adaptation of the {name} diverged. Lower --inner_lr.")

    def score() -> dict[str, np.ndarray]:
        baselines, parts = _baselines(data, tasks, config.val_episodes, config.seed), []
        for block in _blocks(tasks, indices):
            support, query = tasks.sample(split, block)
            said = {name: found["predictions"][block] for name, found in answers.items()}
            said |= {name: predict(support, query.inputs) for name, predict in baselines.items()}
            parts.append({name: episode_scores(data.metric, x, query) for name, x in said.items()})
        return jax.tree.map(lambda *x: task_scores(np.concatenate(x), count), *parts)

    with one_thread():
        scores = parallel.from_leader(score)
    unit = data.fold.encoding.scale**2
    record: Record = {
        "tasks": [data.table.tasks[task] for task in data.fold.tasks[split]],
        "episodes": len(indices),
        "scores": {k: [None if np.isnan(x) else x * unit for x in v] for k, v in scores.items()},
        "seconds": round(time.monotonic() - began, 1),
    }
    if "coverage" in answers[MODEL]:
        record["coverage90"] = task_scores(answers[MODEL]["coverage"], count).tolist()
    if (routed := clusters[MODEL]) is not None:
        record["clusters"] = len(contenders[MODEL].params.centroids)
        record["cluster_in_fold"] = _votes(routed, count).argmax(1).tolist()
    return record


def pool(data: "Tables", folds: Sequence[Record], model: Contender, config: Config) -> Scores:
    """The scores of the tasks of all folds, without any whose score is undefined."""

    def joined(key: str) -> list[Any]:
        return [x for fold in folds for x in fold[key]]

    each = {
        name: np.array([x for fold in folds for x in fold["scores"][name]], float)
        for name in folds[0]["scores"]
    }
    scored = ~np.isnan(each[MODEL])
    if scored.sum() < 2:
        raise UserError(
            "Under two tasks have more than one class among the rows to predict, so the AUC "
            "cannot be measured. The model is kept, and can predict."
        )
    if not scored.all():
        names = some(np.array(joined("tasks"), object)[~scored])
        notice(f"These tasks have only one class to predict, and so no AUC: {names}.")

    def of_scored(values: list[Any]) -> list[Any]:
        return [value for value, kept in zip(values, scored, strict=True) if kept]

    table: Record = {"folds": len(folds), "tasks": of_scored(joined("tasks"))}
    table["fold"] = of_scored([i for i, fold in enumerate(folds) for _ in fold["tasks"]])
    details: Record = {
        "metric": data.metric,
        "maximize": data.classify,
        "val_metric": "Log loss" if data.classify else "MSE of the standardized target",
        "episodes": sum(fold["episodes"] for fold in folds),
        "table": table,
    }
    if "clusters" in folds[0]:
        table["cluster_in_fold"] = of_scored(joined("cluster_in_fold"))
        table["clusters"] = [fold["clusters"] for fold in folds]
    if isinstance(model.params, Clustered):
        table["together"] = groups = _members(data, model, config)
        details["usage"] = {"all": [len(group) / sum(map(len, groups)) for group in groups]}
    coverage = np.array(joined("coverage90")) if "coverage90" in folds[0] else None
    return Scores(("all",), {name: x[scored] for name, x in each.items()}, coverage, details)


def scoring_calls(data: "Tables", contender: Contender, config: Config) -> list[parallel.Call]:
    """The programs that `score_fold` would run."""
    tasks, statistic = data.tasks(config).for_scoring(), _Predictions(data.classify)
    return measuring_calls(*contender[:2], tasks, statistic, "test", config.task_chunk)


def _members(data: "Tables", model: Contender, config: Config) -> list[dict[str, float]]:
    """For each cluster its tasks, each with the share of its episodes that went there."""
    usable = np.sort(np.concatenate(list(data.fold.tasks.values())))
    tasks = data.within(data.fold._replace(tasks={"test": usable})).tasks(config).for_scoring()
    repeats = min(_MEMBERSHIP_EPISODES, -(-config.episodes // len(usable)))
    clusters = _answers(data, model, tasks, "test", repeats * len(usable), config)[1]
    assert clusters is not None
    groups: list[dict[str, float]] = [{} for _ in model.params.centroids]
    for task, votes in zip(usable, _votes(clusters, len(usable)), strict=True):
        groups[votes.argmax()][data.table.tasks[task]] = round(float(votes.max()), 2)
    return groups


@dataclasses.dataclass(frozen=True)
class _Predictions:
    """An episode's means or class probabilities. The host scores them, as an AUC needs ranks."""

    classify: bool

    def __call__(self, found: Answer, task: Task) -> PyTree:
        outputs = found.outputs.reshape(task.query.targets.shape)
        if self.classify:
            return {"predictions": jax.nn.softmax(outputs)}
        coverage = {"coverage": interval_coverage(found, task)} if found.distribution else {}
        return {"predictions": outputs} | coverage


def _answers(
    data: "Tables", contender: Contender, tasks: TableTasks, split: str, count: int, config: Config
) -> tuple[PyTree, np.ndarray | None]:
    learner, params, statistic = *contender[:2], _Predictions(data.classify)
    return measure(
        learner,
        params,
        tasks,
        statistic,
        split,
        count,
        seed=config.seed,
        task_chunk=config.task_chunk,
    )


def _votes(clusters: np.ndarray, tasks: int) -> np.ndarray:
    """`[tasks, clusters]`: the share of each task's episodes that went to each cluster."""
    return np.eye(clusters.max() + 1)[clusters.reshape(-1, tasks)].mean(0)


def _blocks(tasks: TableTasks, indices: np.ndarray) -> list[np.ndarray]:
    size = max(1, _BLOCK_NUMBERS // ((tasks.shots + tasks.queries) * tasks.inputs.shape[1]))
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _baselines(data: "Tables", tasks: TableTasks, episodes: int, seed: int) -> dict[str, Any]:
    """None on a table that the model was not trained on: they would lack its training data."""
    if not len(data.fold.tasks["train"]):
        return {}
    validation = tasks.sample("val", _blocks(tasks, np.arange(episodes))[0])
    return fit_baselines(tasks, data.metric, validation, seed)
