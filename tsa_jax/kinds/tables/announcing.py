"""Saying, before training, how a table was understood and how it will be tested."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from tsa_jax.core.config import Config
from tsa_jax.core.notices import counted, notice, some
from tsa_jax.data.tables.folds import known_rows
from tsa_jax.data.tables.targets import DESCRIPTIONS

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table

_log = logging.getLogger(__name__)


def announce(table: "Table", config: Config, folds: int) -> None:
    """Logs the target and the inputs, and gives notice of tasks that are too small."""
    names, known = np.array(table.tasks, object), known_rows(table, config.shots)
    lines = [f"{len(table.target):,} rows in {len(names):,} tasks. {_target(table, config)}"]
    used = [x for x in table.columns.values() if x.name not in table.private_columns]
    for kind in dict.fromkeys(column.type for column in used):
        inputs = [f"{x.name} ({x.unit})" if x.unit else x.name for x in used if x.type == kind]
        lines.append(f"Inputs of the type {kind}: {some(inputs, 12)}.")
    if table.private_columns:
        lines.append(
            "Not inputs, because each of their values belongs to one task alone: "
            f"{some(table.private_columns, 12)}."
        )
    if table.order is not None and table.version > 1:
        lines.append(
            f"Forecasts of the next {counted(config.queries, 'row')} (--queries) are tested on the "
            f"table's last {counted(folds, 'period')}, each by a model trained on earlier rows."
        )
    _log.info("%s", "\n".join(lines))
    if len(unusable := names[known == 0]):
        why = "have one row left" if table.order is None else "have no row later than another"
        notice(f"Left out the tasks that {why}: {some(unusable)}.")
    if len(small := names[(known > 0) & (known < config.shots)]):
        notice(
            f"These tasks are too small for {config.shots} known rows, so get fewer: {some(small)}."
        )


def _target(table: "Table", config: Config) -> str:
    if table.classes:
        return f"The target is one of the classes {some(table.classes, 10)}."
    unit = f", in {table.target_column.unit}" if table.target_column.unit else ""
    chosen = table.target_type and config.target_type != table.target_type
    flag = f" (--target_type={table.target_type})" if chosen else ""
    return f"The target is {DESCRIPTIONS.get(table.target_type, 'a number')}{unit}{flag}."
