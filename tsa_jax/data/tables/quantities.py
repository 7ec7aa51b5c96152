"""Parsing a column of numbers with decimal marks and units. Ambiguous cells raise an error."""

import math
import re

import numpy as np
import pandas as pd

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.data.readers.grids import Frame
from tsa_jax.data.readers.spreadsheets import Series, Sheet
from tsa_jax.data.tables import cells, units
from tsa_jax.data.tables.encoding import Column
from tsa_jax.data.tables.units import CURRENCY, PLAIN, unit_named

SIMPLE = r"-?\d+(\.\d+)?"
_THOUSANDS = r"-?[1-9]\d{0,2}\.\d{3}"
# The pattern of a number for each decimal mark. The other mark, a space or an apostrophe may group
# digits in thousands, and Indian grouping (12,34,567) is accepted too.
_SPELLINGS = {
    mark: rf"[+-]?((\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+"
    rf"|[1-9]\d?([{other}]\d\d)+[{other}]\d{{3}})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    for mark, other in (".,", ",.")
}
_CELL = (
    rf"^(?P<sign>[+-]?) ?(?P<before>{CURRENCY})? ?"
    r"(?P<digits>[+-]?[\d.,](?:[\d.,' ]*[\d.,])?(?:[eE][+-]?\d+)?)(?P<gap> ?)"
    rf"(?P<suffix>(?:[^\W\d_]|[%°/]){{1,12}}[23.]?)?? ?(?P<after>{CURRENCY})?$"
)
_CLOCK = (  # A time of day, or a duration as pandas and Python write it.
    r"^(?:(?P<days>-?\d+) days?,? \+?)?(?P<hours>\d+):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?(?: ?(?P<half>[aApP])[mM])?$"
)
_ORDINALS = ("st", "nd", "rd", "th")
_MOST_QUANTITIES = 5  # With more kinds of suffix, a column holds codes.
_FEW_VALUES = 10
_TABLE_SAMPLE = 20_000  # About this many cells are sampled to infer the decimal mark.


def holds_numbers(sample: Series, version: int) -> bool:
    """Whether most of these cells, which are text, are numbers."""
    if version > 1 and sample.str.match(_CLOCK).mean() >= 0.5:
        return True
    parts = _split(sample, version)
    numeric = _is_number(parts.digits, ".,")
    suffixed = numeric & (parts.suffix != "")
    if version > 1 and suffixed.any():
        # A few values such as 3G, 4G and LTE are names, unless all measure the same thing.
        few = sample.nunique() <= _FEW_VALUES and (parts.gap + parts.currency == "")[suffixed].all()
        alike = numeric.all() and _quantities(parts[suffixed]).nunique() == 1
        if (few and not alike) or _are_codes(parts[suffixed]):
            numeric = numeric & ~suffixed
    if version > 1 and sample.nunique() <= _FEW_VALUES and (~numeric).sum() >= _FEW_VALUES:
        return False  # Categories such as 0, 1, 2 and 3+: text this common is not a typo.
    return bool(numeric.mean() >= 0.5)


def read_numbers(sheet: Sheet, name: str, like: Column) -> tuple[np.ndarray, Column]:
    """Returns a column as float64 in one unit, with NaN where missing, and `like` with that unit.

    Args:
        like: If it has a unit, which a trained model's column does, the numbers are converted.
    """
    column, mark = sheet.cells[name], like.decimal_mark
    if pd.api.types.is_timedelta64_dtype(column):
        values, unit = column.dt.total_seconds(), "s"
    elif pd.api.types.is_numeric_dtype(column):
        values = pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index)
        unit = ""
    elif _are_simple(sheet, text := cells.filled(column)):
        values, unit = text.astype("float64[pyarrow]").astype(np.float64), ""
        if like.unit is None and sheet.separator != "," and _table_votes_for_comma(sheet) > 0:
            mark = ","  # A later table may have a number such as 1.200 in this column.
    elif text.str.match(_CLOCK).sum() > len(text) / 2:
        values, unit = _seconds(sheet, name, text), "s"
    else:
        values, written, mark = _parse(sheet, name, text, like)
        values, unit = _in_one_unit(sheet, name, values, written)
    values = values.dropna()
    cells.refuse(sheet, name, values.index[np.isinf(values)], "numbers")
    if like.unit is None:
        like = like._replace(unit=unit if sheet.version > 1 else None, decimal_mark=mark)
    elif values.any():
        values = values * _factor_for_model(sheet, name, values, unit, like)
    return values.reindex(column.index).to_numpy(np.float64), like


