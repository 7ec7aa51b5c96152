"""Operations on batches with padded rows. A mask of None means that all rows are real."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax.core.types import Array, Batch, Padded, PyTree


class Conditioned(NamedTuple):
    """A network's inputs, with a value for the whole task that padding must leave alone."""

    inputs: PyTree
    condition: PyTree


def count_rows(tree: PyTree) -> int:
    """The length of the first axis, padding included."""
    return len(jax.tree.leaves(tree)[0])


def per_row(mask: Array, x: Array) -> jax.Array:
    """`mask`, shaped to broadcast along the first axis of `x`."""
    return jnp.asarray(mask, bool).reshape(-1, *[1] * (x.ndim - 1))


def fill(tree: PyTree, mask: Array) -> PyTree:
    """Overwrites padded rows with a real one, so that no value in them can make a gradient NaN."""
    if mask is None:
        return tree

    def filled(x: Any) -> Any:
        if isinstance(x, Conditioned):
            return x._replace(inputs=fill(x.inputs, mask))
        if isinstance(x, Padded):
            return x._replace(inputs=fill(x.inputs, mask), targets=fill(x.targets, mask))
        if jnp.shape(x)[:1] != jnp.shape(mask):
            return x
        real = jnp.asarray(x)[jnp.argmax(mask)]
        return jnp.where(per_row(mask, x), x, jnp.where(jnp.any(mask), real, jnp.zeros_like(real)))

    return jax.tree.map(filled, tree, is_leaf=lambda x: isinstance(x, Conditioned | Padded))


def cleared(batch: Any) -> Any:
    """The batch with its padded rows filled, and zeros in the targets of its padded classes."""
    if batch.mask is not None:
        batch = fill(Padded(batch.inputs, batch.targets, batch.mask, batch.classes), batch.mask)
    if batch.classes is not None and getattr(batch.targets, "shape", ())[1:] == batch.classes.shape:
        batch = batch._replace(targets=jnp.where(batch.classes, batch.targets, 0))
    return batch


def side_by_side(tree: PyTree) -> jax.Array:
    """Flattens every leaf's rows and concatenates them, giving `[rows, features]`."""
    return jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(tree)], axis=-1)


def blank(x: jax.Array, mask: Array) -> jax.Array:
    """`x` with zeros in its padded rows."""
    return x if mask is None else jnp.where(per_row(mask, x), x, 0)


def mean_of_rows(x: jax.Array, mask: Array) -> jax.Array:
    """The mean of the real rows."""
    return x.mean(0) if mask is None else blank(x, mask).sum(0) / jnp.maximum(jnp.sum(mask), 1)


def real_rows(batch: Batch | Padded) -> jax.Array:
    """The batch's mask as an array, even if it has no padding."""
    if batch.mask is None:
        return jnp.ones(count_rows(batch.inputs), bool)
    return jnp.asarray(batch.mask, bool)


def join(first: Batch | Padded, second: Batch | Padded) -> Any:
    """Concatenates the rows of two batches of one task, with their masks."""
    rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), first[:2], second[:2])
    classes = second.classes if first.classes is None else first.classes
    if first.mask is None and second.mask is None and classes is None:
        return Batch(*rows)
    return Padded(rows[0], rows[1], jnp.concatenate([real_rows(first), real_rows(second)]), classes)
