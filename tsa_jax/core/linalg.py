"""Small Cholesky solves that are safe to `vmap` on a CPU.

On a CPU, jaxlib hands a batch of LAPACK calls to XLA's thread pool, and waits for it on one of that
pool's threads. When every thread is waiting, as happens with one device for each core, the program
deadlocks. So on a CPU these are plain loops over rows, which XLA vectorizes over the batch.
"""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from tsa_jax.core import target, varying


def unit_length(x: jax.Array, epsilon: float = 1e-12) -> jax.Array:
    """Normalizes `x` along its last axis. `epsilon` keeps a vector of zeros finite."""
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + epsilon)


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor of one positive definite matrix."""
    if target.platform() != "cpu":
        return jnp.linalg.cholesky(matrix)
    order = jnp.arange(len(matrix))

    def eliminate(rest: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = jnp.where(order >= i, rest[i], 0) / jnp.sqrt(rest[i, i])
        return rest - jnp.outer(column, column), column

    return jax.lax.scan(eliminate, matrix, order)[1].T


@jax.custom_jvp
def inverse_cholesky(matrix: jax.Array) -> jax.Array:
    """The inverse of `cholesky(matrix)`.

    Solves and derivatives are then matrix products, which compile much faster than loops do.
    """
    return solve_lower(cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype))


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse, product = inverse_cholesky(*primals), functools.partial(jnp.dot, precision="highest")
    lower_half = jnp.tri(len(inverse)) - jnp.eye(len(inverse)) / 2
    whitened = product(product(inverse, tangents[0]), inverse.T)
    return inverse, -product(lower_half.astype(inverse.dtype) * whitened, inverse)


def solve_lower(lower: jax.Array, right: jax.Array, *, transposed: bool = False) -> jax.Array:
    """Solves `lower @ x = right`, or `lower.T @ x = right`, for a vector or a matrix."""
    if target.platform() != "cpu":
        return solve_triangular(lower, right, trans=int(transposed), lower=True)

    def substitute(rest: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        column, found = lower[i] if transposed else lower[:, i], rest[i] / lower[i, i]
        return rest - column.reshape(-1, *[1] * found.ndim) * found, found

    lower, right = jnp.asarray(lower), jnp.asarray(right, jnp.result_type(lower, right))
    right = varying.like(right, lower)
    return jax.lax.scan(substitute, right, jnp.arange(len(lower)), reverse=transposed)[1]


def solve_factored(lower: jax.Array, right: jax.Array) -> jax.Array:
    """Solves `lower @ lower.T @ x = right`."""
    return solve_lower(lower, solve_lower(lower, right), transposed=True)
