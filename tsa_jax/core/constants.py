"""Compiling a function so that the arrays which it closes over become arguments.

A learner's functions close over any frozen parameters. `jax.jit` would copy those into every
compiled program, which for a pretrained network costs much time and memory. Here the function is
traced, and the device arrays that the trace captured are passed in as arguments. They stay on the
device, outside the gradients, the exchanges between devices and the checkpoints.

NumPy arrays remain constants, so that the compiler can still fold small tables into the program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tsa_jax.core.types import PyTree


class _FoundConstants(Exception):
    """Stops a trace, so that it can start again with these arrays as arguments."""

    def __init__(self, arrays: list[jax.Array]) -> None:
        self.arrays = arrays


class Hoisted:
    """Turns `fn(*args)` into `function(constants, *args)`.

    Attributes:
        constants: The arrays that `fn` has been found to close over.
    """

    def __init__(self, fn: Callable[..., PyTree]) -> None:
        self.constants: list[jax.Array] = []
        self._jitted, self._is_searching = jax.jit(fn), False

        def function(constants: Sequence[jax.Array], *args: PyTree) -> PyTree:
            return self._evaluate(constants, args)

        function.__name__ = getattr(fn, "__name__", "function")  # Profiles show this name.
        self.function = function

    def call(self, use: Callable[[list[jax.Array]], Any]) -> Any:
        """Returns `use(constants)`, where `use` calls a compiled form of `function`.

        If the call finds new constants, it is repeated with them. JAX has cached the trace by then.
        """
        self._is_searching = True
        try:
            return use(self.constants)
        except _FoundConstants as found:
            self.constants = [*self.constants, *found.arrays]
        finally:
            self._is_searching = False
        return use(self.constants)

    def _evaluate(self, values: Sequence[jax.Array], args: tuple[PyTree, ...]) -> PyTree:
        traced = self._jitted.trace(*args)
        captured = traced.jaxpr.consts
        given = {id(array): value for array, value in zip(self.constants, values, strict=False)}
        new = [array for array in captured if _is_device_array(array) and id(array) not in given]
        if new and self._is_searching:
            raise _FoundConstants(new)
        if not given:
            return self._jitted(*args)
        constants = [given.get(id(array), array) for array in captured]
        outputs = jax.core.eval_jaxpr(traced.jaxpr.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), outputs)


@functools.lru_cache(maxsize=16)  # As with `jax.jit`, the same function is not compiled again.
def jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit(fn)`, with the device arrays that `fn` closes over passed as arguments."""
    hoisted = Hoisted(fn)
    compiled = jax.jit(hoisted.function)
    return lambda *args: hoisted.call(lambda constants: compiled(constants, *args))


def _is_device_array(value: Any) -> bool:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
