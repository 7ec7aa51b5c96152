"""Checking a table, before training, for what would make its scores mislead.

Row numbers and wild cells are left out, and copies of a task are kept in one split. An input that
gives the target away is only named, since the user alone knows whether it will be known in time.
"""

import dataclasses
import re

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components

from tsa_jax.core.notices import notice, some
from tsa_jax.data.tables.encoding import CATEGORY, NUMBER
from tsa_jax.data.tables.table import Table

_FEWEST_ROWS = 20  # With fewer, any of these patterns could be chance.
_NAMES_OF_ROW_NUMBERS = re.compile(r"(.*[\W_])?(id|index|row\W?(names?|numbers?))|unnamed.*", re.I)
_WILD_GAP = 4.0  # A wild cell is this many times the range of the others away from them.
_MOST_WILD, _MOST_CODED = 0.02, 0.2  # Shares of a column: of any values, and of one value.
_MISSING_CODES = (-9, -99, -999, -9999, -99999, -999999)
_LEAK_CORRELATION = 0.999
_TWIN_SHARE, _CHANCE_SHARE, _FEWEST_TWIN_ROWS, _MOST_COPIES = 0.9, 0.35, 4, 10
_MOST_CONSTANT, _CONSTANT_BY_CHANCE = 0.9, 0.7  # Shares of the tasks.


def checked(table: Table, *, for_training: bool) -> Table:
    """The table without its wild cells, and with its twins found.

    Args:
        for_training: Whether the inputs are yet to be chosen. A trained model has its own.
    """
    table = _without_wild_cells(table)
    if for_training:
        table = _without_row_numbers(table)
        _announce_leaks(table)
        _announce_constant_targets(table)
    return dataclasses.replace(table, twins=_twins(table))


