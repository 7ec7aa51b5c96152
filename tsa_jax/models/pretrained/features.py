"""The features that are cached for an image: a summary after every block, and a coarse map."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.linalg import unit_length
from tsa_jax.core.parallel import Call
from tsa_jax.core.types import Array
from tsa_jax.data.images.photos import resized
from tsa_jax.models.pretrained.backbone import Backbone
from tsa_jax.models.pretrained.embedding import Embedder
from tsa_jax.models.pretrained.loading import Pretrained

MAP = "map"
_MAP_SIDE = 4

Features = dict[str, jax.Array]
"""Arrays `[images, parts, width]`, named `after(block)` or `MAP`. The map's parts are its cells."""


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
    parts = [jnp.asarray(features[name], jnp.float32) for name in sorted(features) if name != MAP]
    parts = [unit_length(x) for x in parts]
    return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


@lru_cache(maxsize=1)
def layout(network: Pretrained, size: int) -> np.dtype:
    """One image's features, as a NumPy record with a field for each name."""
    images = jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)
    shapes = jax.eval_shape(
        partial(network.module.apply, method=_describe), network.weights, images
    )
    return np.dtype([(name, "<f2", x.shape[1:]) for name, x in sorted(shapes.items())])


def describe(network: Pretrained, images: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yields a record for each square uint8 image, which is resized to `size` first."""
    from PIL import Image

    record, embed = layout(network, size), _embedder(network)
    for found in embed(resized(Image.fromarray(x), size, size) for x in images):
        yield np.array(tuple(found[name] for name in record.names or ()), record)


def describing_call(network: Pretrained, size: int) -> Call:
    """The program that `describe` would run."""
    return _embedder(network).call((size, size, 3))


@lru_cache(maxsize=1)
def _embedder(network: Pretrained) -> Embedder:
    return Embedder(partial(network.module.apply, method=_describe), network.weights)


def _describe(module: Backbone, images: jax.Array) -> Features:
    x, found = module.stem(images), {}
    for block in range(1, module.depth + 1):
        x = module.run(x, block - 1, block)
        found[after(block)] = module.summarize(x)
        if block == math.ceil(0.75 * module.depth):
            found[MAP] = _coarse(module.spatial(x))
    return found


def _coarse(maps: jax.Array) -> jax.Array:
    """The mean of each cell of a grid laid over `[n, side, side, width]`."""
    n, side, _, width = maps.shape
    cells = min(side, _MAP_SIDE)
    shares = np.repeat(np.eye(side, dtype=np.float32), cells, 0).reshape(cells, side, side).mean(1)
    return jnp.einsum("ar,bc,nrcw->nabw", shares, shares, maps).reshape(n, -1, width)
