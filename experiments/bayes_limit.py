"""The least MSE that any method can expect on a regression suite.

    python -m experiments.bayes_limit --dataset=regression

The best prediction is the posterior mean under the generator that made the tasks. It is computed
by importance sampling, on the same tasks as a run with the same settings is scored on. A curve is
linear in its amplitude and offset, so those two are drawn near the values that fit the support.
"""

import os
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy.special import ndtri, softmax
from scipy.stats import qmc

from tsa_jax.core import progress
from tsa_jax.data.curves import SUITES, Family, RegressionTasks
from tsa_jax.io.results import Record, write_record
from tsa_jax.training.evaluation import estimate

# The parameters that each family's function is a linear combination of.
_LINEAR = {"sinusoid": [0], "linear": [0, 1], "quadratic": [0, 3], "l1": [0, 2], "tanh": [0, 2]}


class Posterior(NamedTuple):
    """The mean at the queries, and the probability of each family."""

    mean: np.ndarray
    families: np.ndarray


class Oracle:
    """Bayes' rule, for someone who knows how a suite's tasks are made."""

    def __init__(self, suite: str, log2_samples: int) -> None:
        self._families, self._noise = SUITES[suite]
        self._draws = [
            qmc.Sobol(len(family.ranges), seed=0).random_base2(log2_samples)
            for family in self._families
        ]

    def posterior(self, x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> Posterior:
        found = [
            self._sample(*pair, x, y) for pair in zip(self._families, self._draws, strict=True)
        ]
        weights = softmax([log_weights for _, log_weights in found])
        mean = sum(
            share @ family.function(queries, *values.T[..., None])
            for family, share, (values, _) in zip(self._families, weights, found, strict=True)
        )
        return Posterior(np.asarray(mean), weights.sum(1))

    def _sample(
        self, family: Family, draws: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Parameters `[samples, n]`, and the logarithms of their importance weights."""
        (low, high), linear = np.transpose(family.ranges), _LINEAR[family.name]
        values, columns = low + (high - low) * draws, []
        for unit in np.eye(len(linear)):
            values[:, linear] = unit
            columns.append(family.function(x, *values.T[..., None]) / self._noise)
        design, low, high = np.stack(columns, 1), low[linear], high[linear]

        # The proposal is their posterior under a normal prior about as wide as their range.
        prior, normals = np.square(2 / (high - low)), ndtri(draws[:, linear])
        covariance = np.linalg.inv(np.diag(prior) + design @ design.swapaxes(1, 2))
        root, pull = np.linalg.cholesky(covariance), design @ y / self._noise
        drawn = np.einsum("sij,sj->si", covariance, pull + prior * (low + high) / 2)
        values[:, linear] = drawn = drawn + np.einsum("sij,sj->si", root, normals)

        misfit = np.square(np.einsum("si,sin->sn", drawn, design) - y / self._noise).sum(1)
        volume = np.sqrt(2 * np.pi) * np.einsum("sii->si", root) / (high - low)
        log_weights = (np.log(volume) + np.square(normals) / 2).sum(1) - misfit / 2
        return values, np.where(((low <= drawn) & (drawn <= high)).all(1), log_weights, -np.inf)


def scores(tasks: RegressionTasks, split: str, episodes: int, log2_samples: int) -> Record:
    """The limit in the shape of results, with how often the support gives its family away."""
    oracle, count = Oracle(tasks.suite, log2_samples), len(tasks.domains)
    support, query = tasks.sample(split, np.arange(episodes * count))
    errors, right = np.zeros((2, episodes * count))
    with progress.bar("Sampling", len(errors), "task") as bar:
        for i, (x, y, at, truth) in enumerate(zip(*support, *query, strict=True)):
            found = oracle.posterior(x[:, 0], y[:, 0], at[:, 0])
            errors[i] = np.square(found.mean - truth[:, 0]).mean()
            right[i] = found.families.argmax() == i % count
            bar.update()

    def figures(part: slice, strata: int = 1) -> Record:
        share, ci95 = estimate(right[part], strata)
        mse = estimate(errors[part], strata)._asdict()
        return mse | {"recognized": share, "recognized_ci95": ci95}

    config = {"dataset": [tasks.suite], "shots": tasks.shots, "seed": tasks.seed}
    return {
        "method": "bayes_limit",
        "metric": "mse",
        "split": split,
        "episodes": episodes,
        "config": config | {"log2_samples": log2_samples},
        **figures(slice(None), count),
        "by_domain": {x: figures(slice(i, None, count)) for i, x in enumerate(tasks.domains)},
        "per_episode": errors.tolist(),
    }


def table(found: Record) -> str:
    """`scores` in Markdown."""
    lines = ["| Tasks | Least MSE | Family recognized % |", "|---|---|---|"]
    for name, x in [("all", found), *found["by_domain"].items()]:
        share = f"{100 * x['recognized']:.1f} ± {100 * x['recognized_ci95']:.1f}"
        lines.append(f"| {name} | {x['mean']:.3f} ± {x['ci95']:.3f} | {share} |")
    return "\n".join(lines)


def main(_: list[str]) -> None:
    given = flags.FLAGS
    tasks = RegressionTasks(given.dataset, shots=given.shots, seed=given.seed)
    if given.output and os.path.exists(given.output):
        raise SystemExit(f"Error: {given.output} exists. Choose another --output.")
    found = scores(tasks, given.split, given.episodes, given.log2_samples)
    print(table(found))
    if given.output:
        write_record(given.output, found)


if __name__ == "__main__":
    noisy = [name for name, suite in SUITES.items() if suite.noise]
    flags.DEFINE_enum("dataset", "regression", noisy, "The suite.")
    flags.DEFINE_enum("split", "test", ["val", "test"], "The tasks to score.")
    flags.DEFINE_integer("episodes", 3000, "Tasks of each family.", lower_bound=2)
    flags.DEFINE_integer("shots", 5, "Support points in a task.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Seeds the tasks.", lower_bound=0)
    flags.DEFINE_integer("log2_samples", 9, "Of each family, for each task.", 6, 20)
    flags.DEFINE_string("output", None, "A new JSON file for the results.")
    app.run(main)
