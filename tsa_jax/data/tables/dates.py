"""Parsing a column of dates, times or periods. Ambiguous cells raise an error."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from tsa_jax.core.errors import UserError
from tsa_jax.data.readers.spreadsheets import Series, Sheet
from tsa_jax.data.tables import cells
from tsa_jax.data.tables.encoding import Column

# Patterns are for text in upper case.
_MONTH = (
    r"(?:JAN(?:UARY)?|FEB(?:RUARY)?|MAR(?:CH)?|APR(?:IL)?|MAY|JUNE?|JULY?|AUG(?:UST)?"
    r"|SEP(?:T|TEMBER)?|OCT(?:OBER)?|NOV(?:EMBER)?|DEC(?:EMBER)?)\.?"
)
_YEAR_LAST = r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d\d)\b"
_DATE = (
    rf"(\d{{4}}-\d\d|\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR_LAST}|(\d\d?[ -])?{_MONTH}[ -]\d{{4}}"
    rf"|\d\d?[ -]{_MONTH}[ -]\d\d|{_MONTH} \d\d?,? \d{{4}})([ T,]+\d\d?:.*)?"
)
_YEAR = r"(?:19|20)\d\d"
_MONTH_AND_YEAR = rf"^({_MONTH})(?:[ -]| ?')(\d\d)$"
_WEEK = rf"^({_YEAR})[ -]?W(\d\d?)(?:-([1-7]))?$"
_SHORT_YEAR = rf"^(\d\d?[-/.]\d\d?[-/.]|\d\d?[ -]{_MONTH}[ -])(\d\d)\b"
_ZONE = r"^(.*\d:\d\d[\d:.]*(?: ?[AP]M)?) ?(?:(?:GMT|UTC)? ?([+-])(\d\d?):?(\d\d)?|(Z|GMT|UTC))$"
# (pattern, replacement) pairs that rewrite other formats into one that `_DATE` matches. A period,
# such as a quarter, becomes its first day.
_REWRITES = (
    (r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*\.?,? ", ""),
    (r"(\d)(?:ST|ND|RD|TH)\b", r"\1"),
    (rf"^(\d\d?)\.?[ /]?({_MONTH})[ /,]{{0,2}}(\d{{4}}|\d\d)\b", r"\1-\2-\3"),
    (rf"^({_MONTH})[ -](\d\d?),?[ -](\d{{4}}|\d\d)\b", r"\2-\1-\3"),
    (rf"^({_YEAR})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (rf"^({_YEAR})[ -]({_MONTH})[ -](\d\d?)\b", r"\3-\2-\1"),
    (rf"^({_YEAR})[ -]({_MONTH})$", r"\2 \1"),
    (rf"^({_YEAR})[M/](\d\d?)$", r"\1-\2-1"),
    (rf"^(\d\d?)[/-]({_YEAR})$", r"\2-\1-1"),
    (rf"^([QH][1-4])[ /-]?({_YEAR})$", r"\2\1"),
    (rf"^({_YEAR})[ /-]?Q([1-4])$", lambda match: f"{match[1]}-{3 * int(match[2]) - 2}-1"),
    (rf"^({_YEAR})[ /-]?H([12])$", lambda match: f"{match[1]}-{6 * int(match[2]) - 5}-1"),
    (_WEEK, lambda match: _day_of_week(match)),
    (r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1"),
)
_EPOCH = pd.Timestamp(0, unit="s")
_SERIAL_OF_EPOCH = 25569  # Spreadsheets count days from the end of 1899.
_DATE_WORDS = r"date|day|time|timestamp|datetime|week|month|period|datum|fecha|dt"
LOCAL = "local"  # The zone of a column that has several offsets from UTC, and no name for them.


class Dates(NamedTuple):
    """A column as days since 1970, with NaN for missing cells.

    Attributes:
        local: In local time, which gives the weekday and the hour.
        universal: In UTC, which puts rows in order. Times without a zone are as in `local`.
        column: The column's description, with the day order and time zone that were detected.
    """

    local: np.ndarray
    universal: np.ndarray
    column: Column


def holds_dates(sample: Series, version: int) -> bool:
    """Whether most of these cells, which are text, are dates or periods."""
    text = sample.str.upper()
    text = _usual_spelling(text) if version > 1 else text
    return bool(text.str.fullmatch(_DATE).mean() >= 0.5)


def is_named_like_a_date(name: str) -> bool:
    """True for `day` and `OrderDate`, but not for `steps_per_day`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return "per" not in words and any(re.fullmatch(_DATE_WORDS, word) for word in words)


