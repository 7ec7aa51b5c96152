"""Ways to decide what XLA writes to memory on a CPU, and to keep that in a core's cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

Operation = Callable[..., jax.Array]


def materialize(fn: Operation, *args: jax.Array) -> jax.Array:
    """`fn(*args)`, forced into memory. XLA would otherwise recompute each value at each use.

    On a CPU, XLA fuses across an optimization barrier but not across a branch. So the call is put
    in a branch that is always taken.
    """
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, fn, lambda *args: _zeros(fn, *args), *args)


def map_chunks(fn: Operation, x: jax.Array, rows: float) -> jax.Array:
    """`fn(x)`, for about `rows` rows at a time."""
    chunks = _chunks(x, rows)
    return fn(x) if len(chunks) == 1 else jax.lax.collapse(jax.lax.map(fn, chunks), 0, 2)


def sum_chunks(fn: Operation, *args: jax.Array, rows: float) -> jax.Array:
    """`fn(*args)`, which is a sum over their rows, for about `rows` rows at a time."""
    chunks = [_chunks(x, rows) for x in args]
    if len(chunks[0]) == 1:
        return fn(*args)
    zeros = _zeros(fn, *(x[0] for x in chunks))
    return jax.lax.scan(lambda total, some: (total + fn(*some), None), zeros, chunks)[0]


def map_and_sum_chunks(
    fn: Callable[..., tuple[jax.Array, jax.Array]], *args: jax.Array, rows: float
) -> tuple[jax.Array, jax.Array]:
    """`fn(*args)`, whose first result is as in `map_chunks`, and its second as in `sum_chunks`."""
    chunks = [_chunks(x, rows) for x in args]
    if len(chunks[0]) == 1:
        return fn(*args)

    def add(total: jax.Array, some: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        each, part = fn(*some)
        return total + part, each

    zeros = _zeros(lambda *some: fn(*some)[1], *(x[0] for x in chunks))
    total, each = jax.lax.scan(add, zeros, chunks)
    return jax.lax.collapse(each, 0, 2), total


def _chunks(x: jax.Array, rows: float) -> jax.Array:
    divisors = (size for size in range(1, len(x) + 1) if len(x) % size == 0)
    return x.reshape(-1, min(divisors, key=lambda size: abs(math.log(size / rows))), *x.shape[1:])


def _zeros(fn: Operation, *args: jax.Array) -> jax.Array:
    """Zeros like `fn`'s result. Under `shard_map` they vary over the first argument's devices."""
    result = jax.eval_shape(fn, *args)
    return jnp.zeros_like(args[0], result.dtype, result.shape)
