"""Reading a table from delimited text, a workbook, Parquet or a data frame, with raw cells."""

import collections
import contextlib
import difflib
import functools
import os
import pathlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tsa_jax.core.config import TABLE_FORMAT
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, reason, some
from tsa_jax.data.readers import grids
from tsa_jax.data.readers.grids import Frame
from tsa_jax.io.text import decode_text

Series = Any

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET, *WORKBOOKS)
_EXACT_INTEGERS = 2**53  # A workbook stores every number as a float64.


class Sheet(NamedTuple):
    """Named columns of cells.

    Attributes:
        cells: A text file's cells are all text. The index holds the row numbers that a
            spreadsheet shows, or counts from 1 for Parquet and data frames.
        name: What messages call it.
        separator: The delimiter, if it came from a text file.
        has_nulls: Whether the format has a null of its own, so that no word stands for one.
        version: The rules by which cells are read, which `--table_format` records. A model must
            read new rows as it read those that it was trained on, even after the rules improve.
    """

    cells: Frame
    name: str
    separator: str = ","
    has_nulls: bool = False
    version: int = TABLE_FORMAT

    def find(self, column: str) -> str | None:
        """This sheet's spelling of `column`. Letter case, spaces and underscores may differ."""
        if column in self.cells.columns:
            return column
        found = [name for name in self.cells.columns if column_key(name) == column_key(column)]
        if len(found) > 1:
            raise UserError(f"In {self.name}, {column!r} could be any of {some(map(repr, found))}.")
        return found[0] if found else None

    def require(self, column: str, purpose: str) -> str:
        """Like `find`, but raises an error that suggests the nearest name if it is missing."""
        if (found := self.find(column)) is not None:
            return found
        names = {column_key(name): name for name in self.cells.columns}
        near = difflib.get_close_matches(column_key(column), names, 1)
        hint = f" Did you mean {names[near[0]]!r}?" if near else ""
        raise UserError(
            f"{self.name} has no column {column!r} ({purpose}).{hint} "
            f"Its columns are {some(self.cells.columns, 40)}."
        )

    def rows(self, chosen: Any) -> "Sheet":
        """The rows where the boolean array `chosen` is true."""
        return self if chosen.all() else self._replace(cells=self.cells[chosen])


def column_key(name: str) -> str:
    """Normalizes a column name, ignoring case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_frame(source: Any) -> bool:
    """Whether `source` is a data frame, without importing pandas."""
    return hasattr(source, "columns") and hasattr(source, "iloc")


def read_sheet(source: Any, expected: Sequence[str] = (), version: int = TABLE_FORMAT) -> Sheet:
    """Reads a path or a data frame. The header is the row with the most `expected` names."""
    if is_frame(source):
        sheet = _from_frame(source, "the data frame")
    elif isinstance(source, str | os.PathLike):
        scorer = functools.partial(_header_score, {column_key(name) for name in expected})
        sheet = _from_file(pathlib.Path(source).expanduser(), scorer)
    else:
        raise UserError(f"A table is a path or a pandas data frame, not {type(source).__name__}.")
    counts = collections.Counter(sheet.cells.columns)
    if twice := [repr(name) for name, count in counts.items() if count > 1]:
        raise UserError(f"{sheet.name} has more than one column called {some(twice)}. Rename them.")
    if not counts:
        raise UserError(f"{sheet.name} is empty.")
    return sheet._replace(version=version)


def _header_score(expected: set[str], cells: list[str]) -> grids.Score:
    """Scores a row as the header: its expected names, then its cells that contain a letter."""
    names = [column_key(cell) for cell in cells if re.search(r"[^\W\d]", cell)]
    return len(expected.intersection(names)), len(names)


def _from_file(path: pathlib.Path, scorer: grids.Scorer) -> Sheet:
    import pandas as pd

    suffix = path.suffix.lower()
    if suffix == ".numbers":
        raise UserError(f"{path} is a Numbers file. Export it to Excel or CSV, and give that file.")
    if suffix in WORKBOOKS:
        with _reading(path, "a workbook"):
            grid = _workbook_grid(path, scorer)
        cells = _under_header(grid, str(path))
        cells = cells.map(lambda cell: None if cell == "" else cell)
        return Sheet(cells.convert_dtypes(), str(path))
    if suffix in PARQUET:
        with _reading(path, "Parquet"):
            # NumPy's types would turn long whole numbers into floats if one of them is null.
            frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
        return _from_frame(frame, str(path))
    with (
        _reading(path, "a table"),
        pd.io.common.get_handle(path, "rb", compression="infer", is_text=False) as opened,
    ):
        data = opened.handle.read()
    text = decode_text(data, str(path))
    header = grids.find_text_header(text, scorer)
    cells = _under_header(grids.read_grid(text, str(path), header), str(path))
    return Sheet(cells, str(path), header.separator)


@contextlib.contextmanager
def _reading(path: pathlib.Path, kind: str) -> Iterator[None]:
    """Names the file in an error. Each parser and each compression has error types of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"Cannot read {path} as {kind}: {reason(error)}.") from error


