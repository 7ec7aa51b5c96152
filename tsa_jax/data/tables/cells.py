"""A column's cells as text: detecting missing values, normalizing names, reporting bad cells."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import some
from tsa_jax.data.readers.spreadsheets import TABLE_FORMAT, Series, Sheet

# What programs write for a missing name. Letter case counts, since `Na` is sodium.
MISSING_NAMES = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "--", "?", ".")
_SAMPLE = 2000  # About this many cells are sampled to infer a column's type.
_COMMON_ROWS, _COMMON_SHARE = 5, 0.1
_CORRECT = (
    "Correct or empty those cells. If the column holds names, train with it in "
    "--categorical_columns."
)


def text(cells: Series) -> Series:
    """Converts cells to text and strips whitespace. A null gives `""`."""
    if cells.dtype == object and pd.api.types.infer_dtype(cells) in ("bytes", "mixed"):
        cells = cells.map(decoded)
    return cells.astype("string[pyarrow]").fillna("").str.strip()


def decoded(cell: object) -> object:
    """Bytes as text, in which those that are not UTF-8 are escaped. Any other cell is unchanged."""
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell


def filled(cells: Series) -> Series:
    """Returns the text of the cells that are neither empty nor a missing-value marker like `NA`."""
    found = text(cells)
    if found.str.contains(r"[^ -~]").any():
        found = found.str.normalize("NFKC")
    return found[~found.str.lower().isin(_MISSING)]


def is_filled(cells: Series) -> np.ndarray:
    """Which cells are among those that `filled` gives."""
    return cells.index.isin(filled(cells).index)


def sample(cells: Series) -> Series:
    """Returns an evenly spaced sample of the filled cells."""
    found = filled(cells)
    return found.iloc[:: max(1, len(found) // _SAMPLE)]


def names(cells: Series) -> Series:
    """Reads cells as identifiers, so that `007` stays `007`. Only an empty cell gives `""`."""
    found = text(cells).str.normalize("NFC")
    return found.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)  # Whole numbers held as floats.


def categories(cells: Series, cased: Sequence[str] = (), version: int = TABLE_FORMAT) -> Series:
    """Reads cells as categories, ignoring letter case, spacing and a final full stop.

    Args:
        cased: The names that keep their letter case, as `cased_names` finds them.
    """
    codes, distinct = pd.factorize(names(cells))
    spelt = pd.Series(distinct, dtype=str).str.normalize("NFKC")
    spelt = spelt.str.replace(r"\s+", " ", regex=True).str.replace("’", "'")
    if version > 1:
        spelt = spelt.str.replace(r"([^\s.])\.$", r"\1", regex=True)
    folded = spelt.str.casefold()
    found = folded.mask(folded.isin(cased), spelt)
    return pd.Series(found.to_numpy(object)[codes], cells.index, dtype=object)


def cased_names(cells: Series, tasks: np.ndarray) -> list[str]:
    """Returns the categories, in lower case, whose letter case carries meaning.

    That is so if two spellings are each common and occur in several tasks, as with the genotypes
    AA, Aa and aa. A rare spelling is taken for a typo, and so is a capitalized ordinary word.
    """
    folded = categories(cells)
    spelt = categories(cells, pd.unique(folded))
    if spelt.nunique() == folded.nunique():
        return []
    rows = pd.DataFrame({"name": folded, "spelling": spelt, "task": tasks})
    counts = rows.groupby(["name", "spelling"]).task.agg(["size", "nunique"]).reset_index()
    most = counts.groupby("name")["size"].transform("max")
    common = (counts["size"] >= np.maximum(_COMMON_ROWS, _COMMON_SHARE * most)) & (
        counts["nunique"] > 1
    )
    return [
        name
        for name, spellings in counts[common].groupby("name").spelling
        if len(spellings) > 1 and not _is_plain_word(name, spellings)
    ]


def refuse(sheet: Sheet, column: str, rows: Series, kind: str, advice: str = _CORRECT) -> None:
    """Raises an error that shows the cells at `rows`, unless `rows` is empty.

    Args:
        rows: The row numbers of the cells that do not fit the column.
        kind: What the column should hold, such as "dates".
        advice: The remedy that ends the message.
    """
    if len(rows):
        bad = sheet.cells[column][rows[:5]]
        shown = ", ".join(f"row {row} has {str(cell)[:40]!r}" for row, cell in bad.items())
        more = f", and rows {some(rows[5:])} are like them" if len(rows) > 5 else ""
        raise UserError(
            f"In {sheet.name}, column {column!r} holds {kind}, but {shown}{more}. {advice}"
        )


def _is_plain_word(name: str, spellings: Series) -> bool:
    """Whether these are only the usual ways to write a word, such as rain, Rain and RAIN."""
    usual = {name, name.capitalize(), name.title(), name.upper()}
    return (len(name) > 3 or name in ("yes", "no")) and set(spellings) <= usual
