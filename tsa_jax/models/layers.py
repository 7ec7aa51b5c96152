"""Flax layers with stateless batch norm.

A layer normalizes by the statistics in its `moments` collection if it is given any. If not, it
computes them from the batch, and writes them there when the collection is mutable.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

MOMENTS = "moments"
OFFSET = "norm_offset"  # MAML leaves parameters of this name out of its inner loop.
EPSILON = 1e-3


class BatchNorm(nn.Module):
    """Stateless batch norm over all axes but the last."""

    scale: bool = False
    offset: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalize(self, x, self.scale, self.offset)


class ConvBlock(nn.Module):
    """3x3 convolution, batch norm, ReLU and 2x2 max-pool (skipped on a 1-pixel map)."""

    filters: int
    scale: bool = False
    pool: bool = True
    dtype: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (3, 3, x.shape[-1], self.filters)
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), shape)
        n, h, w, _ = x.shape
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        patches = [padded[:, i : i + h, j : j + w] for i in range(3) for j in range(3)]
        y = jnp.concatenate(patches, axis=-1) @ kernel.reshape(-1, self.filters)
        y = nn.relu(_normalize(self, y, self.scale, True))
        if self.pool and min(h, w) > 1:
            y = y[:, : h // 2 * 2, : w // 2 * 2].reshape(n, h // 2, 2, w // 2, 2, -1).max((2, 4))
        return y


def _normalize(layer: nn.Module, x: jax.Array, scale: bool, offset: bool) -> jax.Array:
    if layer.has_variable(MOMENTS, "mean") and not layer.is_mutable_collection(MOMENTS):
        mean, var = layer.get_variable(MOMENTS, "mean"), layer.get_variable(MOMENTS, "var")
    else:
        axes = tuple(range(x.ndim - 1))
        mean, var = x.mean(axes), x.var(axes)
        if layer.is_mutable_collection(MOMENTS):
            layer.put_variable(MOMENTS, "mean", mean)
            layer.put_variable(MOMENTS, "var", var)
    x = (x - mean) * jax.lax.rsqrt(var + EPSILON)
    if scale:
        x = x * layer.param("norm_scale", nn.initializers.ones, mean.shape)
    if offset:
        x = x + layer.param(OFFSET, nn.initializers.zeros, mean.shape)
    return x
