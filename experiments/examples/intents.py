"""A LoRA for each cluster of tasks inside a text encoder, on CLINC150 (Larson et al. 2019).

    python -m experiments.examples.intents clinc150.zip [RECORD.json]

The archive holds the dataset's `data_full.json` and `domains.json`. A task is to tell four intents
of one domain apart, from one example of each. Each domain's 15 intents are split into 7 for
training, 4 for validation and 4 for the test. It needs `tokenizers` 1.0 or later.
"""

import functools
import json
import pathlib
import sys
import zipfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import tsa_jax
from tsa_jax import Batch, Learner, Task, learners, models
from tsa_jax.core.types import PyTree

WAYS, QUERIES, LENGTH, META_BATCH = 4, 3, 16, 4
SPLITS = {"train": slice(0, 7), "val": slice(7, 11), "test": slice(11, 15)}


def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
    """MiniLM's inputs, cut or padded to `LENGTH` tokens."""
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.truncation, tokenizer.padding = Truncation(LENGTH), Padding(length=LENGTH)
    encoded = tokenizer.compile().encode_batch(texts)
    return {
        "input_ids": np.array([x.ids for x in encoded], np.int32),
        "attention_mask": np.array([x.attention_mask for x in encoded], np.int32),
    }


class Intents:
    """A `TaskSource` of one-shot tasks, each within one domain."""

    def __init__(self, path: str, tokenize: Callable[[list[str]], dict[str, np.ndarray]]) -> None:
        with zipfile.ZipFile(path) as archive:
            data, domains = (
                json.loads(archive.read(f"{x}.json")) for x in ("data_full", "domains")
            )
        # The published splits share their intents, so they are pooled, and the intents are split.
        rows = [row for split in SPLITS for row in data[split]]
        self.inputs = tokenize([text for text, _ in rows])
        self.domains, rng = tuple(domains), np.random.default_rng(0)
        names = np.array([intent for _, intent in rows])
        self._rows = [
            [np.flatnonzero(names == intent) for intent in rng.permutation(sorted(intents))]
            for intents in domains.values()
        ]

    def sample(self, split: str, indices: np.ndarray) -> Task:
        rows = np.stack([self._draw(split, index) for index in indices])

        def batch(rows: np.ndarray) -> Batch:
            labels = np.broadcast_to(np.arange(WAYS), rows.shape).reshape(len(rows), -1)
            return Batch(jax.tree.map(lambda x: x[rows.reshape(labels.shape)], self.inputs), labels)

        return Task(batch(rows[:, :1]), batch(rows[:, 1:]))

    def _draw(self, split: str, index: int) -> np.ndarray:
        """The rows of one task's texts, as `[1 + QUERIES, WAYS]`."""
        rng = np.random.default_rng([list(SPLITS).index(split), index])
        intents = self._rows[index % len(self.domains)][SPLITS[split]]
        chosen = rng.choice(len(intents), WAYS, replace=False)
        return np.stack([rng.choice(intents[i], 1 + QUERIES, replace=False) for i in chosen], 1)


def compare(
    encoder: models.Model,
    tasks: Intents,
    where: str = r"block_[45]\.",
    rates: tuple[float, ...] = (1e-3, 4e-3),
    steps: int = 60,
    episodes: int = 50,
) -> dict[str, Any]:
    """Trains one adapter, then one for each cluster, and scores them on the test intents.

    Args:
        rates: The outer learning rates that the validation intents choose from.
        steps: The outer steps before clustering, and again after it.
        episodes: Test episodes for each domain. Validation has half as many.
    """
    adapted = models.lora(encoder, rank=4, where=where)
    # The head is the cosine to each class's example. With one example there is little to take
    # inner steps on, so a task adapts by its choice of cluster and by its prototypes.
    base = learners.proto_maml(adapted, inner_steps=0, ways=WAYS)
    score = functools.partial(tsa_jax.evaluate, tasks=tasks, metric=tsa_jax.accuracy, task_chunk=2)
    train = functools.partial(tsa_jax.train, tasks=tasks, steps=steps, meta_batch=META_BATCH)

    def validate(learner: Learner, params: PyTree) -> float:
        return score(learner, params, split="val", episodes=episodes // 2).mean

    start = tsa_jax.initialize(base, tasks)  # The adapters start at zero: the frozen encoder.
    trained = {rate: train(tsa_jax.meta_update(base, optax.adam(rate)), start) for rate in rates}
    validation = {rate: validate(base, params) for rate, params in trained.items()}
    rate = max(rates, key=validation.__getitem__)

    def signature(params: PyTree, key: jax.Array, support: Batch) -> jax.Array:
        """The support's mean feature under the frozen encoder, which says what it is about."""
        return encoder.apply(encoder.init(key, support.inputs), support.inputs)[0].mean(0)

    count = len(tasks.domains)
    clustering = tsa_jax.cluster_tasks(
        base, trained[rate], tasks, signature, clusters=count, count=25 * count, task_chunk=8
    )
    route = learners.route_by_centroid(signature)
    update = tsa_jax.cluster_update(base, route, optax.adam(rate))
    found = {"frozen": score(base, start, episodes=episodes)}
    for name, begun in ("single", tsa_jax.control(clustering)), ("clustered", clustering):
        params = train(update, begun.params, first_task=steps * META_BATCH)
        found[name] = score(learners.tsa(base, route), params, episodes=episodes)

    def figures(name: str) -> dict[str, Any]:
        against = {}
        for other in list(found)[: list(found).index(name)]:
            gain = tsa_jax.estimate(found[name].per_episode - found[other].per_episode, count)
            against[other] = {"difference": gain.mean, "difference_ci95": gain.ci95}
        return {"mean": found[name].mean, "ci95": found[name].ci95, "against": against}

    settings = {"where": where, "rate": rate, "steps": 2 * steps, "episodes": episodes * count}
    scores = {name: figures(name) for name in found}
    return {"metric": "accuracy", **settings, "validation": validation, "scores": scores}


def show(record: dict[str, Any]) -> None:
    """Prints the accuracies and their paired differences, in points."""
    print(f"The validation intents chose the learning rate {record['rate']}.")
    print(f"Accuracy on {record['episodes']} episodes of test intents, with 95% intervals")
    for name, score in record["scores"].items():
        gains = (
            f"{100 * gain['difference']:+.1f} ± {100 * gain['difference_ci95']:.1f} on {other}"
            for other, gain in score["against"].items()
        )
        print(
            f"{name:>9}",
            f"{100 * score['mean']:.1f} ± {100 * score['ci95']:.1f}",
            *gains,
            sep="   ",
        )


def main(path: str, output: str | None = None) -> None:
    record = compare(models.load_pretrained("minilm"), Intents(path, tokenize))
    show(record)
    if output:
        command = f"python -m experiments.examples.intents {pathlib.Path(path).name}"
        pathlib.Path(output).write_text(json.dumps({"command": command, **record}, indent=2) + "\n")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
