"""Building tasks on a device from indices that the host has drawn.

Sending row numbers and augmentation codes is much cheaper than sending float images. The host makes
every random draw, and the device gathers and augments the images. The resulting arrays equal those
of the task source's `sample`, bit for bit.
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

# An augmentation code is one integer. Its four low bits are flags, and the rest is the shift.
_FLIP_COLUMNS, _FLIP_ROWS, _TRANSPOSE, _REFLECT, _SHIFT = 1, 2, 4, 8, 16
# The flags that rotate an image anticlockwise by 0, 1, 2 and 3 right angles.
_ROTATIONS = np.array(
    [0, _TRANSPOSE | _FLIP_ROWS, _FLIP_ROWS | _FLIP_COLUMNS, _TRANSPOSE | _FLIP_COLUMNS], np.uint8
)


class EpisodeIndices(NamedTuple):
    """The host's random draws for a stack of tasks. Every array has a first axis of tasks.

    Attributes:
        rows: Each example's row in the `ExampleStore`. A streamed feed puts the examples here.
        augment_codes: Each image's code from `ImageTransform.encode`, or None if no image changes.
        labels: Whatever else the `Arrange` function needs, such as class numbers, or None.
    """

    rows: Array
    augment_codes: Array
    labels: Array


Arrange = Callable[[PyTree, EpisodeIndices], PyTree]
"""`(examples, episode) -> task`, for one task on a device.

These are frozen dataclasses, so that equal ones share a compiled program.
"""


class GatherPlan(NamedTuple):
    """How to build the tasks of one split on a device.

    Attributes:
        store: The split's examples.
        draw_indices: `task indices -> EpisodeIndices`. It runs on the host.
        arrange: Turns one task's gathered examples into the task. It runs on the device.
    """

    store: ExampleStore
    draw_indices: Callable[[np.ndarray], EpisodeIndices]
    arrange: Arrange


def gather_plan_of(tasks: Any, split: str) -> GatherPlan | None:
    """Returns the plan of a built-in task source, or None if tasks must come from `sample`.

    A subclass, or an instance whose `sample` was replaced, may draw other tasks than the plan that
    it inherits would, so it gets None.
    """
    own = "_gather_plan" in vars(type(tasks)) and "sample" not in vars(tasks)
    return tasks._gather_plan(split) if own else None


@dataclasses.dataclass(frozen=True)
class ImageTransform:
    """Augments flattened uint8 images on a device, and scales them to float32 in [0, 1].

    Attributes:
        size: The height and width of the images.
        max_shift: The largest shift, in pixels in each direction.
    """

    size: int
    max_shift: int

    def empty_codes(self, shape: tuple[int, ...]) -> np.ndarray:
        """Allocates an array for augmentation codes, in the smallest type that holds them all."""
        return np.zeros(shape, np.min_scalar_type(_SHIFT * (2 * self.max_shift + 1) ** 2 - 1))

    def encode(
        self, turns: Array, flipped: Array, top: Array = 0, left: Array = 0, reflect: bool = False
    ) -> np.ndarray:
        """Packs a rotation, then a flip, then a shift into one integer for each image.

        Args:
            turns: The number of anticlockwise right angles.
            flipped, top, left: As `augment.draw_augmentation` returns them.
            reflect: Whether the border is filled by reflection rather than with the edge pixels.
        """
        shift = _SHIFT * (np.asarray(top, np.int32) * (2 * self.max_shift + 1) + left)
        return ((_ROTATIONS[turns] + np.uint8(_REFLECT if reflect else 0)) ^ flipped) + shift

    def __call__(self, flat: jax.Array, augment_codes: jax.Array | None) -> jax.Array:
        images = flat.reshape(-1, self.size, self.size, 3)
        if augment_codes is not None:
            images = jax.vmap(self._augment)(images, augment_codes.astype(jnp.int32))
        # This is x / 255, correctly rounded as in NumPy. XLA would turn a plain division into a
        # product with the reciprocal, which can differ in the last bit.
        leading = (257 * images.astype(jnp.int32)).astype(jnp.float32) * np.float32(2**-16)
        return leading + images.astype(jnp.float32) * np.float32(2**-16 / 255)

    def _augment(self, image: jax.Array, code: jax.Array) -> jax.Array:
        """Applies one code to one image, selecting rows and columns with one-hot matrix products.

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
    """Builds a few-shot task on a device, from its examples in the order that they were drawn.

    If task sizes vary, `episode.labels` holds the real shots of each class, and the rest is masked.
    """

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
    """Builds a supervised batch on a device. `episode.labels` holds the class numbers."""

    transform: ImageTransform

    def __call__(self, examples: PyTree, episode: EpisodeIndices) -> Batch:
        return Batch(self.transform(examples, episode.augment_codes), episode.labels)
