"""A user's table as a kind of task: one column names the task, and another is to be predicted."""

import copy
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tsa_jax.core.config import Config, PartialConfig, TableSettings
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import cross_entropy, mean_squared_error
from tsa_jax.core.notices import notice, some
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Padded, TaskSource
from tsa_jax.data.readers.spreadsheets import PARQUET, WORKBOOKS, is_frame, read_sheet
from tsa_jax.data.tables.encoding import Encoding
from tsa_jax.data.tables.table_episodes import Fold, TableTasks, known_rows, split_tasks
from tsa_jax.kinds.kind import SPLITS, Contender, Problem, Record, Scores, TaskKind
from tsa_jax.kinds.tables import table_scoring
from tsa_jax.kinds.tables.metrics import choose_metric

if TYPE_CHECKING:
    from tsa_jax.data.tables.table import Table
    from tsa_jax.pipeline.predictor import Predictor

NOTES_VERSION = 2
_FEW_TASKS, _FOLDS = 300, 5
_ROWS_A_STEP, _STEPS = 50, (300, 3000)  # Longer training learns a small table by heart.
_UNGUESSABLE_BITS = 64
_ONLY_FOR_TABLES = (*PARQUET, *WORKBOOKS, ".csv.gz", ".tsv.gz")  # A CSV may list images.
_READING = ("ignore_columns", "categorical_columns", "order_column", "target_type")
_log = logging.getLogger(__name__)


