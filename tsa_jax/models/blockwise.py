"""Running a network on more rows than fit in memory, with the same result as one pass.

Rows go through the network a block at a time, and the backward pass recomputes each block instead
of storing its activations. Batch norm couples the rows, so its statistics are first accumulated
over all the blocks, and then used for each. A learner sees an ordinary `Model`, so its prototypes,
losses and gradients are those of the whole batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tsa_jax.core.padding import count_rows
from tsa_jax.core.types import Array, PyTree
from tsa_jax.models.layers import BatchNorm, ConvBlock
from tsa_jax.models.model import Model, as_model

_Path = tuple[str, ...]


def blockwise(network: Any, size: int, *, built_in: bool) -> Model:
    """Wraps `network` so that it processes at most `size` rows at a time.

    Args:
        built_in: Whether it is one of this library's networks, whose batch norms can be measured
            one after another. In any other, each batch norm is measured while those before it
            normalize by their own block. That is exact for the first, and close for the rest.
    """
    model = as_model(network)

    def apply(
        params: PyTree, inputs: PyTree, stats: PyTree = None, *, key: Any = None, mask: Array = None
    ) -> tuple[PyTree, PyTree]:
        if count_rows(inputs) <= size:
            return model.apply(params, inputs, stats, key=key, mask=mask)
        blocks = _Blocks(inputs, size, key, mask)
        if stats is None and built_in:
            stats = _layer_by_layer(model, params, blocks)
        elif stats is None:
            stats = blocks.pooled(
                lambda x, key, mask: model.apply(params, x, key=key, mask=mask)[1]
            )
        outputs = blocks.joined(lambda x, key: model.apply(params, x, stats, key=key)[0])
        return outputs, stats

    return Model(model.init, apply)


class _Blocks:
    """Consecutive blocks of rows of equal size. The last may overlap the one before it."""

    def __init__(self, inputs: PyTree, size: int, key: Any, mask: Array) -> None:
        self._inputs, self._size, self._key = inputs, size, key
        count = count_rows(inputs)
        firsts = np.arange(0, count, size)
        self._starts = np.minimum(firsts, count - size)
        rows = self._starts[:, None] + np.arange(size)
        self._new = rows >= firsts[:, None]  # Each row is new in exactly one block.
        self._counted = self._new if mask is None else self._new & jnp.asarray(mask, bool)[rows]

    def rows(self, start: Array) -> PyTree:
        """The block that begins at this row."""
        take = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=self._size)
        return jax.tree.map(take, self._inputs)

    def joined(self, fn: Callable[[PyTree, Any], PyTree]) -> PyTree:
        """`fn(rows, key)` of every block, with one row of results for each row of inputs."""
        results = self._map(lambda rows, key, mask: fn(rows, key))
        return jax.tree.map(lambda x: x[self._new], results)

    def pooled(self, measure: Callable[[PyTree, Any, Array], PyTree]) -> PyTree:
        """The statistics of all the rows, from `measure(rows, key, mask)` of every block."""
        counts = jnp.sum(self._counted, 1)
        average = partial(jnp.tensordot, counts / jnp.maximum(counts.sum(), 1), axes=1)

        def pool(stack: Any) -> Any:
            if not _is_moments(stack):
                return average(stack)
            mean = average(stack["mean"])  # The variance within blocks, plus that between them.
            return {"mean": mean, "var": average(stack["var"] + (stack["mean"] - mean) ** 2)}

        return jax.tree.map(pool, self._map(measure), is_leaf=_is_moments)

    def _map(self, fn: Callable[[PyTree, Any, Array], PyTree]) -> PyTree:
        def one(block: tuple[jax.Array, jax.Array]) -> PyTree:
            start, mask = block
            key = None if self._key is None else jax.random.fold_in(self._key, start)
            # A block that is all padding has no weight, but its statistics must be finite.
            return fn(self.rows(start), key, mask | ~mask.any())

        return jax.lax.map(jax.checkpoint(one, prevent_cse=False), (self._starts, self._counted))


def _is_moments(node: Any) -> bool:
    return isinstance(node, dict) and set(node) == {"mean", "var"}


def _layer_by_layer(model: Model, params: PyTree, blocks: _Blocks) -> PyTree:
    """Measures each batch norm in a pass of its own, with the statistics of those before it."""
    paths: list[_Path] = []
    with _watching(lambda layer, x: paths.append(layer.path)):
        jax.eval_shape(lambda: model.apply(params, blocks.rows(0)))
    known: dict[_Path, Array] = {}
    for path in paths:
        found = blocks.pooled(partial(_measure, model, params, unflatten_dict(known), path))
        known |= {(*path, *name): value for name, value in flatten_dict(found).items()}
    return unflatten_dict(known)


def _measure(
    model: Model, params: PyTree, stats: PyTree, path: _Path, rows: PyTree, key: Any, mask: Array
) -> PyTree:
    """The statistics of the layer at `path`. The compiler drops the layers after it, as unused."""
    seen = {}

    def note(layer: nn.Module, x: jax.Array) -> None:
        seen[layer.path] = layer.clone(parent=None), layer.variables["params"], x

    with _watching(note):
        model.apply(params, rows, stats, key=key)
    layer, weights, x = seen[path]
    return as_model(layer).apply(weights, x, mask=mask)[1]


def _watching(note: Callable[[nn.Module, jax.Array], None]) -> Any:
    """A context in which `note(layer, inputs)` is called for each layer that has a batch norm."""

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and isinstance(context.module, BatchNorm | ConvBlock):
            note(context.module, args[0])
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
