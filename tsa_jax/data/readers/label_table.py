"""Parsing a CSV of image paths and labels, however a spreadsheet saved it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.data.images.image_files import has_image_name
from tsa_jax.data.images.splits import UNSPLIT, split_named
from tsa_jax.data.readers import grids
from tsa_jax.io.text import composed, csv_text

# Header names without case or punctuation, the likeliest first.
_PATH = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "imagefile", "imagefilename"),
    *("imagename", "file", "fname", "image", "img", "photo", "imageid", "id"),
)
_LABEL = (
    *("label", "labelname", "classlabel", "classname", "class", "category", "species"),
    *("target", "classid", "labelid"),
)
_SPLIT = ("split", "set", "subset", "partition", "dataset")

_Lines = list[tuple[int, list[str]]]


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str


class _Columns(NamedTuple):
    path: int
    label: int
    split: int | None = None


def parse(text: str, name: str) -> list[Row] | None:
    """The rows of a table, or None if it has no columns of paths and labels."""
    text = composed(text)
    start = grids.find_text_header(text, _score)
    named, has_path = start.score
    if not (named or has_path):
        return None
    # Rows may end with more separators than the header does.
    text = re.sub(rf"[ {re.escape(start.separator)}]+$", "", text, flags=re.MULTILINE)
    grid = grids.read_grid(text, name, start)
    lines = [(row[0], cells) for row in grid.itertuples() if (cells := _cells(row[1:]))]
    first = lines[0][1]
    if columns := _header(first):
        return _rows(lines[1:], columns, first, name)
    path = 0 if has_image_name(first[0]) else 1
    rows = _rows(lines, _Columns(path, 1 - path), first, name)
    return None if all(split_named(row.label) for row in rows) else rows


def _score(row: list[str]) -> grids.Score:
    """Scores a row as the table's first: is it a known header, or an image path and a label?"""
    cells = _cells(row)
    return _header(cells) is not None, len(cells) == 2 and sum(map(has_image_name, cells)) == 1


def _cells(row: Sequence[str]) -> list[str]:
    """A row's cells, without the empty ones at its end."""
    cells = [_cell(cell) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _cell(cell: str) -> str:
    """Strips whitespace, and the `="..."` or `'` that spreadsheets use to mark a cell as text."""
    cell = cell.replace("\u200b", "").strip()
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    return cell[1:] if cell.startswith("'") and csv_text(cell[1:]) == cell else cell


def _header(cells: Sequence[str]) -> _Columns | None:
    """Finds the path, label and split columns by name, or returns None if this is no header."""
    plain = [re.sub(r"[\W_]", "", cell.casefold()).removesuffix("s") for cell in cells]

    def column(names: Sequence[str]) -> int | None:
        stems = (name.removesuffix("s") for name in names)
        return next((plain.index(stem) for stem in stems if stem in plain), None)

    path, label = column(_PATH), column(_LABEL)
    return None if path is None or label is None else _Columns(path, label, column(_SPLIT))


def _rows(lines: _Lines, columns: _Columns, first: list[str], name: str) -> list[Row]:
    rows = []
    for line, cells in lines:
        padded = cells + [""] * len(first)
        path, label = padded[columns.path], padded[columns.label]
        comment = cells[0].startswith("#") and len(cells) == 1 and not has_image_name(path)
        if comment or _header(cells) == columns:  # Joined files repeat their header.
            continue
        where = f"Line {line} of {name}"
        if "\n" in path + label:
            raise UserError(f"{where} has a line break in a path or label. Check its quotes.")
        if not path or not label or re.fullmatch(r"#N/A|#[A-Z/0]+[!?]", label):
            lacks = f"no label for {path!r}" if path else "no path"
            raise UserError(f"{where} has {lacks}. Fill it in, or remove the row.")
        split: str | None = UNSPLIT
        if columns.split is not None:
            split = split_named(padded[columns.split])
            if split is None:
                raise UserError(
                    f"{where} has the split {padded[columns.split]!r}. Use train, val or test, or "
                    f"rename the column {first[columns.split]!r} if it means something else."
                )
        rows.append(Row(line, path, label, split or UNSPLIT))
    if not rows:
        raise UserError(f"{name} has a header but no rows. Add a row for each image.")
    return rows
