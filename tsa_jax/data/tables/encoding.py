"""Encoding a table's columns as network inputs. The encoding is fitted once and stored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.data.tables.boosted_trees import Trees

NUMBER, DATE, CATEGORY = "number", "date", "category"
REAL, POSITIVE, COUNT = "real", "positive", "count"
MOST_CATEGORIES = 64
TIME_UNIT = 10  # The input for time counts in this many of the table's usual steps.
_YEAR = 365.2425
_YEAR_PARTS = ("year_sin", "year_cos")
_MARGIN = 0.5  # The training range reaches this share of its width beyond the values themselves.
_REACH = 1.5  # A number is moved to within this many widths of that range.
_MOST_LOG_DEVIATIONS, _LARGEST_LOG = 8.0, 100.0


class Column(NamedTuple):
    """How one column is read and encoded. Every field is plain JSON.

    Attributes:
        type: `number`, `date` or `category`.
        categories: The values that are one-hot encoded. Any other value gives zeros.
        parts: For a number or a date, `{feature: (mean, standard deviation)}` for each feature of
            `_parts` that varied in training. A missing cell gives zeros, apart from `missing`.
        day_first: Whether 01/02/2024 is the first of February; None if training did not show it.
        zone: The time zone of the training table's dates; empty if they had none.
        unit: The unit of its numbers; empty for plain numbers, and None if it is not known.
        decimal_mark: The training table's decimal mark, used if a new table's is ambiguous.
        cased: The categories, in lower case, whose letter case matters, as with AA and Aa.
        blank: The training table's spelling of a missing category, if it had exactly one.
        hides_value: Whether the part `value` only helps to read cells, and is no input.
        bounds: The training range with a margin, rounded so that it gives no cell away.
    """

    name: str
    type: str
    categories: Sequence[str] = ()
    parts: Mapping[str, Sequence[float]] = {}
    day_first: bool | None = None
    zone: str = ""
    unit: str | None = None
    decimal_mark: str = "."
    cased: Sequence[str] = ()
    blank: str | None = None
    hides_value: bool = False
    bounds: Sequence[float] | None = None

    @property
    def input_parts(self) -> list[str]:
        return [part for part in self.parts if not (self.hides_value and part == "value")]

    @property
    def width(self) -> int:
        return len(self.categories) + len(self.input_parts)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Encodes the column's values as float32 `[len(values), width]`."""
        encoded = np.zeros((len(values), self.width), np.float32)
        if self.type == CATEGORY:
            codes = lookup(values, self.categories)
            encoded[codes >= 0, codes[codes >= 0]] = 1
            return encoded
        parts = _parts(self.type, values, "log" in self.parts)
        if self.bounds:
            low, high = self.bounds
            reach = _REACH * (high - low) if self.type == NUMBER else 0
            parts["value"] = np.clip(values, low - reach, high + reach)
        for i, part in enumerate(self.input_parts):
            mean, deviation = self.parts[part]
            limit = _MOST_LOG_DEVIATIONS if part == "log" else np.inf
            encoded[:, i] = np.nan_to_num(np.clip((parts[part] - mean) / deviation, -limit, limit))
        return encoded

    def is_outside(self, values: np.ndarray) -> np.ndarray:
        """Whether each value lies outside the training range."""
        if not self.bounds:
            return np.zeros(len(values), bool)
        return (values < self.bounds[0]) | (values > self.bounds[1])