def _are_simple(sheet: Sheet, text: Series) -> bool:
    """Whether the cells have only digits and decimal points, as most columns of numbers do."""
    if not text.str.fullmatch(SIMPLE).all():
        return False
    if sheet.version == 1 and sheet.separator != ";":
        return True
    marked = text[text.str.contains(".", regex=False)]
    return marked.empty or not marked.str.fullmatch(_THOUSANDS).all()


def _split(text: Series, version: int) -> Frame:
    """Each cell's `digits` with their sign, its `currency`, and its `suffix` after any `gap`.

    A cell that is no number keeps its text as `digits`.
    """
    if text.str.fullmatch(r"[+-]?[\d.,' ]+([eE][+-]?\d+)?").all():
        return pd.DataFrame({"digits": text, "currency": "", "suffix": "", "gap": ""})
    text = text.str.lower() if version == 1 else text
    text = text.str.replace("[−–]", "-", regex=True).str.replace("’", "'")
    # Accountants put a negative number in brackets, or its sign at the end.
    text = text.str.replace(r"^([^\d(]*)\(([^)]*\d[^)]*)\)(\D*)$", r"-\1\2\3", regex=True)
    text = text.str.replace(rf"^([^-]*\d)-( ?(?:{CURRENCY}))?$", r"-\1\2", regex=True)
    parts = text.str.extract(_CELL).fillna("")
    readable = parts.digits != ""
    # Table format 1 accepts only a few currency signs, % and short words after a space.
    if version == 1:
        word = (parts.gap == " ") & (parts.suffix.str.len() <= 6)
        readable &= word | parts.suffix.isin(["", "%"])
        readable &= parts.before.isin(["", *"$€£¥"])
    return parts.assign(
        digits=(parts.sign + parts.digits).where(readable, text),
        currency=parts.before + parts.after,
    )


def _are_codes(parts: Frame) -> bool:
    """Whether cells with a suffix are names, such as 3A and 3B, 1st, or 1 poor and 2 fair."""
    if parts.suffix.str.lower().isin(_ORDINALS).mean() > 0.5:
        return True
    quantities = _quantities(parts)
    commonest = parts.suffix.mode()[0]
    if quantities.nunique() == 1 or (len(commonest) > 1 and units.is_known(commonest)):
        return False
    if quantities.value_counts(normalize=True).iloc[0] >= 0.9 or (parts.currency != "").any():
        return False
    letters = (parts.gap == "") & (parts.suffix.str.len() == 1)
    labels = parts.drop_duplicates(["digits", "suffix"]).suffix.is_unique
    return letters.mean() > 0.5 or labels or quantities.nunique() > _MOST_QUANTITIES


def _quantities(parts: Frame) -> Series:
    return parts.suffix.map(lambda suffix: unit_named(suffix).quantity)


def _seconds(sheet: Sheet, name: str, text: Series) -> Series:
    """Times of day and durations, in seconds."""
    parts = text.str.extract(_CLOCK).replace("", None)
    cells.refuse(sheet, name, text.index[parts.hours.isna()], "times")
    if parts.seconds.notna().any():  # Beside 1:02:10, 21:30 could be minutes and seconds.
        advice = "Write every time with hours, minutes and seconds."
        cells.refuse(sheet, name, text.index[parts.seconds.isna()], "times with seconds", advice)
    counts = parts.drop(columns="half").fillna("0").astype(np.float64)
    half = parts.half.fillna("").str.lower()
    hours = counts.hours.where(half == "", counts.hours % 12 + 12 * (half == "p").astype(int))
    return ((counts.days * 24 + hours) * 60 + counts.minutes) * 60 + counts.seconds


