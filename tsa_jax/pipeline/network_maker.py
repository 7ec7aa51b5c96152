"""The run's network, as the function `network(outputs)` that methods are given."""

import functools
import re
import sys
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core import constants
from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import is_user_code
from tsa_jax.io import named_arrays
from tsa_jax.kinds.kind import Problem
from tsa_jax.models.architecture import Architecture
from tsa_jax.models.architectures import NETWORKS
from tsa_jax.models.blockwise import blockwise
from tsa_jax.models.model import Model, as_model, freeze
from tsa_jax.models.networks import MLP
from tsa_jax.pipeline import user_code
from tsa_jax.pipeline.request import check_name
from tsa_jax.pipeline.user_code import Code

_FORM = "NAME(outputs)"


def architecture_for(name: str, code: Mapping[str, Code]) -> Architecture:
    """The record of a built-in network or of the user's."""
    if not is_user_code(name):
        check_name("network", name, NETWORKS)
        return NETWORKS[name]
    if "network" not in code:
        remedy = user_code.how_to_supply("network", name)
        raise UserError(f"The network is your own code, which a stored run never imports. {remedy}")
    target = code["network"].target
    if isinstance(target, nn.Module) and hasattr(target, "outputs"):
        return Architecture(lambda outputs: target.clone(outputs=outputs))
    return Architecture((lambda outputs: target) if _is_network(target) else target)


def compute_dtype(config: Config) -> Any:
    """The `dtype` of a Flax layer."""
    return jnp.bfloat16 if config.dtype == "bfloat16" else None