class Encoding(NamedTuple):
    """All that a model needs to read new rows.

    A row's inputs are those of its `columns`, then zeros, and then one for each of `codes`, one
    for `trees` and one for time, if it has those.

    Attributes:
        columns: The table's inputs.
        width: The number of inputs, padded with zeros so that all folds of a run have the same and
            can share a compiled program.
        classes: The target's labels; none for regression.
        center, scale: A numeric target, or its logarithm, is modelled as `(x - center) / scale`.
        target: How the target is read. Models of the first table format do not have it.
        target_type: `real`, `positive` or `count`. It is empty for classes, and in that format.
        shift: What is added to a positive target before its logarithm is taken.
        nonnegative: Whether no target in the table was below zero.
        codes: For each column with many categories, the effect of each on the target.
        trees: They predict what a linear model with task offsets leaves unexplained.
        time_step: With an order column, the usual time between a task's rows; otherwise 0.
    """

    columns: Sequence[Column]
    width: int
    classes: Sequence[str] = ()
    center: float = 0.0
    scale: float = 1.0
    target: Column | None = None
    target_type: str = ""
    shift: float = 0.0
    nonnegative: bool = False
    codes: Mapping[str, Mapping[str, float]] = {}
    trees: Trees | None = None
    time_step: float = 0.0

    @property
    def plain_width(self) -> int:
        """How many inputs come before those for the trees and for time."""
        return self.width - (self.trees is not None) - bool(self.time_step)

    @property
    def learned(self) -> slice:
        """Where the inputs are that were fitted to the targets: the codes and the trees."""
        return slice(self.plain_width - len(self.codes), self.width - bool(self.time_step))

    def inputs(
        self, values: Mapping[str, np.ndarray], rows: int, learned: np.ndarray | None = None
    ) -> np.ndarray:
        """Float32 `[rows, width]`, from each column's values. The input for time is left at 0.

        Args:
            learned: Inputs for the codes and the trees, which replace theirs where not NaN.
        """
        inputs, start = np.zeros((rows, self.width), np.float32), 0
        for column in self.columns:
            if column.width:
                inputs[:, start : start + column.width] = column.encode(values[column.name])
            start += column.width
        for i, (name, effects) in enumerate(self.codes.items(), self.learned.start):
            if effects:
                known = np.array([*effects.values(), 0.0])
                inputs[:, i] = known[lookup(values[name], list(effects))]
        given = np.zeros(rows, bool) if learned is None else ~np.isnan(learned[:, 0])
        if self.trees and self.trees.trees:
            inputs[~given, self.plain_width] = self.trees(inputs[~given, : self.plain_width])[:, 0]
        if learned is not None:
            inputs[given, self.learned] = learned[given]
        return inputs

    def categories(self, column: Column) -> list[str]:
        """The values of a column that the model knows, by an input of their own or by a code."""
        return sorted({*column.categories, *self.codes.get(column.name, ())})

    def with_time(self, inputs: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
        """Writes into `inputs` the time that has `elapsed` since the last known row."""
        if self.time_step:
            inputs[..., -1] = elapsed / (TIME_UNIT * self.time_step)
        return inputs

    def targets(self, values: np.ndarray) -> np.ndarray:
        """Float32 `[rows, 1]` from numbers, or one-hot rows from class numbers."""
        if self.classes:
            return np.eye(len(self.classes), dtype=np.float32)[values]
        if self.target_type == POSITIVE:
            values = np.log(values + self.shift)
        return ((values - self.center) / self.scale).astype(np.float32)[:, None]

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Numbers in the target's own units. It undoes `targets`."""
        values = self.center + self.scale * outputs.astype(np.float64)
        if self.target_type == POSITIVE:
            return np.exp(np.minimum(values, _LARGEST_LOG)) - self.shift
        return values

    def target_column(self, name: str) -> Column:
        """How to read the targets of new rows."""
        column = self.target or Column(name, CATEGORY if self.classes else NUMBER)
        if self.classes or column.parts:
            return column
        return column._replace(parts={"value": [self.center, self.scale]})

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "columns": [column._asdict() for column in self.columns],
            "classes": list(self.classes),
            "target": self.target._asdict() if self.target else None,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Encoding":
        columns = [Column(**column) for column in record["columns"]]
        target = Column(**record["target"]) if record.get("target") else None
        trees = Trees(*record["trees"]) if record.get("trees") else None
        return cls(**{**record, "columns": columns, "target": target, "trees": trees})


def learn_column(column: Column, values: np.ndarray, private: Sequence[str] = ()) -> Column:
    """Fits a column's encoding to these training values. Constant features are left out.

    Args:
        private: Categories that must not be stored, and so get no input.
    """
    import pandas as pd

    if column.type == CATEGORY:
        counts = pd.Series(values).value_counts().sort_index()
        useful = (counts > 1) & (counts < len(values)) & ~counts.index.isin(private)
        common = counts[useful].nlargest(MOST_CATEGORIES)
        return column._replace(categories=sorted(common.index), parts={})
    parts = {}
    for part, numbers in _parts(column.type, values, False).items():
        known = numbers[~np.isnan(numbers)]
        if len(known) and known.min() < known.max():
            # Dividing a rare flag by its deviation would make it the largest input by far.
            flag = np.isin(known, (0, 1)).all()
            parts[part] = [float(known.mean()), 1.0 if flag else float(known.std())]
    return column._replace(parts=parts)


def with_bounds(column: Column, values: np.ndarray) -> Column:
    """Notes the range of these values, if the column's value varies."""
    if "value" not in column.parts:
        return column
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if low == high:
        return column
    margin, digits = _MARGIN * (high - low), 1 - math.floor(math.log10(high - low))
    return column._replace(bounds=[round(low - margin, digits), round(high + margin, digits)])


def with_logarithm(column: Column, values: np.ndarray, instead: bool) -> Column:
    """Adds the logarithm of a positive number that has a long upper tail.

    Args:
        instead: Whether the target is on a log scale. The logarithm then replaces any positive
            number that it does not skew, so that inputs which grow together can cancel out.
    """
    from scipy.stats import skew

    if column.type != NUMBER or "value" not in column.parts or np.nanmin(values) <= 0:
        return column
    known = values[~np.isnan(values)]
    logs = np.log(known)
    has_tail = known.max() >= 4 * known.min() and skew(known) >= max(1, 2 * abs(skew(logs)))
    if not (has_tail or (instead and abs(skew(logs)) < 1)):
        return column
    parts = {**column.parts, "log": [float(logs.mean()), float(logs.std())]}
    return column._replace(parts=parts, hides_value=instead)


def with_seasons_seen(column: Column, values: np.ndarray, years: int) -> Column:
    """Drops the time of year from dates that span too few years to tell a season from a trend."""
    if column.type != DATE or "value" not in column.parts:
        return column
    if np.nanmax(values) - np.nanmin(values) >= 0.9 * years * _YEAR:
        return column
    return column._replace(parts={k: v for k, v in column.parts.items() if k not in _YEAR_PARTS})


def lookup(values: Any, among: Sequence[str]) -> np.ndarray:
    """Returns each value's index in `among`, or -1."""
    import pandas as pd

    return pd.Index(list(among), dtype=object).get_indexer(pd.Index(values, dtype=object))


def _parts(kind: str, values: np.ndarray, with_log: bool) -> dict[str, np.ndarray]:
    """Returns the candidate features of a column. Dates, given in days, add cyclic features."""
    parts = {"value": values, "missing": np.isnan(values).astype(np.float64)}
    if with_log:
        parts["log"] = np.log(np.maximum(values, np.finfo(np.float64).tiny))
    if kind == DATE:
        for cycle, phase in (("year", values / _YEAR), ("day", values % 1)):
            parts[f"{cycle}_sin"] = np.sin(2 * np.pi * phase)
            parts[f"{cycle}_cos"] = np.cos(2 * np.pi * phase)
        for i, day in enumerate(("thu", "fri", "sat", "sun", "mon", "tue", "wed")):
            parts[day] = np.where(np.isnan(values), np.nan, np.floor(values) % 7 == i)
    return parts
