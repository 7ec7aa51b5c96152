"""Labelled batches that each hold one cluster's images."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core.types import Array, Batch, Padded, PyTree
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episode_indices import EpisodeIndices, GatherPlan
from tsa_jax.data.images.labelled_batches import PooledImages

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples cover [0, 1) evenly, over any stretch of them.


class ClusterBatch(NamedTuple):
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
        all_classes, sizes = np.unique(classes[classes >= 0]), np.bincount(labels)
        self.num_classes = len(all_classes)
        self.pools: dict[int, PooledImages] = {}
        self._class_masks = np.zeros((len(sizes), len(all_classes)), bool)
        for cluster in np.unique(labels).tolist():
            own = classes[labels == cluster]
            self.pools[cluster] = PooledImages(datasets, own, batch=batch, seed=seed)
            self._class_masks[cluster] = np.isin(all_classes, own)
        self._ends = np.cumsum(sizes) / len(labels)

    def sample(self, split: str, indices: np.ndarray) -> PyTree:
        """A `Routed` of float32 inputs `[len(indices), batch, size, size, 3]` and int32 labels."""
        batch, clusters = self._draw_by_cluster(
            indices, lambda c, subset: self.pools[c].sample(split, subset)
        )
        targets, classes = self._renumbered(batch.targets, clusters)
        return ClusterBatch(Padded(batch.inputs, targets, None, classes), clusters)

    def _gather_plan(self, split: str) -> GatherPlan:
        own = {cluster: pool._gather_plan(split) for cluster, pool in self.pools.items()}

        def draw_indices(indices: np.ndarray) -> EpisodeIndices:
            episode, clusters = self._draw_by_cluster(
                indices, lambda c, subset: own[c].draw_indices(subset)
            )
            return episode._replace(labels=(*self._renumbered(episode.labels, clusters), clusters))

        store, _, arrange = next(iter(own.values()))
        return GatherPlan(store, draw_indices, _ClusterLayout(arrange))

    def _draw_by_cluster(
        self, indices: np.ndarray, draw: Callable[[int, np.ndarray], PyTree]
    ) -> tuple[PyTree, np.ndarray]:
        """What `draw(cluster, its indices)` gives, in the order given; and the clusters."""
        indices = np.atleast_1d(indices)
        clusters = np.searchsorted(self._ends, indices * _GOLDEN % 1, side="right")
        parts = [draw(c, indices[clusters == c]) for c in np.unique(clusters).tolist()]
        order = np.argsort(np.argsort(clusters, kind="stable"))
        joined = jax.tree.map(lambda *x: np.concatenate(x)[order], *parts)
        return joined, clusters.astype(np.int32)

    def _renumbered(self, labels: np.ndarray, clusters: np.ndarray) -> tuple[Array, Array]:
        """Labels among a cluster's classes as labels among all, and which of all are its own."""
        masks = self._class_masks[clusters]
        numbers = [np.flatnonzero(own)[row] for own, row in zip(masks, labels, strict=True)]
        return np.array(numbers, np.int32), masks


@dataclasses.dataclass(frozen=True)
class _ClusterLayout:
    """Arranges a batch on a device. Its picks' labels are the targets, classes and cluster."""

    arrange: Callable[[PyTree, EpisodeIndices], Batch]

    def __call__(self, examples: PyTree, episode: EpisodeIndices) -> ClusterBatch:
        targets, classes, cluster = episode.labels
        return ClusterBatch(
            Padded(self.arrange(examples, episode).inputs, targets, None, classes), cluster
        )
