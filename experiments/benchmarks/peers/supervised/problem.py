"""The step that every contender takes. This module loads neither JAX nor PyTorch."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmarks.peers.problem import Weights

CLASSES = 64
SIZE = 32
GROUP = 32
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 0.05
SMOOTHING = 0.1


class Groups(NamedTuple):
    """A batch. Images are `[groups, n, height, width, 3]`, and labels are class numbers."""

    images: Any
    labels: Any


@dataclasses.dataclass(frozen=True)
class Supervised:
    """AdamW on the 4-layer net, with batch norm within groups of images."""

    filters: int
    widening: int
    groups: int = 4

    @property
    def widths(self) -> list[int]:
        """The channels that each block gives."""
        return [self.filters * self.widening**i for i in range(4)]

    def small(self) -> "Supervised":
        """The same network on a batch that is quick to check."""
        return dataclasses.replace(self, groups=2)

    def weights(self, dtype: type) -> Weights:
        """The common starting point. Kernels are `[3, 3, in, out]`."""
        shapes: dict[str, tuple[int, ...]] = {
            "head": (self.widths[-1], CLASSES),
            "bias": (CLASSES,),
        }
        for i, (before, after) in enumerate(itertools.pairwise([3, *self.widths])):
            shapes[f"kernel{i}"] = (3, 3, before, after)
            shapes[f"offset{i}"] = shapes[f"scale{i}"] = (after,)
        rng = np.random.default_rng(0)
        return {
            name: rng.normal(name.startswith("scale"), 0.05, shape).astype(dtype)
            for name, shape in shapes.items()
        }

    def source(self) -> Any:
        """Shifted and mirrored noise, from the library's sampler."""
        from tsa_jax.data import dataset_from_arrays
        from tsa_jax.data.images.labelled_batches import LabelledImages

        labels = np.repeat(np.arange(CLASSES), 40)
        images = np.random.default_rng(0).integers(0, 256, (len(labels), SIZE, SIZE, 3), np.uint8)
        return LabelledImages(dataset_from_arrays(images, labels), batch=GROUP)

    def episodes(self, steps: int, dtype: type) -> list[Groups]:
        """The batches that the library's trainer draws in its first steps."""
        source, rows = self.source(), np.arange(steps * self.groups).reshape(steps, -1)
        drawn = [source.sample("train", row) for row in rows]
        return [Groups(batch.inputs.astype(dtype), batch.targets) for batch in drawn]

    def flops(self) -> int:
        """The multiplications and additions in one step's convolutions, done directly."""
        first, *later = (
            2 * 9 * before * after * (SIZE >> i) ** 2
            for i, (before, after) in enumerate(itertools.pairwise([3, *self.widths]))
        )
        return self.groups * GROUP * (2 * first + 3 * sum(later))
