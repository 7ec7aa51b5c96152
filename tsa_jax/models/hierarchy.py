"""HSML's networks: embed a support set, cluster it softly, and gate every weight."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.padding import mean_of_rows, side_by_side
from tsa_jax.core.types import Array, Batch
from tsa_jax.models.cpu.strided import Conv, max_pool
from tsa_jax.models.recurrent import RecurrentAutoencoder


class TaskGate(nn.Module):
    """Maps a support set to a gate in (0, 1) for each of `size` weights; see `hsml`.

    It also returns the autoencoder's reconstruction error. With `neutral`, the gates range over (0,
    2) and start at exactly 1, so that they leave trained weights unchanged.
    """

    width: int
    clusters: Sequence[int]
    spread: float
    aggregator: str
    neutral: bool = False

    @nn.compact
    def __call__(self, support: Batch, size: int) -> tuple[jax.Array, jax.Array]:
        autoencoders = {"recurrent": RecurrentAutoencoder, "mean": _MeanAutoencoder}
        if self.aggregator not in autoencoders:
            raise UserError(f"aggregator must be recurrent or mean, not {self.aggregator!r}.")
        examples = _ExampleEmbedding(name="examples")(support)
        autoencoder = autoencoders[self.aggregator](self.width, name="autoencoder")
        code, rebuilt = autoencoder(examples, support.mask)
        root, _ = SoftHierarchy(self.clusters, self.spread, name="hierarchy")(code)
        draw = nn.initializers.zeros if self.neutral else nn.initializers.glorot_uniform()
        opening = nn.Dense(size, kernel_init=draw, name="opening")
        gate = (2 if self.neutral else 1) * nn.sigmoid(opening(jnp.concatenate([code, root])))
        return gate, mean_of_rows(jnp.square(rebuilt - examples), support.mask).mean()


class SoftHierarchy(nn.Module):
    """Passes a vector up through levels of soft clusters to a single root.

    Returns the root's vector, and each level's assignments as `[nodes below, clusters]`.
    """

    clusters: Sequence[int] = (4, 2)
    spread: float = 10.0

    @nn.compact
    def __call__(self, code: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        nodes, assignments = code[None], []
        for level, count in enumerate([*self.clusters, 1]):
            if level == 0:
                shape = (count, len(code))
                centres = self.param("centres", nn.initializers.glorot_uniform(), shape)
                scores = -jnp.square(code - centres).sum(-1)[None] / (2 * self.spread)
            elif count > 1:
                scores = nn.Dense(count, name=f"assign{level}")(nodes)
            else:
                scores = jnp.zeros((len(nodes), 1), code.dtype)
            assignments.append(nn.softmax(scores))
            views = jnp.tanh(nn.DenseGeneral((count, len(code)), name=f"update{level}")(nodes))
            nodes = (assignments[-1][..., None] * views).sum(0)
        return nodes[0], assignments


class _ExampleEmbedding(nn.Module):
    """An image's features beside its label; for other inputs, a linear map of input and target."""

    @nn.compact
    def __call__(self, support: Batch) -> jax.Array:
        x, targets = support.inputs, side_by_side(support.targets)
        if getattr(x, "ndim", None) != 4:
            return nn.Dense(20)(side_by_side((x, targets)))
        x = _local_response_norm(nn.relu(max_pool(Conv(32, size=5)(x), size=3, stride=2)))
        x = max_pool(_local_response_norm(nn.relu(Conv(32, size=5)(x))), size=3, stride=2)
        x = side_by_side(x)
        for width in (384, 64):
            x = nn.relu(nn.Dense(width)(x))
        return jnp.concatenate([x, targets], -1)


class _MeanAutoencoder(nn.Module):
    """Encodes and rebuilds each example alone; the task's code is the mean of theirs."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: Array = None) -> tuple[jax.Array, jax.Array]:
        middle = (x.shape[-1] + self.width) // 2
        codes = nn.relu(nn.Dense(self.width)(nn.relu(nn.Dense(middle)(x))))
        return mean_of_rows(codes, mask), nn.Dense(x.shape[-1])(nn.relu(nn.Dense(middle)(codes)))


def _local_response_norm(x: jax.Array) -> jax.Array:
    channels = np.arange(x.shape[-1])
    neighbours = (abs(channels[:, None] - channels) <= 4).astype(x.dtype)
    scale = jax.lax.rsqrt(1 + 0.001 / 9 * jnp.square(x) @ neighbours)
    return x * scale * jnp.sqrt(scale)  # The power −3/4, without a slow `pow`.
