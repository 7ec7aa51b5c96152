"""The features that are cached for an image.

They are a summary after every block, and a coarse map. If a run adapts the network's last blocks,
the tokens that enter those blocks are cached too.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.linalg import unit_length
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Array, PyTree
from tsa_jax.data.images.photos import resized
from tsa_jax.models.pretrained.backbone import Backbone
from tsa_jax.models.pretrained.embedding import Embedder
from tsa_jax.models.pretrained.loading import Pretrained

MAP, TOKENS = "map", "tokens"
_MAP_SIDE = 4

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
    """

    network: Pretrained
    size: int
    adapted_blocks: int = 0

    @property
    def name(self) -> str:
        """What tells these features from those of other weights, sizes and blocks."""
        tokens = f"-last{self.adapted_blocks}" if self.adapted_blocks else ""
        return f"{self.network.sha256[:16]}-{self.size}px{tokens}"

    @property
    def layout(self) -> np.dtype:
        """One image's features, as a NumPy record with a field for each name."""
        return _layout(self)

    def __call__(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields a record for each uint8 image."""
        from PIL import Image

        record, embed = self.layout, _embedder(self.network, self.adapted_blocks)
        for found in embed(resized(Image.fromarray(x), self.size, self.size) for x in images):
            yield np.array(tuple(found[name] for name in record.names or ()), record)

    def call(self) -> Call:
        """The program that computes the features."""
        return _embedder(self.network, self.adapted_blocks).call((self.size, self.size, 3))


@lru_cache(maxsize=4)
def _layout(extractor: Extractor) -> np.dtype:
    network, size = extractor.network, extractor.size
    images = jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)
    describe = partial(_describe, network.module, extractor.adapted_blocks)
    shapes = jax.eval_shape(describe, network.weights, images)
    return np.dtype([(name, "<f2", x.shape[1:]) for name, x in sorted(shapes.items())])


@lru_cache(maxsize=1)
def _embedder(network: Pretrained, adapted_blocks: int) -> Embedder:
    return Embedder(partial(_describe, network.module, adapted_blocks), network.weights)


def _describe(module: Backbone, adapted_blocks: int, weights: PyTree, images: Array) -> Features:
    bound, found = module.bind(weights), {}
    x = bound.stem(images)
    for block in range(1, module.depth + 1):
        if block == module.depth - adapted_blocks + 1:
            found[TOKENS] = x
        x = bound.run(x, block - 1, block)
        found[after(block)] = bound.summarize(x)
        if block == math.ceil(0.75 * module.depth):
            found[MAP] = _coarse(bound.spatial(x))
    return found


def _coarse(maps: jax.Array) -> jax.Array:
    """The mean of each cell of a grid laid over `[n, side, side, width]`."""
    n, side, _, width = maps.shape
    cells = min(side, _MAP_SIDE)
    shares = np.repeat(np.eye(side, dtype=np.float32), cells, 0).reshape(cells, side, side).mean(1)
    return jnp.einsum("ar,bc,nrcw->nabw", shares, shares, maps).reshape(n, -1, width)