def _parse(sheet: Sheet, name: str, text: Series, like: Column) -> tuple[Series, Series, str]:
    """Each cell's number and the unit that it is written in, and the column's decimal mark."""
    column, parts = sheet.cells[name], _split(text, sheet.version)
    # A workbook or a data frame may hold true numbers among text. Their marks need no guessing.
    stored = column[:0]
    if column.dtype == object and sheet.version > 1:
        stored = column[column.map(pd.api.types.is_float).astype(bool)].dropna()
    digits = parts.digits.drop(stored.index)
    mark = _decimal_mark(sheet, name, digits, like)
    cells.refuse(sheet, name, digits.index[~_is_number(digits, mark)], "numbers")
    digits = digits.str.replace(f"[ '{'.' if mark == ',' else ','}]", "", regex=True)
    values = digits.str.replace(mark, ".").astype("float64[pyarrow]").astype(np.float64)
    values = values.reindex(text.index).fillna(stored.astype(np.float64))

    written = parts.suffix
    if sheet.version == 1:
        written = parts.currency + written
    elif (money := parts.currency != "").any():
        factors = {suffix: units.multiplier_of_money(suffix) for suffix in written.unique()}
        multipliers = written.map(factors).astype(np.float64).where(money)
        values = values * multipliers.fillna(1.0)
        written = parts.currency + written.where(multipliers.isna(), "")
    return values, written, mark


def _is_number(text: Series, marks: str) -> np.ndarray:
    """Which cells are numbers, with one of these decimal marks."""
    return np.any([text.str.fullmatch(_SPELLINGS[m]).to_numpy(bool) for m in marks], axis=0)


def _votes_for_comma(text: Series) -> int:
    """Counts the cells that need a decimal comma, minus those that need a decimal point."""
    return int(_is_number(text, ",").sum()) - int(_is_number(text, ".").sum())


def _decimal_mark(sheet: Sheet, name: str, digits: Series, like: Column) -> str:
    """Infers the decimal mark from the column, else the whole table, else the training table."""
    has_mark = digits.str.contains("[.,]").to_numpy(bool)
    marked = digits[has_mark & _is_number(digits, ".,")]
    if marked.empty:
        return like.decimal_mark
    if votes := _votes_for_comma(marked) or _table_votes_for_comma(sheet):
        return "," if votes > 0 else "."
    if like.decimal_mark == "," and sheet.separator != "," and sheet.version > 1:
        return ","
    # Decimals are written either to a fixed length or without trailing zeros. 1.120 beside 957 fits
    # neither style, so its point may be a thousands separator.
    uneven = marked.str.endswith("0").any() and digits[~has_mark].str.fullmatch(r"-?\d{3}").any()
    if sheet.separator == ";" or marked.str.contains(",").any() or (uneven and sheet.version > 1):
        raise UserError(
            f"In {sheet.name}, column {name!r}, row {marked.index[0]}, {marked.iloc[0]!r} could "
            "be a decimal or be in thousands. Save the table with commas between the cells, "
            "decimal points, and no thousands separators."
        )
    return "."


