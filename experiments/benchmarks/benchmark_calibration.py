"""How near mean confidence is to accuracy, with sound labels and with shuffled ones.

    python -m experiments.benchmarks.benchmark_calibration --data_dir=DIR --output=FILE.json
    python -m experiments.benchmarks.benchmark_calibration --model=RUN --output=FILE.json

The first measures the frozen head as it is shipped. With `--refit`, each domain gets a calibration
that is fitted on the validation classes of the others. The second measures a trained model as
`predict` calibrates it. A share of the labels is shuffled among the examples and among the queries
alike. The record holds the command, so it can be kept in `results/` as it is.
"""

import json
import pathlib
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from absl import app, flags
from scipy import special

from experiments.benchmarks import fit_calibration
from experiments.benchmarks.fit_calibration import DATA_DIR, DATASETS, NETWORK
from tsa_jax.core.types import Batch, PyTree, Task, TaskSource
from tsa_jax.io.results import FORMAT_VERSION, write_record
from tsa_jax.kinds.images import cross_validation
from tsa_jax.learners import calibration, fallback, frozen_head
from tsa_jax.learners.leave_one_out import SUSPICIOUS
from tsa_jax.models.pretrained.loading import open_pretrained
from tsa_jax.pipeline import trained
from tsa_jax.training.evaluation import estimate

MODEL = flags.DEFINE_string("model", None, "A trained run, in place of the frozen network.")
REFIT = flags.DEFINE_boolean("refit", False, "Fit the calibration without the measured domain.")
SPLIT = flags.DEFINE_string("split", "test", "Which classes.")
EPISODES = flags.DEFINE_integer("episodes", 300, "For each domain and share of shuffled labels.")
SHOTS = flags.DEFINE_integer("shots", 5, "Examples of each of the 5 classes.")
OUTPUT = flags.DEFINE_string("output", None, "A file for the record; by default it is printed.")
_SHUFFLED = {"sound": 0.0, "half": 0.5, "all": 1.0}

Figures = dict[str, float]
Method = Callable[[Batch, PyTree], tuple[np.ndarray, Figures]]
"""`(support, query inputs) -> probabilities`, and any figures of its own."""


def shuffled(rng: np.random.Generator, targets: np.ndarray, share: float) -> np.ndarray:
    """The targets, with this share of the rows dealt out again among themselves."""
    rows = rng.permutation(len(targets))[: int(share * len(targets) + rng.random())]
    mixed = targets.copy()
    mixed[rows] = targets[rng.permutation(rows)]
    return mixed


def measure(method: Method, tasks: TaskSource, indices: np.ndarray) -> dict[str, Any]:
    """Every figure with its interval, for each share of shuffled labels."""
    rng = np.random.default_rng(0)
    rows: dict[str, list[Figures]] = {name: [] for name in _SHUFFLED}
    for index in indices:
        task: Task = jax.tree.map(lambda x: x[0], tasks.sample(SPLIT.value, np.array([index])))
        for name, share in _SHUFFLED.items():
            support = Batch(task.support.inputs, shuffled(rng, task.support.targets, share))
            probabilities, more = method(support, task.query.inputs)
            answers, confidence = probabilities.argmax(1), probabilities.max(1).mean()
            accuracy = np.mean(answers == shuffled(rng, task.query.targets, share).argmax(1))
            true = np.mean(answers == task.query.targets.argmax(1))
            figures = {"accuracy": accuracy, "confidence": confidence, "gap": confidence - accuracy}
            rows[name].append(figures | {"true_accuracy": true} | more)
    return {
        name: {key: estimate(np.array([row[key] for row in found]))._asdict() for key in found[0]}
        for name, found in rows.items()
    }


@jax.jit
def _head(weights: jax.Array, support: Batch, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
    head = frozen_head.fit(support, weights)
    return jax.nn.softmax(frozen_head.logits(head, inputs)), jax.nn.softmax(head.held_out)


def _frozen(weights: np.ndarray, support: Batch, inputs: PyTree) -> tuple[np.ndarray, Figures]:
    """Also the leave-one-out test, and whether it names an example that is given another label."""
    probabilities, held_out = jax.device_get(_head(weights, support, inputs))
    wrong = support.targets.copy()
    wrong[0] = np.roll(wrong[0], 1)
    misled = np.asarray(_head(weights, support._replace(targets=wrong), inputs)[1][0])
    right = held_out.argmax(1) == support.targets.argmax(1)
    return probabilities, {
        "leave_one_out": right.mean(),
        "named": np.mean(~right & (held_out.max(1) >= SUSPICIOUS)),
        "wrong_named": float(misled.argmax() != wrong[0].argmax() and misled.max() >= SUSPICIOUS),
    }


def frozen_domains() -> dict[str, Any]:
    network, record = open_pretrained(NETWORK.value), {}
    fitted_on = DATASETS.value if REFIT.value else []
    domains = [fit_calibration.classes_of(network, name) for name in fitted_on]
    groups = list(fit_calibration.answers(domains))
    for i, name in enumerate(DATASETS.value):
        tasks = fit_calibration.tasks_of(network, name, SPLIT.value, shots=SHOTS.value)
        (summaries,) = tasks.features(SPLIT.value).values()
        weights = np.array(calibration.fitted_weights(summaries.shape[1]))
        if REFIT.value:
            weights[0] = fit_calibration.fit_sharpness([x for domain, x in groups if domain != i])
        record[name] = measure(partial(_frozen, weights), tasks, np.arange(EPISODES.value))
    return record


def trained_domains(path: str) -> dict[str, Any]:
    changes = {"shots": SHOTS.value, "data_dir": DATA_DIR.value}
    model, _, tasks = trained.open_for_scoring(path, changes, SPLIT.value)
    learner, params = model.plan.learner_for(model.params), fallback.without_fallback(model.params)

    @jax.jit
    def logits(params: PyTree, support: Batch, inputs: PyTree) -> jax.Array:
        return learner.predict(learner.adapt(params, jax.random.key(0), support), inputs)

    def method(support: Batch, inputs: PyTree) -> tuple[np.ndarray, Figures]:
        def test(known: np.ndarray, asked: np.ndarray) -> np.ndarray:
            fewer, held_out = (jax.tree.map(lambda x, r=r: x[r], support) for r in (known, asked))
            return np.asarray(logits(params, fewer, held_out.inputs))

        raw = np.asarray(logits(params, support, inputs))
        labels = support.targets.argmax(1)
        rows, held_out = cross_validation.held_out_logits(test, labels)
        scale = cross_validation.scale_for(held_out, labels[rows])
        before = special.softmax(raw, 1).max(1).mean()
        return special.softmax(scale * raw, 1), {"uncalibrated": before}

    indices = np.arange(EPISODES.value * len(tasks.domains)).reshape(EPISODES.value, -1)
    return {name: measure(method, tasks, indices[:, i]) for i, name in enumerate(tasks.domains)}


def main(argv: list[str]) -> None:
    domains = trained_domains(MODEL.value) if MODEL.value else frozen_domains()
    command = shlex.join(["python", "-m", __spec__.name, *sys.argv[1:]])
    about = {"format_version": FORMAT_VERSION, "command": command, "metric": "accuracy"}
    about |= {"split": SPLIT.value, "episodes": EPISODES.value, "shots": SHOTS.value}
    if OUTPUT.value:
        write_record(pathlib.Path(OUTPUT.value), about | domains)
    else:
        print(json.dumps(about | domains, indent=1))


if __name__ == "__main__":
    app.run(main)
