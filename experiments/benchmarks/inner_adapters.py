"""What adapters inside DINOv2's last blocks add to an adapter on its last features.

    python -m experiments.benchmarks.inner_adapters --data_dir=data traffic_signs plankton

For each dataset, a scale and a shift after every norm and linear layer of the last blocks are
trained on 5-way 1-shot episodes. Scores are on validation classes, with cosine prototypes.
"""

import argparse
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tsa_jax
from tsa_jax.core.types import Array, PyTree, Task
from tsa_jax.data import ImageDataset, load_dataset
from tsa_jax.data.images.capping import capped
from tsa_jax.data.images.feature_episodes import FeatureTasks, Rows
from tsa_jax.models.adapter import Adapter, whitening
from tsa_jax.models.pretrained.backbone import Backbone
from tsa_jax.models.pretrained.embedding import Embedder
from tsa_jax.models.pretrained.loading import load_pretrained
from tsa_jax.training.evaluation import estimate

_BLOCKS, _IMAGES, _CLASSES, _RANK, _EPISODES = 2, 20, 32, 16, 600
_WIDTHS = {"norm1": 1, "qkv": 3, "out": 1, "norm2": 1, "fc1": 4, "fc2": 1}


def _early(module: Backbone, images: jax.Array) -> jax.Array:
    return module.run(module.stem(images), 0, module.depth - _BLOCKS)


def _late(module: Backbone, film: PyTree, tokens: jax.Array) -> jax.Array:
    def edit(block: int, site: str, x: jax.Array) -> jax.Array:
        scale, shift = film[site][block - module.depth]
        return x * (1 + scale) + shift * jnp.std(jax.lax.stop_gradient(x), (1, 2), keepdims=True)

    return module.summarize(module.run(tokens, module.depth - _BLOCKS, module.depth, edit))


def _cosines(known: Array, asked: Array) -> Array:
    known, asked = (x.reshape(len(x), -1) for x in (known, asked))
    known, asked = (x / (x * x).sum(1, keepdims=True) ** 0.5 for x in (known, asked))
    return asked @ known.T


def _scores(data: ImageDataset, summaries: dict[str, np.ndarray], whiten: bool) -> np.ndarray:
    rows = summaries["val"]
    if whiten:
        ends = np.cumsum(counts := data.counts("train"))
        classes = [(slice(e - n, e), 1 / len(ends)) for e, n in zip(ends, counts, strict=True)]
        weights = whitening({"x": summaries["train"]}, classes, _RANK) | {"gates": np.zeros(2)}
        rows = np.asarray(jax.jit(Adapter().apply)({"params": weights}, {"x": rows}))
    task = FeatureTasks(data, lambda *_: {"x": rows}).sample("val", np.arange(_EPISODES))
    cosines = np.stack(list(map(_cosines, task.support.inputs["x"], task.query.inputs["x"])))
    return (cosines.argmax(2) == task.query.targets.argmax(2)).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--data_dir", default="data")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rate", type=float, default=5e-3)
    given, network = parser.parse_args(), load_pretrained()
    early = Embedder(functools.partial(network.module.apply, method=_early), network.weights)
    late: Callable[..., jax.Array] = jax.jit(functools.partial(network.module.apply, method=_late))
    weights = jax.device_put(network.weights)
    optimizer = optax.adam(optax.cosine_decay_schedule(given.rate, given.steps))
    width = network.weights["params"]["class_token"].size
    start = {site: jnp.zeros((_BLOCKS, 2, n * width)) for site, n in _WIDTHS.items()}

    def tokens(data: ImageDataset, split: str) -> Rows:
        images = (image for name in data.classes(split) for image in data.images(split, name))
        return {"x": np.stack(list(early(images)))}

    def summaries(film: PyTree, rows: np.ndarray) -> np.ndarray:
        parts = np.split(rows, range(_IMAGES, len(rows), _IMAGES))
        return np.concatenate([late(weights, film, part) for part in parts])

    @jax.jit
    def step(weights: PyTree, film: PyTree, state: PyTree, task: Task) -> PyTree:
        def loss(film: PyTree) -> jax.Array:
            x = late(weights, film, jnp.concatenate([batch.inputs["x"][0] for batch in task]))
            return tsa_jax.cross_entropy(15 * _cosines(x[:5], x[5:]), task.query.targets[0])

        changes, state = optimizer.update(jax.grad(loss)(film), state)
        return optax.apply_updates(film, changes), state

    print(
        "| Dataset | Neither | On features | Inside | Both | Both minus features | CPU s a step |"
    )
    for name in given.datasets:
        data = capped(load_dataset(name, data_dir=given.data_dir, image_size=112)[0], 20, _CLASSES)
        tasks, film, state = FeatureTasks(data, tokens, queries=3), start, optimizer.init(start)
        held, seconds = {split: tasks.features(split)["x"] for split in ("train", "val")}, []
        for i in range(given.steps):
            task, began = tasks.sample("train", np.array([i])), time.process_time()
            film, state = jax.block_until_ready(step(weights, film, state, task))
            seconds.append(time.process_time() - began)
        each = [{split: summaries(f, x) for split, x in held.items()} for f in (start, film)]
        scores = [_scores(data, found, whiten) for found in each for whiten in (False, True)]
        cells = [
            "{:.1f} ± {:.1f}".format(*estimate(100 * x)) for x in (*scores, scores[3] - scores[1])
        ]
        print(f"| {data.name} | {' | '.join(cells)} | {np.median(seconds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
