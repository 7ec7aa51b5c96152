"""Low-rank adaptation (LoRA) of any network, in which only the adapters are parameters."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core import formulations
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Array, PyTree
from tsa_jax.models.cpu.thin_product import thin_product
from tsa_jax.models.model import Constant, Model, as_model, own_weights
from tsa_jax.models.partition import Pattern, by_name, map_by_name, matching

_Factors = tuple[jax.Array, jax.Array]


def lora(
    network: Any, params: PyTree = None, *, rank: int = 4, where: Pattern = "kernel|weight"
) -> Model:
    """Freezes a network, and adds a low-rank adapter to its kernels (Hu et al. 2022).

    A kernel `W` becomes `W + s * a @ b`. The factor `a` starts at random and `b` at zero, so the
    model starts equal to the network. `s` is the typical length of a column of `W`, so that one
    learning rate suits every layer. A kernel with more than two axes is read as the matrix that is
    nearest to square: `[height * width * inputs, outputs]` for a convolution in Flax.

    Args:
        network: Whatever `as_model` takes.
        params: The network's weights, as `as_model` takes them. Without them a module or a `Model`
            keeps the weights that it has, and one that has none is initialized with seed 0.
        rank: The number of columns of each `a`, and of rows of each `b`.
        where: A regular expression, or a predicate, on the kernels' dotted paths. A kernel is a
            parameter with two axes or more, other than a bias.

    Returns:
        A `Model` whose parameters are `{path: {"a": [rows, rank], "b": [rank, columns]}}`. The
        network's own weights stay out of gradients, optimizers and checkpoints.

    Example:
        >>> model = tsa_jax.models.lora(tsa_jax.models.MLP((8,), 1), rank=2, where="head")
        >>> adapters = model.init(jax.random.key(0), jnp.ones((5, 3)))
        >>> jax.tree.map(jnp.shape, adapters)
        {'head.kernel': {'a': (8, 2), 'b': (2, 1)}}
    """
    if not isinstance(rank, int | np.integer) or rank < 1:
        raise UserError(f"rank must be a whole number, 1 or more, not {rank!r}.")
    base = as_model(network, own_weights(network) if params is None else params)
    if isinstance(base.init, Constant):  # A wrong pattern can be refused at once.
        _kernels(base.init.params, where)
    loaded: list[_FrozenNetwork] = []

    def frozen(inputs: PyTree) -> "_FrozenNetwork":
        if not loaded:
            with jax.ensure_compile_time_eval():  # The weights must outlive any trace.
                blank = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), inputs)
                loaded.append(_FrozenNetwork(base, base.init(jax.random.key(0), blank), where))
        return loaded[0]

    def init(key: jax.Array, inputs: PyTree) -> PyTree:
        adapters = {}
        for i, (name, kernel) in enumerate(frozen(inputs).kernels.items()):
            rows, columns = _matrix_shape(kernel.shape)
            dtype = jnp.promote_types(kernel.dtype, jnp.float32)
            a = jax.random.normal(jax.random.fold_in(key, i), (rows, rank), dtype) / rows**0.5
            adapters[name] = {"a": a, "b": jnp.zeros((rank, columns), dtype)}
        return adapters

    def apply(
        params: PyTree, inputs: PyTree, stats: PyTree = None, *, key: Any = None, mask: Array = None
    ) -> tuple[PyTree, PyTree]:
        return frozen(inputs).apply(params, inputs, stats, key, mask)

    return Model(init, apply)


class _FrozenNetwork:
    """A network's weights on the device, and the two ways to add adapters to them.

    Merging `a @ b` into a kernel works for any layer, but builds a whole kernel and its gradient
    for each task. So Flax's `Dense` layers keep their kernel, and get `x @ a @ b` added to their
    output, which gives the same result.
    """

    def __init__(self, model: Model, weights: PyTree, where: Pattern) -> None:
        self._model, self._weights = model, jax.device_put(weights)
        self.kernels = _kernels(self._weights, where)
        self._scales = {name: _column_length(kernel) for name, kernel in self.kernels.items()}
        self._dense_only: dict[Any, Collection[str]] = {}

    def apply(
        self, adapters: PyTree, inputs: PyTree, stats: PyTree, key: Any, mask: Array
    ) -> tuple[PyTree, PyTree]:
        factors = {
            name: (adapters[name]["a"], scale * adapters[name]["b"])
            for name, scale in self._scales.items()
        }

        def run(kernels: Mapping[str, jax.Array]) -> tuple[PyTree, PyTree]:
            weights = map_by_name(kernels.get, self._weights)
            return self._model.apply(weights, inputs, stats, key=key, mask=mask)

        # The network may take another path for other shapes, or in training.
        arguments = inputs, stats, key, mask
        case = jax.tree.structure(arguments), tuple(map(jnp.shape, jax.tree.leaves(arguments)))
        if case not in self._dense_only:
            self._dense_only[case] = _read_only_by_dense_layers(run, self.kernels)
        dense = {name: self.kernels[name] for name in self._dense_only[case]}
        merged = {
            name: kernel + jnp.matmul(*factors[name]).reshape(kernel.shape).astype(kernel.dtype)
            for name, kernel in self.kernels.items()
            if name not in dense
        }
        added: set[str] = set()

        def beside(name: str, layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
            added.add(name)
            (a, b), y = factors[name], layer(x)
            product = thin_product if formulations.current() == "cpu" else jnp.matmul
            return y + product(x @ a, b).astype(y.dtype)

        with _dense_layers(dense, beside):
            result = run(merged)
        if added == set(dense):
            return result
        # A layer was handed a copy of its kernel, so it was not recognized. Merge that kernel.
        self._dense_only[case] = added
        return self.apply(adapters, inputs, stats, key, mask)


def _dense_layers(kernels: Mapping[str, jax.Array], replacement: Callable[..., jax.Array]) -> Any:
    """A context in which a `Dense` with one of `kernels` gives `replacement(name, layer, x)`."""
    names = {id(kernel): name for name, kernel in kernels.items()}

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_plain = type(layer) is nn.Dense and not (layer.dot_general or layer.dot_general_cls)
        if is_plain and context.method_name == "__call__" and len(args) == 1:
            name = names.get(id(layer.get_variable("params", "kernel")))
            if name is not None:
                return replacement(name, call, *args)
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _read_only_by_dense_layers(
    run: Callable[[Mapping[str, jax.Array]], PyTree], kernels: Mapping[str, jax.Array]
) -> list[str]:
    """The kernels that `run` no longer reads once its `Dense` layers are cut out of it.

    A kernel that another layer shares, or that passes into `nn.scan` or `nn.remat`, is still read.
    """

    def zeros(name: str, layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return jnp.zeros_like(jax.eval_shape(layer, x))

    def without_dense_layers(values: list[jax.Array]) -> PyTree:
        traced = dict(zip(kernels, values, strict=True))
        with _dense_layers(traced, zeros):
            return run(traced)

    if len({id(kernel) for kernel in kernels.values()}) < len(kernels):
        return []  # One array under two names could not be told apart in a layer.
    program = jax.make_jaxpr(without_dense_layers)(list(kernels.values())).jaxpr
    read = {id(x) for step in program.eqns for x in step.invars} | set(map(id, program.outvars))
    return [name for name, x in zip(kernels, program.invars, strict=True) if id(x) not in read]


def _kernels(weights: PyTree, where: Pattern) -> dict[str, jax.Array]:
    kernels = {
        name: leaf
        for name, leaf in by_name(weights).items()
        if jnp.ndim(leaf) >= 2
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and not name.endswith("bias")
    }
    return matching(kernels, where, argument="where", noun="kernel")


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns nearest to square that the leading and the trailing axes can make."""
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    return min(splits, key=sum)


def _column_length(kernel: jax.Array) -> float:
    """The root mean square length of the columns; 1 for a kernel of zeros, so that it can learn."""
    columns = _matrix_shape(kernel.shape)[1]
    return float(np.sqrt(np.square(np.asarray(kernel, np.float64)).sum() / columns)) or 1.0
