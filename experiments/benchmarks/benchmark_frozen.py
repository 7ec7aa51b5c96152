"""Measures what `predict` offers with no run, on each domain: its answers and its warnings.

    python -m experiments.benchmarks.benchmark_frozen --data_dir=DIR

Accuracy and confidence are those of `tsa-jax evaluate --network`, with the same caps.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from experiments.benchmarks.fit_calibration import CLASSES, DATA_DIR, DATASETS, NETWORK
from tsa_jax.core.types import Batch, PyTree, Task
from tsa_jax.learners import frozen_head
from tsa_jax.models.pretrained.loading import open_pretrained
from tsa_jax.pipeline.pretrained.frozen_scoring import open_tasks
from tsa_jax.report.markup import Table
from tsa_jax.training.evaluation import estimate
from tsa_jax.training.task_mapper import map_over_tasks

SPLIT = flags.DEFINE_string("split", "test", "Which classes.")
EPISODES = flags.DEFINE_integer("episodes", 600, "For each row.")
IMAGES = flags.DEFINE_integer("images_per_class", 20, "The images that episodes draw on.")
WARNINGS = flags.DEFINE_boolean("warnings", True, "Also measure those, on 5-way tasks.")


def answers(params: PyTree, key: jax.Array, task: Task) -> jax.Array:
    """The accuracy of plain prototypes on the publisher's feature; the head's; its confidence."""
    (known,), (asked,) = task.support.inputs.values(), task.query.inputs.values()
    truth = task.query.targets.argmax(1)
    sure = jax.nn.softmax(frozen_head.logits(frozen_head.fit(task.support), asked))
    prototypes = _unit(task.support.targets.T @ _unit(known[:, 0].astype(jnp.float32)))
    plain = (asked[:, 0] @ prototypes.T).argmax(1) == truth
    return jnp.stack([plain.mean(), (sure.argmax(1) == truth).mean(), sure.max(1).mean()])


def warnings(far: jax.Array, key: jax.Array, task: Task) -> jax.Array:
    """The columns of the second table. For "none of these", the last class is withheld."""
    (known,), (asked,) = task.support.inputs.values(), task.query.inputs.values()
    labels, last = task.support.targets, task.query.targets[:, -1] > 0
    kept = np.arange(len(labels)) % labels.shape[1] < labels.shape[1] - 1
    fewer = frozen_head.fit(Batch(known[kept], labels[kept, :-1]))

    def rejected(images: jax.Array) -> jax.Array:
        none = frozen_head.outsider(fewer, images)
        return none > (1 - none) * jax.nn.softmax(frozen_head.logits(fewer, images)).max(1)

    near, others = rejected(asked), rejected(jax.random.choice(key, far, (20,)))
    return jnp.stack([near.mean(where=~last), near.mean(where=last), others.mean()])


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)


def _cells(columns: np.ndarray) -> list[str]:
    return ["{:.1f} ± {:.1f}".format(*estimate(100 * column)) for column in columns.T]


def main(argv: list[str]) -> None:
    network, split = open_pretrained(NETWORK.value), SPLIT.value
    caps = {"data_dir": DATA_DIR.value, "images_per_class": IMAGES.value}
    caps["classes_per_split"] = CLASSES.value
    sources = {name: open_tasks(network, split, dataset=name, **caps)[1] for name in DATASETS.value}
    pools = {name: next(iter(tasks.features(split).values())) for name, tasks in sources.items()}
    answer, warn = map_over_tasks(answers), map_over_tasks(warnings)
    first = Table(["Domain", "Task", "Plain prototypes", "Accuracy", "Confidence"], [], 3)
    header = ["Members rejected", "Other classes rejected", "Other domains rejected"]
    second = Table(["Domain", "Shots", *header], [], 3)
    for name, tasks in sources.items():
        where = tasks, split, EPISODES.value, 0, None
        for ways, shots in itertools.product(sorted({5, len(tasks.counts(split))}), (1, 5)):
            tasks.ways, tasks.shots = ways, shots
            first.rows.append([name, f"{ways}-way {shots}-shot", *_cells(answer({}, *where))])
        if WARNINGS.value and len(pools) > 1:
            far = np.concatenate([x[::5] for other, x in pools.items() if other != name])
            far, tasks.ways = np.random.default_rng(0).choice(far, 400), 5
            for tasks.shots in (1, 5):
                second.rows.append([name, str(tasks.shots), *_cells(warn(far, *where))])
    print(first.markdown(), second.markdown(), sep="\n\n")


if __name__ == "__main__":
    app.run(main)
