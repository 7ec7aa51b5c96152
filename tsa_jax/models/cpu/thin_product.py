"""The product of a tall, thin matrix and a short, wide one, as in a low-rank adapter.

JAX writes the gradient of the wide factor with the large cotangent on the left, transposed. XLA's
CPU backend then fuses that transpose with whatever computed the cotangent, which took a third of a
step through DINOv2's blocks. Here the thin matrix is the one that is transposed.
"""

import jax

from tsa_jax.models.cpu.primitives import linear, vary_together


def thin_product(thin: jax.Array, wide: jax.Array) -> jax.Array:
    """`thin @ wide`, for `[..., rank]` and `[rank, columns]`."""
    rows, wide = vary_together(thin.reshape(-1, len(wide)), wide)
    return _primitive(rows, wide).reshape(*thin.shape[:-1], -1)


def _thin_product(thin: jax.Array, wide: jax.Array) -> jax.Array:
    return thin @ wide


_primitive = linear(_thin_product, lambda dy, wide: dy @ wide.T, lambda dy, thin: thin.T @ dy)
