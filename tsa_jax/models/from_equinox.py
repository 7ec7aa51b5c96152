"""Wrapping an Equinox module as the two functions of a `Model`.

The parameters are the module's floating-point arrays, in plain nested dicts that follow its
attributes: `{"layers": {"0": {"weight": ...}}}`. Its other leaves, such as activation functions and
integer arrays, never change. An Equinox module takes one example, so it is mapped over the rows.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from flax.traverse_util import unflatten_dict

from tsa_jax.core.arguments import named_by, parameters, switches
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree
from tsa_jax.models.partition import by_name, key_names, map_by_name


def parameters_of(given: Any) -> PyTree:
    """The parameters of a module as nested dicts. Dicts are returned as given."""
    if not isinstance(given, eqx.Module):
        return given
    leaves = jax.tree.leaves_with_path(eqx.filter(given, eqx.is_inexact_array))
    return unflatten_dict({key_names(path): leaf for path, leaf in leaves})


def from_equinox(module: Any) -> Callable[..., tuple[PyTree, PyTree]]:
    """The `apply` of a module. Without a key it runs in inference mode."""
    _check(module)
    key_parameter = parameters(module.__call__).get("key")
    needs_key = key_parameter is not None and key_parameter.default is key_parameter.empty

    def apply(
        params: PyTree, inputs: PyTree, stats: PyTree = None, *, key: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        values, training = by_name(parameters_of(params)), key is not None
        network = map_by_name(lambda n, x: values[n] if eqx.is_inexact_array(x) else x, module)
        if not training:
            network = eqx.nn.inference_mode(network)
        options = named_by(module.__call__, {**switches(training), "inference": not training})
        if key is not None and key_parameter is not None:
            keys = jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
            return jax.vmap(lambda x, key: network(x, key=key, **options))(inputs, keys), {}
        if needs_key:  # Every row gets the same key, so a prediction does not depend on its place.
            options["key"] = jax.random.key(0)
        return jax.vmap(lambda x: network(x, **options))(inputs), {}

    return apply


def _check(module: Any) -> None:
    def is_state(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    for path, node in jax.tree.leaves_with_path(module, is_leaf=is_state):
        if is_state(node):
            raise UserError(
                "Equinox's stateful layers, such as BatchNorm and SpectralNorm, are not supported, "
                f"and this module keeps a state in {'.'.join(key_names(path))}. Use GroupNorm or "
                "LayerNorm, or write the network in Flax, whose batch norm is supported."
            )
    if not callable(module):
        raise UserError(f"{type(module).__name__} needs a __call__ method that takes one example.")
