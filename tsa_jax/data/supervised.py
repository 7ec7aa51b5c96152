"""Ordinary labelled batches of the training classes, for a supervised warm start."""

import functools
from collections.abc import Sequence

import numpy as np

from tsa_jax.data import augment, draws
from tsa_jax.data.dataset import ImageDataset, as_mixture
from tsa_jax.errors import UserError
from tsa_jax.types import Batch


class LabelledImages:
    """Numbered batches of shifted and mirrored training images, with their class numbers.

    The datasets take turns to fill the places of a batch. Each is gone through in epochs, every
    image once in a fresh order. Batch `i` depends on the seed and `i` alone.

    Attributes:
        num_classes: The training classes of all datasets, numbered one dataset after another.
    """

    domains = ("all",)

    def __init__(
        self, datasets: ImageDataset | Sequence[ImageDataset], *, batch: int, seed: int = 0
    ) -> None:
        self.datasets, self.batch, self.seed = as_mixture(datasets), batch, seed
        if batch < 1:
            raise UserError(f"batch must be at least 1, not {batch}.")
        for dataset in self.datasets:
            if not dataset.classes("train"):
                raise UserError(f"{dataset.name} has no training classes. Add a train split.")
        self._offsets = np.cumsum([0] + [len(d.classes("train")) for d in self.datasets])
        self.num_classes = int(self._offsets[-1])
        self._order = functools.lru_cache(2 * len(self.datasets))(self._shuffle)

    def sample(self, split: str, indices: np.ndarray) -> Batch:
        """Inputs float32 `[len(indices), batch, size, size, 3]`; targets int32 class numbers."""
        if split != "train":
            raise UserError(f"Labelled batches hold training classes only, not {split!r}.")
        first = np.atleast_1d(indices).astype(np.int64) * self.batch
        places = first[:, None] + np.arange(self.batch)
        size = self.datasets[0].image_size
        images = np.empty((*places.shape, size, size, 3), np.uint8)
        labels = np.empty(places.shape, np.int32)
        for domain, dataset in enumerate(self.datasets):
            chosen = places % len(self.datasets) == domain
            classes, positions = self._examples(domain, places[chosen] // len(self.datasets))
            keys = draws.keys(places[chosen], self.seed, "labelled")
            drawn = dataset.take("train", classes, positions)
            images[chosen] = augment.shift_and_flip(drawn, keys, dataset.mirror)
            labels[chosen] = classes + self._offsets[domain]
        return Batch(augment.to_inputs(images), labels)

    def _examples(self, domain: int, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The class, and the position within it, that a dataset gives at each of its turns."""
        counts = self.datasets[domain].counts("train")
        ends = np.cumsum(counts)
        epochs, examples = np.divmod(turns, ends[-1])
        for epoch in np.unique(epochs):
            now = epochs == epoch
            examples[now] = self._order(domain, int(epoch))[examples[now]]
        classes = np.searchsorted(ends, examples, side="right")
        return classes, examples - (ends - counts)[classes]

    def _shuffle(self, domain: int, epoch: int) -> np.ndarray:
        examples = np.arange(self.datasets[domain].size("train"))
        return np.argsort(draws.keys(examples, self.seed, "epoch", domain, epoch))