class Tables(TaskKind):
    """Regression or classification on the rows of a table.

    Attributes:
        fold: The split that this instance trains on.
        all_folds: The splits of cross-validation; none if `fold` has test tasks of its own.
        metric: What is reported. Training validates on the loss, which is steadier.
    """

    name = "tables"
    method = "tsa_mixed_effects"
    settings = TableSettings

    def __init__(
        self, dataset: Sequence[Any], given: PartialConfig, trained: Record | None
    ) -> None:
        from tsa_jax.data.tables.table import read_table

        source, columns = _source(dataset, given), (given.task_column, given.target_column)
        self._notes = notes = trained["notes"] if trained else {}
        like = stored_encoding(notes) if trained else None
        options = {name: getattr(given, name) for name in _READING if name in given}
        version = given.table_format
        self.table = table = read_table(
            source, *columns, **options, table_format=version, like=like
        )
        self.facts = {"table_format": version}
        if not is_frame(source):
            self.facts["dataset"] = (os.path.abspath(source),)
        self.classify, self.fingerprint = bool(table.classes), table.fingerprint()
        self.metric = notes.get("metric") or choose_metric(table.target, len(table.classes))
        usable = int((known_rows(table, 1) > 0).sum())
        count = given.folds or (min(_FOLDS, usable) if usable < _FEW_TASKS else 1)
        self.all_folds: list[Fold] = []
        self._is_a_fold = False
        if like and self.fingerprint != notes["fingerprint"]:
            self.fold = Fold(self._unseen(notes), like)
        else:
            self.fold, *self.all_folds = split_tasks(table, count, notes.get("seed", given.seed))
        self._seed, self._announced = given.seed, bool(trained)

    @classmethod
    def claims(cls, dataset: Sequence[Any], given: Config) -> bool:
        named = bool(given.task_column or given.target_column)
        file = isinstance(dataset[0], str) and dataset[0].lower().endswith(_ONLY_FOR_TABLES)
        return named or file or is_frame(dataset[0])

    @classmethod
    def restore(cls, config: Config, notes: Record) -> Problem:
        encoding = stored_encoding(notes)
        outputs, classify = len(encoding.classes) or 1, bool(encoding.classes)
        inputs, targets = (
            jax.ShapeDtypeStruct((config.shots, width), np.float32)
            for width in (encoding.width, outputs)
        )
        support = Padded(inputs, targets, jax.ShapeDtypeStruct((config.shots,), np.bool_))
        loss, metric = (cross_entropy, "log_loss") if classify else (mean_squared_error, "mse")
        title = f"{config.shots}-row {'classification' if classify else 'regression'}"
        return Problem(title, support, outputs, classify, loss, loss, metric, False)

    @classmethod
    def exported_notes(cls, notes: Record) -> Record:
        """Leaves out the hashes that guessing could turn back into names or rows."""
        kept = notes.get("shareable", [])
        return notes | {"seen": kept, "shareable": kept, "exported": True}

    @classmethod
    def disclosed(
        cls, config: Config, notes: Record, records: list[Record]
    ) -> tuple[dict[str, Sequence[Any]], list[str]]:
        encoding = stored_encoding(notes)
        names = [config.task_column, config.target_column]
        names += [*(column.name for column in encoding.columns), *config.ignore_columns]
        text: dict[str, Sequence[Any]] = {"the names of columns": names}
        text |= {f"the categories of {c.name!r}": c.categories for c in encoding.columns}
        remarks = ["It also holds each input's mean, deviation and unit, but no task's name."]
        if config.table_format == 1 and any(column.categories for column in encoding.columns):
            remarks.append(
                "An older tsa-jax began this run, and did not note which categories belong to one "
                "task alone. Train it again to leave those out."
            )
        return text | {"the classes": encoding.classes}, remarks

    @classmethod
    def predict(cls, model: "Predictor", support: Any, queries: Any, **options: Any) -> Any:
        from tsa_jax.kinds.tables.table_prediction import predict_rows  # It loads pandas.

        return predict_rows(model, stored_encoding(model.notes), support, queries, **options)

    def folds(self) -> list["Tables"]:
        return [] if self._is_a_fold else [self.within(fold) for fold in self.all_folds]

    def within(self, fold: Fold) -> "Tables":
        """The same table under another split."""
        other = copy.copy(self)
        other.fold, other._is_a_fold, other._notes, other._announced = fold, True, {}, True
        return other

    def score(
        self, tasks: TaskSource, contenders: Mapping[str, Contender], config: Config, split: str
    ) -> Record:
        return table_scoring.score_fold(self, contenders, config, split)

    def pool(
        self, records: Sequence[Record], tasks: TaskSource, model: Contender, config: Config
    ) -> Scores:
        return table_scoring.pool(self, records, model, config)

    def scoring_calls(self, tasks: TaskSource, contender: Contender, config: Config) -> list[Call]:
        return table_scoring.scoring_calls((*self.folds(), self)[0], contender, config)

    def tasks(self, config: Config, splits: Sequence[str] = SPLITS) -> TableTasks:
        if config.init_from:
            raise UserError(
                "--init_from does not apply to a table: the other run has seen its test tasks."
            )
        if config.control and set(config.controls) - {"single", "shared"}:
            raise UserError("A table has the single control only. Leave out --controls.")
        shape = {"shots": config.shots, "queries": config.queries}
        if config.shots >= (most := int(self.table.sizes.max())):
            raise UserError(
                f"--shots={config.shots} leaves no row to predict: the largest task has {most}."
            )
        if not self._announced:
            self._announce(config.shots)
        # Under cross-validation only the folds have test tasks.
        needs_a_fold = self.all_folds and not self._is_a_fold and list(splits) == ["test"]
        fold = self.all_folds[0] if needs_a_fold else self.fold
        return TableTasks(self.table, fold, **shape, seed=config.seed)

    def _announce(self, shots: int) -> None:
        """Says how the table was understood."""
        table, known, self._announced = self.table, known_rows(self.table, shots), True
        names = np.array(table.tasks, object)
        goal = f"one of the classes {some(table.classes, 10)}" if self.classify else "a number"
        if table.target_column.unit:
            goal += f", in {table.target_column.unit}"
        lines = [f"{len(table.target):,} rows in {len(names):,} tasks. The target is {goal}."]
        used = [x for x in table.columns.values() if x.name not in table.private_columns]
        for kind in dict.fromkeys(column.type for column in used):
            inputs = [f"{x.name} ({x.unit})" if x.unit else x.name for x in used if x.type == kind]
            lines.append(f"Inputs of the type {kind}: {some(inputs, 12)}.")
        if table.private_columns:
            lines.append(
                "Not inputs, because each of their values belongs to one task alone: "
                f"{some(table.private_columns, 12)}."
            )
        _log.info("%s", "\n".join(lines))
        if len(tied := names[known == 0]):
            notice(f"Left out the tasks whose rows all tie in the order column: {some(tied)}.")
        if len(small := names[(known > 0) & (known < shots)]):
            notice(
                f"These tasks are too small for {shots} known rows, so get fewer: {some(small)}."
            )

    def episode_facts(self, config: Config, split: str) -> list[Any]:
        tasks = [fold.tasks[split].tolist() for fold in self.all_folds or [self.fold]]
        ahead = config.queries if config.order_column else 0
        return [self.fingerprint, tasks, config.shots, ahead]

    def notes(self) -> Record:
        if not self._notes:
            seen = np.concatenate([self.fold.tasks["train"], self.fold.tasks["val"]])
            hashes = _task_hashes(self.table, self.fold.encoding)
            self._notes = {
                "format_version": NOTES_VERSION,
                "encoding": self.fold.encoding.to_json(),
                "metric": self.metric,
                "fingerprint": self.fingerprint,
                "seed": self._seed,
                "seen": sorted(hashes[seen].ravel().tolist()),
                "shareable": sorted(hashes[seen[_hard_to_guess(self.table, seen)], 1].tolist()),
            }
        return self._notes

    def records(self) -> list[Record]:
        return [{"name": os.path.basename(self.table.name), "fingerprint": self.fingerprint}]

    def shots(self, given: PartialConfig) -> int:
        return int(np.clip(np.median(self.table.sizes) // 2, 1, 10))

    def paper(self, run: PartialConfig) -> Record:
        """The paper has no tables, so this is its algorithm at a size that suits them."""
        spare = int(np.quantile(self.table.sizes - known_rows(self.table, run.shots), 0.9))
        steps = int(np.clip(round(len(self.table.target) // _ROWS_A_STEP, -2), *_STEPS))
        return {
            "bn_mode": "support",
            "augment": "none",
            "hidden": (32,),
            "queries": min(48, spare),
            "inner_lr": 0.01,
            "inner_steps": 3,
            "test_steps": 3,
            "inner_clip": 10.0,
            "meta_batch": 12,
            "outer_lr": 1e-2,
            "outer_clip_norm": 1.0,
            "schedule": "cosine",
            "steps": steps,
            "clusters": 3,
            "cluster_tasks": 500,
            "cluster_steps": steps,
            "signature_steps": 3,
            "routing_steps": 3,
            "episodes": 1000,
            "val_episodes": 256,
            "validations": 4,
            "checkpoint_every": 5000,
            "control": run.clustered,
            "fall_back": True,
        }

    def fit(self, defaults: Record, run: PartialConfig) -> Record:
        """Methods' presets are for curves, and would size the budget for those."""
        ours = self.paper(run)
        kept = ["queries", "meta_batch", "steps", "cluster_steps", "clusters"]
        kept += ["cluster_tasks", "episodes", "val_episodes", "validations", "checkpoint_every"]
        defaults = defaults | {name: ours[name] for name in kept}
        if "steps" in run:  # A short run stays short.
            defaults["cluster_steps"] = run.steps
        return defaults

    def _unseen(self, notes: Record) -> dict[str, np.ndarray]:
        """Another table's tasks are all for testing, except those that the model knows again."""
        met = np.isin(_task_hashes(self.table, stored_encoding(notes)), notes["seen"]).any(axis=1)
        if notes.get("exported"):
            notice(
                "An exported model does not know the names of its training tasks, so it can leave "
                "out only large tasks whose rows are unchanged. Take any others out of the table, "
                "or give the run as --workdir."
            )
        test = np.flatnonzero(~met & (known_rows(self.table, 1) > 0))
        if len(test) < 2:
            raise UserError(
                f"{self.table.name} has under two tasks that the model was not trained on. If "
                "they are other tasks with the same names, rename them."
            )
        if met.any():
            names = np.array(self.table.tasks, object)[met]
            notice(f"Left out the tasks that the model was trained on: {some(names)}.")
        return {"train": test[:0], "val": test[:0], "test": test}


def stored_encoding(notes: Record) -> Encoding:
    """The encoding in a model's notes."""
    if notes["format_version"] > NOTES_VERSION:
        raise UserError("This table model was written by a newer tsa-jax. Upgrade to open it.")
    return Encoding.from_json(notes["encoding"])


def _hard_to_guess(table: "Table", tasks: np.ndarray) -> np.ndarray:
    """Whether each task's targets are too varied to be found from their hash by trying them all."""
    bits = []
    for task in tasks:
        targets = table.target[table.starts[task] : table.starts[task + 1]]
        counts = np.unique(targets, return_counts=True)[1]
        bits.append(-np.sum(counts * np.log2(counts / len(targets))))
    return np.array(bits) >= _UNGUESSABLE_BITS


def _source(dataset: Sequence[Any], given: PartialConfig) -> Any:
    if len(dataset) > 1:
        raise UserError("A table cannot be mixed with other datasets. Join the tables into one.")
    source = os.path.expanduser(dataset[0]) if isinstance(dataset[0], str) else dataset[0]
    if isinstance(source, str) and not os.path.exists(source):
        raise UserError(f"There is no table at {source}. Give its path as --dataset.")
    columns = [given.task_column, given.target_column]
    if not all(columns):
        sheet = read_sheet(source, columns)
        raise UserError(
            f"{sheet.name} is a table, so it needs both --task_column (which task a row belongs "
            f"to) and --target_column (what to predict). Its columns: {some(sheet.cells, 40)}. "
            "If it lists images and their labels, save it as a plain CSV."
        )
    return source


def _task_hashes(table: "Table", encoding: Encoding) -> np.ndarray:
    """`[tasks, 2]`: hashes of each task's name and of its rows, by which a model knows it again."""
    names = (hashlib.blake2b(name.encode(), digest_size=6).hexdigest() for name in table.tasks)
    contents = table.contents([column.name for column in encoding.columns if column.width])
    return np.array([(name, f"{x:016x}") for name, x in zip(names, contents, strict=True)])
