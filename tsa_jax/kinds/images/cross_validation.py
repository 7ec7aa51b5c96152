"""Calibrating a trained model on one support set, by adapting to it with some examples held out."""

from collections.abc import Callable

import jax
import numpy as np

from tsa_jax.learners import temperature

_FOLDS = 5
_ENOUGH = 100  # So many held-out examples give the accuracy to a standard error of 5 points.


def folds(labels: np.ndarray) -> np.ndarray:
    """The rows to hold out in each fold, `[folds, rows]`. Every class always keeps an example.

    The folds are of one size, so that they share a compiled program, and a few examples may be in
    none. So is an example that is alone in its class.
    """
    _, first, inverse, counts = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    by_class = np.argsort(first[inverse], kind="stable")  # The classes' numbers play no part.
    rows = by_class[counts[inverse[by_class]] > 1]
    if not len(rows):
        return np.empty((0, 0), int)
    count = min(_FOLDS, len(rows))
    size = len(rows) // count
    return rows[: size * count].reshape(size, count).T[: -(-_ENOUGH // size)]


def held_out_logits(
    answer: Callable[[np.ndarray, np.ndarray], np.ndarray], labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are held out in any fold, and their logits then.

    Args:
        answer: `(known rows, asked rows) -> logits` of the asked, after adapting to the known.
        labels: Each row's class.
    """
    held_out, everything = folds(labels), np.arange(len(labels))
    each = [answer(np.delete(everything, rows), rows) for rows in held_out]
    logits = np.concatenate(each) if each else np.zeros((0, labels.max() + 1), np.float32)
    # An example on which adaptation diverged gets even odds.
    return held_out.ravel(), np.where(np.isfinite(logits).all(1, keepdims=True), logits, 0)


def scale_for(logits: np.ndarray, labels: np.ndarray) -> float:
    """What a model's logits should be multiplied by, from held-out ones; 1 if there are none."""
    if not len(logits):
        return 1.0
    targets = np.eye(logits.shape[1], dtype=np.float32)[labels]
    return float(np.exp(jax.jit(temperature.log_scale)(np.float32(logits), targets)))
