"""The simple models that meta-learning on a table has to beat.

They are fitted to the same training tasks, tuned on the same validation tasks, and see the same
known rows. Each maps a stack of episodes to means or class probabilities for the queries.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tsa_jax.core.types import Padded, Task
from tsa_jax.data.tables.table_episodes import TableTasks
from tsa_jax.kinds.tables.metrics import episode_scores, row_mean

Baseline = Callable[[Padded, np.ndarray], np.ndarray]
"""`(support, query inputs) -> [episodes, rows, outputs]`."""
_Pooled = Callable[[np.ndarray], np.ndarray]  # Inputs to means or logits.

_PENALTIES = (0.01, 0.1, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 1e4)
_DEPTHS, _TREES = (2, 5), 400
_MOST_TUNING_ROWS = 50_000


def fit_baselines(
    tasks: TableTasks, metric: str, validation: Task, seed: int = 0
) -> dict[str, Baseline]:
    """Every baseline by name, each with the settings that did best on the `validation` episodes."""
    classify = metric != "mse"
    train, val = (tasks.table.rows_of(tasks.fold.tasks[split]) for split in ("train", "val"))
    val = val[:: -(-len(val) // _MOST_TUNING_ROWS)]
    data = _PooledRows(
        tasks.inputs[train], tasks.targets[train], tasks.inputs[val], tasks.targets[val]
    )

    def validation_score(baseline: Baseline) -> float:
        predictions = baseline(validation.support, validation.query.inputs)
        scores = episode_scores(metric, predictions, validation.query)
        return np.nansum(scores) * (1 if classify else -1)

    def shifted(pooled: _Pooled, penalty: float = np.inf) -> Baseline:
        return functools.partial(_with_offset, pooled, classify, penalty)

    alone = (functools.partial(_task_alone, penalty) for penalty in _PENALTIES[::-1])
    with one_thread():
        baselines: dict[str, Baseline] = {"support_mean": _support_mean}
        baselines["task_alone"] = max(alone, key=validation_score)
        for name, fitted in (("linear", data.linear()), ("trees", [data.trees(seed)])):
            models = [_memoized(model) for model in fitted]
            best = max(models, key=lambda model: validation_score(shifted(model)))
            penalty = max(_PENALTIES[-3::-1], key=lambda p: validation_score(shifted(best, p)))
            baselines[f"pooled_{name}"] = shifted(best)
            baselines[f"pooled_{name}_offset"] = max(
                (shifted(m, penalty) for m in models), key=validation_score
            )
    return baselines


def one_thread() -> Any:
    """Limits threads for the baselines, whose problems are so small that threads only wait."""
    import sklearn.ensemble  # noqa: F401  # Only libraries that are loaded get the limit.
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def _mean(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return row_mean(values.swapaxes(1, 2), mask[:, None])[:, None]


def _support_mean(support: Padded, inputs: np.ndarray) -> np.ndarray:
    return np.repeat(_mean(support.targets, support.mask), inputs.shape[1], axis=1)


def _task_alone(penalty: float, support: Padded, inputs: np.ndarray) -> np.ndarray:
    """Ridge regression on the known rows alone; classes are regressed as one-hot rows."""
    center, level = _mean(support.inputs, support.mask), _mean(support.targets, support.mask)
    x = (support.inputs - center) * support.mask[..., None]
    y, xt = support.targets - level, x.swapaxes(1, 2)
    if x.shape[1] < x.shape[2]:
        weights = xt @ np.linalg.solve(x @ xt + penalty * np.eye(x.shape[1]), y)
    else:
        weights = np.linalg.solve(xt @ x + penalty * np.eye(x.shape[2]), xt @ y)
    return level + (inputs - center) @ weights


def _with_offset(
    pooled: _Pooled, classify: bool, penalty: float, support: Padded, inputs: np.ndarray
) -> np.ndarray:
    """Adds the offset that minimizes the known rows' loss plus `penalty * offset**2 / 2`."""
    from scipy.special import softmax

    link = functools.partial(softmax, axis=-1) if classify else np.asarray
    known, real = pooled(support.inputs), support.mask[..., None]
    count = real.sum(1, keepdims=True)
    offset = np.zeros((len(known), 1, known.shape[-1]))
    # The loss's curvature is 1 a row for regression, and at most 1/2 for classes (Böhning, 1992).
    for _ in range(0 if np.isinf(penalty) else 40 if classify else 1):
        slope = ((support.targets - link(known + offset)) * real).sum(1, keepdims=True)
        offset += (slope - penalty * offset) / (count * (0.5 if classify else 1) + penalty)
    return link(pooled(inputs) + offset)


