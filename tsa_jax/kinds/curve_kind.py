"""The built-in regression suites as a kind of task."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tsa_jax.core import constants
from tsa_jax.core.config import Config, PartialConfig
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import mean_squared_error
from tsa_jax.core.types import Batch, Learner, PyTree, TaskSource
from tsa_jax.data.curves import SUITES, X_RANGE, RegressionTasks
from tsa_jax.kinds.kind import SPLITS, Contender, Problem, Record, TaskKind
from tsa_jax.training import batches
from tsa_jax.training.inference import answer

_FITS_PER_DOMAIN = 2


class Curves(TaskKind):
    """One-dimensional regression."""

    name = "curves"

    def __init__(
        self, dataset: Sequence[Any], given: PartialConfig, trained: Record | None
    ) -> None:
        if len(dataset) > 1:
            raise UserError(
                "A regression suite cannot be mixed with other datasets. Give --dataset once."
            )
        self.facts, self._suite = {}, dataset[0]

    @classmethod
    def claims(cls, dataset: Sequence[Any], given: Config) -> bool:
        return any(isinstance(spec, str) and spec in SUITES for spec in dataset)

    @classmethod
    def restore(cls, config: Config, notes: Record) -> Problem:
        points = jax.ShapeDtypeStruct((config.shots, 1), np.float32)
        title, error = f"{config.shots}-shot regression", mean_squared_error
        return Problem(title, Batch(points, points), 1, False, error, error, "mse", False)

    def tasks(self, config: Config, splits: Sequence[str] = SPLITS) -> RegressionTasks:
        shape = {"shots": config.shots, "queries": config.queries}
        return RegressionTasks(self._suite, **shape, seed=config.seed)

    def episode_facts(self, config: Config, split: str) -> list[Any]:
        return [[self._suite], [1, config.shots, config.queries, 0]]

    def examples(
        self, tasks: TaskSource, models: Mapping[str, Contender], config: Config
    ) -> Record:
        """The first test tasks of each family, with every model's fit and 90% interval.

        Curves are given at evenly spaced points of `X_RANGE`.
        """
        assert isinstance(tasks, RegressionTasks)
        domains, x = tasks.domains, np.linspace(*X_RANGE, 61, dtype=np.float32)
        indices = np.arange(_FITS_PER_DOMAIN * len(domains))
        support = tasks.sample("test", indices).support

        def fit_all(learner: Learner, params: PyTree) -> PyTree:
            def fit_one(key: jax.Array, support: Batch) -> PyTree:
                found = answer(learner, params, key, support, x[:, None])
                return found.outputs, found.distribution and found.distribution.interval()

            keys = batches.task_keys(
                batches.stream(config.seed, "test"), jax.numpy.asarray(indices)
            )
            return jax.vmap(fit_one)(keys, support)

        fits = {
            label: jax.device_get(
                constants.jit(functools.partial(fit_all, model.learner))(model.params)
            )
            for label, model in models.items()
        }
        records = [
            {
                "domain": domains[i % len(domains)],
                "truth": _rounded(tasks.curve("test", int(i), x)),
                "support_x": _rounded(support.inputs[i]),
                "support_y": _rounded(support.targets[i]),
                "curves": {label: _rounded(means[i]) for label, (means, _) in fits.items()},
                "bands": {
                    label: [_rounded(bound[i]) for bound in bounds]
                    for label, (_, bounds) in fits.items()
                    if bounds
                },
            }
            for i in indices
        ]
        return {"fits": records}

    def paper(self, run: PartialConfig) -> Record:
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

    def quick(self, run: PartialConfig) -> Record:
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


def _rounded(values: np.ndarray) -> list[float | None]:
    return [round(float(x), 3) if np.isfinite(x) else None for x in values.ravel()]
