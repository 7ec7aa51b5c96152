"""The first block's convolution, pooling and statistics, without storing its feature map.

The first block's map is the largest in the network, and takes so few multiplications that its time
goes on writing and reading it. Here each pooling window is computed and reduced in registers, and
the statistics come from the covariance of the image's patches, which no inner step changes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tsa_jax.core.padding import blank, mean_of_rows
from tsa_jax.core.types import Array
from tsa_jax.models.cpu import convolution, pooling
from tsa_jax.models.cpu.locality import materialize, sum_chunks
from tsa_jax.models.cpu.primitives import Linear, linear, opaque, vary_together

_CORNERS = list(itertools.product((0, 1), repeat=2))
_SMALL_MAP = 100_000  # A map of fewer numbers stays in cache, and is quicker to compile.


def suits(shape: Sequence[int], filters: int) -> bool:
    """Whether an input of this shape has few channels, whole windows and a large map."""
    n, h, w, c = shape
    return c <= 4 and h % 2 == w % 2 == 0 and n * h * w * filters >= _SMALL_MAP


def pooled(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`max_pool(convolve(x, kernel))`."""
    return _best(*vary_together(*_widen(kernel, x)))[0].astype(x.dtype)


def moments(x: jax.Array, kernel: jax.Array, mask: Array) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and variance in `convolve(x, kernel)`, over the images in `mask`."""
    x, kernel = _widen(x, kernel)
    centre, covariance = _patch_moments(x, mask)
    matrix = kernel.reshape(len(centre), -1)
    return centre @ matrix, jnp.maximum((matrix * (covariance @ matrix)).sum(0), 0)


def _widen(*arrays: jax.Array) -> list[jax.Array]:
    return [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in arrays]


def _pad(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


@jax.jit
def _patch_moments(x: jax.Array, mask: Array) -> tuple[jax.Array, jax.Array]:
    """The mean and covariance of the 3x3 patches, from those of the windows' 4x4 patches."""
    n, h, w, c = x.shape
    pairs = _pad(blank(x, mask)).reshape(n, h + 2, -1, 2 * c)
    shifts = [pairs[:, i : i + h - 1 : 2, j : j + w // 2] for i in range(4) for j in range(2)]
    patches = jnp.concatenate(shifts, -1).reshape(n, -1, 16 * c)
    mean = mean_of_rows(patches.mean(1), mask)
    centred = blank(patches - mean, mask).reshape(-1, 16 * c)
    images = n if mask is None else jnp.maximum(mask.sum(), 1)
    covariance = centred.T @ centred / (images * patches.shape[1])

    grid = np.arange(16 * c).reshape(4, 4, c)
    places = np.stack([grid[i : i + 3, j : j + 3].ravel() for i, j in _CORNERS])
    centre = mean[places].mean(0)
    apart = mean[places] - centre
    within = covariance[places[:, :, None], places[:, None]]
    return centre, (within + apart[:, :, None] * apart[:, None]).mean(0)


def _corners(kernel: jax.Array, x: jax.Array) -> list[jax.Array]:
    """The convolution at each corner of the windows, written out so that XLA makes it one loop."""
    _, h, w, c = x.shape
    x = materialize(_pad, x)
    pixels = {
        (i, j, k): x[:, i : i + h - 1 : 2, j : j + w - 1 : 2, k : k + 1]
        for i, j, k in np.ndindex(4, 4, c)
    }
    taps = dict(zip(np.ndindex(3, 3, c), kernel.reshape(9 * c, 1, 1, 1, -1), strict=True))
    terms = [
        [pixels[a + i, b + j, k] * tap for (i, j, k), tap in taps.items()] for a, b in _CORNERS
    ]
    return [sum(rest, first) for first, *rest in terms]


@opaque
def _max_and_winner(kernel: jax.Array, x: jax.Array) -> jax.Array:
    """Each window's maximum and its position, as the two parts of a complex number.

    A fused XLA loop has only one output, so two arrays would need two passes.
    """
    return materialize(
        lambda *args: jax.lax.complex(*pooling.max_and_winner(_corners(*args))), kernel, x
    )


@jax.custom_jvp
def _best(kernel: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    both = _max_and_winner(*jax.lax.stop_gradient((kernel, x)))
    return both.real, both.imag


def _best_jvp(primals: Any, tangents: Any) -> Any:
    (kernel, x), (dkernel, dx) = primals, tangents
    best, winner = _best(kernel, x)
    winner = jax.lax.stop_gradient(winner)
    pairs = [(dkernel, x), (kernel, dx)]
    first, *rest = (
        _at_winners(*pair, winner)
        for pair in pairs
        if not any(isinstance(part, SymbolicZero) for part in pair)
    )
    return (best, winner), (sum(rest, first), jnp.zeros_like(winner))


_best.defjvp(_best_jvp, symbolic_zeros=True)


def _convolve_at_winners(kernel: jax.Array, x: jax.Array, winner: jax.Array) -> jax.Array:
    return materialize(lambda *args: pooling.choose(_corners(*args), winner), kernel, x)


def _gradient_at_winners(values: jax.Array, x: jax.Array, winner: jax.Array) -> jax.Array:
    def some(values: jax.Array, x: jax.Array, winner: jax.Array) -> jax.Array:
        return convolution.by_planes(x, pooling.unpool(values, winner))

    rows = convolution.CHUNK_PIXELS / math.prod(x.shape[1:3])
    return sum_chunks(some, values, x, winner, rows=2 * rows)


def _image_gradient(values: jax.Array, kernel: jax.Array, winner: jax.Array) -> jax.Array:
    return convolution.input_gradient(pooling.unpool(values, winner), kernel)


_at_winners: Linear = linear(
    _convolve_at_winners, lambda *args: _kernel_gradient(*args), _image_gradient
)
_kernel_gradient: Linear = linear(
    _gradient_at_winners,
    _at_winners,
    lambda dkernel, values, winner: _image_gradient(values, dkernel, winner),
)
