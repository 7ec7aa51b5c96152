"""Supervised training of all clusters at once, so that they can share layers.

Each group of images is from one cluster, is normalized on its own, and is told apart from that
cluster's classes only. Which layers are shared has no effect on the images that are drawn.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.types import Metrics, PyTree
from tsa_jax.data.images.cluster_images import ClusterImages
from tsa_jax.models import grafting
from tsa_jax.training import batches, loop, optimizers, supervised
from tsa_jax.training.updates import TrainState, Update, meta_update


class JointWarming:
    """One cycle of the supervised recipe over all clusters, which may be taken in stretches.

    Args:
        starts: A stack of a learner's parameters. Shared layers start from the first's.
        own: Shaped as the weights of `network(None)` that each cluster has for itself.
        images: Any that will be trained on, for their shapes and classes.
        steps: The length of the whole cycle.

    Attributes:
        state: The weights and the optimizer's state, as far as training has got.
    """

    def __init__(
        self,
        network: supervised.Network,
        starts: PyTree,
        own: PyTree,
        images: ClusterImages,
        *,
        steps: int,
        batch: int,
        learning_rate: float,
        muon_rate: float,
        seed: int,
        task_chunk: int | None,
    ) -> None:
        count = len(jax.tree.leaves(starts)[0])
        self._starts = [jax.tree.map(lambda x, i=i: x[i], starts) for i in range(count)]
        self._steps, self._groups, self._seed = steps, batch // supervised.GROUP, seed
        self._measure = supervised.measurer(network, seed, task_chunk)
        example = batches.build(images, "train", np.zeros((), int)).batch
        self._like = supervised.shapes(network, example)["weights"]
        single = supervised.classifier(network, images.num_classes)

        def loss(params: PyTree, key: jax.Array, group: Any) -> tuple[jax.Array, Metrics]:
            theirs = jax.tree.map(lambda *each: jnp.stack(each)[group.cluster], *params["own"])
            return single.loss(grafting.insert(params["shared"], theirs), key, group.batch)

        optimizer = supervised.optimizer(learning_rate, muon_rate)
        update = meta_update(single._replace(loss=loss), optimizer, task_chunk=task_chunk)
        self._update = _carrying(update)
        fresh = jax.device_get(jax.jit(single.init)(jax.random.key(seed), example))
        weights = [grafting.weights_within(start, self._like) for start in self._starts]
        params = {
            "shared": grafting.insert(fresh, weights[0]),
            "own": [grafting.weights_within(one, own) for one in weights],
        }
        self.state = jax.device_get(jax.jit(update.init)(params))

    def train(self, images: ClusterImages, first: int, end: int, **options: Any) -> None:
        """Takes steps `first` to `end` of the cycle. `options` are `loop.train`'s."""
        cycle = optimizers.schedule("one_cycle", self._steps)
        self.state = loop.train(
            self._update,
            self.state,
            images,
            steps=end - first,
            meta_batch=self._groups,
            schedule=optimizers.Continued(cycle, first),
            first_task=first * self._groups,
            seed=self._seed,
            **options,
        )

    def stack(self, images: ClusterImages) -> PyTree:
        """The learner's parameters for each cluster, with statistics of that cluster's images."""
        params, rows = self.state.params, list(self._starts)
        for cluster, pool in images.pools.items():
            whole = grafting.insert(params["shared"], params["own"][cluster])
            warm = self._measure(grafting.weights_within(whole, self._like), pool)
            rows[cluster] = grafting.graft(rows[cluster], warm)
        return jax.tree.map(lambda *each: np.stack(each), *rows)


def _carrying(update: Update) -> Update:
    """`update` with its whole state as the parameters, so that one stretch hands it to the next."""

    def step(state: TrainState, *batch: Any, **options: Any) -> tuple[TrainState, Metrics]:
        inner, metrics = update.step(state.params, *batch, **options)
        return TrainState(inner, ()), metrics

    return Update(lambda inner: TrainState(inner, ()), step)