class NetworkMaker:
    """Builds the network once for each width of its head.

    Attributes:
        blocks: How many blocks it can be split between; 0 if it cannot be.
        frozen_totals: For each network built, the sum of its frozen values' sizes. They are not
            stored, so this is how other values are noticed.
    """

    def __init__(self, config: Config, problem: Problem, code: Mapping[str, Code]) -> None:
        self._config, self._problem = config, problem
        self.architecture, self._is_user_code = (
            architecture_for(config.network, code),
            "network" in code,
        )
        self._built: dict[int | None, Any] = {}
        self.frozen_totals: dict[str, float] = {}
        blocks = self.architecture.blocks
        self.blocks = blocks(config) if blocks and not config.frozen else 0

    @property
    def seeded(self) -> bool:
        """Whether the seed goes into the network itself, and not only into its first weights."""
        return bool(self._config.frozen or {"seed", "rngs"} & self._argument_names())

    @property
    def takes_dtype(self) -> bool:
        """Whether `--dtype` reaches the network."""
        return "compute_dtype" in self._argument_names()

    @property
    def heads(self) -> list[int | None]:
        """The values of `outputs` that the network has been built for so far."""
        return list(self._built)

    def __call__(self, outputs: int | None = None) -> Any:
        """The whole network; without its head if `outputs` is None."""
        if outputs not in self._built:
            with jax.ensure_compile_time_eval():  # It may hold arrays, and outlives any trace.
                network = self._build(outputs)
            if self._is_user_code:
                self._check_outputs(as_model(network), outputs)
            self._built[outputs] = self._frozen(network, outputs)
        return self._built[outputs]

    def split(self, outputs: int | None, blocks: int | None) -> tuple[Any, Any]:
        """The first `blocks` blocks (None for all), or None if there are none; and the rest."""
        if blocks == 0:
            return None, self(outputs)
        if not self.blocks:
            return self(None), MLP((), outputs)
        whole, cut = self(outputs), blocks or self.blocks
        body = whole.clone(outputs=None, features="map", blocks=(0, cut))
        return body, whole.clone(blocks=(cut, self.blocks))

    def _argument_names(self) -> set[str]:
        build = self.architecture.build
        return set(user_code.keyword_defaults(build)) if callable(build) else set()

    def _build(self, outputs: int | None) -> Any:
        config, build, named = self._config, self.architecture.build, self._argument_names()
        # A user's `depth` or `features` may mean something else, so settings do not reach them.
        offered: dict[str, Any] = {"seed": config.seed} if self._is_user_code else config.as_dict()
        offered["compute_dtype"] = compute_dtype(config)
        if "rngs" in named:
            from flax import nnx

            offered["rngs"] = nnx.Rngs(config.seed)
        options = {name: value for name, value in offered.items() if name in named}
        options |= user_code.as_arguments(config.network_options)
        arguments = [] if "outputs" in named else [outputs]
        options |= {"outputs": outputs} if "outputs" in named else {}
        network = user_code.call("network", config.network, _FORM, build, *arguments, **options)
        if not _is_network(network):
            raise UserError(
                f"--network={config.network} returned a {type(network).__name__}. Expected "
                f"{_FORM} to return a Flax module or a tsa_jax.models.Model."
            )
        if {"rngs", "seed"} & set(options) and not isinstance(network, nn.Module | Model):
            return as_model(network, network)  # An NNX module, whose weights the seed did draw.
        return network

    def _check_outputs(self, model: Model, outputs: int | None) -> None:
        def apply() -> Any:
            inputs = self._problem.blank_support().inputs
            return model.apply(model.init(jax.random.key(0), inputs), inputs)[0]

        try:
            found = jax.eval_shape(apply)
        except Exception as error:
            shapes = jax.tree.map(lambda x: x.shape, self._problem.support.inputs)
            meaning = " (which asks for features)" if outputs is None else ""
            error.add_note(
                f"This was raised by --network={self._config.network} with outputs={outputs}"
                f"{meaning}, on inputs of shape {shapes}."
            )
            raise
        targets = self._problem.support.targets
        if outputs is not None and not isinstance(targets, jax.ShapeDtypeStruct):
            return  # Only the user's own loss knows what such outputs should be.
        rows, shape = jax.tree.leaves(targets)[0].shape[0], getattr(found, "shape", None)
        if outputs is None:
            is_valid = shape is not None and len(shape) == 2 and shape[0] == rows
            wanted = f"features of shape ({rows}, any width) for outputs=None"
        else:
            flat = outputs == 1 and shape == targets.shape
            is_valid = flat or (shape is not None and shape[:1] + shape[1:][-1:] == (rows, outputs))
            wanted = f"shape ({rows}, {outputs}) for outputs={outputs}"
        if not is_valid:
            raise UserError(
                f"--network={self._config.network} gave shape {shape} "
                f"on {rows} examples. Expected {wanted}."
            )

    def _frozen(self, network: Any, outputs: int | None) -> Any:
        if not self._config.frozen:
            return network
        model, inputs = as_model(network), self._problem.blank_support().inputs
        values = jax.device_get(
            constants.jit(model.init)(jax.random.key(self._config.seed), inputs)
        )
        frozen, arrays = freeze(model, values, self._config.frozen), named_arrays.flatten(values)
        kept = [x for name, x in arrays.items() if re.search(self._config.frozen, name)]
        self.frozen_totals[str(outputs)] = float(sum(np.abs(x).sum(dtype=float) for x in kept))
        return frozen


class BlockwiseNetworkMaker(NetworkMaker):
    """Makes the networks of another maker, but they take `size` rows at a time."""

    def __init__(self, maker: NetworkMaker, size: int) -> None:
        vars(self).update(vars(maker))
        self._maker = maker
        self._wrap = functools.partial(blockwise, size=size, built_in=not maker._is_user_code)

    def __call__(self, outputs: int | None = None) -> Model:
        return self._wrap(self._maker(outputs))

    def split(self, outputs: int | None, blocks: int | None) -> tuple[Model | None, Model]:
        body, rest = self._maker.split(outputs, blocks)
        return None if body is None else self._wrap(body), self._wrap(rest)


def _is_network(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(
        value, (Model, *(m.Module for m in (nn, nnx, sys.modules.get("equinox")) if m))
    )
