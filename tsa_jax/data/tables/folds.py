"""Splitting a table for training, validation and testing: by task, or for a forecast by date."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.data import draws
from tsa_jax.data.tables.encoding import Encoding
from tsa_jax.data.tables.model_encoding import model_encoding

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

FEWEST_TASKS = 4
ALWAYS = (-np.inf, np.inf)
_FEW_TASKS, _TASK_FOLDS, _DATE_FOLDS = 300, 5, 3
_HELD_OUT = 0.2
# The usual share of the rows in a period, and the most in all periods after the first training.
_PERIOD, _ALL_PERIODS = 1 / 6, 0.7
_LONGEST_HORIZON = 48

Periods = Mapping[str, tuple[float, float]]
"""For each split, the first time that belongs to it, and the first that no longer does."""


class Fold(NamedTuple):
    """One split of a table, and the encoding that its training rows gave.

    Attributes:
        periods: In a forecast, the times of each split's targets. Known rows may be earlier.
        learned: The inputs that `with_learned_inputs` gives the training rows; NaN for other rows.
    """

    tasks: Mapping[str, np.ndarray]
    encoding: Encoding
    periods: Periods | None = None
    learned: np.ndarray | None = None

    def rows(self, table: "Table", split: str) -> np.ndarray:
        """The row numbers of a split."""
        return _rows(table, self.tasks, self.periods, split)


def known_rows(table: "Table", shots: int) -> np.ndarray:
    """Returns each task's support size: up to `shots`, with some rows left as queries.

    Without an order column, a task of `shots` rows or fewer gives half of them to the support.
    """
    if table.order is None:
        return np.where(table.sizes > shots, shots, table.sizes // 2)
    last = np.repeat(table.order[table.starts[1:] - 1], table.sizes)
    return np.minimum(np.add.reduceat(table.order < last, table.starts[:-1], dtype=int), shots)


def split_tasks(table: "Table", folds: int, seed: int) -> list[Fold]:
    """Splits the tasks into train, val and test. Copies of a task stay together.

    The first fold is for the model that the run keeps. If `folds > 1`, the cross-validation folds
    follow it: every task is then tested in one of those, and the first has no test tasks.

    Args:
        folds: 0 chooses by the number of tasks.
    """
    usable = np.flatnonzero(known_rows(table, 1) > 0)
    originals = usable if table.twins is None else table.twins[usable]
    distinct = np.unique(originals)
    folds = folds or (min(_TASK_FOLDS, len(distinct)) if len(distinct) < _FEW_TASKS else 1)
    _require_tasks(table, len(distinct), max(FEWEST_TASKS, folds))
    shuffled = distinct[np.argsort(draws.keys(distinct, seed, "table split"))]

    def split(start: int, tested: int) -> dict[str, np.ndarray]:
        ring = np.roll(shuffled, -start)
        validated = tested + max(1, round(_HELD_OUT * (len(ring) - tested)))
        parts = {"test": ring[:tested], "val": ring[tested:validated], "train": ring[validated:]}
        if table.twins is None:
            return parts
        return {name: usable[np.isin(originals, part)] for name, part in parts.items()}

    splits = [split(0, max(2, round(_HELD_OUT * len(distinct))) if folds == 1 else 0)]
    if folds > 1:
        edges = np.linspace(0, len(distinct), folds + 1).astype(int)
        splits += [split(start, size) for start, size in zip(edges, np.diff(edges), strict=False)]
    return _encoded(table, [(tasks, None) for tasks in splits])


def usual_horizon(table: "Table", folds: int) -> int:
    """How many rows ahead a forecast is trained and tested, unless the user says."""
    return int(np.clip(round(np.median(table.sizes) * _usual_period(folds)), 1, _LONGEST_HORIZON))


def split_dates(table: "Table", folds: int, horizon: int) -> list[Fold]:
    """Splits a forecast's rows by time, as a rolling-origin evaluation does.

    The table ends in `folds` test periods. The fold for each is validated on the period before it,
    and trained on all earlier rows. As in `split_tasks`, they follow a first fold for the model
    that the run keeps, which is validated on the last period. One fold is that model itself.
    """
    assert table.order is not None
    _require_tasks(table, int((known_rows(table, 1) > 0).sum()), FEWEST_TASKS)
    dates, counts = np.unique(table.order, return_counts=True)
    share, size = _usual_period(folds), np.median(table.sizes)
    if horizon > usual_horizon(table, folds):
        share = max(share, horizon / size)
    fitting = min(int(_ALL_PERIODS / share + 1e-9) - 1, len(dates) - 3)
    if len(dates) < (needed := max(folds, 1) + 3):
        raise UserError(
            f"{table.name} has {len(dates)} different values of {table.order_name!r}, and testing "
            f"a forecast needs at least {needed}: two to train on, and later ones to validate and "
            f"to test on. {'Give fewer --folds' if folds > 1 else 'Add more'}, or leave out "
            "--order_column to predict rows drawn at random."
        )
    if fitting < max(folds, 1):
        most = max(1, int(size * _ALL_PERIODS / (max(folds, 1) + 1)))
        raise UserError(
            f"--queries={horizon} asks for forecasts of {horizon} rows, and a typical task of "
            f"{size:.0f} rows is too short to test that. Give --queries={most} or less."
        )
    folds = folds or min(_DATE_FOLDS, fitting)

    rows_from, edges, at = np.cumsum(counts[::-1])[::-1], [np.inf], len(dates)
    for number in range(1, folds + 2):
        nearest = np.abs(rows_from - number * share * len(table.order)).argmin()
        at = int(np.clip(nearest, folds + 3 - number, at - 1))
        edges.insert(0, float(dates[at]))
    each = [
        {"train": (-np.inf, first), "val": (first, second), "test": (second, third)}
        for first, second, third in zip(edges, edges[1:], [*edges[2:], np.inf], strict=False)
    ]
    *tested, kept = each
    splits = [(_tasks_in(table, x), x) for x in ([kept, *tested] if folds > 1 else tested)]
    for tasks, periods in splits:
        if any(len(tasks[name]) < 2 and start < end for name, (start, end) in periods.items()):
            raise UserError(
                f"In some periods of {table.name}, under two tasks have a row to forecast from an "
                f"earlier one. Check {table.order_name!r} for mistyped dates, give --folds=1, or "
                "leave out --order_column."
            )
    return _encoded(table, splits)


def cut_points(table: "Table") -> np.ndarray:
    """The rows from which a forecast can start: each is later than its task's row before."""
    assert table.order is not None
    is_later = np.diff(table.order, prepend=np.inf) > 0
    return np.flatnonzero(is_later & (np.diff(table.owners, prepend=-1) == 0))


