"""Testing a run on a table: on its held-out tasks, or by cross-validation over all of them.

Each fold is trained like the run itself, in a directory of its own under `folds/`, so it resumes
in the same way. The folds share the run's plan and shapes, and so its compiled programs.
"""

import functools
import logging
import pathlib
from collections.abc import Callable
from typing import Any

from tsa_jax.core import parallel
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.io import workdir as files
from tsa_jax.io.files import remove_tree
from tsa_jax.io.results import Record
from tsa_jax.kinds.tables import table_scoring
from tsa_jax.kinds.tables.table_kind import Tables
from tsa_jax.pipeline import resuming, trained
from tsa_jax.pipeline.phases import Run
from tsa_jax.pipeline.plan import Plan

_SCORES = "scores.json"
_log = logging.getLogger(__name__)


def score_run(run: Run, models: tuple[PyTree, PyTree], train: Callable[[Run], PyTree]) -> Record:
    """The run's scores. `models` are its parameters and its control's, as `train` gives them."""
    plan, data, scores = run.plan, run.data, []
    assert isinstance(data, Tables)
    for i, fold in enumerate(data.folds):
        part = data.within(fold)
        about = trained.describe(plan, part)
        directory = files.Workdir(_folder(run.directory.path, i), plan.config.checkpoint_every)
        check = functools.partial(resuming.refuse_differences, directory.path, about, plan)
        with directory.claimed(about, check):
            if not (record := directory.read(_SCORES)):
                _log.info("Cross-validation: fold %d of %d.", i + 1, len(data.folds))
                params, control = train(Run(plan, part, part.tasks(plan.config), directory, about))
                record = table_scoring.score_fold(plan, part, "test", params, control, data)
                directory.write(_SCORES, record)
            if parallel.is_leader():
                remove_tree(directory.path / "checkpoints")
            seconds = (directory.read(files.SECONDS) or {}).get("seconds", {})
        scores.append(record | {"seconds": record["seconds"] + sum(seconds.values())})
    scores = scores or [table_scoring.score_fold(plan, data, "test", *models)]
    name = "cross_validation" if data.folds else "scoring"
    run.directory.note_seconds(name, sum(record["seconds"] for record in scores))
    return _pooled(plan, data, scores, models[0])


def score_again(model: trained.Trained, data: Tables, split: str) -> Record:
    """Scores a trained model again. On its own table, a cross-validated run uses its folds'."""
    if data.folds and not model.in_run:
        raise UserError(
            "This model was trained on every task of this table, and only its run keeps the models "
            "of the folds. Give that run as --workdir, or other tasks as --dataset."
        )
    plan, scores = model.plan, []
    parts = [(data.within(fold), _folder(model.path, i)) for i, fold in enumerate(data.folds)]
    for part, path in parts or [(data, model.path)]:
        kept, controlled = model._replace(path=path), plan.config.control and model.in_run
        params = kept.beside(files.MODEL) if parts else model.params
        control = kept.beside(files.CONTROL) if controlled else None
        scores.append(table_scoring.score_fold(plan, part, split, params, control, among=data))
    return _pooled(plan, data, scores, model.params)


def predictor(model: trained.Trained) -> Any:
    """A `TablePredictor`. Importing it imports pandas."""
    from tsa_jax.kinds.tables.table_prediction import TablePredictor

    return TablePredictor(model)


def _folder(run: pathlib.Path, fold: int) -> pathlib.Path:
    return run / files.FOLDS / str(fold + 1)


def _pooled(plan: Plan, data: Tables, scores: list[Record], params: PyTree) -> Record:
    results = table_scoring.pool(scores, data)
    if isinstance(params, Clustered):
        results["table"]["together"] = groups = table_scoring.together(plan, data, params)
        results["usage"] = {"all": [len(group) / sum(map(len, groups)) for group in groups]}
    return results