def _memoized(pooled: _Pooled) -> _Pooled:
    """Applies `pooled` to stacked episodes, and keeps its answers for the last two stacks."""
    kept: list[tuple[np.ndarray, np.ndarray]] = []

    def apply(inputs: np.ndarray) -> np.ndarray:
        for stack, outputs in kept:
            if stack is inputs:
                return outputs
        outputs = pooled(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:2], -1)
        kept[:] = [*kept[-1:], (inputs, outputs)]
        return outputs

    return apply


class _PooledRows:
    """All rows of the training and of the validation tasks, with no regard to their tasks."""

    def __init__(self, x: np.ndarray, y: np.ndarray, val_x: np.ndarray, val_y: np.ndarray) -> None:
        self.x, self.val_x, self.val_y = x.astype(np.float64), val_x, val_y
        self.classify = y.shape[1] > 1
        self.y = y.argmax(1) if self.classify else y[:, 0]
        self.seen = np.unique(self.y) if self.classify else np.zeros(0, int)

    def linear(self) -> list[_Pooled]:
        """Ridge or logistic regression, under each of several penalties."""
        from sklearn.linear_model import LogisticRegression, Ridge

        def model(penalty: float) -> Any:
            logistic = LogisticRegression(C=1 / penalty, solver="newton-cholesky")
            return logistic if self.classify else Ridge(penalty)

        return [self._fit(model(penalty)) for penalty in (0.1, 3.0, 30.0, 300.0, 3000.0)]

    def trees(self, seed: int) -> _Pooled:
        """Gradient-boosted trees, with their depth and number chosen on validation."""
        from sklearn import ensemble

        kind = ensemble.HistGradientBoostingRegressor
        if self.classify:
            kind = ensemble.HistGradientBoostingClassifier
        make = functools.partial(kind, learning_rate=0.15, random_state=seed)
        val_y = self.val_y.argmax(1) if self.classify else self.val_y[:, 0]
        usable = np.isin(val_y, self.seen) if self.classify else np.ones(len(val_y), bool)
        if len(self.seen) == 1 or not usable.any():
            return self._fit(make())
        tried = []
        for depth in _DEPTHS:
            model = make(max_depth=depth, max_iter=_TREES, early_stopping=True)
            model.fit(self.x, self.y, X_val=self.val_x[usable], y_val=val_y[usable])
            tried += [(-x, count, depth) for count, x in enumerate(model.validation_score_)]
        _, count, depth = min(tried)
        return self._fit(make(max_depth=depth, max_iter=max(count, 1), early_stopping=False))

    def _fit(self, model: Any) -> _Pooled:
        if len(self.seen) == 1:  # scikit-learn refuses a single class.
            return lambda x: self._outputs(np.ones((len(x), 1)))
        model.fit(self.x, self.y)
        return lambda x: self._outputs((model.predict_proba if self.classify else model.predict)(x))

    def _outputs(self, raw: np.ndarray) -> np.ndarray:
        """Means, or log-probabilities of every class, including those that training lacked."""
        if not self.classify:
            return raw[:, None]
        probabilities = np.zeros((len(raw), self.val_y.shape[1]))
        probabilities[:, self.seen] = raw
        return np.log(np.maximum(probabilities, 1e-9))
