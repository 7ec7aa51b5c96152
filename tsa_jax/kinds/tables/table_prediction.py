"""Predicting a table's new rows from the known rows of the same tasks."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.core.types import Padded, PyTree
from tsa_jax.data.readers.spreadsheets import Sheet, read_sheet
from tsa_jax.data.tables import cells, table
from tsa_jax.data.tables.encoding import Encoding, lookup
from tsa_jax.io.text import csv_text
from tsa_jax.training.inference import COVERAGE_LEVEL, Answer

if TYPE_CHECKING:
    from tsa_jax.pipeline.predictor import Predictor

_NEW_ROWS = 64  # A task's new rows are answered in pieces of this size,
_BLOCK_ROWS = 4096  # and pieces in blocks of about this many rows.
_DIGITS = 5  # Answers keep this many digits below the leading one of the target's spread.
_NUMBER = r"[+-]?[\d.,' ]+([eE][+-]?\d+)?%?"


def predict_rows(model: "Predictor", encoding: Encoding, support: Any, rows: Any) -> pd.DataFrame:
    """Adapts to each task's known rows, and answers its new rows.

    Args:
        support: A path or a data frame of rows with their targets; None if there are none.
        rows: The same for the rows to predict. With one task, neither needs the task column.

    Returns:
        A data frame of `rows`, in order, with `prediction` and, if the method gives an
        interval, `lower90` and `upper90`; or `label`, its `probability`, and each class's.
        Then `known_rows`, and under TSA the task's `cluster`.
    """
    answer = model.answerer(_AnswerColumns(bool(encoding.classes)), stacked=True)
    return _TableCodec(model.config, encoding, answer).predict(support, rows)


@dataclasses.dataclass(frozen=True)
class _AnswerColumns:
    """What is kept of one task's answer, with a row for each query."""

    classify: bool

    def __call__(self, found: Answer) -> dict[str, jax.Array]:
        outputs = found.outputs.reshape(len(found.outputs), -1)
        columns = {"prediction": jax.nn.softmax(outputs) if self.classify else outputs}
        if found.distribution and not self.classify:
            columns["lower90"], columns["upper90"] = found.distribution.interval(COVERAGE_LEVEL)
        if found.cluster is not None:
            columns["cluster"] = jax.numpy.full(len(outputs), found.cluster)
        return columns