def _from_frame(frame: Frame, name: str) -> Sheet:
    levels = [n for n in frame.index.names if n is not None and n not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    frame = frame.set_axis(range(1, len(frame) + 1))
    frame = frame.set_axis([str(column).strip() for column in frame.columns], axis=1)
    return Sheet(frame, name, has_nulls=True)


def _under_header(grid: Frame, name: str) -> Frame:
    """Names a grid's columns by its first row, and drops empty rows and unnamed columns."""
    header, cells = grid.iloc[0], grid.iloc[1:]
    # Joined files repeat their header.
    cells = cells[(cells != "").any(axis=1) & (cells != header).any(axis=1)]
    if nameless := [i + 1 for i in cells if header[i] == "" and (cells[i] != "").any()]:
        notice(f"{name}: left out the columns with no name, which are number {some(nameless)}.")
    return cells.loc[:, header != ""].set_axis([str(x) for x in header[header != ""]], axis=1)


def _workbook_grid(path: pathlib.Path, scorer: grids.Scorer) -> Frame:
    """Reads the worksheet with the best header, from that header on. Cells keep their types."""
    import pandas as pd

    with pd.ExcelFile(path, engine="calamine") as workbook:
        sheets = pd.read_excel(
            workbook, sheet_name=None, header=None, dtype=object, na_filter=False
        )
        title, above = _choose_worksheet(sheets, str(path), scorer)
        merged = []
        if path.suffix.lower() != ".ods":  # Its merged cells cannot be read.
            sheet = workbook.book.get_sheet_by_name(title, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
    cells = sheets[title].to_numpy(object, copy=True)
    for (top, left), (bottom, _) in merged:  # A cell that is merged over rows belongs to them all.
        if above < top < len(cells) and left < cells.shape[1]:
            cells[top : bottom + 1, left] = cells[top, left]
    rows = [[_clean_cell(cell) for cell in row] for row in cells[above:]]
    return pd.DataFrame(rows, range(above + 1, len(cells) + 1), dtype=object)


def _choose_worksheet(sheets: dict[str, Frame], name: str, scorer: grids.Scorer) -> tuple[str, int]:
    """The title of the sheet that holds the table, and the number of rows above its header."""
    headers = {
        title: grids.find_header(sheet.head(grids.HEADER_ROWS).to_numpy().tolist(), scorer)
        for title, sheet in sheets.items()
        if not sheet.empty
    }
    if not headers:
        raise UserError(f"{name} is empty.")
    best = max(header.score for header in headers.values())
    title, *equals = (title for title, header in headers.items() if header.score == best)
    if best[0]:  # Some of the expected columns were found.
        if equals:
            raise UserError(
                f"{name} has a table on each of the sheets {some(map(repr, [title, *equals]))}. "
                "Put all the rows on one sheet, or save the one that you mean as its own file."
            )
        if others := [x for x in headers if x != title and headers[x].score[0] == best[0]]:
            notice(f"{name}: read the sheet {title!r}, and not {some(map(repr, others))}.")
    return title, headers[title].above


def _clean_cell(cell: Any) -> Any:
    """Strips text, and writes a huge integer as the rounded float that the workbook stored."""
    if isinstance(cell, int) and abs(cell) > _EXACT_INTEGERS:
        return repr(float(cell))
    return cell.strip() if isinstance(cell, str) else cell
