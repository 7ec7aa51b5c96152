"""Remembering which tasks and dates a table's model has seen, so that it is not tested on them."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, some
from tsa_jax.data.tables.encoding import Encoding
from tsa_jax.data.tables.folds import ALWAYS, Fold, known_rows, tasks_between
from tsa_jax.io.results import Record

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

_UNGUESSABLE_BITS = 64


def notes(table: "Table", fold: Fold) -> Record:
    """Hashes of the tasks that were trained or validated on; and in a forecast, the last time."""
    seen = np.union1d(fold.tasks["train"], fold.tasks["val"])
    hashes = _task_hashes(table, fold.encoding)
    found: Record = {
        "seen": sorted(hashes[seen].ravel().tolist()),
        "shareable": sorted(hashes[seen[_hard_to_guess(table, seen)], 1].tolist()),
    }
    if fold.periods and table.order is not None:
        found["last_time"] = float(table.order[fold.rows(table, "val")].max())
    return found


def unseen_fold(table: "Table", encoding: Encoding, stored: Record) -> Fold:
    """The part of another table on which a model with these `stored` notes can be tested.

    For a forecast that is its rows after the model's last. Otherwise, or if it has none, it is the
    tasks that the model does not know again.
    """
    none, periods = np.zeros(0, int), None
    if "last_time" in stored:
        later = float(np.nextafter(stored["last_time"], np.inf)), np.inf
        if len(test := tasks_between(table, *later)) >= 2:
            periods = {"train": ALWAYS, "val": ALWAYS, "test": later}
            return Fold({"train": none, "val": none, "test": test}, encoding, periods)
        notice(
            f"{table.name} has too few rows after those that the model was trained on, so it is "
            "tested on other tasks at the same dates. Later dates may be harder."
        )
        periods = dict.fromkeys(("train", "val", "test"), ALWAYS)
    met = np.isin(_task_hashes(table, encoding), stored["seen"]).any(axis=1)
    if stored.get("exported"):
        notice(
            "An exported model does not know the names of its training tasks, so it can leave "
            "out only large tasks whose rows are unchanged. Take any others out of the table, "
            "or give the run as --workdir."
        )
    test = np.flatnonzero(~met & (known_rows(table, 1) > 0))
    if len(test) < 2:
        raise UserError(
            f"{table.name} has under two tasks that the model was not trained on. If they are "
            "other tasks with the same names, rename them."
        )
    if met.any():
        names = np.array(table.tasks, object)[met]
        notice(f"Left out the tasks that the model was trained on: {some(names)}.")
    return Fold({"train": none, "val": none, "test": test}, encoding, periods)


def _hard_to_guess(table: "Table", tasks: np.ndarray) -> np.ndarray:
    """Whether each task's targets are too varied to be found from their hash by trying them all."""
    bits = []
    for task in tasks:
        targets = table.target[table.starts[task] : table.starts[task + 1]]
        counts = np.unique(targets, return_counts=True)[1]
        bits.append(-np.sum(counts * np.log2(counts / len(targets))))
    return np.array(bits) >= _UNGUESSABLE_BITS


def _task_hashes(table: "Table", encoding: Encoding) -> np.ndarray:
    """`[tasks, 2]`: hashes of each task's name and of its rows, by which a model knows it again."""
    names = (hashlib.blake2b(name.encode(), digest_size=6).hexdigest() for name in table.tasks)
    contents = table.contents([column.name for column in encoding.columns if column.width])
    return np.array([(name, f"{x:016x}") for name, x in zip(names, contents, strict=True)])
