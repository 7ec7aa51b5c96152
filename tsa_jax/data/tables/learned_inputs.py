"""Inputs that are fitted to the targets: codes for columns with many categories, and trees.

Both are fitted to what a linear model with task offsets leaves unexplained, so they learn what the
tasks share, and not the tasks' own levels. A training row gets values that were fitted without its
task. Otherwise the model would learn to trust them more than new rows deserve.
"""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tsa_jax.core.random_intercepts import LinearFit, fit_random_intercepts
from tsa_jax.data.tables.boosted_trees import Trees, one_thread
from tsa_jax.data.tables.encoding import COUNT, Encoding
from tsa_jax.data.tables.folds import Fold

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

_PARTS = 3  # Each part of the training rows gets the trees that were fitted to the others.
_BOOSTING = {"learning_rate": 0.2, "max_iter": 100, "max_leaf_nodes": 12, "n_iter_no_change": 5}
_LEAST_GAIN = 0.02  # Trees that explain a smaller share of the residuals' variance are dropped.


def linear_fit(table: "Table", encoding: Encoding, x: np.ndarray, rows: np.ndarray) -> LinearFit:
    """Fits random intercepts to the inputs `x` of these rows. Counts are fitted on a log scale."""
    y = encoding.targets(table.target[rows])[:, -1].astype(np.float64)
    if encoding.target_type == COUNT:
        y = np.log(table.target[rows] + 0.5)
    return fit_random_intercepts(x, y, table.owners[rows], ordered=bool(encoding.time_step))


def with_learned_inputs(table: "Table", fold: Fold) -> Fold:
    """Fits the codes and the trees that the fold's encoding has room for."""
    encoding, rows = fold.encoding, fold.rows(table, "train")
    if not (len(rows) and (encoding.codes or encoding.trees)):
        return fold
    rows = table.sampled(rows)
    values, owners = {name: x[rows] for name, x in table.values.items()}, table.owners[rows]
    x = encoding.inputs(values, len(rows))
    residuals, codes = linear_fit(table, encoding, x, rows).residuals, {}
    for i, name in enumerate(encoding.codes, encoding.learned.start):
        private = table.private_categories[name]
        codes[name], x[:, i] = _category_effects(values[name], owners, residuals, private)
        residuals = residuals - x[:, i]
    encoding = encoding._replace(codes=codes)
    if encoding.trees:
        # In a forecast the parts are periods, because tasks share the surprises of a date.
        parts = pd.factorize(owners)[0] % _PARTS
        if encoding.time_step and table.order is not None:
            times = table.order[rows]
            parts = np.searchsorted(np.quantile(times, np.arange(1, _PARTS) / _PARTS), times)
        trees, x[:, encoding.plain_width] = _trees(x[:, : encoding.plain_width], residuals, parts)
        encoding = encoding._replace(trees=trees)
    learned = np.full((len(table.target), x[:, encoding.learned].shape[1]), np.nan, np.float32)
    learned[rows] = x[:, encoding.learned]
    return fold._replace(encoding=encoding, learned=learned)


def _category_effects(
    names: np.ndarray, owners: np.ndarray, residuals: np.ndarray, private: list[str]
) -> tuple[dict[str, float], np.ndarray]:
    """Each category's shrunk mean residual, and for each row the same without its own task."""
    frame = pd.DataFrame({"name": names, "task": owners, "residual": residuals})
    groups = frame.groupby("name").residual
    sums, counts = groups.transform("sum"), groups.transform("size")
    own = frame.groupby(["name", "task"]).residual
    sums, counts = sums - own.transform("sum"), counts - own.transform("size")
    # The covariance of two tasks' rows in one category is the variance of the categories' effects.
    variance = max(np.sum(residuals * sums) / max(counts.sum(), 1), 1e-6 * residuals.var())
    prior_rows = max(residuals.var() / variance - 1, 0.1) if variance else np.inf
    effects = (groups.sum() / (groups.size() + prior_rows)).drop(private, errors="ignore")
    return effects.round(6).to_dict(), (sums / (counts + prior_rows)).to_numpy()


def _trees(x: np.ndarray, residuals: np.ndarray, parts: np.ndarray) -> tuple[Trees, np.ndarray]:
    """The mean of the trees of all parts, and each row's value from the trees that never saw it."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    none, models, predicted = (Trees([0.0], []), np.zeros(len(x))), [], np.zeros(len(x))
    if len(np.unique(parts)) < 2 or not x.shape[1]:
        return none
    with one_thread():
        for held in (parts == part for part in np.unique(parts)):
            model = HistGradientBoostingRegressor(early_stopping=True, random_state=0, **_BOOSTING)
            model.fit(x[~held], residuals[~held], X_val=x[held], y_val=residuals[held])
            models.append(model)
            predicted[held] = model.predict(x[held])
    if np.var(residuals - predicted) >= (1 - _LEAST_GAIN) * residuals.var():
        return none
    return Trees.of(models), predicted
