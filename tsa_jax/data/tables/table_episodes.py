"""Episodes from a table: some rows of one task are known, and others are to be predicted."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Padded, Task
from tsa_jax.data import draws
from tsa_jax.data.images.splits import check_split
from tsa_jax.data.tables.encoding import Encoding

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

FEWEST_TASKS = 4
_HELD_OUT = 0.2
_SCORED_ROWS = 512
_LARGEST_SHARE = 4  # In training, no task counts for more than this many of the median size.
_GOLDEN = 0.6180339887498949


class Fold(NamedTuple):
    """One split of a table's tasks, and the encoding that its training tasks gave."""

    tasks: Mapping[str, np.ndarray]
    encoding: Encoding


def split_tasks(table: "Table", folds: int, seed: int) -> list[Fold]:
    """Splits the tasks into train, val and test.

    The first fold is for the model that the run keeps. If `folds > 1`, the cross-validation folds
    follow it: every task is then tested in one of those, and the first has no test tasks.
    """
    usable = np.flatnonzero(known_rows(table, 1) > 0)
    if len(usable) < max(FEWEST_TASKS, folds):
        raise UserError(
            f"{table.name} has {len(usable)} usable tasks, and at least "
            f"{max(FEWEST_TASKS, folds)} are needed to train, validate and test on different ones."
        )
    shuffled = usable[np.argsort(draws.keys(usable, seed, "table split"))]

    def split(start: int, tested: int) -> dict[str, np.ndarray]:
        ring = np.roll(shuffled, -start)
        validated = tested + max(1, round(_HELD_OUT * (len(ring) - tested)))
        return {"test": ring[:tested], "val": ring[tested:validated], "train": ring[validated:]}

    splits = [split(0, max(2, round(_HELD_OUT * len(usable))) if folds == 1 else 0)]
    if folds > 1:
        edges = np.linspace(0, len(usable), folds + 1).astype(int)
        splits += [split(start, size) for start, size in zip(edges, np.diff(edges), strict=False)]
    encodings = [table.encoding(tasks["train"]) for tasks in splits]
    width = max(encoding.width for encoding in encodings)
    return [Fold(t, e._replace(width=width)) for t, e in zip(splits, encodings, strict=True)]


def known_rows(table: "Table", shots: int) -> np.ndarray:
    """Returns each task's support size: up to `shots`, with some rows left as queries.

    Without an order column, a task of `shots` rows or fewer gives half of them to the support.
    """
    if table.order is None:
        return np.where(table.sizes > shots, shots, table.sizes // 2)
    last = np.repeat(table.order[table.starts[1:] - 1], table.sizes)
    return np.minimum(np.add.reduceat(table.order < last, table.starts[:-1], dtype=int), shots)


class TableTasks:
    """Few-shot episodes from a table, as `Padded` batches of rows.

    Validation or test episode `i` is from the split's task `i % count`. Training samples tasks in
    proportion to their rows, so that the model does not memorize a small task's few rows.

    Without an order column the rows are drawn at random. With one, a cut point is drawn: the
    support is the rows just before it, and the queries are the rows from it on. Rows with the same
    order value are never on both sides.
    """

    domains = ("all",)

    def __init__(
        self, table: "Table", fold: Fold, *, shots: int, queries: int, seed: int = 0
    ) -> None:
        self.table, self.fold, self.seed = table, fold, seed
        self.shots, self.queries = shots, queries
        self.inputs = fold.encoding.inputs(table.values, len(table.target))
        self.targets = fold.encoding.targets(table.target)
        self._sizes, self._known = table.sizes, known_rows(table, shots)
        if table.order is not None:
            owner = np.repeat(np.arange(len(table.tasks)), self._sizes)
            before = np.arange(len(owner)) - table.starts[owner]
            later = np.diff(table.order, prepend=np.inf) > 0
            self._cut_points = np.flatnonzero(later & (before >= np.maximum(self._known[owner], 1)))
            self._first_cut_point = np.searchsorted(self._cut_points, table.starts)

    def for_scoring(self) -> "TableTasks":
        """Returns episodes with the same supports and all other rows as queries, up to a limit.

        With an order column the queries stay as they are: their number is the forecast horizon.
        """
        scored = copy.copy(self)
        if self.table.order is None:
            most = np.quantile(self._sizes - self._known, 0.9, method="higher")
            scored.queries = int(np.clip(most, 1, max(_SCORED_ROWS, self.queries)))
        return scored

    def owners(self, split: str, indices: np.ndarray) -> np.ndarray:
        """Returns the index of the task that each episode is drawn from."""
        check_split(split)
        tasks = self.fold.tasks[split]
        if not len(tasks):
            raise UserError(f"This table has no {split} tasks. Use --split=test.")
        if split != "train":
            return tasks[np.atleast_1d(indices) % len(tasks)]
        sizes = self._sizes[tasks]
        ends = np.cumsum(np.minimum(sizes, _LARGEST_SHARE * np.median(sizes)))
        fractions = (
            np.atleast_1d(indices) * _GOLDEN
        ) % 1  # A low-discrepancy sequence, so that any run of episodes covers the tasks evenly.
        return tasks[np.searchsorted(ends, fractions * ends[-1], side="right")]

    def rows(self, split: str, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table's rows in each support and each query set; -1 is padding."""
        owners = self.owners(split, indices)
        keys = draws.keys(indices, self.seed, split, "table rows")
        starts, sizes = self.table.starts[owners, None], self._sizes[owners, None]
        known = self._known[owners, None]
        support, query = np.arange(self.shots), known + np.arange(self.queries)
        if self.table.order is None:
            count = self.shots + self.queries
            places = starts + _shuffled(keys, sizes[:, 0], count)
            drawn = places[:, : self.shots], np.take_along_axis(places, query, 1)
        else:
            first, end = self._first_cut_point[owners], self._first_cut_point[owners + 1]
            cut_points = self._cut_points[first + (draws.uniform(keys) * (end - first)).astype(int)]
            earliest = cut_points[:, None] - known
            drawn, sizes = (earliest + support, earliest + query), starts + sizes - earliest
        return np.where(support < known, drawn[0], -1), np.where(query < sizes, drawn[1], -1)

    def sample(self, split: str, indices: np.ndarray) -> Task:
        """Inputs `[len(indices), rows, width]`; targets are standardized, or one-hot."""
        return Task(*(self._padded(rows) for rows in self.rows(split, indices)))

    def _padded(self, rows: np.ndarray) -> Padded:
        real = rows >= 0
        rows = np.where(real, rows, rows[:, :1])  # Padding repeats a row of the same set.
        return Padded(self.inputs[rows], self.targets[rows], real)


def _shuffled(keys: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """Draws `count` entries of a permutation of `range(size)`. Any beyond `size` are padding."""
    places = np.zeros((len(keys), count), np.int64)
    large = sizes > 8 * count
    if large.any():
        places[large] = draws.distinct(keys[large], sizes[large], count)
    if not large.all():  # Sorting is quicker where much of a task is drawn.
        width = max(count, sizes[~large].max())
        ranks = draws.uniform(draws.split(keys[~large], width))
        ranks += np.arange(width) >= sizes[~large, None]
        places[~large] = np.argsort(ranks, axis=1)[:, :count]
    return places
