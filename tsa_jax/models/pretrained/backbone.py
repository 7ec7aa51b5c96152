"""The interface of a pretrained network: a stem followed by a sequence of blocks.

The output of any block can be pooled into a *summary*, `[images, parts, width]`. A ResNet's summary
has one part, its spatial mean. DINOv2's has two, the class token and the mean patch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.types import PyTree


class InputScale(NamedTuple):
    """Each colour's mean and standard deviation, for pixels in [0, 1]. ImageNet's by default."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)

    def standardize(self, images: jax.Array) -> jax.Array:
        """Puts RGB images, as bytes or in [0, 1], on the scale that a network was trained on."""
        x = images / 255 if images.dtype == jnp.uint8 else images
        return (x - jnp.array(self.mean)) / jnp.array(self.deviation)


IMAGENET_SCALE = InputScale()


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

    def summarize(self, x: jax.Array) -> jax.Array:
        """A block's output -> `[n, parts, width]`. Part 0 after the last block is the feature."""
        raise NotImplementedError

    def finish(self, x: jax.Array, start: int) -> jax.Array:
        """The output of the first `start` blocks -> the feature, `[n, width]`."""
        return self.summarize(self.run(x, start, self.depth))[:, 0]

    def spatial(self, x: jax.Array) -> jax.Array:
        """A block's output for square images -> `[n, side, side, width]`."""
        return x

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.finish(self.stem(images), 0)

    def layers(self, images: PyTree, after: Sequence[int]) -> list[jax.Array]:
        """The summaries after each number of blocks in `after`, which must be increasing."""
        x, summaries = self.stem(images), []
        for start, stop in zip([0, *after], after, strict=False):
            x = self.run(x, start, stop)
            summaries.append(self.summarize(x))
        return summaries

    @nn.nowrap
    def pack(self, image: np.ndarray, size: int) -> PyTree:
        """Prepares an image of at most `size`² pixels for `layers`, so that few shapes compile."""
        return image
