"""The simple models that meta-learning on a table has to beat.

They are fitted to the same training rows, with the same likelihood, are tuned on the same
validation episodes, and see the same known rows. A run keeps one in place of its model if that
validates clearly better, so each can be stored as JSON.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.core.types import Padded, Task
from tsa_jax.data.tables.boosted_trees import Trees, one_thread
from tsa_jax.data.tables.encoding import COUNT
from tsa_jax.data.tables.table_episodes import TableTasks
from tsa_jax.kinds.tables.metrics import episode_scores, row_mean

_PENALTIES = (0.01, 0.1, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 1e4)
_DEPTHS, _TREES = (2, 5), 400
_MOST_TUNING_ROWS = 50_000
_UNSEEN_LOGIT, _LARGEST_LOG = -50.0, 30.0


class Linear(NamedTuple):
    """A linear model, with a row of `weights` and an intercept for each output."""

    weights: Sequence[Sequence[float]]
    intercepts: Sequence[float]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ np.array(self.weights).T + self.intercepts


class Baseline(NamedTuple):
    """Maps a stack of episodes to means or class probabilities, `[episodes, rows, outputs]`.

    Attributes:
        rule: `mean` or `last` of the known targets, ridge regression on the known rows `alone`, or
            `pooled` for a `model` of all training rows.
        width: How many of the inputs it reads.
        penalty: That of the ridge regression, or of the task's offset; None for no offset.
        link: How the model's outputs become means: `identity`, `exp` or `softmax`.
        seen: The classes that the model was trained on.
    """

    rule: str
    width: int
    penalty: float | None = None
    model: Linear | Trees | None = None
    link: str = "identity"
    seen: Sequence[int] = ()

    def __call__(self, support: Padded, inputs: np.ndarray) -> np.ndarray:
        if self.rule == "pooled":
            known = None if self.penalty is None else self.outputs(support, support.inputs)
            return with_offset(
                self.link, self.penalty, support, known, self.outputs(support, inputs)
            )
        if self.rule == "alone":
            support = support._replace(inputs=support.inputs[..., : self.width])
            return task_alone(self.penalty or 0.0, support, inputs[..., : self.width])
        mask = support.mask
        if self.rule == "last":
            mask = mask & (np.cumsum(mask, 1) == mask.sum(1, keepdims=True))
        return np.repeat(_mean(support.targets, mask), inputs.shape[1], axis=1)

    def outputs(self, support: Padded, inputs: np.ndarray) -> np.ndarray:
        """The pooled model's outputs before the link, with a logit for every class."""
        assert self.model is not None
        raw = self.model(inputs.reshape(-1, inputs.shape[-1])[:, : self.width])
        if self.link == "softmax":
            logits = np.full((len(raw), support.targets.shape[-1]), _UNSEEN_LOGIT)
            # For two classes, scikit-learn has one output: the second class's logit.
            logits[:, self.seen] = np.pad(raw, ((0, 0), (len(self.seen) - raw.shape[1], 0)))
            raw = logits
        return raw.reshape(*inputs.shape[:2], -1)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"is_linear": isinstance(self.model, Linear)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Baseline":
        fields = {name: record[name] for name in cls._fields}
        if record["model"]:
            fields["model"] = (Linear if record["is_linear"] else Trees)(*record["model"])
        return cls(**fields)


def fit_baselines(
    tasks: TableTasks, metric: str, validation: Task, seed: int = 0
) -> dict[str, Baseline]:
    """Every baseline by name, each with the settings that did best on the `validation` episodes."""
    data, (support, query) = _PooledRows(tasks), validation

    def score(predictions: np.ndarray) -> float:
        total = np.nansum(episode_scores(metric, predictions, query))
        return -total if metric == "mse" else total

    def tuned(models: list[Baseline]) -> tuple[Baseline, Baseline]:
        """The best of the pooled models with no offset, and the best with the best offset."""
        outputs = [
            (x.outputs(support, support.inputs), x.outputs(support, query.inputs)) for x in models
        ]

        def score_of(i: int, penalty: float | None = None) -> float:
            return score(with_offset(data.link, penalty, support, *outputs[i]))

        best = max(range(len(models)), key=score_of)
        penalty = max(_PENALTIES[-3::-1], key=lambda penalty: score_of(best, penalty))
        shifted = max(range(len(models)), key=lambda i: score_of(i, penalty))
        return models[best], models[shifted]._replace(penalty=penalty)

    baselines = {"support_mean": Baseline("mean", data.width)}
    if tasks.fold.periods:
        baselines["last_value"] = Baseline("last", data.width)
    alone = (Baseline("alone", data.width, penalty) for penalty in _PENALTIES[::-1])
    with one_thread():
        baselines["task_alone"] = max(alone, key=lambda x: score(x(support, query.inputs)))
        for name, models in (("linear", data.linear()), ("trees", [data.trees(seed)])):
            baselines[f"pooled_{name}"], baselines[f"pooled_{name}_offset"] = tuned(models)
    return baselines