def from_numbers(numbers: Series) -> Series:
    """Converts numbers to the dates that they encode, or to NaT.

    The forms have ranges that do not overlap: a spreadsheet's serial number, yyyymm, yyyymmdd, and
    seconds or milliseconds since 1970.
    """
    serial = (numbers.where(numbers.between(20_000, 60_000)) - _SERIAL_OF_EPOCH) * 86_400
    seconds = serial.round().fillna(numbers.where(numbers.between(5e8, 4e9)))
    seconds = seconds.fillna(numbers.where(numbers.between(5e11, 4e12)) / 1000)
    stamps = pd.to_datetime((seconds * 1000).round(), unit="ms")
    digits = numbers.mask(numbers.between(190_001, 210_012), numbers * 100 + 1)
    digits = digits[digits.between(19_000_101, 21_001_231) & (numbers % 1 == 0)]
    days = pd.to_datetime(digits.astype(int).astype(str), format="%Y%m%d", errors="coerce")
    return stamps.fillna(days.astype(stamps.dtype))


def read_dates(sheet: Sheet, name: str, like: Column) -> Dates:
    """Reads a column of dates.

    Args:
        like: The column's description. A trained model's resolves ambiguous dates like 01/02/2024.
    """
    column, zone = sheet.cells[name], None
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    if pd.api.types.is_datetime64_any_dtype(column):
        stamps = pd.to_datetime(column)
        local, zone = stamps.dt.tz_localize(None), stamps.dt.tz
        universal = stamps.dt.tz_convert(None) if zone else local
        offsets = ((local - universal) / pd.Timedelta(minutes=1)).where(local.notna() & bool(zone))
    else:
        local, offsets, like = _parse(sheet, name, like)
        universal = local - pd.to_timedelta(offsets.fillna(0).astype(int), "min").dt.as_unit("s")
    if sheet.version == 1:
        local = universal
    elif like.parts:
        local = _in_zone_of_model(sheet, name, local, universal, offsets, like.zone)
    else:
        like = like._replace(zone=getattr(zone, "key", None) or _zone_name(local, offsets))

    def in_days(stamps: Series) -> np.ndarray:
        days = (stamps - _EPOCH) / pd.Timedelta(days=1)
        return days.reindex(column.index).to_numpy(np.float64, na_value=np.nan)

    return Dates(in_days(local), in_days(universal), like)


def _parse(sheet: Sheet, name: str, like: Column) -> tuple[Series, Series, Column]:
    """The filled cells as local times, and their offsets from UTC in minutes, or NaN."""
    filled = cells.filled(sheet.cells[name])
    codes, distinct = pd.factorize(filled)
    text = pd.Series(distinct, dtype="string[pyarrow]").str.upper()

    def rows(chosen: Series) -> Series:
        return filled.index[chosen.to_numpy(bool)[codes]]

    offsets = pd.Series(np.nan, text.index)
    if sheet.version > 1:
        text = _usual_spelling(_numbers_as_dates(text))
    cells.refuse(sheet, name, rows(~text.str.fullmatch(_DATE)), "dates")
    if sheet.version > 1:
        text, offsets = _without_zones(text)

    parts = text[text.str.match(_YEAR_LAST)].str.extract(_YEAR_LAST).astype(int)
    first, second = (parts[0] > 12).any(), (parts[1] > 12).any()
    if first and second:
        raise UserError(
            f"In {sheet.name}, column {name!r}, some dates start with the day and some with the "
            "month. Write dates like 2024-01-31."
        )
    like = like._replace(day_first=bool(first)) if first or second else like
    if like.day_first is None and (parts[0] != parts[1]).any():
        row = rows(text.str.match(_YEAR_LAST))[0]
        raise UserError(
            f"In {sheet.name}, column {name!r}, the day and the month cannot be told apart, "
            f"as in row {row}: {filled[row]!r}. Write dates like 2024-01-31."
        )
    text = _with_centuries(sheet, name, text, like)
    order = r"\3-\2-\1" if like.day_first else r"\3-\1-\2"
    text = text.str.replace(f"^{_YEAR_LAST}", order, regex=True).astype(object)
    stamps = pd.to_datetime(text, format="mixed", errors="coerce", utc=True).dt.tz_localize(None)
    cells.refuse(sheet, name, rows(stamps.isna()), "dates")
    return (
        stamps.iloc[codes].set_axis(filled.index),
        offsets.iloc[codes].set_axis(filled.index),
        like,
    )


