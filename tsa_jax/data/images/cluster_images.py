"""Supervised batches that each hold the images of one task cluster."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core.types import Array, Batch, Padded, PyTree
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episode_indices import EpisodeIndices, GatherPlan
from tsa_jax.data.images.labelled_batches import PooledImages

# Multiples of the golden ratio, modulo 1, are a low-discrepancy sequence: any run of consecutive
# batches is shared among the clusters in nearly the right proportions.
_GOLDEN = (5**0.5 - 1) / 2


class ClusterBatch(NamedTuple):
    """A labelled batch and its cluster. `batch.classes` masks the classes of that cluster."""

    batch: Padded
    cluster: Array


class ClusterImages:
    """Labelled batches that each come from one cluster, in proportion to the clusters' sizes.

    Args:
        datasets: The datasets that the tasks were drawn from.
        classes: The classes of some training tasks, `[tasks, ways]`, from `ImageTasks.classes`.
        labels: The cluster of each of those tasks, `[tasks]`.
        batch: The number of images in a batch.
        seed: A batch is a function of this seed and its index.

    Attributes:
        num_classes: The number of distinct classes in all clusters. Targets index them in order.
        pools: The image source of each cluster that has any tasks.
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
        """Returns a `ClusterBatch` with inputs `[len(indices), batch, size, size, 3]`."""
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
        """Calls `draw(cluster, its indices)` for each cluster, and restores the order of `indices`.

        Returns the joined results, and the cluster of each index.
        """
        indices = np.atleast_1d(indices)
        clusters = np.searchsorted(self._ends, indices * _GOLDEN % 1, side="right")
        parts = [draw(c, indices[clusters == c]) for c in np.unique(clusters).tolist()]
        order = np.argsort(np.argsort(clusters, kind="stable"))
        joined = jax.tree.map(lambda *x: np.concatenate(x)[order], *parts)
        return joined, clusters.astype(np.int32)

    def _renumbered(self, labels: np.ndarray, clusters: np.ndarray) -> tuple[Array, Array]:
        """Maps labels within a cluster to labels among all classes, and adds the class masks."""
        masks = self._class_masks[clusters]
        numbers = [np.flatnonzero(own)[row] for own, row in zip(masks, labels, strict=True)]
        return np.array(numbers, np.int32), masks


@dataclasses.dataclass(frozen=True)
class _ClusterLayout:
    """Builds a `ClusterBatch` on a device, from labels that are `(targets, classes, cluster)`."""

    arrange: Callable[[PyTree, EpisodeIndices], Batch]

    def __call__(self, examples: PyTree, episode: EpisodeIndices) -> ClusterBatch:
        targets, classes, cluster = episode.labels
        return ClusterBatch(
            Padded(self.arrange(examples, episode).inputs, targets, None, classes), cluster
        )
