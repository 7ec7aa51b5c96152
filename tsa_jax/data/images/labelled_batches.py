"""Ordinary labelled batches of the training classes, for a supervised warm start."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Batch
from tsa_jax.data import draws
from tsa_jax.data.images import augment, example_store
from tsa_jax.data.images.dataset import ImageDataset, as_mixture
from tsa_jax.data.images.episode_indices import (
    BatchLayout,
    EpisodeIndices,
    GatherPlan,
    ImageTransform,
)


class _Drawn(NamedTuple):
    """The random draws for the images that one dataset contributes to a stack of batches.

    `chosen [batches, batch]` masks the slots that it fills. The other fields have one entry for
    each of those slots.
    """

    chosen: np.ndarray
    classes: np.ndarray
    positions: np.ndarray
    augment_keys: np.ndarray
    labels: np.ndarray


class LabelledImages:
    """Batches of augmented training images with their class numbers, for supervised training.

    The slots of a batch cycle through the datasets. Each dataset is read in epochs, with every
    image once in a new random order. Batch `i` depends only on the seed and `i`.

    Attributes:
        num_classes: The number of training classes. They are numbered one dataset after another.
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
        """Returns float32 inputs `[len(indices), batch, size, size, 3]` and int32 labels."""
        return _sample(self, _slots(split, indices, self.batch))

    def _gather_plan(self, split: str) -> GatherPlan:
        return _gather_plan(self, split)

    def _draw(self, slots: np.ndarray) -> Iterator[_Drawn]:
        for domain in range(len(self.datasets)):
            chosen = slots % len(self.datasets) == domain
            classes, positions = self._examples(domain, slots[chosen] // len(self.datasets))
            keys = draws.keys(slots[chosen], self.seed, "labelled")
            yield _Drawn(chosen, classes, positions, keys, classes + self._offsets[domain])

    def _examples(self, domain: int, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the class and the position in it of a dataset's n-th example, for each n."""
        counts = self.datasets[domain].counts("train")
        ends = np.cumsum(counts)
        epochs, examples = np.divmod(counters, ends[-1])
        for epoch in np.unique(epochs):
            now = epochs == epoch
            examples[now] = self._order(domain, int(epoch))[examples[now]]
        classes = np.searchsorted(ends, examples, side="right")
        return classes, examples - (ends - counts)[classes]

    def _shuffle(self, domain: int, epoch: int) -> np.ndarray:
        examples = np.arange(self.datasets[domain].size("train"))
        return np.argsort(draws.keys(examples, self.seed, "epoch", domain, epoch))


class PooledImages:
    """Batches like those of `LabelledImages`, from a weighted subset of the classes.

    Each slot draws an entry of `pool` uniformly, and then an image of that class.

    Args:
        pool: Training classes, numbered one dataset after another. A class that is listed twice is
            drawn twice as often. Entries of -1 are padding, and are ignored.

    Attributes:
        num_classes: The number of distinct classes in `pool`. Targets index them in order.
    """

    domains = ("all",)

    def __init__(
        self, datasets: Sequence[ImageDataset], pool: np.ndarray, *, batch: int, seed: int = 0
    ) -> None:
        self.datasets, self.batch, self.seed = as_mixture(datasets), batch, seed
        pool = np.ravel(pool)
        self._classes, self._pool = np.unique(pool[pool >= 0], return_inverse=True)
        self._offsets = np.cumsum([0] + [len(d.classes("train")) for d in self.datasets])
        self.num_classes = len(self._classes)

    def sample(self, split: str, indices: np.ndarray) -> Batch:
        """Returns float32 inputs `[len(indices), batch, size, size, 3]` and int32 labels."""
        return _sample(self, _slots(split, indices, self.batch))

    def _gather_plan(self, split: str) -> GatherPlan:
        return _gather_plan(self, split)

    def _draw(self, slots: np.ndarray) -> Iterator[_Drawn]:
        keys = draws.split(draws.keys(slots, self.seed, "pooled"), 3)
        labels = self._pool[(draws.uniform(keys[..., 0]) * len(self._pool)).astype(np.int64)]
        numbers = self._classes[labels]
        for domain, dataset in enumerate(self.datasets):
            first, end = self._offsets[domain : domain + 2]
            chosen = (first <= numbers) & (numbers < end)
            classes, (_, image_keys, augment_keys) = numbers[chosen] - first, keys[chosen].T
            positions = draws.uniform(image_keys) * dataset.counts("train")[classes]
            yield _Drawn(chosen, classes, positions.astype(np.int64), augment_keys, labels[chosen])


def _sample(source: LabelledImages | PooledImages, slots: np.ndarray) -> Batch:
    size = source.datasets[0].image_size
    images = np.empty((*slots.shape, size, size, 3), np.uint8)
    labels = np.empty(slots.shape, np.int32)
    for dataset, drawn in zip(source.datasets, source._draw(slots), strict=True):
        taken = dataset.take("train", drawn.classes, drawn.positions)
        images[drawn.chosen] = augment.shift_and_flip(taken, drawn.augment_keys, dataset.mirror)
        labels[drawn.chosen] = drawn.labels
    return Batch(augment.to_inputs(images), labels)


def _gather_plan(source: LabelledImages | PooledImages, split: str) -> GatherPlan:
    """Returns the plan by which devices build the same batches as `_sample`."""
    datasets, size = source.datasets, source.datasets[0].image_size
    transform = ImageTransform(size, augment.max_shift_for(size))

    def draw_indices(indices: np.ndarray) -> EpisodeIndices:
        slots = _slots(split, indices, source.batch)
        rows, labels = np.empty((2, *slots.shape), np.int32)
        augment_codes = transform.empty_codes(slots.shape)
        for domain, drawn in enumerate(source._draw(slots)):
            starts, turns = example_store.locate_classes(datasets, domain, "train", drawn.classes)
            rows[drawn.chosen], labels[drawn.chosen] = starts + drawn.positions, drawn.labels
            mirror = datasets[domain].mirror
            each = augment.draw_augmentation(drawn.augment_keys, size, mirror)
            augment_codes[drawn.chosen] = transform.encode(turns, *each, reflect=mirror)
        return EpisodeIndices(rows, augment_codes, labels)

    return GatherPlan(
        example_store.image_store(datasets, "train"), draw_indices, BatchLayout(transform)
    )


def _slots(split: str, indices: np.ndarray, batch: int) -> np.ndarray:
    """Numbers the images of these batches through the whole stream: `[len(indices), batch]`."""
    if split != "train":
        raise UserError(f"Labelled batches hold training classes only, not {split!r}.")
    return np.atleast_1d(indices).astype(np.int64)[:, None] * batch + np.arange(batch)
