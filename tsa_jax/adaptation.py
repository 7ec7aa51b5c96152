"""Differentiable gradient descent: the inner loop of every MAML-like method."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tsa_jax.errors import UserError
from tsa_jax.types import PyTree


def adapt(
    loss_fn: Callable[[PyTree, Any], jax.Array],
    params: PyTree,
    batch: Any,
    *,
    steps: int | jax.Array,
    learning_rate: PyTree,
    first_order: bool = False,
    clip: float | None = None,
    remat: bool = False,
) -> PyTree:
    """Takes `steps` steps of gradient descent on `loss_fn(params, batch)`.

    Args:
        loss_fn: `(params, batch) -> scalar`.
        params: Where to start; any pytree of floating-point arrays.
        batch: Passed to `loss_fn` unchanged.
        steps: How many steps. It may be traced where the result is not differentiated.
        learning_rate: A scalar, or a pytree like `params` of rates that broadcast to its leaves.
        first_order: Treat each inner gradient as a constant when differentiating the result.
        clip: Clip each element of each inner gradient to `[-clip, clip]`.
        remat: Recompute each step in the backward pass instead of storing its activations.

    Returns:
        The adapted parameters, differentiable in `params` and `learning_rate`.
    """
    if isinstance(steps, int) and steps < 0:
        raise UserError(f"steps must be 0 or more, not {steps}.")
    rates = learning_rate
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(rates)):
        rates = jax.tree.map(lambda _: learning_rate, params)

    def step(current: PyTree) -> PyTree:
        grads = jax.grad(loss_fn)(current, batch)
        if first_order:
            grads = jax.lax.stop_gradient(grads)
        if clip is not None:
            grads = jax.tree.map(lambda g: jnp.clip(g, -clip, clip), grads)
        return jax.tree.map(lambda p, rate, g: p - rate * g, current, rates, grads)

    body = jax.checkpoint(step, prevent_cse=False) if remat else step
    return jax.lax.fori_loop(0, steps, lambda _, current: body(current), params)
