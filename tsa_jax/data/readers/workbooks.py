"""The table in an Excel or OpenDocument workbook."""

import pathlib
from typing import Any

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.data.readers import grids
from tsa_jax.data.readers.grids import Frame

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_EXACT_INTEGERS = 2**53  # A workbook stores every number as a float64.


def read_grid(path: pathlib.Path, scorer: grids.Scorer) -> Frame:
    """The cells from the header on, of the sheet with the best header. They keep their types."""
    import pandas as pd

    with pd.ExcelFile(path, engine="calamine") as workbook:
        sheets = pd.read_excel(
            workbook, sheet_name=None, header=None, dtype=object, na_filter=False
        )
        title, above = _choose(sheets, str(path), scorer)
        merged = []
        if path.suffix.lower() != ".ods":  # Its merged cells cannot be read.
            sheet = workbook.book.get_sheet_by_name(title, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
    cells = sheets[title].to_numpy(object, copy=True)
    for (top, left), (bottom, _) in merged:  # A cell that is merged over rows belongs to them all.
        if above < top < len(cells) and left < cells.shape[1]:
            cells[top : bottom + 1, left] = cells[top, left]
    rows = [[_plain(cell) for cell in row] for row in cells[above:]]
    return pd.DataFrame(rows, range(above + 1, len(cells) + 1), dtype=object)


def _choose(sheets: dict[str, Frame], name: str, scorer: grids.Scorer) -> tuple[str, int]:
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


def _plain(cell: Any) -> Any:
    """A cell without padding, and without digits that the workbook never stored."""
    if isinstance(cell, int) and abs(cell) > _EXACT_INTEGERS:
        return repr(float(cell))
    return cell.strip() if isinstance(cell, str) else cell
