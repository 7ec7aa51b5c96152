"""The built-in regression suites as a kind of task."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import mean_squared_error
from tsa_jax.core.settings import Settings
from tsa_jax.core.types import Batch
from tsa_jax.data.curves import SUITES, RegressionTasks
from tsa_jax.kinds.kind import SPLITS, Problem, Record, TaskKind


class Curves(TaskKind):
    """One-dimensional regression."""

    name = "curves"

    def __init__(self, dataset: Sequence[Any], given: Settings, trained: Record | None) -> None:
        if len(dataset) > 1:
            raise UserError(
                "A regression suite cannot be mixed with other datasets. Give --dataset once."
            )
        self.facts, self._suite = {}, dataset[0]

    @classmethod
    def claims(cls, dataset: Sequence[Any], given: Mapping[str, Any]) -> bool:
        return any(isinstance(spec, str) and spec in SUITES for spec in dataset)

    @classmethod
    def restore(cls, config: Settings, notes: Record) -> Problem:
        points = jax.ShapeDtypeStruct((config.shots, 1), np.float32)
        title, error = f"{config.shots}-shot regression", mean_squared_error
        return Problem(title, Batch(points, points), 1, False, error, error, "mse", False)

    def tasks(self, config: Settings, splits: Sequence[str] = SPLITS) -> RegressionTasks:
        shape = {"shots": config.shots, "queries": config.queries}
        return RegressionTasks(self._suite, **shape, seed=config.seed)

    def episode_facts(self, config: Settings, split: str) -> list[Any]:
        return [[self._suite], [1, config.shots, config.queries, 0]]

    def paper(self, run: Settings) -> Record:
        """The paper has no regression, so this is its algorithm on a small, common set-up."""
        return {
            "bn_mode": "support",
            "augment": "none",
            "inner_lr": 0.003,
            "inner_clip": 10.0,
            "test_steps": 5,
            "meta_batch": 24,
            "outer_lr": 2e-3,
            "steps": 5000,
            "cluster_steps": 5000,
            "signature_steps": 5,
            "routing_steps": 5,
            "episodes": 1500,
            "val_episodes": 500,
            "checkpoint_every": 2500,
        }

    def quick(self, run: Settings) -> Record:
        # A cluster steps on a task or two, whose gradient may be huge. The control gets the same.
        clustered = {"outer_clip_norm": 1.0, "spread": 4.0} if run.clustered else {}
        return clustered | {
            "steps": 1000 if run.clustered else 9000,
            "schedule": "constant" if run.clustered else "cosine",
            "outer_lr": 6e-3,
            "cluster_steps": min(8000, 8 * (run.get("steps") or 1000)),  # A short run stays short.
            "clusters": min(48, run.get("cluster_tasks", 48)),
            "cluster_tasks": 2000,
            "routing": "centroids" if "signature" in run else "support_loss",
            "routing_steps": 5 if run.get("routing") == "initializations" else 0,
            "routing_temperature": 2.0,
            "routing_top": 1,
            "gather": 1,
            "validations": 5,
            "val_episodes": 1000,
            "episodes": 3000,
        }
