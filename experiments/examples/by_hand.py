"""A default run on a mixture of image datasets, rebuilt from the public functions.

    python -m experiments.examples.by_hand results/ birds/ signs/

Given the budgets that `tsa-jax train --dataset=birds/,signs/` chooses, it trains the same model and
gets the same score. There is no workdir, and any phase can be replaced.
"""

import dataclasses
import functools
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import optax

import tsa_jax
from tsa_jax import learners, signatures


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The flags of these names. The defaults are those of the fast preset for small datasets."""

    image_size: int = 32
    filters: int = 32
    widening: float = 2.0
    depth: int = 4
    ways: int = 5
    shots: int = 5
    queries: int = 15
    warm_steps: int = 600
    warm_batch: int = 128
    steps: int = 100
    inner_steps: int = 3
    clusters: int | str = "auto"
    cluster_tasks: int = 900
    cluster_warm_steps: int = 600
    cluster_steps: int = 100
    validations: int = 4
    val_episodes: int = 200
    episodes: int = 600


def main(output: str, paths: Sequence[str], n: Sizes) -> tuple[dict[str, Any], Any]:
    """Writes a model and a report to `output`, and returns the results and the learner."""
    load = functools.partial(tsa_jax.data.load_dataset, image_size=n.image_size, min_classes=n.ways)
    datasets = [dataset for path in paths for dataset in load(path)]
    tasks = tsa_jax.data.ImageTasks(
        datasets, ways=n.ways, shots=n.shots, queries=n.queries, augment="full"
    )

    # The last block adapts, under a prototype head. The blocks before it are only meta-learned.
    network = functools.partial(
        tsa_jax.models.ConvNet, filters=n.filters, depth=n.depth, scale=True, widening=n.widening
    )
    adapting_for = functools.partial(
        learners.proto_maml,
        network(blocks=(n.depth - 1, n.depth)),
        body=network(features="map", blocks=(0, n.depth - 1)),
        inner_lr=0.1,
        inner_steps=n.inner_steps,
        stored=True,
        bn_mode="stored",
        mirror_average=all(dataset.mirror for dataset in datasets),
    )
    base = adapting_for(test_steps=n.inner_steps)
    one_step = signatures.magnitude(adapting_for(test_steps=1))
    signature = signatures.projected(one_step, 4096, above=40_000)
    route = learners.route_by_centroid(signature)
    tsa, adam = learners.tsa(base, route), optax.adam(5e-4)
    supervised: dict[str, Any] = {"batch": n.warm_batch, "muon_rate": 0.06}

    def meta_train(learner: Any, update: Any, start: Any, steps: int, first_task: int) -> Any:
        """Returns the parameters that do best on the validation classes."""
        validate = functools.partial(
            tsa_jax.evaluate, metric=tsa_jax.accuracy, split="val", episodes=n.val_episodes
        )
        return tsa_jax.train(
            update,
            start,
            tasks,
            steps=steps,
            schedule=optax.cosine_decay_schedule(1.0, steps),
            first_task=first_task,
            validate=lambda params: validate(learner, params, tasks).mean,
            maximize=True,
            validations=n.validations,
        )

    # One initialization, θ*, and then a cluster for each group of tasks.
    warm = tsa_jax.warm_start(network, datasets, steps=n.warm_steps, **supervised)
    start = tsa_jax.graft(tsa_jax.initialize(base, tasks), warm)
    theta = meta_train(base, tsa_jax.meta_update(base, adam), start, n.steps, first_task=0)
    clustering = tsa_jax.cluster_tasks(
        base, theta, tasks, signature, clusters=n.clusters, count=n.cluster_tasks
    )

    def train_clusters(found: Any) -> Any:
        stack = tsa_jax.warm_clusters(
            network,
            found.params.initializations,
            tasks,
            found.labels,
            steps=n.cluster_warm_steps,
            **supervised,
        )
        starts = found.params._replace(initializations=stack)
        update = tsa_jax.cluster_update(base, route, adam)
        return meta_train(tsa, update, starts, n.cluster_steps, first_task=4 * n.steps)

    # The `single` control takes the same steps, with every task in one cluster.
    params, control = train_clusters(clustering), train_clusters(tsa_jax.control(clustering))
    results = tsa_jax.score(tsa, params, tasks, control=(tsa, control), episodes=n.episodes)
    tsa_jax.save(pathlib.Path(output, "model.safetensors"), tsa, params, tasks)
    tsa_jax.report.write_report({"by hand": results}, str(pathlib.Path(output, "report.html")))
    return results, tsa


if __name__ == "__main__":
    print(f"Accuracy {main(sys.argv[1], sys.argv[2:], Sizes())[0]['mean']:.1%}")
