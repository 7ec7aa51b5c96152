"""Inferring the type of a table's column, and reading it as that type."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.data.readers.spreadsheets import Series, Sheet
from tsa_jax.data.tables import cells, dates, quantities
from tsa_jax.data.tables.encoding import CATEGORY, DATE, NUMBER, Column

_BLANKS = sorted({"", *(word.lower() for word in cells.MISSING_NAMES)})
_LONG_NUMBER, _FIRST_ROWS = r"\d{5,13}([.,]\d+)?", 100
_FEWEST_DATES = 10  # Fewer different numbers could all look like dates by chance.
_RECENT_SERIALS = (36_526, 49_674)  # The years 2000 to 2035, as spreadsheets count days.


def column_type(sheet: Sheet, name: str) -> str:
    """`NUMBER` or `DATE` if most of the filled cells are, and otherwise `CATEGORY`."""
    column = sheet.cells[name]
    if pd.api.types.is_datetime64_any_dtype(column):
        return DATE
    if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column):
        return CATEGORY
    if pd.api.types.is_numeric_dtype(column):
        return NUMBER
    if sheet.version > 1:
        if isinstance(column.dtype, pd.PeriodDtype):
            return DATE
        if pd.api.types.is_timedelta64_dtype(column):
            return NUMBER
        _refuse_nested(sheet, name)
    sample = cells.sample(column)
    if sample.empty or sample.str.fullmatch(quantities.SIMPLE).all():
        return NUMBER
    if dates.holds_dates(sample, sheet.version):
        return DATE
    return NUMBER if quantities.holds_numbers(sample, sheet.version) else CATEGORY


def input_type(sheet: Sheet, name: str, orders_rows: bool = False) -> str:
    """Like `column_type`, but also detects dates that were saved as numbers, such as 20240131."""
    kind = column_type(sheet, name)
    if kind != NUMBER or sheet.version == 1:
        return kind
    first = cells.filled(sheet.cells[name].head(_FIRST_ROWS))
    if not first.str.fullmatch(_LONG_NUMBER).all():  # Most columns are settled by their first rows.
        return NUMBER
    sample = cells.sample(sheet.cells[name])
    if sample.empty or not sample.str.fullmatch(_LONG_NUMBER).all():
        return NUMBER
    numbers = cells.filled(sheet.cells[name]).drop_duplicates().str.replace(",", ".")
    numbers = pd.to_numeric(numbers, errors="coerce").astype(np.float64)
    if dates.from_numbers(numbers).isna().any():
        return NUMBER
    many = len(numbers) >= _FEWEST_DATES
    if (
        orders_rows
        or dates.is_named_like_a_date(name)
        or (many and numbers.between(1e7, 1e8).all())
    ):
        return DATE
    regular = many and np.median(np.diff(np.sort(numbers))) in (1, 7)
    if regular and numbers.between(*_RECENT_SERIALS).all() and not sample.is_unique:
        notice(
            f"{sheet.name}: column {name!r} is read as numbers, but they could be a spreadsheet's "
            "dates. If they are, put the word 'date' in the column's name, or format it as dates."
        )
    return NUMBER


def is_code_of_task(sheet: Sheet, name: str, tasks: np.ndarray) -> bool:
    """Whether the column gives each task a code of its own, as `010119`, which is no quantity."""
    column = sheet.cells[name]
    if sheet.version == 1 or not pd.api.types.is_string_dtype(column):
        return False
    codes, distinct = pd.factorize(column)
    is_padded = pd.Series(distinct).str.fullmatch(r"0\d+").any()
    return bool(is_padded) and np.array_equal(codes, pd.factorize(tasks)[0])


def read_column(sheet: Sheet, name: str, like: Column) -> tuple[np.ndarray, Column]:
    """Reads a column as the type of `like`. Returns its values, and `like` with its format.

    Numbers and dates are floats with NaN for missing cells, and categories are text.
    """
    if like.type == NUMBER:
        return quantities.read_numbers(sheet, name, like)
    if like.type == DATE:
        found = dates.read_dates(sheet, name, like)
        return found.local, found.column
    values = cells.categories(sheet.cells[name], like.cased, sheet.version)
    if like.blank is not None:
        values = values.mask(values.isin(_BLANKS), like.blank)
    return values.to_numpy(object), like


def learn_spellings(sheet: Sheet, name: str, tasks: np.ndarray) -> Column:
    """Learns how to read a categorical column, and reports spellings that it merges or not."""
    if sheet.version == 1:
        return Column(name, CATEGORY)
    column = sheet.cells[name]
    cased = cells.cased_names(column, tasks)
    spellings = pd.Series(pd.unique(cells.names(column)))
    values = cells.categories(spellings, cased)
    if merged := _groups(spellings, values):
        notice(f"{sheet.name}: in column {name!r}, these are read as one value: {some(merged)}.")
    if cased:
        apart = _groups(values.drop_duplicates(), cells.categories(values.drop_duplicates()))
        notice(
            f"{sheet.name}: in column {name!r}, these differ only in letter case, and are kept "
            f"apart because each is common: {some(apart)}."
        )
    blanks = sorted(set(values) & set(_BLANKS))
    return Column(name, CATEGORY, cased=cased, blank=blanks[0] if len(blanks) == 1 else None)


def _groups(spellings: Series, values: Series) -> list[str]:
    """For each value with several spellings, those spellings."""
    shared = values.duplicated(keep=False)
    groups = spellings[shared].groupby(values[shared])
    return [" / ".join(map(repr, sorted(group))) for _, group in groups]


def _refuse_nested(sheet: Sheet, name: str) -> None:
    """Refuses cells that hold lists or records, which would otherwise become categories."""
    known = sheet.cells[name].dropna()
    if len(known) and isinstance(known.iloc[0], list | tuple | set | np.ndarray | Mapping):
        raise UserError(
            f"In {sheet.name}, column {name!r} holds several values in a cell, as in row "
            f"{known.index[0]}. Give each value a column of its own, or add the column to "
            "--ignore_columns."
        )
