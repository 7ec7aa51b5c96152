"""Tasks in two halves: a host picks rows and moves, and a device makes the arrays from them.

The arrays equal those of the source's `sample`, bit for bit.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.padding import blank
from tsa_jax.core.types import Array, Batch, Padded, PyTree, Task
from tsa_jax.data.images.example_store import ExampleStore

# A move is one integer: these flags, and above them the shift.
_FLIP_COLUMNS, _FLIP_ROWS, _TRANSPOSE, _REFLECT, _SHIFT = 1, 2, 4, 8, 16
_ROTATIONS = np.array(
    [0, _TRANSPOSE | _FLIP_ROWS, _FLIP_ROWS | _FLIP_COLUMNS, _TRANSPOSE | _FLIP_COLUMNS], np.uint8
)


class EpisodeIndices(NamedTuple):
    """All that a host decides about tasks. Every array has a first axis of tasks.

    Attributes:
        rows: Each example's row on the shelf.
        moves: Each image's `Pixels.move`, or None if all stay as they are.
        labels: Whatever else the arrangement needs, or None.
    """

    rows: Array
    augment_codes: Array
    labels: Array


Arrange = Callable[[PyTree, EpisodeIndices], PyTree]
"""`(examples, picks) -> task`, for one task on a device. Equal ones share a compiled program."""


class GatherPlan(NamedTuple):
    """One split of a source. `pick` is `indices -> Picks`, on the host."""

    store: ExampleStore
    draw_indices: Callable[[np.ndarray], EpisodeIndices]
    arrange: Arrange


def gather_plan_of(tasks: Any, split: str) -> GatherPlan | None:
    """None unless `tasks` is a built-in source as it comes: a subclass may sample another way."""
    own = "_gather_plan" in vars(type(tasks)) and "sample" not in vars(tasks)
    return tasks._gather_plan(split) if own else None


@dataclasses.dataclass(frozen=True)
class ImageTransform:
    """Makes inputs of flattened images, which are shifted by up to `reach` pixels each way."""

    size: int
    max_shift: int

    def empty_codes(self, shape: tuple[int, ...]) -> np.ndarray:
        """An array to hold moves, in the smallest type that can."""
        return np.zeros(shape, np.min_scalar_type(_SHIFT * (2 * self.max_shift + 1) ** 2 - 1))

    def encode(
        self, turns: Array, flipped: Array, top: Array = 0, left: Array = 0, reflect: bool = False
    ) -> np.ndarray:
        """A turn, then a flip, then a shift, as `augment` makes them."""
        shift = _SHIFT * (np.asarray(top, np.int32) * (2 * self.max_shift + 1) + left)
        return ((_ROTATIONS[turns] + np.uint8(_REFLECT if reflect else 0)) ^ flipped) + shift

    def __call__(self, flat: jax.Array, augment_codes: jax.Array | None) -> jax.Array:
        images = flat.reshape(-1, self.size, self.size, 3)
        if augment_codes is not None:
            images = jax.vmap(self._augment)(images, augment_codes.astype(jnp.int32))
        # x / 255 correctly rounded. Compilers multiply by the reciprocal, which is not.
        leading = (257 * images.astype(jnp.int32)).astype(jnp.float32) * np.float32(2**-16)
        return leading + images.astype(jnp.float32) * np.float32(2**-16 / 255)

    def _augment(self, image: jax.Array, code: jax.Array) -> jax.Array:
        """Rows and columns are chosen by products with one-hot matrices.

        Accelerators are slow to gather single pixels, and bfloat16 holds every byte exactly.
        """
        last, narrow = self.size - 1, jnp.bfloat16

        def sources(shift: jax.Array, flip: int) -> jax.Array:
            at = jnp.arange(self.size, dtype=jnp.int32) + shift - self.max_shift
            at = jnp.where(code & _REFLECT, last - abs(last - abs(at)), jnp.clip(at, 0, last))
            return jax.nn.one_hot(jnp.where(code & flip, last - at, at), self.size, dtype=narrow)

        top, left = jnp.divmod(code // _SHIFT, 2 * self.max_shift + 1)
        image = jnp.where(code & _TRANSPOSE, image.swapaxes(0, 1), image).astype(narrow)
        image = jnp.einsum("ia,abc->ibc", sources(top, _FLIP_ROWS), image)
        return jnp.einsum("jb,ibc->ijc", sources(left, _FLIP_COLUMNS), image)


@dataclasses.dataclass(frozen=True)
class EpisodeLayout:
    """Arranges a few-shot task. Its picks' labels, if any, are each class's real shots."""

    ways: int
    shots: int
    queries: int
    transform: ImageTransform | None  # None for examples that are inputs already.

    def __call__(self, examples: PyTree, episode: EpisodeIndices) -> Task:
        inputs = self.transform(examples, episode.augment_codes) if self.transform else examples
        support, shots = self.ways * self.shots, episode.labels

        def batch(part: slice, each: int, counts: Array) -> Batch | Padded:
            position, label = np.divmod(np.arange(each * self.ways), self.ways)
            targets = jnp.eye(self.ways, dtype=jnp.float32)[label]
            whole = Batch(jax.tree.map(lambda x: x[part], inputs), targets)
            if counts is None:
                return whole
            mask = position < counts[label]
            kept = jax.tree.map(lambda x: blank(x, mask), whole)
            return Padded(kept.inputs, kept.targets, mask, counts > 0)

        queries = None if shots is None else self.queries * (shots > 0)
        return Task(
            batch(slice(support), self.shots, shots),
            batch(slice(support, None), self.queries, queries),
        )


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """Arranges a batch of images with their class numbers."""

    transform: ImageTransform

    def __call__(self, examples: PyTree, episode: EpisodeIndices) -> Batch:
        return Batch(self.transform(examples, episode.augment_codes), episode.labels)
