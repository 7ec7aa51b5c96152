"""Encoding a table's columns as network inputs. The encoding is fitted once and stored."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

NUMBER, DATE, CATEGORY = "number", "date", "category"
MOST_CATEGORIES = 64
_YEAR = 365.2425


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

    @property
    def width(self) -> int:
        return len(self.categories) + len(self.parts)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Encodes the column's values as float32 `[len(values), width]`."""
        encoded = np.zeros((len(values), self.width), np.float32)
        if self.type == CATEGORY:
            codes = lookup(values, self.categories)
            encoded[codes >= 0, codes[codes >= 0]] = 1
            return encoded
        parts = _parts(self.type, values)
        for i, (part, (mean, deviation)) in enumerate(self.parts.items()):
            encoded[:, i] = np.nan_to_num((parts[part] - mean) / deviation)
        return encoded


class Encoding(NamedTuple):
    """All that a model needs to read new rows.

    Attributes:
        columns: The inputs.
        width: The number of inputs, padded with zeros so that all folds of a run have the same and
            can share a compiled program.
        classes: The target's labels; none for regression.
        center, scale: A numeric target is modelled as `(target - center) / scale`.
        target: How the target is read. Models of the first table format do not have it.
    """

    columns: Sequence[Column]
    width: int
    classes: Sequence[str] = ()
    center: float = 0.0
    scale: float = 1.0
    target: Column | None = None

    def inputs(self, values: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """Float32 `[rows, width]`, from each column's values."""
        inputs, start = np.zeros((rows, self.width), np.float32), 0
        for column in self.columns:
            if column.width:
                inputs[:, start : start + column.width] = column.encode(values[column.name])
            start += column.width
        return inputs

    def targets(self, values: np.ndarray) -> np.ndarray:
        """Float32 `[rows, 1]` from numbers, or one-hot rows from class numbers."""
        if self.classes:
            return np.eye(len(self.classes), dtype=np.float32)[values]
        return ((values - self.center) / self.scale).astype(np.float32)[:, None]

    def target_column(self, name: str) -> Column:
        """How to read the targets of new rows."""
        column = self.target or Column(name, CATEGORY if self.classes else NUMBER)
        if self.classes:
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
        return cls(**{**record, "columns": columns, "target": target})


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
    for part, numbers in _parts(column.type, values).items():
        known = numbers[~np.isnan(numbers)]
        if len(known) and known.min() < known.max():
            # Dividing a rare flag by its deviation would make it the largest input by far.
            flag = np.isin(known, (0, 1)).all()
            parts[part] = [float(known.mean()), 1.0 if flag else float(known.std())]
    return column._replace(parts=parts)


def lookup(values: Any, among: Sequence[str]) -> np.ndarray:
    """Returns each value's index in `among`, or -1."""
    import pandas as pd

    return pd.Index(list(among), dtype=object).get_indexer(pd.Index(values, dtype=object))


def _parts(kind: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the candidate features of a column. Dates, given in days, add cyclic features."""
    parts = {"value": values, "missing": np.isnan(values).astype(np.float64)}
    if kind == DATE:
        for cycle, phase in (("year", values / _YEAR), ("day", values % 1)):
            parts[f"{cycle}_sin"] = np.sin(2 * np.pi * phase)
            parts[f"{cycle}_cos"] = np.cos(2 * np.pi * phase)
        for i, day in enumerate(("thu", "fri", "sat", "sun", "mon", "tue", "wed")):
            parts[day] = np.where(np.isnan(values), np.nan, np.floor(values) % 7 == i)
    return parts
