"""One pure interface over Linen modules, NNX modules and plain functions."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from tsa_jax.errors import UserError
from tsa_jax.models.layers import MOMENTS
from tsa_jax.types import PyTree

_FOREIGN_NORM = (
    "This model uses Flax's own BatchNorm, which cannot be given the support's statistics. Use "
    "tsa_jax.models.BatchNorm, or bn_mode='transductive' or 'support_plus_one'."
)


class Model(NamedTuple):
    """A network as two pure functions.

    Attributes:
        init: `(key, inputs) -> params`.
        apply: `(params, inputs, stats=None) -> (outputs, stats)`. Batch norm uses `stats` if
            they are given, and otherwise computes them from `inputs`.
    """

    init: Callable[[jax.Array, jax.Array], PyTree]
    apply: Callable[..., tuple[jax.Array, PyTree]]


def as_model(network: Any, params: PyTree = None) -> Model:
    """Wraps a Linen module, an NNX module, or a function `apply(params, inputs)`.

    Learners call this themselves, so it is needed only to give starting `params`. A function
    must have them; an NNX module starts from the parameters it holds.
    """
    if isinstance(network, Model):
        model = network
    elif isinstance(network, nn.Module):
        model = _from_linen(network)
    elif "flax.nnx" in sys.modules and isinstance(network, sys.modules["flax.nnx"].Module):
        model = _from_nnx(network)
    elif callable(network):
        model = Model(_no_init, lambda params, x, stats=None: (network(params, x), {}))
    else:
        raise UserError(f"Expected a Flax module or a function, not {type(network).__name__}.")
    return model if params is None else model._replace(init=lambda key, inputs: params)


def chain(body: Model, head: Model) -> Model:
    """Feeds `body` into `head`. Parameters and statistics are dicts with those two keys."""

    def init(key: jax.Array, inputs: jax.Array) -> PyTree:
        body_key, head_key = jax.random.split(key)
        params = body.init(body_key, inputs)
        return {"body": params, "head": head.init(head_key, body.apply(params, inputs)[0])}

    def apply(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> tuple[jax.Array, PyTree]:
        given = stats or {"body": None, "head": None}
        features, body_stats = body.apply(params["body"], inputs, given["body"])
        outputs, head_stats = head.apply(params["head"], features, given["head"])
        return outputs, {"body": body_stats, "head": head_stats}

    return Model(init, apply)


def _no_init(key: jax.Array, inputs: jax.Array) -> PyTree:
    raise UserError("A plain function has no parameters of its own: use as_model(apply, params).")


def _from_linen(module: nn.Module) -> Model:
    def init(key: jax.Array, inputs: jax.Array) -> PyTree:
        return module.init(key, inputs).get("params", {})

    def apply(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> tuple[jax.Array, PyTree]:
        # Flax's own BatchNorm may start running averages; they are thrown away.
        variables, mutable = {"params": params}, ["batch_stats"]
        if stats is None:
            outputs, state = module.apply(variables, inputs, mutable=[*mutable, MOMENTS])
            return outputs, state.get(MOMENTS, {})
        outputs, state = module.apply({**variables, MOMENTS: stats}, inputs, mutable=mutable)
        if state.get("batch_stats"):
            raise UserError(_FOREIGN_NORM)
        return outputs, stats

    return Model(init, apply)


def _from_nnx(module: Any) -> Model:
    from flax import nnx

    graph, start, *rest = nnx.split(module, nnx.Param, ...)
    mixes_rows = any(
        isinstance(node, nnx.BatchNorm) and not node.use_running_average
        for _, node in nnx.iter_graph(module)
    )

    def apply(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> tuple[jax.Array, PyTree]:
        if mixes_rows and stats is not None:
            raise UserError(_FOREIGN_NORM)
        return nnx.merge(graph, params, *rest, copy=True)(inputs), {}

    return Model(lambda key, inputs: start, apply)