def tasks_between(table: "Table", start: float, end: float) -> np.ndarray:
    """The tasks that have a row to forecast in this period."""
    assert table.order is not None
    cuts = cut_points(table)
    return np.unique(table.owners[cuts[(table.order[cuts] >= start) & (table.order[cuts] < end)]])


def _tasks_in(table: "Table", periods: Periods) -> dict[str, np.ndarray]:
    return {split: tasks_between(table, *period) for split, period in periods.items()}


def _usual_period(folds: int) -> float:
    return min(_PERIOD, _ALL_PERIODS / (folds + 1))


def _require_tasks(table: "Table", usable: int, needed: int) -> None:
    if usable < needed:
        raise UserError(
            f"{table.name} has {usable} usable tasks, and at least {needed} are needed to train, "
            "validate and test."
        )


def _rows(
    table: "Table", tasks: Mapping[str, np.ndarray], periods: Periods | None, split: str
) -> np.ndarray:
    rows = table.rows_of(tasks[split])
    if periods is None or table.order is None:
        return rows
    start, end = periods[split]
    return rows[(table.order[rows] >= start) & (table.order[rows] < end)]


def _encoded(
    table: "Table", splits: Sequence[tuple[Mapping[str, np.ndarray], Periods | None]]
) -> list[Fold]:
    """The folds, with encodings of one width."""
    encodings = [
        model_encoding(table, *(_rows(table, *split, name) for name in ("train", "val")))
        for split in splits
    ]
    width = max(encoding.width for encoding in encodings)
    pairs = zip(splits, encodings, strict=True)
    return [Fold(tasks, one._replace(width=width), periods) for (tasks, periods), one in pairs]
