"""Joining the records of a table's folds into one score for each task."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import MODEL, Scores
from tsa_jax.kinds.tables.intervals import FACTORS, calibration_index
from tsa_jax.kinds.tables.table_scoring import MODEL_ALONE
from tsa_jax.training.evaluation import estimate, with_periods


def pool(folds: Sequence[Record], by_date: bool, factor: float) -> Scores:
    """The scores of the tasks of all folds, without any whose score is undefined.

    Args:
        by_date: Whether the folds are periods. A task's scores in them are then averaged.
        factor: The calibration of a model that is scored without validation tasks.
    """
    listed = [name for fold in folds for name in fold["tasks"]]
    places = {name: place for place, name in reversed(list(enumerate(listed)))}
    firsts, owners = np.unique([places[name] for name in listed], return_inverse=True)

    def by_task(parts: Sequence[Sequence[Any]]) -> np.ndarray:
        values = np.concatenate([np.array(part, float) for part in parts])
        counts = np.bincount(owners, ~np.isnan(values))
        with np.errstate(invalid="ignore"):
            return np.bincount(owners, np.nan_to_num(values)) / counts

    names = dict.fromkeys(name for fold in folds for name in fold["scores"])
    each = {x: [fold["scores"].get(x, fold["scores"][MODEL]) for fold in folds] for x in names}
    scores = {name: by_task(parts) for name, parts in each.items()}
    scored = _with_a_score(scores[MODEL], [listed[i] for i in firsts])

    def of_scored(values: Sequence[Any]) -> list[Any]:
        return [values[i] for i in firsts[scored]]

    table: Record = {"folds": len(folds), "tasks": of_scored(listed)}
    table["fold"] = of_scored([i for i, fold in enumerate(folds) for _ in fold["tasks"]])
    if "clusters" in folds[0]:
        table["cluster_in_fold"] = of_scored([x for fold in folds for x in fold["cluster_in_fold"]])
        table["clusters"] = [fold["clusters"] for fold in folds]
    if MODEL_ALONE in names:
        table["kept_baselines"] = [(fold["baseline"] or {}).get("name") for fold in folds]
    if "log_scores" in folds[0]:
        table["log_mse"] = estimate(by_task([fold["log_scores"] for fold in folds]))._asdict()
    details: Record = {"episodes": sum(fold["episodes"] for fold in folds), "table": table}
    coverage = None
    if "coverage90" in folds[0]:
        held = [_coverage(folds, i, by_date, factor) for i in range(len(folds))]
        coverage = by_task(held)
        if by_date and len(folds) > 1:
            details["coverage90_ci95"] = with_periods(estimate(coverage).ci95, _period_means(held))
    by_period = {}
    if by_date:
        means = {name: _period_means(parts) for name, parts in each.items()}
        table["by_period"] = means[MODEL].tolist()
        by_period = means if len(means[MODEL]) > 1 else {}
    return Scores(("all",), {k: x[scored] for k, x in scores.items()}, coverage, details, by_period)


def interval_factor(folds: Sequence[Record], by_date: bool) -> float:
    """The calibration of the model that the run keeps: from all the folds, or from validation."""
    if "coverages" not in folds[0]:
        return 1.0
    return float(FACTORS[calibration_index(_held_out(folds, len(folds), by_date))])


def _coverage(folds: Sequence[Record], number: int, by_date: bool, factor: float) -> list[float]:
    """What one fold's intervals hold, under a calibration that has not seen its test targets."""
    if "coverages" not in (fold := folds[number]):
        return fold["coverage90"]
    index = int(np.abs(FACTORS - factor).argmin())
    if "val" in fold["coverages"]:
        index = calibration_index(_held_out(folds, number, by_date))
    return [row[index] for row in fold["coverages"]["test"]]


def _held_out(folds: Sequence[Record], number: int, by_date: bool) -> np.ndarray:
    """What calibrates a fold or the kept model: coverages of other tasks or earlier periods."""
    others = [fold["coverages"]["test"] for i, fold in enumerate(folds) if i != number]
    first = folds[0]["coverages"]["val"]
    if by_date:
        periods = [first, *others[:number]] if len(folds) > 1 else [first]
        return np.array([np.mean(period, 0) for period in periods])
    return np.concatenate(others) if len(folds) > 1 else np.array(first)


def _period_means(parts: Sequence[Sequence[Any]]) -> np.ndarray:
    defined = ([x for x in part if x is not None] for part in parts)
    return np.array([np.mean(part) for part in defined if part])


def _with_a_score(scores: np.ndarray, names: list[str]) -> np.ndarray:
    scored = ~np.isnan(scores)
    if scored.sum() < 2:
        raise UserError(
            "Under two tasks have more than one class among the rows to predict, so the AUC "
            "cannot be measured. The model is kept, and can predict."
        )
    if not scored.all():
        lacking = some(np.array(names, object)[~scored])
        notice(f"These tasks have only one class to predict, and so no AUC: {lacking}.")
    return scored
