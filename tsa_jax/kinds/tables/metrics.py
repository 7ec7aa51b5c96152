"""Scores of predictions on a table's episodes. A task counts once, however many it has."""

import numpy as np

from tsa_jax.core.types import Padded

_RARE = 0.5  # A class is rare with less than this much of an equal share of the rows.


def choose_metric(target: np.ndarray, classes: int) -> str:
    """`mse`, `accuracy`, or `auc` where always naming the commonest class would look accurate."""
    if not classes:
        return "mse"
    shares = np.bincount(target, minlength=classes) / len(target)
    return "auc" if shares.min() < _RARE / classes else "accuracy"


def episode_scores(metric: str, predictions: np.ndarray, query: Padded) -> np.ndarray:
    """One score for each episode, from means or class probabilities `[episodes, rows, outputs]`.

    The AUC is the mean over classes of one against the rest, and NaN if the rows have one class.
    """
    if metric == "mse":
        return row_mean(np.square(predictions - query.targets)[..., 0], query.mask)
    if metric == "accuracy":
        return row_mean(predictions.argmax(-1) == query.targets.argmax(-1), query.mask)
    from scipy.stats import rankdata

    real = query.mask[..., None]
    if predictions.shape[-1] == 2:  # Both classes have the same AUC, but for rounding near 1.
        predictions, query = predictions[..., 1:], query._replace(targets=query.targets[..., 1:])
    ranks = rankdata(np.where(real, predictions, np.inf), axis=1)
    members = (query.targets > 0.5) & real
    inside = members.sum(1)
    pairs = inside * (real.sum(1) - inside)
    wins = (ranks * members).sum(1) - inside * (inside + 1) / 2  # Mann and Whitney's U.
    return row_mean(wins / np.maximum(pairs, 1), pairs > 0)


def task_scores(scores: np.ndarray, tasks: int) -> np.ndarray:
    """Each task's mean, where episode `i` is of task `i % tasks`. NaN if it has no score."""
    each = scores.reshape(-1, tasks).T
    return row_mean(each, ~np.isnan(each))


def row_mean(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The mean of the real values along the last axis; NaN where there are none."""
    with np.errstate(invalid="ignore"):
        return np.where(real, values, 0).sum(-1, dtype=np.float64) / real.sum(-1)
