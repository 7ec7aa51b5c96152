"""GPBoost and statsmodels' MixedLM as rivals on the episodes of a table.

Both get the encoded inputs and the target's scale that the run chose, are fitted to the same
training rows, and are tuned on the same validation episodes.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.data.tables.encoding import COUNT
from tsa_jax.data.tables.table_episodes import TableTasks

_DEPTHS, _ROUNDS, _RATE = (1, 3, 5), (10, 30, 100, 200), 0.1
_SLOPES = (0, 3)  # How many inputs get a random slope.

Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""`(known, asked) -> means [episodes, rows]`, from the table's row numbers; -1 is padding."""


class Rows(NamedTuple):
    """A table as the rivals see it, and the numbers of its training rows."""

    x: np.ndarray
    y: np.ndarray
    tasks: np.ndarray
    train: np.ndarray
    likelihood: str = "gaussian"


def rows_of(tasks: TableTasks) -> Rows:
    """The rows of a fold. In a forecast, time is the last input."""
    table, encoding = tasks.table, tasks.fold.encoding
    x, y = tasks.inputs[:, : encoding.plain_width], tasks.targets[:, -1]
    if table.order is not None:
        x = np.column_stack([x, (table.order - table.order.mean()) / table.order.std()])
    likelihood = "bernoulli_logit" if encoding.classes else "gaussian"
    if encoding.target_type == COUNT:
        likelihood, y = "poisson", table.target
    train = tasks.fold.rows(table, "train")
    return Rows(x.astype(np.float64), y.astype(np.float64), table.owners, train, likelihood)


def gpboost_models(rows: Rows) -> Iterator[Predict]:
    """Boosted trees with a random intercept, and with random slopes on a few inputs."""
    import gpboost

    def effects(groups: np.ndarray, slopes: np.ndarray) -> Any:
        given = {"group_rand_coef_data": slopes, "ind_effect_group_rand_coef": [1] * len(slopes.T)}
        kind = {"likelihood": rows.likelihood, "matrix_inversion_method": "cholesky"}
        return gpboost.GPModel(group_data=groups, **kind, **(given if slopes.size else {}))

    def predict(
        fixed: np.ndarray, variances: Any, z: np.ndarray, known: np.ndarray, asked: np.ndarray
    ) -> np.ndarray:
        """Each episode is a new group, whose effects its known rows settle."""
        old, new, means = known[known >= 0], asked[asked >= 0], np.zeros(asked.shape)
        means[asked >= 0] = effects(np.nonzero(known >= 0)[0], z[old]).predict(
            y=rows.y[old],
            offset=fixed[old],
            offset_pred=fixed[new],
            group_data_pred=np.nonzero(asked >= 0)[0],
            group_rand_coef_data_pred=z[new] if z.size else None,
            cov_pars=variances,
            predict_response=True,
        )["mu"]
        return means

    x, train = _independent_columns(rows), rows.train
    for z, depth in itertools.product(_slopes(rows, x), _DEPTHS):
        model = effects(rows.tasks[train], z[train])
        settings = {"learning_rate": _RATE, "max_depth": depth, "min_data_in_leaf": 10}
        data = gpboost.Dataset(rows.x[train], rows.y[train])
        booster = gpboost.Booster(settings | {"verbose": -1}, data, gp_model=model)
        for rounds in range(1, _ROUNDS[-1] + 1):
            booster.update()
            if rounds in _ROUNDS:
                fixed = booster.predict(rows.x, ignore_gp_model=True, pred_latent=True)
                yield functools.partial(predict, fixed, np.ravel(model.get_cov_pars()), z)


def mixedlm_models(rows: Rows) -> Iterator[Predict]:
    """A linear model with a random intercept, and with correlated random slopes on a few inputs.

    Classes and counts are fitted as numbers, which is all that MixedLM can do.
    """
    from statsmodels.regression.mixed_linear_model import MixedLM

    def predict(
        fit: Any, x: np.ndarray, z: np.ndarray, known: np.ndarray, asked: np.ndarray
    ) -> np.ndarray:
        """The best linear unbiased prediction, which statsmodels gives for training groups only."""
        fixed, design = x @ fit.fe_params, z[known] * (known >= 0)[..., None]
        covariance = design @ fit.cov_re @ design.mT + fit.scale * np.eye(known.shape[1])
        weights = np.linalg.solve(covariance, (rows.y - fixed)[known][..., None])
        return fixed[asked] + (z[asked] @ fit.cov_re @ design.mT @ weights)[..., 0]

    x, train = _independent_columns(rows), rows.train
    for slopes in _slopes(rows, x):
        z = np.column_stack([x[:, 0], slopes])
        with warnings.catch_warnings(action="ignore"):  # A variance near zero is warned about.
            try:
                fit = MixedLM(rows.y[train], x[train], rows.tasks[train], z[train]).fit()
            except np.linalg.LinAlgError:
                continue
        yield functools.partial(predict, fit, x, z)


def _independent_columns(rows: Rows) -> np.ndarray:
    """A column of ones, and each input that the earlier ones do not settle."""
    x, kept = np.column_stack([np.ones(len(rows.x)), rows.x]), list[int]()
    gram = x[rows.train].T @ x[rows.train] / len(rows.train)
    for column in range(x.shape[1]):
        tried = [*kept, column]
        if np.linalg.eigvalsh(gram[np.ix_(tried, tried)])[0] > 1e-6:
            kept = tried
    return x[:, kept]


def _slopes(rows: Rows, x: np.ndarray) -> list[np.ndarray]:
    """The choices of inputs with a random slope: those that explain most within tasks."""
    import pandas as pd

    frame = pd.DataFrame(np.column_stack([x, rows.y])[rows.train])
    within = (frame - frame.groupby(rows.tasks[rows.train]).transform("mean")).to_numpy()
    inputs, target = within[:, 1:-1], within[:, -1]
    order = 1 + np.argsort(-np.abs(target @ inputs) / (np.linalg.norm(inputs, axis=0) + 1e-6))
    return [x[:, order[:count]] for count in sorted({min(n, len(order)) for n in _SLOPES})]


RIVALS = {"gpboost": gpboost_models, "mixedlm": mixedlm_models}
