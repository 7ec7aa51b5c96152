"""Which examples batch norm takes its statistics from when a model answers queries.

- `transductive`: the batch of queries, so queries influence each other.
- `support_plus_one`: the support set and the one query; the literature's "non-transductive".
- `support`: the support set alone. Inductive too, and much cheaper.
"""

import jax
import jax.numpy as jnp

from tsa_jax.errors import UserError
from tsa_jax.mapping import map_tasks
from tsa_jax.models.model import Model
from tsa_jax.types import PyTree

__all__ = ["answer", "remember"]

BN_MODES = ("transductive", "support_plus_one", "support")


def check_mode(mode: str) -> None:
    """Refuses a mode that does not exist."""
    if mode not in BN_MODES:
        raise UserError(f"bn_mode must be one of {', '.join(BN_MODES)}, not {mode!r}.")


def training_mode(mode: str) -> str:
    """The mode to train in. `support_plus_one` trains transductively, as in the literature."""
    return "transductive" if mode == "support_plus_one" else mode


def remember(model: Model, params: PyTree, support_inputs: jax.Array, mode: str) -> PyTree:
    """What `answer` needs to know about the support set."""
    if mode == "support":
        return model.apply(params, support_inputs)[1]
    return support_inputs if mode == "support_plus_one" else None


def answer(
    model: Model, params: PyTree, context: PyTree, inputs: jax.Array, mode: str
) -> jax.Array:
    """The model's outputs on queries, given what `remember` returned in the same mode."""
    if mode != "support_plus_one":
        return model.apply(params, inputs, context)[0]

    def one(rows: jax.Array) -> jax.Array:
        return model.apply(params, jnp.concatenate([context, rows]))[0][-1]

    return map_tasks(one, inputs[:, None], chunk=1 if jax.default_backend() == "cpu" else 16)
