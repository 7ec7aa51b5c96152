"""The interface of a pretrained network: a stem followed by a sequence of blocks.

The output of any block can be pooled into a *summary*, `[images, parts, width]`. A ResNet's summary
has one part, its spatial mean. DINOv2's has two, the class token and the mean patch.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.types import Array, PyTree


class InputScale(NamedTuple):
    """Each colour's mean and standard deviation, for pixels in [0, 1]. ImageNet's by default."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)

    def standardize(self, images: jax.Array) -> jax.Array:
        """Puts RGB images, as bytes or in [0, 1], on the scale that a network was trained on."""
        x = images / 255 if images.dtype == jnp.uint8 else images
        return (x - jnp.array(self.mean)) / jnp.array(self.deviation)


IMAGENET_SCALE = InputScale()
MAP_SIDE = 4


class Backbone(nn.Module):
    """A network that can be cut between any two blocks. Calling it gives its usual embedding.

    Call the other methods through Flax: `module.apply(weights, images, method="stem")`.
    """

    input_scale: InputScale = IMAGENET_SCALE

    @property
    def depth(self) -> int:
        """The number of blocks."""
        raise NotImplementedError

    @property
    def stride(self) -> int:
        """The sides of an image should be multiples of this."""
        raise NotImplementedError

    def stem(self, images: jax.Array) -> jax.Array:
        """`[n, height, width, 3]` images, as bytes or in [0, 1] -> the first block's input."""
        raise NotImplementedError

    def run(self, x: jax.Array, start: int, stop: int) -> jax.Array:
        """Applies blocks `range(start, stop)` to `x`, which is the output of the first `start`."""
        raise NotImplementedError

    def outputs(self, images: PyTree) -> Iterator[tuple[jax.Array, Array]]:
        """Yields the output of each block in turn, for plain images or those that `pack` gave.

        With it comes each image's `[rows, columns]` if the output is padded, and otherwise None.
        """
        x = self.stem(images)
        for i in range(self.depth):
            x = self.run(x, i, i + 1)
            yield x, None

    def summarize(self, x: jax.Array, grid: Array = None) -> jax.Array:
        """A block's output -> `[n, parts, width]`. Part 0 after the last block is the feature."""
        raise NotImplementedError

    def coarse_map(self, x: jax.Array, grid: Array = None, side: int | None = None) -> jax.Array:
        """A block's output -> `[n, cells, width]`, the means in a grid laid over each image.

        Args:
            side: The cells along a side. By default `MAP_SIDE`, or fewer for a small square map.
        """
        raise NotImplementedError

    def finish(self, x: jax.Array, start: int) -> jax.Array:
        """The output of the first `start` blocks -> the feature, `[n, width]`."""
        return self.summarize(self.run(x, start, self.depth))[:, 0]

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.finish(self.stem(images), 0)

    def layers(self, images: PyTree, after: Sequence[int]) -> list[jax.Array]:
        """The summaries after each number of blocks in `after`, which must be increasing."""
        outputs = itertools.islice(self.outputs(images), after[-1])
        return [self.summarize(*output) for i, output in enumerate(outputs, 1) if i in after]

    @nn.nowrap
    def pack(self, image: np.ndarray, size: int) -> PyTree:
        """Prepares an image of at most `size`² pixels for `layers`, so that few shapes compile."""
        return image


def cell_means(x: jax.Array, grid: Array, side: int) -> jax.Array:
    """The mean of each cell of a `side` by `side` grid, by how much of the cell a place covers.

    Args:
        x: `[n, places, width]`: each image's places row by row, and then any padding.
        grid: `[n, 2]` or `[1, 2]`, each image's rows and columns of places.
    """
    grid = jnp.broadcast_to(jnp.asarray(grid), (len(x), 2))
    places = jnp.stack(jnp.divmod(jnp.arange(x.shape[1]), grid[:, 1:]))[:, :, None]
    scale, cells = side / grid.T[:, :, None, None], jnp.arange(side)[:, None]
    overlaps = jnp.minimum((places + 1) * scale, cells + 1) - jnp.maximum(places * scale, cells)
    down, across = jnp.maximum(overlaps, 0)
    return jnp.einsum("nap,nbp,npw->nabw", down, across, x).reshape(len(x), side * side, -1)