def task_alone(penalty: float, support: Padded, inputs: np.ndarray) -> np.ndarray:
    """Ridge regression on the known rows alone; classes are regressed as one-hot rows."""
    center, level = _mean(support.inputs, support.mask), _mean(support.targets, support.mask)
    x = (support.inputs - center) * support.mask[..., None]
    y, xt = support.targets - level, x.swapaxes(1, 2)
    if x.shape[1] < x.shape[2]:
        weights = xt @ np.linalg.solve(x @ xt + penalty * np.eye(x.shape[1]), y)
    else:
        weights = np.linalg.solve(xt @ x + penalty * np.eye(x.shape[2]), xt @ y)
    return level + (inputs - center) @ weights


def with_offset(
    link: str, penalty: float | None, support: Padded, known: Any, asked: np.ndarray
) -> np.ndarray:
    """The queries' means, given a pooled model's outputs for the `known` and the `asked` rows.

    The task's offset minimizes the known rows' loss plus `penalty * offset**2 / 2`. For counts it
    is the posterior mean of a factor with a gamma prior.
    """
    from scipy.special import softmax

    links: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "identity": np.asarray,
        "exp": lambda x: np.exp(np.minimum(x, _LARGEST_LOG)),
        "softmax": functools.partial(softmax, axis=-1),
    }
    mean_of, real, classify = links[link], support.mask[..., None], link == "softmax"
    if penalty is None:
        return mean_of(asked)
    if link == "exp":
        found, expected = (
            (x * real).sum(1, keepdims=True) for x in (support.targets, mean_of(known))
        )
        return mean_of(asked) * (found + penalty) / (expected + penalty)
    count, offset = real.sum(1, keepdims=True), np.zeros((len(known), 1, known.shape[-1]))
    # The loss's curvature is 1 a row for regression, and at most 1/2 for classes (Böhning, 1992).
    for _ in range(40 if classify else 1):
        slope = ((support.targets - mean_of(known + offset)) * real).sum(1, keepdims=True)
        offset += (slope - penalty * offset) / (count * (0.5 if classify else 1) + penalty)
    return mean_of(asked + offset)


def _mean(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return row_mean(values.swapaxes(1, 2), mask[:, None])[:, None]


class _PooledRows:
    """All rows of the training and of the validation split, with no regard to their tasks."""

    def __init__(self, tasks: TableTasks) -> None:
        encoding = tasks.fold.encoding
        train, val = (tasks.fold.rows(tasks.table, split) for split in ("train", "val"))
        val = val[:: -(-len(val) // _MOST_TUNING_ROWS)]
        self.width, self.classify = encoding.plain_width, bool(encoding.classes)
        self.link = "exp" if encoding.target_type == COUNT else "identity"
        self.link = "softmax" if self.classify else self.link
        targets = tasks.targets.argmax(1) if self.classify else tasks.targets[:, 0]
        self.x, self.y = tasks.inputs[train, : self.width].astype(np.float64), targets[train]
        self.val_x, self.val_y = tasks.inputs[val, : self.width], targets[val]
        self.seen = np.unique(self.y).tolist() if self.classify else []
        # scikit-learn refuses a single class, and counts that are all zero.
        self.is_constant = len(self.seen) == 1 or (self.link == "exp" and not self.y.any())

    def linear(self) -> list[Baseline]:
        """Ridge, logistic or Poisson regression, under each of several penalties."""
        from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

        def fitted(penalty: float) -> Baseline:
            model = {
                "identity": Ridge(penalty),
                "softmax": LogisticRegression(C=1 / penalty, solver="newton-cholesky"),
                "exp": PoissonRegressor(alpha=penalty / len(self.y), solver="newton-cholesky"),
            }[self.link].fit(self.x, self.y)
            weights, intercepts = np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)
            return self._pooled(Linear(weights.tolist(), intercepts.tolist()))

        if self.is_constant:
            return [self._constant()]
        return [fitted(penalty) for penalty in (0.1, 3.0, 30.0, 300.0, 3000.0)]

    def trees(self, seed: int) -> Baseline:
        """Gradient-boosted trees, with their depth and number chosen on validation."""
        from sklearn import ensemble

        if self.is_constant:
            return self._constant()
        loss = {"identity": "squared_error", "softmax": "log_loss", "exp": "poisson"}[self.link]
        kind = ensemble.HistGradientBoostingRegressor
        if self.classify:
            kind = ensemble.HistGradientBoostingClassifier
        make = functools.partial(kind, loss=loss, learning_rate=0.15, random_state=seed)
        usable = np.isin(self.val_y, self.seen) if self.classify else np.ones(len(self.val_y), bool)
        if not usable.any() or (self.link == "exp" and not self.val_y.any()):
            return self._pooled(Trees.of([make().fit(self.x, self.y)]))
        tried = []
        for depth in _DEPTHS:
            model = make(max_depth=depth, max_iter=_TREES, early_stopping=True)
            model.fit(self.x, self.y, X_val=self.val_x[usable], y_val=self.val_y[usable])
            tried += [(-x, count, depth, model) for count, x in enumerate(model.validation_score_)]
        _, count, _, model = min(tried, key=lambda one: one[:3])
        start, trees = Trees.of([model])
        return self._pooled(Trees(start, trees[: max(count, 1) * len(start)]))

    def _constant(self) -> Baseline:
        return self._pooled(Trees([0.0 if self.classify else -_LARGEST_LOG], []))

    def _pooled(self, model: Linear | Trees) -> Baseline:
        return Baseline("pooled", self.width, None, model, self.link, self.seen)
