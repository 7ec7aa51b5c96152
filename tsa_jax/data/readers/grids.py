"""Parsing delimited text, and finding the header row below any title.

A grid is a data frame of cells with numbered columns. Its index holds the row numbers that a
spreadsheet would show.
"""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason

Frame = Any  # A pandas data frame. pandas is imported only when a table is read.
Score = tuple[int, ...]
Scorer = Callable[[list[str]], Score]
"""Says how much a row of cells looks like the header. Higher is better."""

HEADER_ROWS = 50
_SEPARATORS = ",;\t|"


class Header(NamedTuple):
    """Where a table starts: how many rows are above it, and how well its first row scored."""

    above: int
    score: Score
    separator: str = ","


def find_header(rows: Sequence[Sequence[object]], scorer: Scorer) -> Header:
    """Returns the first row with the highest score as the header. `rows` must not be empty."""
    scores = [scorer([str(cell).strip() for cell in row]) for row in rows[:HEADER_ROWS]]
    return Header(scores.index(max(scores)), max(scores))


def find_text_header(text: str, scorer: Scorer) -> Header:
    """`find_header` for delimited text, with the separator that gives the best header."""
    lines = text.split("\n", HEADER_ROWS)[:HEADER_ROWS]
    lines = [line[: csv.field_size_limit() - 1] for line in lines]
    headers = []
    for separator in _SEPARATORS:
        # Each line is split alone, so that an open quote in a title does not hide the header.
        rows = [next(csv.reader([x], delimiter=separator, skipinitialspace=True)) for x in lines]
        headers.append(find_header(rows, scorer)._replace(separator=separator))
    return max(headers, key=lambda header: (header.score, -header.above))


def read_grid(text: str, name: str, header: Header) -> Frame:
    """Parses the rows from the header on into a grid of text cells, with whitespace stripped."""
    import pandas as pd

    body = text.split("\n", header.above)[-1]
    try:
        cells = pd.read_csv(
            io.StringIO("\n" * header.above + body),
            sep=header.separator,
            header=None,
            skiprows=header.above,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.EmptyDataError:
        raise UserError(f"{name} is empty.") from None
    except pd.errors.ParserError as error:
        raise UserError(_irregular(name, reason(error), header.separator)) from error
    cells.index += header.above + 1
    return cells.fillna("").apply(lambda column: column.str.strip())


def _irregular(name: str, complaint: str, separator: str) -> str:
    """Rewords an error of pandas' parser for the user."""
    if match := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", complaint):
        expected, line, found = match.groups()
        return (
            f"Line {line} of {name} has {found} cells where {expected} were expected. Put quotes "
            f"around a value that holds {separator!r}, and give every column a header."
        )
    if match := re.search(r"inside string starting at row (\d+)", complaint):
        return f"Line {int(match[1]) + 1} of {name} opens quotes that are never closed."
    return f"{name} is not a regular table: {complaint}."
