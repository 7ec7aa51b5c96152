"""3x3 convolution, with derivatives that are fast on a CPU.

XLA's CPU backend has a fast kernel for one form of convolution: channels last, one group. JAX's
own derivative and `vmap` rules produce other forms, which are ten times slower inside a loop.
The two operations here are each other's derivatives, so no other form appears at any order.
"""

import jax
import jax.numpy as jnp

from tsa_jax.models.cpu import winograd
from tsa_jax.models.cpu.locality import materialize, sum_chunks
from tsa_jax.models.cpu.primitives import Linear, linear, paired, vary_together

CHUNK_PIXELS = 2048  # The shifted copies of this many pixels stay in a core's cache.
_FEW_CHANNELS = 8  # Below this, nine copies of the input cost less than three of the output.


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves `[n, h, w, c]` with `[3, 3, c, f]`, padding with zeros to keep the size."""
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_on_cpu(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The same function as `convolve`."""
    return _convolve(*vary_together(x, kernel))


def _forward(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`convolve`. XLA's kernel is slow on few channels, so there this is one matrix product.

    Each row of the product is a 3x4 patch, which gives two neighbouring pixels. Such patches
    are copied two pixels at a time, and hold a third less than 3x3 ones.
    """
    n, h, w, c = x.shape
    if winograd.pays(x.shape, kernel.shape[-1]):
        return winograd.convolve(x, kernel)
    if c >= _FEW_CHANNELS:
        return convolve(x, kernel)
    half, filters = (w + 1) // 2, kernel.shape[-1]
    pairs = jnp.pad(x, ((0, 0), (1, 1), (1, 1 + w % 2), (0, 0))).reshape(n, h + 2, half + 1, 2 * c)
    shifts = [pairs[:, i : i + h, j : j + half] for i in range(3) for j in range(2)]
    both = [jnp.pad(kernel, ((0, 0), (j, 1 - j), (0, 0), (0, 0))) for j in range(2)]
    patches, matrix = jnp.concatenate(shifts, -1), jnp.concatenate(both, -1)
    y = patches.reshape(-1, 12 * c) @ matrix.reshape(12 * c, -1)
    return y.reshape(n, h, 2 * half, filters)[:, :, :w]


def _kernel_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    """`out[i, j, c, f]` sums, over pixels, `x[.., c]` shifted by (i, j) times `dy[.., f]`."""
    _, h, w, c = x.shape
    if winograd.pays(x.shape, dy.shape[-1]):
        return winograd.kernel_gradient(x, dy)
    product = by_planes if c < _FEW_CHANNELS else _by_shifts
    return sum_chunks(product, x, dy, rows=CHUNK_PIXELS / (h * w)).astype(x.dtype)


def by_planes(x: jax.Array, dy: jax.Array) -> jax.Array:
    """The kernel's gradient for an input of few channels: nine shifts of `x` times `dy`.

    The channels are moved first, so that each shift copies contiguous rows.
    """
    _, h, w, c = x.shape
    planes = materialize(lambda x: jnp.pad(x.transpose(3, 0, 1, 2), [(0, 0)] * 2 + [(1, 1)] * 2), x)
    columns = jnp.concatenate([planes[..., j : j + w] for j in range(3)])
    patches = jnp.concatenate([columns[:, :, i : i + h] for i in range(3)]).reshape(9 * c, -1)
    return _product(patches, dy, axis=1).reshape(3, 3, c, -1)


def _by_shifts(x: jax.Array, dy: jax.Array) -> jax.Array:
    """The kernel's gradient, as three column shifts of `x` times three row shifts of `dy`.

    That takes six shifted copies instead of nine.
    """
    _, h, w, c = x.shape
    x = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)))
    dy = jnp.pad(dy, ((0, 0), (1, 1), (0, 0), (0, 0)))
    columns = jnp.concatenate([x[:, :, j : j + w] for j in (0, 1, 2)], axis=-1)
    rows = jnp.concatenate([dy[:, i : i + h] for i in (2, 1, 0)], axis=-1)
    products = _product(columns.reshape(-1, 3 * c), rows, axis=0)
    return products.reshape(3, c, 3, -1).transpose(2, 0, 1, 3)


def _product(matrix: jax.Array, maps: jax.Array, axis: int) -> jax.Array:
    """Contracts `axis` of `matrix` with the pixels of `maps`. XLA would copy operands of rank 4."""
    return jax.lax.dot_general(
        matrix,
        maps.reshape(-1, maps.shape[-1]),
        (((axis,), (0,)), ((), ())),
        preferred_element_type=jnp.promote_types(maps.dtype, jnp.float32),
    )


def input_gradient(dy: jax.Array, kernel: jax.Array) -> jax.Array:
    """The transpose of `convolve` in its input."""
    return _convolve(dy, _reversed(kernel))


def _reversed(kernel: jax.Array) -> jax.Array:
    return kernel[::-1, ::-1].swapaxes(2, 3)


def _change(dx: jax.Array, dkernel: jax.Array, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The forward derivative along both arguments, as one convolution of concatenated channels."""
    return _forward(jnp.concatenate([dx, x], 3), jnp.concatenate([kernel, dkernel], 2))


def _gradients(dy: jax.Array, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradients of the input and of the kernel, given that of the output."""
    if winograd.pays(x.shape, dy.shape[-1]):
        return winograd.gradients(dy, x, kernel)
    return _forward(dy, _reversed(kernel)), _kernel_gradient(x, dy)


_convolve: Linear = linear(
    _forward, input_gradient, lambda dy, x: _correlate(x, dy), paired(_change, _gradients)
)
_correlate: Linear = linear(
    _kernel_gradient, lambda dk, dy: input_gradient(dy, dk), lambda dk, x: _convolve(x, dk)
)
