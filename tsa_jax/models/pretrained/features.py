"""The features that are cached for an image.

They are a summary after every block, and a coarse map. If a run adapts the network's last blocks,
the tokens that enter those blocks are cached too.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.linalg import unit_length
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Array, PyTree
from tsa_jax.data.images.photos import resized
from tsa_jax.models.pretrained.backbone import MAP_SIDE
from tsa_jax.models.pretrained.embedding import Embedder
from tsa_jax.models.pretrained.loading import Pretrained

MAP, TOKENS = "map", "tokens"

Features = dict[str, jax.Array]
"""Arrays `[images, parts, width]`, named `after(block)` or `MAP`. The map's parts are its cells.

`TOKENS` names the whole output of a block, which for a ResNet is a map.
"""


def after(blocks: int) -> str:
    """The name of the summary after this many blocks."""
    return f"after_{blocks:02d}"


def adapted_names(depth: int) -> list[str]:
    """What an adapter reads: the summary after each quarter of the blocks, and the map."""
    return [*sorted({after(math.ceil(depth * i / 4)) for i in range(1, 5)}), MAP]


def image_descriptors(features: Mapping[str, Array]) -> jax.Array:
    """One vector for each image: all its summaries, each at unit length, concatenated.

    They are used to cluster tasks and to detect tasks that are out of distribution.
    """
    names = sorted(name for name in features if name.startswith("after_"))
    parts = [unit_length(jnp.asarray(features[name], jnp.float32)) for name in names]
    return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


@dataclasses.dataclass(frozen=True)
class Extractor:
    """Computes the features of images.

    Attributes:
        size: The side that images are resized to.
        adapted_blocks: The tokens before this many last blocks are kept; none if it is 0.
        any_shape: Images come as `Photos` gives them, with about the area of that square, and are
            not resized. Only the features of `adapted_names` are then kept.
    """

    network: Pretrained
    size: int
    adapted_blocks: int = 0
    any_shape: bool = False

    @property
    def name(self) -> str:
        """What tells these features from those of other weights, sizes and blocks."""
        name = f"{self.network.sha256[:16]}-{self.size}px"
        name += f"-last{self.adapted_blocks}" if self.adapted_blocks else ""
        return f"{name}-photos" if self.any_shape else name

    @property
    def layout(self) -> np.dtype:
        """One image's features, as a NumPy record with a field for each name."""
        return _layout(self)

    def __call__(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields a record for each uint8 image."""
        record = self.layout
        for found in _embedder(self)(map(self._prepared, images)):
            yield np.array(tuple(found[name] for name in record.names or ()), record)

    def call(self) -> Call:
        """The program that computes the features of square images."""
        return _embedder(self).call((self.size, self.size, 3))

    def _prepared(self, image: np.ndarray) -> PyTree:
        from PIL import Image

        if self.any_shape:
            return self.network.module.pack(image, self.size)
        return resized(Image.fromarray(image), self.size, self.size)

    def _describe(self, weights: PyTree, images: PyTree) -> Features:
        module, found = self.network.module.bind(weights), {}
        if self.adapted_blocks == module.depth:
            found[TOKENS] = module.stem(images)
        for block, (x, grid) in enumerate(module.outputs(images), 1):
            if not self.any_shape or after(block) in adapted_names(module.depth):
                found[after(block)] = module.summarize(x, grid)
            if block == math.ceil(0.75 * module.depth):
                found[MAP] = module.coarse_map(x, grid, MAP_SIDE if self.any_shape else None)
            if self.adapted_blocks and block == module.depth - self.adapted_blocks:
                found[TOKENS] = x
        return found


@lru_cache(maxsize=4)
def _layout(extractor: Extractor) -> np.dtype:
    image = extractor._prepared(np.zeros((extractor.size, extractor.size, 3), np.uint8))
    images = jax.tree.map(lambda x: x[None], image)
    shapes = jax.eval_shape(extractor._describe, extractor.network.weights, images)
    return np.dtype([(name, "<f2", x.shape[1:]) for name, x in sorted(shapes.items())])


@lru_cache(maxsize=2)
def _embedder(extractor: Extractor) -> Embedder:
    return Embedder(extractor._describe, extractor.network.weights)
