"""A `vmap` that lays tasks side by side along the channel axis.

A TPU keeps the last axis of an array in 128 lanes, and multiplies matrices that are at least as
wide. Here T tasks' maps of `[n, h, w, c]` are one map of `[n, h, w, T * c]`, and their convolutions
are one convolution with a block-diagonal kernel, where `vmap` would make a grouped one.

The function is traced for one task, derivatives included, and its operations are then replayed.
Arrays of four or more axes are held *wide*, with the tasks merged into the last axis. The others
are held *tall*, with the tasks on a new first axis. An operation that has no rule here runs under
`vmap`, so any function gives the right answer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tsa_jax.core.types import PyTree

_ELEMENTWISE = frozenset(
    """abs add add_any and convert_element_type copy cos div eq erf exp expm1 ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow reduce_precision rsqrt select_n
    sign sin sqrt square stop_gradient sub tanh""".split()  # noqa: SIM905
)
# Where each kind of call keeps its body. Derivatives have been taken, so the body is all it does.
_BODIES = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
# The parameter that lists the axes which an operation acts on.
_AXES = {
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"), "axes"),
    **dict.fromkeys(("rev", "squeeze"), "dimensions"),
    "concatenate": "dimension",
}


class Traced(NamedTuple):
    """A function of one task, as its operations."""

    closed: Any
    outputs: Any

    def filters(self) -> int:
        """The channels that its first convolution gives; 0 if it has none."""
        return next(_filters(self.closed.jaxpr), 0)

    def packed(self, tasks: PyTree) -> PyTree:
        """What `vmap` gives on this stack of tasks. Derivatives taken from outside use `vmap`."""
        jaxpr = self.closed.jaxpr

        @jax.custom_jvp
        def run(consts: list[jax.Array], leaves: list[jax.Array]) -> list[jax.Array]:
            pack = _Pack(len(leaves[0]))
            results = pack.run(jaxpr, consts, [pack.from_tall(leaf) for leaf in leaves])
            return [pack.tall(value) for value in results]

        def stacked(consts: list[jax.Array], leaves: list[jax.Array]) -> list[jax.Array]:
            return list(jax.vmap(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, consts)))(*leaves))

        run.defjvp(lambda primals, tangents: jax.jvp(stacked, primals, tangents))
        return self.outputs.unflatten(run(list(self.closed.consts), jax.tree.leaves(tasks)))


def trace(fn: Callable[[PyTree], PyTree], tasks: PyTree) -> Traced:
    """Traces `fn` on one of a stack of tasks."""
    first = jax.tree.map(lambda x: x[0], tasks)
    closed, shapes = jax.make_jaxpr(lambda task: fn(task), return_shape=True)(first)
    return Traced(closed, jax.tree.structure(shapes))


def _filters(jaxpr: Any) -> Iterator[int]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "conv_general_dilated":
            yield eqn.outvars[0].aval.shape[-1]
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _filters(inner)


class _Value(NamedTuple):
    """An array that the tasks share; or each task's own, of `shape`, held wide or tall."""

    array: Any
    shape: tuple[int, ...] | None = None

    @property
    def mapped(self) -> bool:
        return self.shape is not None


def _is_map(shape: Sequence[int]) -> bool:
    return len(shape) >= 4


