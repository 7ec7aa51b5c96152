"""Labelled batches that each hold one cluster's images."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core.types import Array, Batch, Padded, PyTree
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episode_indices import Gathering, Picks
from tsa_jax.data.images.labelled_batches import PooledImages

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples cover [0, 1) evenly, over any stretch of them.


class Routed(NamedTuple):
    """Images with their class numbers, the `classes` that their cluster has, and that cluster."""

    batch: Padded
    cluster: Array


class ClusterImages:
    """Numbered batches, among which the clusters take turns.

    Args:
        classes: `[tasks, ways]`, as `ImageTasks.classes` gives them.
        labels: The cluster of each of those tasks.
        shares: Each cluster's part of the batches, up to a factor. One with no tasks gets none.

    Attributes:
        num_classes: The distinct classes of all clusters. Targets number them in order.
        pools: By cluster, the images of those that have tasks.
    """

    domains = ("all",)

    def __init__(
        self,
        datasets: Sequence[ImageDataset],
        classes: np.ndarray,
        labels: np.ndarray,
        *,
        batch: int,
        seed: int = 0,
    ) -> None:
        every, sizes = np.unique(classes[classes >= 0]), np.bincount(labels)
        self.num_classes = len(every)
        self.pools: dict[int, PooledImages] = {}
        self._has = np.zeros((len(sizes), len(every)), bool)
        for cluster in np.unique(labels).tolist():
            own = classes[labels == cluster]
            self.pools[cluster] = PooledImages(datasets, own, batch=batch, seed=seed)
            self._has[cluster] = np.isin(every, own)
        self._ends = np.cumsum(sizes) / len(labels)

    def sample(self, split: str, indices: np.ndarray) -> PyTree:
        """A `Routed` of float32 inputs `[len(indices), batch, size, size, 3]` and int32 labels."""
        batch, clusters = self._each(indices, lambda c, some: self.pools[c].sample(split, some))
        targets, classes = self._renumbered(batch.targets, clusters)
        return Routed(Padded(batch.inputs, targets, None, classes), clusters)

    def _gathering(self, split: str) -> Gathering:
        own = {cluster: pool._gathering(split) for cluster, pool in self.pools.items()}

        def pick(indices: np.ndarray) -> Picks:
            picks, clusters = self._each(indices, lambda c, some: own[c].pick(some))
            return picks._replace(labels=(*self._renumbered(picks.labels, clusters), clusters))

        shelf, _, arrange = next(iter(own.values()))
        return Gathering(shelf, pick, _WithCluster(arrange))

    def _each(
        self, indices: np.ndarray, draw: Callable[[int, np.ndarray], PyTree]
    ) -> tuple[PyTree, np.ndarray]:
        """What `draw(cluster, its indices)` gives, in the order given; and the clusters."""
        indices = np.atleast_1d(indices)
        clusters = np.searchsorted(self._ends, indices * _GOLDEN % 1, side="right")
        parts = [draw(c, indices[clusters == c]) for c in np.unique(clusters).tolist()]
        places = np.argsort(np.argsort(clusters, kind="stable"))
        joined = jax.tree.map(lambda *x: np.concatenate(x)[places], *parts)
        return joined, clusters.astype(np.int32)

    def _renumbered(self, labels: np.ndarray, clusters: np.ndarray) -> tuple[Array, Array]:
        """Labels among a cluster's classes as labels among all, and which of all are its own."""
        has = self._has[clusters]
        numbers = [np.flatnonzero(own)[row] for own, row in zip(has, labels, strict=True)]
        return np.array(numbers, np.int32), has


@dataclasses.dataclass(frozen=True)
class _WithCluster:
    """Arranges a batch on a device. Its picks' labels are the targets, classes and cluster."""

    arrange: Callable[[PyTree, Picks], Batch]

    def __call__(self, examples: PyTree, picks: Picks) -> Routed:
        targets, classes, cluster = picks.labels
        return Routed(Padded(self.arrange(examples, picks).inputs, targets, None, classes), cluster)
