"""Muon for convolution kernels: steps of equal size in every direction of a kernel's gradient.

A few directions dominate the gradient of a kernel. Muon (Jordan et al. 2024) replaces its momentum
by a nearly orthogonal matrix with the same singular vectors, so the others are learned as fast.
Batch norm makes a kernel's size irrelevant, so here it keeps the size that it began with, and the
rate is the share of that size by which it moves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from tsa_jax.core.types import PyTree

_MOMENTUM = 0.8
_ITERATIONS = 3
_QUINTIC = 3.4445, -4.775, 2.0315  # Lifts small singular values fast, and leaves none above 1.21.
_TINY = 1e-12


class _InitialNorms(NamedTuple):
    norms: PyTree


def muon(rate: float, others: optax.GradientTransformation) -> optax.GradientTransformation:
    """Muon for the arrays with four axes, and `others` for the rest."""
    kernels = optax.chain(optax.trace(_MOMENTUM, nesterov=True), _orthogonal_updates(rate))
    return optax.partition(
        {"kernels": kernels, "others": others},
        lambda params: jax.tree.map(lambda x: "kernels" if x.ndim == 4 else "others", params),
    )


def orthogonalize(kernel: jax.Array) -> jax.Array:
    """Brings the singular values of `kernel`, as a matrix with a column for each filter, near 1."""
    a, b, c = _QUINTIC
    matrix = kernel.reshape(-1, kernel.shape[-1])
    tall = matrix.shape[0] > matrix.shape[1]
    rows = (matrix.T if tall else matrix) / (jnp.linalg.norm(matrix) + _TINY)
    # Each iteration multiplies by a polynomial in the Gram matrix, so they can all be composed on
    # that small matrix, and the large one is read only twice.
    with jax.default_matmul_precision("highest"):
        gram, whole = rows @ rows.T, None
        for left in reversed(range(_ITERATIONS)):
            factor = a * jnp.eye(len(rows), dtype=rows.dtype) + b * gram + c * gram @ gram
            whole = factor if whole is None else factor @ whole
            gram = factor @ gram @ factor if left else gram
    rows = whole @ rows
    return (rows.T if tall else rows).reshape(kernel.shape)


def _orthogonal_updates(rate: float) -> optax.GradientTransformation:
    def size(kernel: jax.Array) -> jax.Array:
        norm = jnp.linalg.norm(kernel.ravel())
        return jnp.where(norm > 0, norm, kernel.shape[-1] ** 0.5)  # Zeros grow to unit filters.

    def update_kernel(momentum: jax.Array, kernel: jax.Array, norm: jax.Array) -> jax.Array:
        direction = orthogonalize(momentum)
        step = -rate * norm * direction / (jnp.linalg.norm(direction.ravel()) + _TINY)
        excess = 1 - norm / jnp.maximum(jnp.linalg.norm(kernel.ravel()), norm)
        return step - excess * kernel

    def update(
        momenta: PyTree, state: _InitialNorms, params: PyTree = None
    ) -> tuple[PyTree, _InitialNorms]:
        return jax.tree.map(update_kernel, momenta, params, state.norms), state

    return optax.GradientTransformation(
        lambda params: _InitialNorms(jax.tree.map(size, params)), update
    )