class _Pack:
    """Replays one task's operations for `count` tasks."""

    def __init__(self, count: int) -> None:
        self.count = count

    def tall(self, value: _Value) -> jax.Array:
        if value.shape is None:
            return jnp.broadcast_to(value.array, (self.count, *jnp.shape(value.array)))
        return self._unmerged(value.array) if _is_map(value.shape) else value.array

    def wide(self, value: _Value) -> jax.Array:
        if value.shape is None:
            return jnp.tile(value.array, self.count)
        return value.array if _is_map(value.shape) else self._merged(value.array)

    def from_tall(self, x: jax.Array) -> _Value:
        return _Value(self._merged(x) if _is_map(x.shape[1:]) else x, x.shape[1:])

    def from_wide(self, x: jax.Array) -> _Value:
        shape = (*x.shape[:-1], x.shape[-1] // self.count)
        return _Value(x if _is_map(shape) else self._unmerged(x), shape)

    def _merged(self, tall: jax.Array) -> jax.Array:
        return jnp.moveaxis(tall, 0, -2).reshape(self._widened(tall.shape[1:]))

    def _unmerged(self, wide: jax.Array) -> jax.Array:
        split = wide.reshape(*wide.shape[:-1], self.count, wide.shape[-1] // self.count)
        return jnp.moveaxis(split, -2, 0)

    def _widened(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], self.count * shape[-1])

    def run(self, jaxpr: Any, consts: Sequence[Any], args: Sequence[_Value]) -> list[_Value]:
        known = dict(zip(jaxpr.constvars, map(_Value, consts), strict=True))
        known.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> _Value:
            return _Value(atom.val) if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                results = self._replay(eqn, [read(atom) for atom in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _call(self, body: Any, args: Sequence[_Value]) -> list[_Value]:
        return self.run(getattr(body, "jaxpr", body), getattr(body, "consts", ()), args)

    def _replay(self, eqn: Any, args: list[_Value]) -> list[_Value]:
        name = eqn.primitive.name
        if not any(value.mapped for value in args):
            return [_Value(x) for x in _bind(eqn, [value.array for value in args])]
        if name in _BODIES:
            if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
                kept = jax.lax.optimization_barrier([value.array for value in args])
                args = [value._replace(array=x) for value, x in zip(args, kept, strict=True)]
            return self._call(eqn.params[_BODIES[name]], args)
        if name == "scan":
            return self._scan(eqn, args)
        if name == "while" and (results := self._while(eqn, args)):
            return results
        on_maps = any(_is_map(atom.aval.shape) for atom in (*eqn.invars, *eqn.outvars))
        if on_maps and (result := self._on_wide(eqn, args)) is not None:
            return [self.from_wide(result)]
        arrays = [self.tall(value) if value.mapped else value.array for value in args]
        axes = [0 if value.mapped else None for value in args]
        return [self.from_tall(x) for x in jax.vmap(lambda xs: _bind(eqn, xs), (axes,))(arrays)]

    def _on_wide(self, eqn: Any, args: list[_Value]) -> jax.Array | None:
        """The result of an operation that can work on wide arrays, or None."""
        name, params = eqn.primitive.name, eqn.params
        if len(eqn.outvars) != 1 or not (shape := eqn.outvars[0].aval.shape):
            return None
        if name in _ELEMENTWISE:
            return _bind(eqn, [self._operand(value, shape) for value in args])[0]
        if name == "broadcast_in_dim":
            return self._broadcast(args[0], params["broadcast_dimensions"], shape)
        if name == "conv_general_dilated":
            return self._convolve(eqn, *args)
        given = eqn.invars[0].aval.shape
        if given[-1:] != shape[-1:]:
            return None
        last = len(given) - 1
        if name == "reshape" and params["dimensions"] is None:
            return self.wide(args[0]).reshape(self._widened(shape))
        if name == "slice":
            limits = self._widened(params["limit_indices"])
            return _bind(eqn, [self.wide(args[0])], limit_indices=limits)[0]
        if name == "pad" and not args[1].mapped and not any(params["padding_config"][-1]):
            return _bind(eqn, [self.wide(args[0]), args[1].array])[0]
        if (name == "transpose" and params["permutation"][-1] == last) or (
            name in _AXES and last not in np.ravel(params[_AXES[name]])
        ):
            return _bind(eqn, [self.wide(value) for value in args])[0]
        return None

    def _operand(self, value: _Value, shape: tuple[int, ...]) -> Any:
        if value.shape is not None:
            return self._broadcast(value, range(len(value.shape)), shape)
        return self.wide(value) if jnp.shape(value.array)[-1:] == shape[-1:] else value.array

    def _broadcast(self, value: _Value, axes: Sequence[int], shape: tuple[int, ...]) -> jax.Array:
        """The last axis is filled out first, while the array is small, and the others when wide."""
        sizes = dict(zip(axes, value.shape or (), strict=True))
        if sizes.get(len(shape) - 1) == shape[-1]:
            return jax.lax.broadcast_in_dim(self.wide(value), self._widened(shape), tuple(axes))
        small = (*(sizes.get(axis, 1) for axis in range(len(shape) - 1)), shape[-1])
        filled = jax.vmap(lambda x: jax.lax.broadcast_in_dim(x, small, tuple(axes)))
        return jnp.broadcast_to(self._merged(filled(self.tall(value))), self._widened(shape))

    def _convolve(self, eqn: Any, *args: _Value) -> jax.Array | None:
        """One dense convolution, in whichever form differentiation has left it.

        Its three arrays share three indices: of examples, of inputs and of outputs. The tasks are
        merged into two of those, and the array that has both, the kernel, is block-diagonal.
        """
        if eqn.params["feature_group_count"] * eqn.params["batch_group_count"] > 1:
            return None
        named = zip(eqn.params["dimension_numbers"], ("ni", "oi", "no"), strict=True)
        indices = [dict(zip(spec, names, strict=False)) for spec, names in named]
        last = len(eqn.outvars[0].aval.shape) - 1
        merged = {axes.get(last) for axes in indices}
        if None in merged or len(merged) != 2:
            return None
        kernel = next(i for i, axes in enumerate(indices) if set(axes.values()) == merged)
        axis, operands = min(indices[kernel]), [self.wide(value) for value in args]
        if kernel == 2:
            dense = self._on_diagonal(_bind(eqn, operands)[0], axis)
            split = (*dense.shape[:axis], self.count, -1, *dense.shape[axis + 1 :])
            return dense.reshape(split).sum(axis)
        # Zero times NaN is NaN, so a task that has diverged would take the others with it. Its
        # map is cleaned, and its own block of the kernel carries the NaN instead.
        finite = jnp.isfinite(operands[1 - kernel])
        sound = finite.all(tuple(range(last))).reshape(self.count, -1).all(1)
        sound = jnp.repeat(sound, operands[kernel].shape[-1] // self.count)
        blocks = jnp.where(sound, operands[kernel], jnp.nan)
        operands[1 - kernel] = jnp.where(finite, operands[1 - kernel], 0)
        operands[kernel] = self._on_diagonal(jnp.concatenate([blocks] * self.count, axis), axis)
        return _bind(eqn, operands)[0]

    def _on_diagonal(self, x: jax.Array, axis: int) -> jax.Array:
        """`x`, with zeros where `axis` and the last axis belong to different tasks."""
        rows, columns = (np.arange(x.shape[a]) * self.count // x.shape[a] for a in (axis, -1))
        return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1 - axis)) == columns, x, 0)

    def _scan(self, eqn: Any, args: list[_Value]) -> list[_Value]:
        body = eqn.params["jaxpr"]
        carried = sum(
            a.aval.ndim == b.ndim for a, b in zip(eqn.outvars, body.out_avals, strict=True)
        )
        whole = sum(a.aval.ndim == b.ndim for a, b in zip(eqn.invars, body.in_avals, strict=True))
        fixed = whole - carried
        inside, outside = _shapes_in_loop(body, args, fixed, carried)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            moving = map(_Value, [*carry, *row], inside[fixed:])
            results = self._held(self._call(body, [*args[:fixed], *moving]), outside)
            return results[:carried], results[carried:]

        def rows(value: _Value, shape: Any) -> Any:
            as_it_is = shape is None or _is_map(shape)
            return value.array if as_it_is else self.tall(value).swapaxes(0, 1)

        def stack(x: jax.Array, shape: Any) -> _Value:
            if shape is None:
                return _Value(x)
            return self.from_wide(x) if _is_map(shape) else self.from_tall(x.swapaxes(0, 1))

        end, stacks = jax.lax.scan(
            step,
            self._held(args[fixed:whole], outside[:carried]),
            list(map(rows, args[whole:], inside[whole:])),
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*map(_Value, end, outside), *map(stack, stacks, outside[carried:])]

    def _while(self, eqn: Any, args: list[_Value]) -> list[_Value]:
        """The results, or none if the tasks may not all take the same number of steps."""
        test, body, fixed = (eqn.params[k] for k in ("cond_jaxpr", "body_jaxpr", "body_nconsts"))
        limits, args = args[: eqn.params["cond_nconsts"]], args[eqn.params["cond_nconsts"] :]
        shapes = _shapes_in_loop(body, args, fixed, len(args) - fixed)[1]
        mapped = [value.mapped for value in limits] + [shape is not None for shape in shapes]
        if any(_reached(test.jaxpr, mapped)):
            return []
        end = jax.lax.while_loop(
            lambda carry: self._call(test, [*limits, *map(_Value, carry, shapes)])[0].array,
            lambda carry: self._held(
                self._call(body, [*args[:fixed], *map(_Value, carry, shapes)]), shapes
            ),
            self._held(args[fixed:], shapes),
        )
        return list(map(_Value, end, shapes))

    def _held(self, values: Sequence[_Value], shapes: Sequence[Any]) -> list[Any]:
        """The arrays, with a copy for each task of any shared one that has a shape in `shapes`."""

        def held(value: _Value, shape: Any) -> Any:
            if shape is None:
                return value.array
            return self.wide(value) if _is_map(shape) else self.tall(value)

        return [held(*pair) for pair in zip(values, shapes, strict=True)]


def _bind(eqn: Any, arrays: Sequence[Any], **changes: Any) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def _reached(jaxpr: Any, mapped: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the inputs that are marked."""
    seen = {var for var, marked in zip(jaxpr.invars, mapped, strict=True) if marked}

    def has(atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and atom in seen

    for eqn in jaxpr.eqns:
        if any(map(has, eqn.invars)):
            seen.update(eqn.outvars)
    return [has(atom) for atom in jaxpr.outvars]


def _shapes_in_loop(body: Any, args: list[_Value], fixed: int, carried: int) -> tuple[Any, Any]:
    """The `shape` of each input and output of a loop's body: None if it is shared at every step."""
    inputs, carry = [value.mapped for value in args], slice(fixed, fixed + carried)
    while True:
        outputs = _reached(body.jaxpr, inputs)
        outputs[:carried] = map(max, inputs[carry], outputs)
        if outputs[:carried] == inputs[carry]:
            break
        inputs[carry] = outputs[:carried]

    def shapes(avals: Sequence[Any], marks: list[bool]) -> list[Any]:
        return [aval.shape if mark else None for aval, mark in zip(avals, marks, strict=True)]

    return shapes(body.in_avals, inputs), shapes(body.out_avals, outputs)
