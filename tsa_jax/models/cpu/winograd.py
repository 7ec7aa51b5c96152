"""3x3 convolution in a quarter of the multiplications: Winograd's F(4x4, 3x3).

Along one axis, four outputs of a three-tap filter are `A.T @ ((G @ taps) * (B @ six inputs))`.
Nested over rows and columns, a 4x4 tile of the map takes 36 products of channels in place of 144.
The sums cancel too much for 16-bit numbers, so they are taken in float32 at least.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.models.cpu.locality import map_and_sum_chunks, map_chunks, materialize, sum_chunks

_TILE, _SPAN = 4, 6
# The interpolation points, besides infinity. They give less rounding error than the usual 0, ±1 and
# ±2.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_CHUNK_TILES = 64  # The transforms of this many tiles stay in a core's cache.


def _evaluate(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A, _G, _B = _evaluate(_TILE), _evaluate(3), np.linalg.inv(_evaluate(_SPAN)).T
# Tiles overlap, so the transpose of `_B` gives a tile's pixels from its own six numbers, the last
# of the tile before, and the first of the one after.
_OVERLAPPED = np.hstack([_B.T[1:-1], np.eye(_TILE)[:, [0, -1]] * [_B[-1, -1], _B[0, 0]]])


def pays(shape: Sequence[int], filters: int) -> bool:
    """Whether Winograd's algorithm is faster than direct convolution for an input of this shape."""
    n, h, w, c = shape
    tiles = n * _tiles(h, w)
    # Fitted to timings, in multiplications: products, transforms of maps and kernel, and overhead.
    cost = tiles * (36 * c * filters + 800 * (c + filters)) + 1000 * c * filters + 2_000_000
    return cost < 9 * n * h * w * c * filters


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves `[n, h, w, c]` with `[3, 3, c, f]`, padding with zeros to keep the size."""
    _, h, w, _ = x.shape
    wide, filters = jnp.promote_types(x.dtype, jnp.float32), kernel.shape[-1]
    taps = _taps(kernel.astype(wide))

    def columns(products: jax.Array) -> jax.Array:
        return _mix(_A.T, list(products.reshape(_SPAN, _SPAN, -1, filters).swapaxes(0, 1)), 2)

    def some(x: jax.Array) -> jax.Array:
        half = materialize(columns, _transform(_B, x.astype(wide)) @ taps)
        y = _mix(_A.T, list(half.reshape(_SPAN, len(x), _tiles(h), -1, filters)), 2)
        return y.reshape(len(x), -1, *y.shape[3:])[:, :h, :w].astype(x.dtype)

    return map_chunks(some, x, _chunk(x, filters))


def kernel_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    """The transpose of `convolve` in its kernel."""
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def some(x: jax.Array, dy: jax.Array) -> jax.Array:
        return _tap_gradient(x.astype(wide), _transform(_A, dy.astype(wide)))

    return _kernel(sum_chunks(some, x, dy, rows=_chunk(x, dy.shape[-1]))).astype(x.dtype)


def gradients(dy: jax.Array, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The transposes of `convolve` in its input and in its kernel, from one transform of `dy`."""
    _, h, w, c = x.shape
    wide = jnp.promote_types(x.dtype, jnp.float32)
    taps = _taps(kernel.astype(wide).swapaxes(2, 3))

    def columns(products: jax.Array) -> jax.Array:
        return _overlap(list(products.reshape(_SPAN, _SPAN, -1, _tiles(w), c).swapaxes(0, 1)), 2)

    def some(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        tiles = _transform(_A, dy.astype(wide))
        half = materialize(columns, tiles @ taps)
        dx = _overlap(list(half.reshape(_SPAN, len(x), _tiles(h), -1, c)), 1)
        dx = dx.reshape(len(x), -1, *dx.shape[3:])[:, :h, :w]
        return dx.astype(x.dtype), _tap_gradient(x.astype(wide), tiles)

    dx, total = map_and_sum_chunks(some, x, dy, rows=_chunk(x, dy.shape[-1]))
    return dx, _kernel(total).astype(x.dtype)


def _taps(kernel: jax.Array) -> jax.Array:
    """The kernel's transform, as `[36, c, f]`."""
    taps = np.kron(_G, _G).astype(kernel.dtype) @ kernel.reshape(9, -1)
    return taps.reshape(-1, *kernel.shape[2:])


def _kernel(taps: jax.Array) -> jax.Array:
    """The transpose of `_taps`."""
    kernel = np.kron(_G, _G).T.astype(taps.dtype) @ taps.reshape(_SPAN**2, -1)
    return kernel.reshape(3, 3, *taps.shape[1:])


def _tap_gradient(x: jax.Array, tiles: jax.Array) -> jax.Array:
    """The gradient of the transformed kernel, `[36, c, f]`.

    The transposed operand is written to memory first, because XLA's fast matrix product needs a
    row-major left operand. Its general one moves the work between cores.
    """
    return materialize(lambda x: x.swapaxes(1, 2), _transform(_B, x)) @ tiles


def _overlap(parts: list[jax.Array], axis: int) -> jax.Array:
    """The transpose of `_B` for the tiles along `axis`. Their pixels are on a new axis after it."""

    def shifted(x: jax.Array, by: int) -> jax.Array:
        widths = [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

    if parts[0].shape[axis] > 1:
        parts = [*parts, shifted(parts[-1], 1), shifted(parts[0], -1)]
    return _mix(_OVERLAPPED[:, : len(parts)], parts, axis + 1)


def _tiles(*sizes: int) -> int:
    return math.prod(-(-size // _TILE) for size in sizes)


def _chunk(x: jax.Array, filters: int) -> float:
    """The images to take at a time. The kernel is read once a chunk, so a wide one gets more."""
    return max(_CHUNK_TILES, 2 * min(x.shape[-1], filters)) / _tiles(*x.shape[1:3])


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix @ tile @ matrix.T` for each tile, as `[36, tiles, channels]`.

    A tile is as wide as `matrix`, so those of `_B` overlap.
    """
    size = matrix.shape[1]
    margin = (size - _TILE) // 2
    widths = [(margin, margin + -length % _TILE) for length in x.shape[1:3]]

    def places(x: jax.Array, axis: int) -> list[jax.Array]:
        reach = x.shape[axis] - size + 1
        return [jax.lax.slice_in_dim(x, i, i + reach, _TILE, axis) for i in range(size)]

    rows = materialize(
        lambda x: _mix(matrix, places(jnp.pad(x, [(0, 0), *widths, (0, 0)]), 1), 2), x
    )
    return _mix(matrix, places(jnp.moveaxis(rows, 2, 0), 3), 1).reshape(_SPAN**2, -1, x.shape[-1])


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """`matrix @ parts`, along a new `axis`. As a sum it is one pass, with no copy of the parts."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    first, *rest = (
        column.reshape(shape).astype(part.dtype) * jnp.expand_dims(part, axis)
        for column, part in zip(matrix.T, parts, strict=True)
    )
    return sum(rest, first)