def _table_votes_for_comma(sheet: Sheet) -> int:
    """`_votes_for_comma` over a sample of all the table's text."""
    table = sheet.cells.select_dtypes(include=["object", "string"])
    some_rows = table.iloc[:: max(1, table.size // _TABLE_SAMPLE)].to_numpy(object).ravel()
    text = cells.filled(pd.Series([cell for cell in some_rows if isinstance(cell, str)], dtype=str))
    return _votes_for_comma(_split(text[text.str.contains(r"\d[.,]")], sheet.version).digits)


def _in_one_unit(sheet: Sheet, name: str, values: Series, written: Series) -> tuple[Series, str]:
    """Converts the cells into the column's commonest unit, and refuses those that cannot be."""
    spellings = list(written.value_counts().sort_index().sort_values(kind="stable").index[::-1])
    if len(spellings) <= 1:
        return values, spellings[0] if spellings else ""
    found = {spelling: unit_named(spelling) for spelling in spellings}
    unit = next(spelling for spelling in spellings if spelling)
    if sheet.version == 1:  # Table format 1 drops a unit and converts nothing.
        others = written.index[~written.isin(["", unit])]
        cells.refuse(sheet, name, others, f"numbers in {unit}")
        return values, unit
    if found[unit].quantity == PLAIN and len(set(found.values())) > 1:
        unit = ""
    wanted = unit_named(unit)
    factors = {
        spelling: other.size / wanted.size
        for spelling, other in found.items()
        if other.quantity == wanted.quantity
    }
    if "" in found:
        bare = (written == "").to_numpy(bool)
        factors[""] = _factor_for_bare(values[bare], values[~bare], unit)
        if math.isnan(factors[""]) and spellings[0] == "" and unit:
            cells.refuse(sheet, name, written.index[~bare], "numbers without a unit")
    converted = values * written.map(factors).astype(np.float64)
    kind = f"numbers in {unit}" if unit else "plain numbers"
    advice = "Write the whole column in one unit, with the unit in every cell or in none."
    cells.refuse(sheet, name, converted.index[converted.isna()], kind, advice)
    if changed := [spelling or "fractions" for spelling, x in factors.items() if x != 1]:
        notice(f"{sheet.name}: in column {name!r}, {some(changed)} became {kind}.")
    return converted, unit


def _factor_for_bare(bare: Series, others: Series, unit: str) -> float:
    """Returns the factor from cells without a unit to the column's unit, or NaN if unknown."""
    if not bare.any() or _is_money(unit):
        return 1.0
    if unit == "%":
        return _percent_factor(_rms(bare), _rms(others))
    if not unit:  # 295 beside 300 K is more likely a temperature that lacks its unit.
        return math.nan if 0.8 * _rms(others) < _rms(bare) < 1.25 * _rms(others) else 1.0
    return math.nan


def _factor_for_model(sheet: Sheet, name: str, values: Series, unit: str, like: Column) -> float:
    """Returns the factor that converts a new table's column to the model's training unit."""
    assert like.unit is not None
    given, wanted = unit_named(unit), unit_named(like.unit)
    trained_size = math.hypot(*like.parts.get("value", (0.0, 0.0)))
    if given == wanted or not like.parts:
        factor = 1.0
    elif not unit and like.unit == "%":
        factor = _percent_factor(_rms(values), trained_size)
    elif unit == "%" and not like.unit:
        factor = 1 / _percent_factor(trained_size, _rms(values))
    elif not unit:  # The model's unit is implied, unless it is a multiplier such as M.
        factor = math.nan if wanted.quantity == PLAIN else 1.0
    elif given.quantity == wanted.quantity:
        factor = given.size / wanted.size
    else:
        factor = 1.0 if _is_money(unit) and not like.unit else math.nan
    if math.isnan(factor):
        kind = f"numbers in {like.unit}" if like.unit else "numbers without a unit"
        advice = "Write the column as it was in the table that the model was trained on."
        cells.refuse(sheet, name, values.index, f"{kind} for this model", advice)
    if factor != 1:
        notice(
            f"{sheet.name}: column {name!r} was multiplied by {factor:.6g}, to be in the units "
            "that the model was trained in."
        )
    return factor


def _percent_factor(bare_size: float, percent_size: float) -> float:
    """100 if bare numbers are clearly fractions, 1 if they are clearly percentages, or else NaN."""
    if bare_size <= min(1, percent_size / 20):
        return 100.0
    return 1.0 if bare_size > percent_size / 5 else math.nan


def _rms(values: Series) -> float:
    """The root mean square."""
    return float(np.sqrt(np.mean(np.square(values))))


def _is_money(unit: str) -> bool:
    return re.fullmatch(CURRENCY, unit) is not None