def wild_cells(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Marks the few numbers that a wide gap parts from all others, such as -9999 or 465 for 4.65.

    Values that make up most of their task are never wild: that task is just unlike the others.
    """
    known = np.sort(values[~np.isnan(values)])
    if len(known) < _FEWEST_ROWS:
        return np.zeros(len(values), bool)
    wild = (values > _highest_tame(known)) | (values < -_highest_tame(-known[::-1]))
    if known[0] in _MISSING_CODES and np.all((known == known[0]) | (known >= 0)):
        wild |= (values == known[0]) & (np.mean(known == known[0]) <= _MOST_CODED)
    return wild & (2 * np.bincount(owners, wild) <= np.bincount(owners))[owners]


def _highest_tame(known: np.ndarray) -> float:
    """The largest of these sorted numbers that is not wild."""
    few = max(1, int(_MOST_WILD * len(known)))
    ends = np.arange(len(known) - few, len(known))  # Each could be the first wild one.
    repeated = int(np.searchsorted(known, known[-1]))
    if len(known) - repeated <= _MOST_CODED * len(known):
        ends = np.union1d(ends, [repeated])
    lowest = known[few]  # Wild cells at the other end must not hide these.
    below, above = known[ends - 1], known[ends]
    is_wild = (below > lowest) & (above - below > _WILD_GAP * (below - lowest))
    # Amounts have long tails, so the gap must be wide in ratio too.
    if lowest >= 0 and known[-1] > 0:
        smallest = known[max(few, int(np.searchsorted(known, 0, side="right")))]
        below = np.maximum(below, smallest)
        is_wild &= above / below > np.sqrt(below / smallest)
    return float(known[ends[is_wild][0] - 1] if is_wild.any() else known[-1])


def _without_wild_cells(table: Table) -> Table:
    def named(values: np.ndarray, wild: np.ndarray) -> str:
        pairs = sorted(zip(table.row_numbers[wild], values[wild], strict=True))
        return some(f"row {number} has {value:g}" for number, value in pairs)

    values = dict(table.values)
    for name in (name for name, kind in table.types.items() if kind == NUMBER):
        if name != table.order_name and (wild := wild_cells(values[name], table.owners)).any():
            notice(
                f"{table.name}: these cells of {name!r} are far from all others, and are read as "
                f"missing: {named(values[name], wild)}."
            )
            values[name] = np.where(wild, np.nan, values[name])
    table = dataclasses.replace(table, values=values)
    if table.classes or not (wild := wild_cells(table.target, table.owners)).any():
        return table
    notice(
        f"{table.name}: left out the rows whose {table.target_column.name!r} is far from all "
        f"others: {named(table.target, wild)}."
    )
    return table.with_rows(~wild)


def _without_row_numbers(table: Table) -> Table:
    found = []
    for name, values in table.values.items():
        if table.types[name] != NUMBER or name == table.order_name or not (values % 1 == 0).all():
            continue
        # Rows may have been removed since they were numbered, which leaves gaps.
        is_dense = len(values) >= _FEWEST_ROWS and np.ptp(values) < 2 * len(values)
        if (is_dense or _NAMES_OF_ROW_NUMBERS.fullmatch(name)) and pd.Index(values).is_unique:
            found.append(name)
    if not found:
        return table
    notice(
        f"{table.name}: these columns only number the rows, and are not inputs: {some(found)}. If "
        "one gives the rows' order in time, name it as --order_column."
    )
    kept = [name for name in table.columns if name not in found]
    return dataclasses.replace(
        table,
        columns={name: table.columns[name] for name in kept},
        values={name: table.values[name] for name in kept},
    )


def _announce_leaks(table: Table) -> None:
    rows = table.sampled(np.arange(len(table.target)))
    inputs = (name for name in table.values if name not in table.private_columns)
    if leaks := [name for name in inputs if _gives_target_away(table, name, rows)]:
        notice(
            f"{table.name}: {table.target_column.name!r} can be read off each of these inputs "
            f"alone: {some(leaks)}. Unless you will know them when you predict, the scores will be "
            f"too good: train with --ignore_columns={','.join(leaks)}."
        )


def _gives_target_away(table: Table, name: str, rows: np.ndarray) -> bool:
    frame = pd.DataFrame({"x": table.values[name], "y": table.target, "task": table.owners})
    frame = frame.iloc[rows].dropna()
    if len(frame) < _FEWEST_ROWS or frame.x.nunique() < 2 or frame.y.nunique() < 2:
        return False
    if table.types[name] == CATEGORY:
        # Rare values would seem to settle the target just by being rare.
        commonest = frame.groupby(["x", "y"]).size().groupby("x").max().sum()
        return bool(5 * frame.x.nunique() <= len(frame) and commonest >= 0.999 * len(frame))
    if table.classes:
        ranges = frame.groupby("y").x.agg(["min", "max"]).sort_values("min").to_numpy()
        return bool(np.all(ranges[1:, 0] > ranges[:-1, 1]))
    # Where tasks differ greatly, any measure of their size follows the target across tasks.
    ranks = frame[["x", "y"]].rank()
    within = ranks - ranks.groupby(frame.task).transform("mean")
    if not within.any().all():
        return False
    correlations = (abs(stats.pearsonr(part.x, part.y).statistic) for part in (ranks, within))
    return bool(min(correlations) > _LEAK_CORRELATION)


def _announce_constant_targets(table: Table) -> None:
    lowest, highest = (
        f.reduceat(table.target, table.starts[:-1]) for f in (np.minimum, np.maximum)
    )
    constant, commonest = lowest == highest, pd.Series(table.target).value_counts(normalize=True)
    # Small tasks with a rare class are often constant by chance.
    by_chance = np.mean([np.sum(commonest**size) for size in table.sizes[:100]])
    if constant.mean() >= _MOST_CONSTANT and by_chance < _CONSTANT_BY_CHANCE:
        notice(
            f"{table.name}: {table.target_column.name!r} never changes within {constant.sum():,} "
            f"of the {len(constant):,} tasks, so one known row gives the others away, and the "
            "scores will be too good. To predict something about whole tasks, name a larger group "
            "as --task_column."
        )


def _twins(table: Table) -> np.ndarray | None:
    """For each task the first task that it is a copy of, or itself. None if there are no copies."""
    inputs = [name for name in table.values if name not in table.private_columns]
    codes = pd.factorize(table.row_hashes(inputs))[0]
    has_row = sparse.coo_array((np.ones(len(codes)), (table.owners, codes))).tocsc().sign()
    copies, sizes = has_row.sum(0), has_row.sum(1)
    # With few different rows, as in a table of yes and no, tasks share them by chance.
    if np.sum(copies * (copies - 1)) > _CHANCE_SHARE * copies.sum() * (len(table.tasks) - 1):
        return None
    rare = has_row[:, (copies > 1) & (copies <= _MOST_COPIES)]
    shared = sparse.triu(rare @ rare.T, 1).tocoo()
    smaller = np.minimum(sizes[shared.row], sizes[shared.col])
    is_twin = (shared.data >= _TWIN_SHARE * smaller) & (shared.data >= _FEWEST_TWIN_ROWS)
    if not is_twin.any():
        return None
    pairs = shared.row[is_twin], shared.col[is_twin]
    names = (f"{table.tasks[i]} and {table.tasks[j]}" for i, j in sorted(zip(*pairs, strict=True)))
    notice(
        f"{table.name}: these tasks have the same rows, and are kept in the same split: "
        f"{some(names)}. The intervals count each of them, so remove any that are copies."
    )
    links = sparse.coo_array((np.ones(is_twin.sum()), pairs), shared.shape)
    groups = connected_components(links, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]