def _numbers_as_dates(text: Series) -> Series:
    numbers = text[text.str.fullmatch(r"\d+([.,]\d+)?")].str.replace(",", ".").astype(np.float64)
    stamps = from_numbers(numbers).dropna()
    return text.mask(text.index.isin(stamps.index), stamps.astype(str))


def _usual_spelling(text: Series) -> Series:
    """Rewrites the dates and periods that `_DATE` does not match as they are."""
    usual = text.str.fullmatch(_DATE).to_numpy(bool)
    others = text[~usual]
    for pattern, replacement in _REWRITES:
        others = others.str.replace(pattern, replacement, regex=True)
    # Spreadsheets show January 2024 as Jan-24. But if there are few months and many different
    # numbers, the numbers are days.
    parts = others.str.extract(_MONTH_AND_YEAR).dropna()
    count = parts[1].nunique()
    if parts[1].astype(int).max() > 31 or count <= min(27, 3 * parts[0].nunique()):
        others = others.str.replace(_MONTH_AND_YEAR, r"1-\1-\2", regex=True)
    return text.where(usual, others)


def _day_of_week(match: re.Match[str]) -> str:
    """The date of an ISO week, which starts on Monday. A week that does not exist is left as is."""
    try:
        return str(datetime.date.fromisocalendar(int(match[1]), int(match[2]), int(match[3] or 1)))
    except ValueError:
        return match[0]


def _without_zones(text: Series) -> tuple[Series, Series]:
    """Splits off UTC offsets, in minutes. pandas would read GMT+2 as two hours behind UTC."""
    parts = text[text.str.contains(r":.*[-+ZTC]")].str.extract(_ZONE).dropna(subset=0)
    parts = parts.replace("", None)
    hours, minutes = (parts[i].fillna("0").astype(int) for i in (2, 3))
    signs = np.where(parts[1].fillna("+") == "-", -1.0, 1.0)
    offsets = (signs * (60 * hours + minutes)).reindex(text.index)
    return text.mask(offsets.notna(), parts[0]), offsets


def _with_centuries(sheet: Sheet, name: str, text: Series, like: Column) -> Series:
    """Expands two-digit years to 1950 to 2049, unless a model's own dates are far from that."""
    # Table format 1 starts at 1969, and leaves dates with month names to pandas.
    if sheet.version == 1:
        pattern, earliest = r"^(\d\d?[-/.]\d\d?[-/.])(\d\d)\b", 1969
    else:
        pattern, earliest = _SHORT_YEAR, 1950
    short = text[text.str.match(pattern)]
    if short.empty:
        return text
    years = earliest + (short.str.extract(pattern)[1].astype(int) - earliest) % 100
    if sheet.version > 1 and "value" in like.parts:
        gaps = years - (1970 + like.parts["value"][0] / 365.2425)
        years -= 100 * np.sign(gaps).astype(int) * (gaps.abs() > 60)
    if sheet.version > 1 and years.max() - years.min() > 90:
        early, late = short[years.idxmin()], short[years.idxmax()]
        raise UserError(
            f"In {sheet.name}, column {name!r}, it is not clear whether {early!r} and {late!r} are "
            "in the same century. Write dates like 2024-01-31."
        )
    full = dict(zip(years % 100, years, strict=True))
    return text.str.replace(pattern, lambda match: f"{match[1]}{full[int(match[2])]}", regex=True)


def _zone_name(local: Series, offsets: Series) -> str:
    """Names the time zone of a training column from its UTC offsets; empty if it has none."""
    distinct = offsets.dropna().unique()
    if len(distinct) > 1:
        return "" if 0 in distinct else LOCAL
    known = local.dropna()
    if not len(distinct) or (distinct[0] == 0 and (known == known.dt.normalize()).all()):
        return ""
    return str(datetime.timezone(datetime.timedelta(minutes=distinct[0])))


def _in_zone_of_model(
    sheet: Sheet, name: str, local: Series, universal: Series, offsets: Series, zone: str
) -> Series:
    """Returns the local times of new rows, as the model should see them.

    If the model was trained on UTC times, or the new rows are in UTC, they are converted to the
    model's zone. Otherwise they keep their own local time.
    """
    zoned = offsets.dropna()
    if not zone or zoned.empty or (zone != "UTC" and zoned.any()):
        return local
    if zone == LOCAL:
        advice = "Give these times in local time and not in UTC, so that the weekday is right."
        cells.refuse(sheet, name, zoned.index, "local times for this model", advice)
    moved = universal.dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None)
    return moved.where(offsets.notna(), local)
