"""Image episodes with a frozen network's features in place of the pixels."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.data.images.episode_indices import EpisodeIndices, EpisodeLayout, GatherPlan
from tsa_jax.data.images.episodes import ImageTasks
from tsa_jax.data.images.example_store import ExampleStore

Rows = dict[str, np.ndarray]
"""Features by name, each with a first axis of images."""


class FeatureTasks(ImageTasks):
    """The episodes of `ImageTasks`, without augmentation, with dicts of features as inputs.

    Args:
        embed: `(dataset, split) -> features` of every image, one class after another. It is
            called once for each dataset, when a split is first used.
        options: As `ImageTasks` takes them.

    Attributes:
        seconds: The time spent in `embed` so far.
    """

    def __init__(
        self,
        datasets: ImageDataset | Sequence[ImageDataset],
        embed: Callable[[ImageDataset, str], Rows],
        **options: Any,
    ) -> None:
        super().__init__(datasets, **options)
        self._embed, self.seconds = embed, 0.0
        self._held: dict[str, Rows] = {}

    def features(self, split: str) -> Rows:
        """Returns the features of every image in a split, ordered by dataset and then by class."""
        if split not in self._held:
            began = time.monotonic()
            parts = [self._embed(dataset, split) for dataset in self.datasets]
            self.seconds += time.monotonic() - began
            self._held[split] = {
                name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])
            }
        return self._held[split]

    def counts(self, split: str) -> np.ndarray:
        """Returns the number of rows that each class has in `features`."""
        return np.concatenate([dataset.counts(split) for dataset in self.datasets])

    def _inputs(self, split: str, indices: np.ndarray) -> tuple[Rows, Rows]:
        support, query = np.split(self._rows(split, indices), [self.ways * self.shots], axis=1)
        return self._take(split, support), self._take(split, query)

    def _gather_plan(self, split: str) -> GatherPlan:
        def draw_indices(indices: np.ndarray) -> EpisodeIndices:
            return EpisodeIndices(
                self._rows(split, indices), None, self._varying_shots(split, indices)
            )

        self.check([split])
        take = functools.partial(self._take, split)
        store = ExampleStore(self, split, int(self.counts(split).sum()), take)
        return GatherPlan(
            store, draw_indices, EpisodeLayout(self.ways, self.shots, self.queries, None)
        )

    def _take(self, split: str, rows: np.ndarray) -> Rows:
        return {name: x.take(rows, 0) for name, x in self.features(split).items()}

    def _rows(self, split: str, indices: np.ndarray) -> np.ndarray:
        """Returns the row in `features` of each task's examples, `[tasks, examples]`."""
        rows = np.empty((len(indices), (self.shots + self.queries) * self.ways), np.int32)
        first = 0
        for domain, dataset in enumerate(self.datasets):
            chosen, counts = indices % len(self.datasets) == domain, dataset.counts(split)
            if chosen.any():
                classes, positions = self._draw_examples(dataset, split, indices[chosen])
                starts = first + np.cumsum(counts) - counts
                rows[chosen] = (starts[classes] + positions).reshape(-1, rows.shape[1])
            first += counts.sum()
        return rows
