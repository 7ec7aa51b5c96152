"""2x2 max-pooling, with derivatives that are fast on a CPU.

Once the winner of each window is known, pooling is linear: it picks the winners, and its
transpose puts values back in their places. Each is one pass over the map.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from tsa_jax.models.cpu.primitives import Linear, linear


def max_pool(x: jax.Array) -> jax.Array:
    """Pools `[n, h, w, c]`. An odd last row or column is dropped. Ties go to the first value."""
    return nn.max_pool(x, (2, 2), (2, 2))


def max_pool_on_cpu(x: jax.Array) -> jax.Array:
    """The same function as `max_pool`, with the same gradient at ties."""
    n, h, w, channels = x.shape
    windows = x[:, : h // 2 * 2, : w // 2 * 2].reshape(n, h // 2, 2, w // 2, 2, channels)
    return _pick(windows, max_and_winner(_corners(jax.lax.stop_gradient(windows)))[1])


def max_and_winner(corners: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The largest of each window's four corners, and its index from 0 to 3. A NaN wins."""
    a, b, c, d = corners
    best = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    winner = jnp.full_like(best, 3)
    for index, corner in (2, c), (1, b), (0, a):
        winner = jnp.where((corner == best) | jnp.isnan(corner), index, winner)
    return best, winner


def choose(corners: list[jax.Array], winner: jax.Array) -> jax.Array:
    """Selects from each window the corner whose index is `winner`."""
    a, b, c, d = corners
    return jnp.where(winner < 2, jnp.where(winner == 0, a, b), jnp.where(winner == 2, c, d))


def unpool(values: jax.Array, winner: jax.Array) -> jax.Array:
    """The map that has these values at the winners, and zeros elsewhere."""
    n, h, w, channels = values.shape
    return _place(values, winner).reshape(n, 2 * h, 2 * w, channels)


def _corners(windows: jax.Array) -> list[jax.Array]:
    return [windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1)]


def _pick_winners(windows: jax.Array, winner: jax.Array) -> jax.Array:
    return choose(_corners(windows), winner)


def _place_winners(values: jax.Array, winner: jax.Array) -> jax.Array:
    corner = jnp.arange(4, dtype=winner.dtype).reshape(2, 1, 2, 1)
    return jnp.where(winner[:, :, None, :, None] == corner, values[:, :, None, :, None], 0)


_pick: Linear = linear(_pick_winners, lambda values, winner: _place(values, winner))
_place: Linear = linear(_place_winners, _pick)
