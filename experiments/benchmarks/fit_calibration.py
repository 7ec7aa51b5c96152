"""Fits the weights in `tsa_jax/learners/calibration.py`, on validation classes alone.

    python -m experiments.benchmarks.fit_calibration --data_dir=DIR --network=dinov2_small

The sharpness minimizes the cross-entropy, plus a penalty on each domain's gap between confidence
and accuracy. The outsider's odds are a logistic regression, in which a quarter of the images are
outsiders: half of them from the domain's other classes, and half from other domains.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from absl import app, flags
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from tsa_jax.core.types import Padded
from tsa_jax.data.images.feature_episodes import FeatureTasks
from tsa_jax.learners import calibration, frozen_head
from tsa_jax.models.pretrained.loading import Pretrained, open_pretrained
from tsa_jax.pipeline.pretrained import frozen_scoring

SEVEN = "cifar_fs omniglot traffic_signs dtd flowers plankton cub_birds"
DATASETS = flags.DEFINE_list("dataset", SEVEN.split(), "The domains.")
DATA_DIR = flags.DEFINE_string("data_dir", "data", "Where they are.")
NETWORK = flags.DEFINE_string("network", "dinov2_small", "A pretrained network.")
CLASSES = flags.DEFINE_integer("classes_per_split", 20, "The most that are embedded of a domain.")
_WAYS, _QUERIES, _PENALTY = 20, 20, 30
_GRID = np.linspace(*calibration.LOG_SHARPNESS, 26)


class Answers(NamedTuple):
    """The images of many tasks of one domain and shape. An outsider's label is negative."""

    cues: np.ndarray
    cosines: np.ndarray
    labels: np.ndarray


@jax.jit
@jax.vmap
def _compare(support: Padded, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    head = frozen_head.fit(support)
    found = frozen_head.compare(head, queries)
    return calibration.cues(head.statistics, found), found.cosines


def answers(domains: list[list[np.ndarray]]) -> Iterator[tuple[int, Answers]]:
    """Yields each group of answers with its domain's number. Tasks are padded to compile twice.

    Args:
        domains: For each, a list of its classes' summaries.
    """
    rng = np.random.default_rng(0)
    for (domain, classes), shots in itertools.product(enumerate(domains), (1, 2, 5, 10)):
        far = np.concatenate([x for other in domains if other is not classes for x in other])
        for ways in sorted({min(ways, len(classes), 100 // shots) for ways in (2, 5, 10, _WAYS)}):
            rows, tasks = 20 if shots * ways <= 20 else 100, []
            for _ in range(100 if shots == 1 else 25):
                drawn = [rng.permutation(classes[i]) for i in rng.permutation(len(classes))]
                known = np.resize(np.concatenate([x[:shots] for x in drawn]), (rows, *far[0].shape))
                targets = np.eye(_WAYS, dtype="f4")[np.arange(rows) // shots % _WAYS]
                labels = np.r_[rng.integers(ways, size=_QUERIES - 5), [-1] * 5]
                asked = [rng.choice(drawn[label][shots:]) for label in labels[:-5]]
                near = np.concatenate(drawn[ways:] or [far])
                asked += [rng.choice(near if rng.random() < 0.5 else far) for _ in range(5)]
                mask = np.arange(rows) < ways * shots
                tasks.append((Padded(known, targets, mask), np.stack(asked), labels))
            support, queries, labels = jax.tree.map(lambda *x: np.stack(x), *tasks)
            parts = [
                _compare(*jax.tree.map(lambda x, i=i: x[i : i + 25], (support, queries)))
                for i in range(0, len(tasks), 25)
            ]
            cues, cosines = (np.concatenate(np.concatenate(x)) for x in zip(*parts, strict=True))
            yield domain, Answers(cues, cosines[:, :ways], labels.ravel())


def fit_sharpness(groups: list[Answers]) -> np.ndarray:
    """Each image's loss and confidence are tabulated by sharpness, and interpolated."""
    groups = [Answers(*(x[group.labels >= 0] for x in group)) for group in groups]
    tables = []
    for _, cosines, labels in groups:
        logs = special.log_softmax(cosines[:, None] * np.exp(_GRID)[:, None], 2)
        right = np.exp(logs[np.arange(len(labels)), :, labels])
        excess = np.exp(logs.max(2)) - (cosines.argmax(1) == labels)[:, None]
        tables.append(np.stack([-np.log(right + 1e-4), excess], 2))
    table, cues = np.concatenate(tables), np.concatenate([group.cues for group in groups])
    sizes = np.array([len(x) for x in tables])
    group, rows = np.repeat(np.arange(len(sizes)), sizes), np.arange(len(cues))

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        place = np.clip((cues @ weights - _GRID[0]) / np.diff(_GRID)[0], 0, len(_GRID) - 1.001)
        low, high = (table[rows, place.astype(int) + i] for i in (0, 1))
        loss, gap = (
            np.bincount(group, x) / sizes for x in (low + place[:, None] % 1 * (high - low)).T
        )
        slope = (high - low) / np.diff(_GRID)[0]
        pull = (slope[:, 0] + 2 * _PENALTY * gap[group] * slope[:, 1]) / sizes[group]
        value = np.mean(loss + _PENALTY * gap**2) + 1e-4 * weights @ weights
        return value, pull @ cues / len(sizes) + 2e-4 * weights

    start = np.tile(2.5 * np.eye(len(calibration.CUES))[0], 2)
    return optimize.minimize(objective, start, jac=True, method="BFGS", tol=1e-4).x


def fit_outsider(groups: list[Answers]) -> np.ndarray:
    cues = np.concatenate([group.cues for group in groups])
    outside = np.concatenate([group.labels < 0 for group in groups])
    model = LogisticRegression(fit_intercept=False, solver="newton-cholesky")
    return model.fit(cues, outside).coef_[0]


def tasks_of(network: Pretrained, name: str, split: str, **settings: int) -> FeatureTasks:
    """Episodes of a domain's features, from 20 images a class."""
    caps = {"images_per_class": 20, "classes_per_split": CLASSES.value}
    given = {"dataset": name, "data_dir": DATA_DIR.value, **caps, **settings}
    return frozen_scoring.open_tasks(network, split, **given)[1]


def classes_of(network: Pretrained, name: str) -> list[np.ndarray]:
    """The summaries of each of a domain's validation classes."""
    tasks = tasks_of(network, name, "val")
    (summaries,) = tasks.features("val").values()
    return np.split(summaries, np.cumsum(tasks.counts("val"))[:-1])


def main(argv: list[str]) -> None:
    network = open_pretrained(NETWORK.value)
    domains = [classes_of(network, name) for name in DATASETS.value]
    groups = [group for _, group in answers(domains)]
    for title, weights in (("SHARPNESS", fit_sharpness), ("OUTSIDER", fit_outsider)):
        print(title, weights(groups).astype(float).round(2).reshape(2, -1).tolist())


if __name__ == "__main__":
    app.run(main)
