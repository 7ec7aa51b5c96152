"""Scoring what `predict` does, episode by episode, since it decides anew for each support set."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tsa_jax.core import notices, progress
from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.data.images.episodes import ImageTasks
from tsa_jax.io.results import Record
from tsa_jax.kinds.images.labelling import Predictions
from tsa_jax.kinds.kind import MODEL
from tsa_jax.pipeline import scoring
from tsa_jax.pipeline.plan import Fitted
from tsa_jax.pipeline.predictor import Predictor
from tsa_jax.pipeline.pretrained.feature_kind import ImageFeatures
from tsa_jax.pipeline.trained import open_for_scoring

EPISODES = 60  # The default, as an episode with gradient steps takes many seconds.
Label = Callable[[Mapping[str, np.ndarray], np.ndarray], Predictions]
"""`(examples by class, queries) -> their predictions`."""


def score_episodes(
    label: Label, tasks: ImageTasks, config: Config, split: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's accuracy and mean confidence."""
    if config.query_dirichlet or jax.process_count() > 1:
        raise UserError("--as_predict runs on one host, and takes no --query_dirichlet.")
    count, rows = config.episodes * len(tasks.domains), []
    with progress.bar(f"Predicting on {split}", count, "task") as bar:
        for index in range(count):
            support, queries, truth = tasks.pixels_by_class(split, index)
            with progress.hidden(), notices.hidden():
                found = label(support, queries)
            rows.append(
                [np.mean(np.array(found.labels) == truth), found.probabilities.max(1).mean()]
            )
            bar.update()
    accuracy, confidence = np.array(rows, np.float64).T
    return accuracy, confidence


def score_run(
    path: str | os.PathLike[str], changes: Mapping[str, Any], split: str, adapt: bool | None
) -> Record:
    """The results of a run as `predict` uses it, with the model as it was trained beside them."""
    trained, data, tasks = open_for_scoring(path, {"episodes": EPISODES, **changes}, split)
    if not (isinstance(data, ImageFeatures) and isinstance(tasks, ImageTasks)):
        raise UserError("--as_predict is for a pretrained network. Other models predict as scored.")
    plan, model = trained.plan, Predictor(trained)
    accuracy, _ = score_episodes(
        lambda support, queries: model.predict(support, queries, adapt=adapt),
        tasks,
        plan.config,
        split,
    )
    scored = scoring.contenders(Fitted(plan, trained.params), {})
    record = data.score(tasks, scored, plan.config, split)
    record["scores"] |= {"as_trained": record["scores"][MODEL], MODEL: accuracy.tolist()}
    results = scoring.build_results(plan, data, tasks, split, scored, [record])
    return results | {"method": f"{results['method']} as predict"}