class _TableCodec:
    """Encodes sheets as stacked, padded tasks, and decodes their answers into columns."""

    def __init__(self, config: Config, encoding: Encoding, answer: Callable[..., PyTree]) -> None:
        self._config, self._encoding, self._answer = config, encoding, answer

    def predict(self, support: Any, rows: Any) -> pd.DataFrame:
        config, encoding = self._config, self._encoding
        expected = [config.task_column, config.target_column, *(c.name for c in encoding.columns)]
        new = read_sheet(rows, expected, config.table_format)
        if not len(new.cells):
            raise UserError(f"{new.name} has no rows to predict.")
        known = None
        if support is not None:
            known = self._known(read_sheet(support, expected, config.table_format))
        known_tasks, new_tasks = self._tasks(known, new)
        owners, tasks = pd.factorize(new_tasks)
        supports, queries = _groups(lookup(known_tasks, tasks), len(tasks)), _groups(owners)
        if known and config.order_column:
            supports = self._latest(known, supports)
        counts = np.array([len(support) for support in supports])
        if len(empty := tasks[counts == 0]):
            notice(
                f"These tasks have no known rows, so get the typical task's answer: {some(empty)}."
            )

        found = self._run(self._examples(known), supports, self._inputs(new), queries)
        if not all(np.isfinite(values).all() for values in found.values()):
            raise UserError("Adaptation diverged. Look for extreme values among the known rows.")
        answers = self._columns(found) | {"known_rows": counts[owners]}
        answers |= {"cluster": found["cluster"]} if "cluster" in found else {}
        frame = rows if isinstance(rows, pd.DataFrame) else new.cells.reset_index(drop=True)
        if taken := {name: f"{name}_given" for name in answers if name in frame.columns}:
            notice(f"To make room for the answers, columns were renamed: {some(taken.values())}.")
        return frame.rename(columns=taken).assign(**answers)

    def _known(self, sheet: Sheet) -> Sheet:
        config, classes = self._config, self._encoding.classes
        target = sheet.require(config.target_column, "the known rows' target")
        if (task := sheet.find(config.task_column)) is not None:
            named = task in map(sheet.find, config.categorical_columns)
            sheet = table.rows_with_task(sheet, task, all_are_names=named)
        return table.rows_with_target(sheet, target, bool(classes), classes, all_are_names=False)

    def _tasks(self, known: Sheet | None, new: Sheet) -> list[np.ndarray]:
        """Each row's task. A sheet may lack the column if that leaves no doubt."""
        column, sheets = self._config.task_column, [known, new]
        names: list[Any] = [None, None]
        for i, sheet in enumerate(sheets):
            if sheet and (name := sheet.find(column)):
                names[i] = cells.names(sheet.cells[name]).to_numpy(object)
        distinct = list(dict.fromkeys(x for part in names if part is not None for x in part))
        for i, sheet in enumerate(sheets):
            if names[i] is None:
                if sheet and len(distinct) > 1:
                    sheet.require(column, "needed where there are several tasks")
                names[i] = np.full(len(sheet.cells) if sheet else 0, (*distinct, "all")[0], object)
        if not distinct:
            notice(f"There is no column {column!r}, so all rows are taken to be of one task.")
        return names

    def _latest(self, known: Sheet, supports: list[np.ndarray]) -> list[np.ndarray]:
        """As in training, a task is known by its last few rows."""
        column, shots = self._config.order_column, self._config.shots
        if max(map(len, supports)) <= shots:
            return supports
        name = known.require(column, "the order of the known rows")
        times = np.nan_to_num(table.read_times(known, name, self._encoding), nan=-np.inf)
        notice(f"As in training, only each task's last {shots} known rows by {name!r} are used.")
        return [rows[np.argsort(times[rows], kind="stable")[-shots:]] for rows in supports]

    def _inputs(self, sheet: Sheet) -> np.ndarray:
        values = table.read_inputs(sheet, self._encoding)
        table.announce_gaps(values, sheet.name)
        return self._encoding.inputs(values, len(sheet.cells))

    def _examples(self, known: Sheet | None) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, and then one row of zeros to pad with."""
        encoding = self._encoding
        pair = [np.zeros((0, n), np.float32) for n in (encoding.width, len(encoding.classes) or 1)]
        if known and len(known.cells):
            target = known.require(self._config.target_column, "the known rows' target")
            like = encoding.target_column(target)
            targets, _ = table.read_targets(known, target, like, encoding.classes)
            pair = [self._inputs(known), encoding.targets(targets)]
        return np.pad(pair[0], ((0, 1), (0, 0))), np.pad(pair[1], ((0, 1), (0, 0)))

    def _run(
        self,
        examples: tuple[np.ndarray, np.ndarray],
        supports: list[np.ndarray],
        inputs: np.ndarray,
        queries: list[np.ndarray],
    ) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for known, new in _blocks(supports, queries):
            support = Padded(examples[0][known], examples[1][known], known >= 0)
            for name, values in jax.device_get(self._answer(support, inputs[new])).items():
                if name not in found:
                    found[name] = np.zeros((len(inputs), *values.shape[2:]), values.dtype)
                found[name][new[new >= 0]] = values[new >= 0]
        return found

    def _columns(self, found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        encoding = self._encoding
        if not encoding.classes:
            digits = _DIGITS - math.floor(math.log10(encoding.scale))
            return {
                name: np.round(
                    encoding.center + encoding.scale * found[name][:, 0].astype(float), digits
                )
                for name in ("prediction", "lower90", "upper90")
                if name in found
            }
        shares = found["prediction"]
        labels = np.array(encoding.classes, object)[shares.argmax(1)]
        each = {f"probability_{name}": shares[:, i] for i, name in enumerate(encoding.classes)}
        return {"label": labels, "probability": shares.max(1), **each}


def to_csv(frame: Any) -> str:
    """CSV in which a spreadsheet takes no cell for a formula. Negative numbers stay numbers."""
    frame = frame.rename(columns=lambda name: csv_text(str(name)))
    for name in frame.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]):
        text = frame[name].map(cells.decoded).astype("string").fillna("")
        frame[name] = text.where(text.str.fullmatch(_NUMBER), text.map(csv_text))
    return frame.to_csv(index=False, lineterminator="\n")


def _groups(owners: np.ndarray, count: int = 0) -> list[np.ndarray]:
    """The rows of each task, in order. An owner of -1 is no task."""
    sizes = np.bincount(owners + 1, minlength=count + 1)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])[1:]


def _blocks(
    supports: list[np.ndarray], queries: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row numbers of stacked supports and queries, padded with -1 to one of a few shapes."""
    pieces: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for support, query in zip(supports, queries, strict=True):
        size = _NEW_ROWS
        while size < len(support):
            size *= 8
        parts = np.split(query, range(size, len(query), size))
        pieces.setdefault(size, []).extend((support, part) for part in parts)
    for size, pairs in pieces.items():
        height = max(1, _BLOCK_ROWS // size)
        for start in range(0, len(pairs), height):
            block = np.full((2, height, size), -1)
            for i, (support, query) in enumerate(pairs[start : start + height]):
                block[0, i, : len(support)], block[1, i, : len(query)] = support, query
            yield block[0], block[1]
