"""The classical random-intercept model, `y = x · weights + intercept + the task's offset + noise`.

It is fitted in NumPy in a fraction of a second. Tables use it to choose a likelihood, to find what
a linear model leaves unexplained, and as the point from which meta-training starts.
"""

from typing import NamedTuple

import numpy as np

_ROUNDS = 4
_PRIOR_SPREAD = 0.5  # Of each weight, as a share of the target's standard deviation.
_LEAST_SHARE = 1e-3  # Of that deviation, for the noise and the offsets of a table that has none.


class LinearFit(NamedTuple):
    """A fitted random-intercept model.

    Attributes:
        noise: The standard deviation of the rows within a task.
        spread: The standard deviation of the tasks' offsets.
        errors: The standard error of each weight given the others, and then of the intercept.
        residuals: For each row, what the model and its task's offset leave unexplained.
    """

    weights: np.ndarray
    intercept: float
    noise: float
    spread: float
    errors: np.ndarray
    residuals: np.ndarray


def fit_random_intercepts(
    x: np.ndarray, y: np.ndarray, tasks: np.ndarray, *, ordered: bool = False
) -> LinearFit:
    """Alternates generalized least squares for the weights with moment estimates of the variances.

    Args:
        x: Standardized inputs, `[rows, columns]`.
        tasks: Each row's task. The rows of a task are adjacent.
        ordered: Whether each task's rows are in time order. The weights and the noise then come
            from the changes between rows, since regressing one drifting series on another finds
            relations that are not there.
    """
    starts = np.flatnonzero(np.diff(tasks, prepend=tasks[0] - 1))
    sizes, center, deviation = np.diff(starts, append=len(y)), y.mean(), y.std() or 1.0
    data = np.column_stack([x, np.ones(len(y)), y - center]).astype(np.float64)
    means = np.add.reduceat(data, starts) / sizes[:, None]
    deviations = data - np.repeat(means, sizes, axis=0)
    within = deviations
    if ordered:
        within = np.diff(data, axis=0)[np.diff(tasks) == 0] / np.sqrt(2)
    scatter, freedom = within.T @ within, max(len(y) - len(sizes), 1)

    noise = spread = deviation
    for _ in range(_ROUNDS):
        precision = 1 / (spread**2 + noise**2 / sizes)  # Of each task's mean.
        between = (means.T * precision) @ means
        gram = scatter / noise**2 + between
        information = gram[:-1, :-1] + np.eye(len(gram) - 1) / (_PRIOR_SPREAD * deviation) ** 2
        weights = np.linalg.solve(information, gram[:-1, -1])
        to_residual = np.append(-weights, 1)
        noise = np.sqrt(np.square(within @ to_residual).sum() / freedom)
        noise = max(noise, _LEAST_SHARE * deviation)
        offsets = means @ to_residual
        # The weights absorb some of the tasks' differences, by as many degrees of freedom as this.
        absorbed = np.trace(np.linalg.solve(information, between[:-1, :-1]))
        excess = np.square(offsets).sum() / max(len(sizes) - absorbed, 1)
        spread = np.sqrt(max(excess - np.mean(noise**2 / sizes), (0.1 * noise) ** 2))
    errors = 1 / np.sqrt(np.diag(information))
    intercept = float(center + weights[-1])
    residuals = deviations @ to_residual
    return LinearFit(weights[:-1], intercept, float(noise), float(spread), errors, residuals)
