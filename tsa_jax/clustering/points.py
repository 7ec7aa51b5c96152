"""Access to the rows that k-means clusters, in centred blocks and across devices."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp

from tsa_jax.core import target, varying
from tsa_jax.core.types import PyTree

_CPU_BLOCK = 2**21  # Numbers in a block of rows.
_ACCELERATOR_BLOCK = 2**26

einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class Points:
    """This device's rows, centred on the mean of all devices' rows."""

    def __init__(self, rows: jax.Array, mask: jax.Array | None, axis_name: Hashable | None):
        self._rows, self._axis_name = rows, axis_name
        self.count, self.width = rows.shape
        self.dtype = jnp.promote_types(rows.dtype, jnp.float32)
        self.mask = jnp.ones(self.count, bool) if mask is None else mask
        self._first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * self.count
        self.index = self._first + jnp.arange(self.count)
        self.mean = jnp.zeros(self.width, self.dtype)
        _, total = self.sweep(lambda x, real: (None, einsum("b,bd->d", real.astype(x.dtype), x)), 1)
        self.mean = total / self.total(self.mask.sum())

    def total(self, local: PyTree) -> PyTree:
        """Sums a value over the devices."""
        return local if self._axis_name is None else jax.lax.psum(local, self._axis_name)

    def _block_size(self, columns: int) -> int:
        budget = _CPU_BLOCK if target.platform() == "cpu" else _ACCELERATOR_BLOCK
        if target.platform() == "cpu" and columns <= 8:
            # With so little work for each row, memory is the limit, so stay in a core's cache.
            budget //= 4
        blocks = -(-self.count // max(8, budget // (self.width + columns)))
        return -(-self.count // blocks)

    def sweep(
        self, fn: Callable[[jax.Array, jax.Array], tuple[PyTree, PyTree]], columns: int
    ) -> tuple[PyTree, PyTree]:
        """Runs `fn(centred block, which rows count) -> (per-row values, sums)` over all rows.

        `columns` is about how many numbers `fn` makes for each row. Returns the per-row values
        of this device, and the sums over every block of every device.
        """
        size = self._block_size(columns)

        def visit(block: int | jax.Array) -> tuple[jax.Array, PyTree, PyTree]:
            # The last block overlaps the one before it, so that all have the same size. Rows in the
            # overlap are counted once.
            start = jnp.minimum(block * size, self.count - size)
            real = jax.lax.dynamic_slice_in_dim(self.mask, start, size)
            rows = jax.lax.dynamic_slice_in_dim(self._rows, start, size)
            rows = jnp.where(real[:, None], rows.astype(self.dtype) - self.mean, 0)
            return start, *fn(rows, real & (start + jnp.arange(size) >= block * size))

        def step(block: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            start, values, sums = visit(block)
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, carry[0], values), jax.tree.map(jnp.add, carry[1], sums)

        _, values, sums = jax.eval_shape(visit, 0)
        values = jax.tree.map(lambda v: jnp.zeros((self.count, *v.shape[1:]), v.dtype), values)
        sums = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), sums)
        values, sums = varying.fori_loop(0, -(-self.count // size), step, (values, sums))
        return values, self.total(sums)

    def visit(
        self, fn: Callable[..., PyTree], start: PyTree, wanted: jax.Array, columns: int
    ) -> PyTree:
        """Folds `fn(value, indices, centred block) -> value` over this device's `wanted` rows.

        The last block is filled up with zeros, whose indices are out of range.
        """
        size = self._block_size(columns)
        (order,) = jnp.nonzero(wanted, size=self.count + size, fill_value=self.count)

        def step(block: jax.Array, value: PyTree) -> PyTree:
            index = jax.lax.dynamic_slice_in_dim(order, block * size, size)
            rows = self._rows.at[index].get(mode="clip").astype(self.dtype) - self.mean
            return fn(value, index, jnp.where((index < self.count)[:, None], rows, 0))

        return varying.fori_loop(0, -(-wanted.sum() // size), step, start)

    def weighted_sums(self, weights: jax.Array) -> jax.Array:
        """Sums `[r, k, d]` of the centred rows times `weights` `[n, r, k]`, skipping zero rows."""

        def add(sums: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
            factors = weights.at[index].get(mode="clip").astype(self.dtype)
            return sums + einsum("brk,bd->rkd", factors, rows)

        sums = jnp.zeros((*weights.shape[1:], self.width), self.dtype)
        return self.total(self.visit(add, sums, weights.any(axis=(1, 2)), weights[0].size))

    def argmax(self, scores: jax.Array) -> jax.Array:
        """The global index of the first real row with the highest of `scores` `[n, ...]`."""
        scores = jnp.where(self.mask, jnp.moveaxis(scores, 0, -1), -jnp.inf)
        index = self._first + jnp.argmax(scores, axis=-1)
        if self._axis_name is None:
            return index
        best = scores.max(axis=-1)
        holder = best == jax.lax.pmax(best, self._axis_name)
        return jax.lax.pmin(jnp.where(holder, index, jnp.iinfo(index.dtype).max), self._axis_name)

    def pick(self, values: jax.Array, index: jax.Array) -> jax.Array:
        """`values[index]` for global indices, from whichever device holds each."""
        local = index - self._first
        held = (local >= 0) & (local < self.count)
        found = values[jnp.clip(local, 0, self.count - 1)]
        return self.total(jnp.where(held.reshape(held.shape + (1,) * (values.ndim - 1)), found, 0))

    def rows(self, index: jax.Array) -> jax.Array:
        """The centred rows at these global indices."""
        return self.pick(self._rows, index).astype(self.dtype) - self.mean
