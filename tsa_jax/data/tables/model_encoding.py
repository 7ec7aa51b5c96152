"""Fitting the encoding that a model is trained with, from a fold's rows."""

from typing import TYPE_CHECKING

import numpy as np

from tsa_jax.data.tables.boosted_trees import Trees
from tsa_jax.data.tables.encoding import (
    COUNT,
    POSITIVE,
    Column,
    Encoding,
    with_bounds,
    with_logarithm,
    with_seasons_seen,
)

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

_FEWEST_ROWS_FOR_TREES = 1000


def model_encoding(table: "Table", train: np.ndarray, val: np.ndarray) -> Encoding:
    """The encoding for these training rows, with room for what `with_learned_inputs` fits.

    The validation rows only widen the range within which an input counts as familiar.
    """
    encoding = table.encoding_of_rows(train)
    if table.version == 1:
        return encoding
    on_log_scale, seen = table.target_type in (POSITIVE, COUNT), np.concatenate([train, val])
    columns = [
        x if x.name == table.order_name else with_bounds(x, table.values[x.name][seen])
        for x in refined(table, encoding, train, on_log_scale).columns
    ]
    has_trees = len(table.target) >= _FEWEST_ROWS_FOR_TREES and len(table.classes) <= 2
    time_step = 0.0 if table.order is None else _time_step(table, train)
    extra = len(table.coded_columns) + has_trees + bool(time_step)
    encoding = encoding._replace(
        columns=columns,
        width=max(1, sum(column.width for column in columns)) + extra,
        codes={name: {} for name in table.coded_columns},
        trees=Trees([0.0], []) if has_trees else None,
        time_step=time_step,
    )
    return encoding if table.classes else _with_target_scale(table, encoding, train, seen)


def refined(table: "Table", encoding: Encoding, rows: np.ndarray, on_log_scale: bool) -> Encoding:
    """The encoding with the features that extrapolate well.

    Args:
        on_log_scale: Whether the target is, so that a large input would have an exponential effect.
    """

    def refine(column: Column) -> Column:
        values = table.values[column.name][rows]
        if column.name == table.order_name:
            # A model that knew the date would learn the training period by heart.
            return with_seasons_seen(column, values, years=2)._replace(hides_value=True)
        if column.name in table.coded_columns:
            # With a category's own input beside it, a code without the row's task would give that
            # task's targets away.
            return column._replace(categories=())
        return with_logarithm(with_seasons_seen(column, values, years=1), values, on_log_scale)

    columns = [refine(column) for column in encoding.columns]
    return encoding._replace(columns=columns, width=max(1, sum(x.width for x in columns)))


def _with_target_scale(
    table: "Table", encoding: Encoding, train: np.ndarray, seen: np.ndarray
) -> Encoding:
    y, center, scale = table.target[train], encoding.center, encoding.scale
    target = table.target_column._replace(parts={"value": [center, scale]})
    if table.target_type == POSITIVE:
        logs = np.log(y + table.shift)
        center, scale = float(logs.mean()), float(logs.std()) or 1.0
    return encoding._replace(
        center=0.0 if table.target_type == COUNT else center,
        scale=scale,
        target=target,
        target_type=table.target_type,
        shift=table.shift,
        nonnegative=bool(table.target[seen].min() >= 0),
    )


def _time_step(table: "Table", rows: np.ndarray) -> float:
    """The median time from a task's row to its next later one."""
    assert table.order is not None
    gaps = np.diff(table.order[rows])[np.diff(table.owners[rows]) == 0]
    return float(np.median(gaps[gaps > 0]))
