"""Choosing how a numeric target is modelled: as a real number, on a log scale, or as counts."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import some
from tsa_jax.core.random_intercepts import fit_random_intercepts
from tsa_jax.data.tables.encoding import COUNT, POSITIVE, REAL
from tsa_jax.data.tables.model_encoding import refined

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

DESCRIPTIONS = {
    REAL: "a real number",
    POSITIVE: "a positive number, which is modelled on a log scale",
    COUNT: "a count",
}
_FEWEST_COUNT_VALUES, _RARE_TAIL = 4, 0.25
_SMALL_COUNT, _LARGE_COUNT = 3, 100  # Medians.
_CLEAR_GAIN = 0.03  # In log-likelihood for each row. A transform that gains less is not used.


def looks_like_counts(values: np.ndarray) -> bool:
    """Whether a few whole numbers are counts, and not the codes of classes.

    Counts start at 0, and beyond their commonest value they thin out to a rare largest one.
    """
    distinct, frequencies = np.unique(values, return_counts=True)
    if len(distinct) < _FEWEST_COUNT_VALUES or list(distinct[:3]) != [0, 1, 2]:
        return False
    tail = frequencies[frequencies.argmax() :]
    thins_out = bool(np.all(np.diff(tail) <= 2 * np.sqrt(tail[:-1] + tail[1:])))
    return thins_out and frequencies[-1] < _RARE_TAIL * len(values) / len(distinct)


def with_target_type(table: "Table", wanted: str) -> "Table":
    """The table with the `wanted` type of target, or for any other word the one that suits it."""
    if table.classes:
        return table
    y = table.target
    shift = 0.0 if y.min() > 0 or y.max() <= 0 else float(np.quantile(y[y > 0], 0.05))
    chosen = wanted if wanted in DESCRIPTIONS else _best_type(table, shift)
    shift = shift if chosen == POSITIVE else 0.0
    refuse_impossible(table.name, y, table.row_numbers, chosen)
    return dataclasses.replace(table, target_type=chosen, shift=shift)


def refuse_impossible(source: str, y: np.ndarray, row_numbers: np.ndarray, kind: str) -> None:
    """Refuses targets that a model of counts or of positive numbers cannot have."""
    wrong = {COUNT: (y < 0) | (y % 1 != 0), POSITIVE: y < 0}.get(kind, np.zeros(len(y), bool))
    if wrong.any():
        cells = (f"row {n} has {x:g}" for n, x in zip(row_numbers[wrong], y[wrong], strict=True))
        raise UserError(
            f"In {source}, the target is modelled as {'a count' if kind == COUNT else 'positive'}, "
            f"but {some(cells)}. Correct or empty those cells. If such values are right, train "
            "with --target_type=real."
        )


def _best_type(table: "Table", shift: float) -> str:
    y = table.target
    if y.min() < 0:
        return REAL
    may_count = bool((y % 1 == 0).all()) and y.min() == 0 and np.median(y) <= _LARGE_COUNT
    if may_count and np.median(y) <= _SMALL_COUNT:
        return COUNT
    if shift and not may_count and np.mean(y == 0) > 0.5:
        return REAL  # A spike of zeros would make any log scale look likely.

    rows = table.sampled(np.arange(len(y)))
    values = {name: column[rows] for name, column in table.values.items()}
    y, owners, encoding = y[rows], table.owners[rows], table.encoding_of_rows(rows)

    def log_likelihood(transformed: np.ndarray, slopes: np.ndarray, on_log_scale: bool) -> float:
        """Box and Cox's criterion, with Laplace noise so that a few wild rows do not decide it."""
        x = refined(table, encoding, rows, on_log_scale).inputs(values, len(rows))
        fit = fit_random_intercepts(x, transformed, owners, ordered=table.order is not None)
        residuals = fit.residuals
        if table.order is not None:
            residuals = np.diff(residuals)[np.diff(owners) == 0]
        size = np.abs(residuals).mean() + 1e-3 * transformed.std()
        return float(np.log(slopes).mean() - np.log(size)) if size else 0.0

    plain = log_likelihood(y, np.ones(1), False)
    offset = 1.0 if may_count else shift
    gain = log_likelihood(np.log(y + offset), 1 / (y + offset), True) - plain
    if may_count:  # The spread of a count grows as its square root, or faster.
        roots = np.sqrt(y + 3 / 8)
        gain = max(gain, log_likelihood(roots, 0.5 / roots, True) - plain)
    if gain < _CLEAR_GAIN:
        return REAL
    return COUNT if may_count else POSITIVE
