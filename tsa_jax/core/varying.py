"""Gradients and control flow that mean the same under `jax.shard_map` as under `jax.jit`.

With `check_vma=True`, its default, `shard_map` tracks the mesh axes over which each value varies.
That has two consequences for code that is written for one task:

- The gradient of a value that all devices share is summed over the devices. An inner loop would
  then adapt every device's task to all the tasks at once.
- A loop must end with values that vary over the same axes as those it began with, and so must the
  two branches of a condition. Shared parameters and fresh zeros vary over none.

The functions here take the place of JAX's own, and first cast such values to the axes that they
need. The cast moves no data. Everywhere else, under `jit`, `pmap` and `check_vma=False`, they call
JAX's function and add nothing to the program.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from tsa_jax.core.types import PyTree

Axes = frozenset[Hashable]


def over(tree: PyTree, axis_name: Hashable | None) -> PyTree:
    """Makes `tree` vary over the named axis, or tuple of axes, if `shard_map` tracks it."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    return _cast(tree, _tracked_axes() & frozenset(names))


def like(tree: PyTree, others: PyTree) -> PyTree:
    """Makes `tree` vary over every axis that any array of `others` varies over."""
    return _cast(tree, _axes(others)) if _tracked_axes() else tree


def like_result(tree: PyTree, fn: Callable[[PyTree], PyTree]) -> PyTree:
    """Makes `tree` vary over the axes that `fn(tree)` varies over."""
    return tree if _varies_fully(tree) else _cast(tree, _axes(_result_type(fn, tree)))


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.value_and_grad`, without summing the gradients of different devices' losses.

    A loss that has already been averaged over an axis does not vary over it, so its gradient is
    still that of the average.
    """

    def differentiated(params: PyTree, *args: Any) -> Any:
        def loss(params: PyTree) -> jax.Array:
            return fn(params, *args)[0] if has_aux else fn(params, *args)

        return jax.value_and_grad(fn, has_aux=has_aux)(like_result(params, loss), *args)

    return differentiated


def loop_start(step: Callable[[PyTree], PyTree], start: PyTree) -> PyTree:
    """Makes each array of `start` vary over the axes that repeated `step`s would give it."""
    while not _varies_fully(start):
        before = [_axes(x) for x in jax.tree.leaves(start)]
        start = _each_like(start, _result_type(step, start))
        if [_axes(x) for x in jax.tree.leaves(start)] == before:
            break
    return start


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, PyTree], PyTree], start: PyTree) -> Any:
    """`jax.lax.fori_loop`, with its carry cast to the axes that the body needs."""
    start = loop_start(lambda carry: body(jnp.asarray(lower), carry), like(start, (lower, upper)))
    return jax.lax.fori_loop(lower, upper, lambda i, x: _each_like(body(i, x), x), start)


def while_loop(
    test: Callable[[PyTree], Any], body: Callable[[PyTree], PyTree], start: PyTree
) -> Any:
    """`jax.lax.while_loop`, with its carry cast to the axes that the body and the test need."""
    # Devices that disagree on the test take different numbers of steps.
    start = loop_start(lambda carry: like(body(carry), test(carry)), start)
    return jax.lax.while_loop(test, lambda carry: _each_like(body(carry), carry), start)


def cond(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any) -> Any:
    """`jax.lax.cond`, with the results of both branches cast to the same axes."""
    if not _tracked_axes():
        return jax.lax.cond(test, if_true, if_false, *args)
    args = like(args, test)
    true_type, false_type = _result_type(if_true, *args), _result_type(if_false, *args)
    return jax.lax.cond(
        test,
        lambda *args: like(_each_like(if_true(*args), false_type), test),
        lambda *args: like(_each_like(if_false(*args), true_type), test),
        *args,
    )


def _tracked_axes() -> Axes:
    """The axes of the enclosing `shard_map`, or none if there is none or it checks nothing."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    # With `check_vma=False`, as under `pmap`, a cast returns its argument as it is.
    return _axes(jax.lax.pcast(0.0, tuple(manual), to="varying"))


def _axes(tree: PyTree) -> Axes:
    """The axes over which any array of `tree` varies."""
    each = (jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree))
    return frozenset().union(*each)


def _varies_fully(tree: PyTree) -> bool:
    """Whether there is no axis left to cast any array to, so that nothing need be traced."""
    tracked = _tracked_axes()
    return not tracked or all(tracked <= _axes(x) for x in jax.tree.leaves(tree))


def _result_type(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """The shapes of `fn(*args)`, and the axes that they vary over. Nothing is computed."""
    return jax.eval_shape(lambda: fn(*args))


def _cast(tree: PyTree, axes: Axes) -> PyTree:
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - _axes(x)), to="varying"), tree)


def _each_like(tree: PyTree, other: PyTree) -> PyTree:
    """`like`, array by array, for two trees of one structure."""
    if not _tracked_axes():
        return tree
    return jax.tree.map(lambda x, y: _cast(x, _axes(y)), tree, other)
