"""Linear operations whose derivatives of every order are written by hand.

`jax.custom_vjp` would cover reverse mode only. An operation that is linear in an argument is its
own forward derivative, so a primitive with a transpose rule has every mode and every order.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Linear = Callable[..., jax.Array]
Pair = Callable[..., tuple[jax.Array, jax.Array]]


def linear(
    fn: Linear, left: Linear, right: Linear | None = None, both: Linear | None = None
) -> Linear:
    """Makes `fn(a, b)`, which is linear in `a` and returns `a`'s type, one JAX primitive.

    Under `vmap` it runs one example at a time, so `fn` is always compiled as it is written.
    A third argument is a constant, which `left` and `right` are given too.

    Args:
        fn: The operation.
        left: `(cotangent, b) -> cotangent of a`.
        right: `(cotangent, a) -> cotangent of b`, if `fn` is linear in `b` too. Without it `b`
            counts as a constant.
        both: `(da, db, a, b) -> fn(da, b) + fn(a, db)`, from `paired`, if that shares work.
    """
    primitive = _primitive(fn)
    bind = primitive.bind

    def transpose(cotangent: Any, a: Any, b: Any, *constant: Any) -> list[jax.Array | None]:
        found: list[jax.Array | None] = [None] * (2 + len(constant))
        if isinstance(cotangent, ad.Zero):
            return found
        if ad.is_undefined_primal(a):
            found[0] = left(cotangent, b, *constant)
        else:
            assert right is not None
            found[1] = right(cotangent, a, *constant)
        return found

    constants = [None] * (len(inspect.signature(fn).parameters) - 2)
    along_b = None if right is None else lambda db, a, b, *constant: bind(a, db, *constant)
    ad.defjvp(primitive, lambda da, a, *rest: bind(da, *rest), along_b, *constants)
    ad.primitive_transposes[primitive] = transpose
    apart = ad.primitive_jvps[primitive]

    def jvp(primals: Any, tangents: Any) -> Any:
        if both is None or any(isinstance(x, ad.Zero) for x in tangents):
            return apart(primals, tangents)
        return bind(*primals), both(*tangents, *primals)

    ad.primitive_jvps[primitive] = jvp
    return bind


def paired(forward: Linear, backward: Pair) -> Linear:
    """The derivative of a bilinear `fn(a, b)` along both arguments at once, as one primitive.

    It and its transpose are each linear in a pair of arrays, and are each other's derivatives.

    Args:
        forward: `(da, db, a, b) -> fn(da, b) + fn(a, db)`, which is symmetric in its two pairs.
        backward: `(cotangent, a, b) -> (cotangent of da, cotangent of db)`.
    """
    push, pull = _primitive(forward), _primitive(backward, results=2)

    def push_jvp(primals: Any, tangents: Any) -> Any:
        pairs = (tangents[:2], primals[2:]), (tangents[2:], primals[:2])
        first, *rest = (push.bind(*_filled(d), *at) for d, at in pairs if _present(d))
        return push.bind(*primals), sum(rest, first)

    def pull_jvp(primals: Any, tangents: Any) -> Any:
        parts = [pull.bind(tangents[0], *primals[1:])] if _present(tangents[:1]) else []
        parts += [pull.bind(primals[0], *_filled(tangents[1:]))] if _present(tangents[1:]) else []
        return pull.bind(*primals), [sum(rest, first) for first, *rest in zip(*parts, strict=True)]

    def push_transpose(cotangent: Any, *args: Any) -> Any:
        if not _present([cotangent]):
            return [None] * 4
        return [*_asked(args[:2], pull.bind(cotangent, *args[2:])), None, None]

    def pull_transpose(cotangents: Any, dy: Any, *pair: Any) -> Any:
        if not _present(cotangents):
            return [None] * 3
        if ad.is_undefined_primal(dy):
            return [push.bind(*_filled(cotangents), *pair), None, None]
        return [None, *_asked(pair, pull.bind(dy, *_filled(cotangents)))]

    ad.primitive_jvps.update({push: push_jvp, pull: pull_jvp})
    ad.primitive_transposes.update({push: push_transpose, pull: pull_transpose})
    return push.bind


def opaque(fn: Linear) -> Linear:
    """`fn` as one primitive with no derivative, so that `scan` cannot hoist parts out of it."""
    return _primitive(fn).bind


def _primitive(fn: Linear | Pair, results: int = 1) -> Primitive:
    """Registers `fn` as a JAX primitive, with rules for shapes, lowering and `vmap`."""
    primitive, compiled = Primitive(f"tsa_jax{fn.__name__}"), jax.jit(fn)
    primitive.multiple_results = results > 1

    def output(a: Any, *rest: Any) -> Any:
        return jax.tree.map(
            lambda x: a.update(shape=x.shape, dtype=x.dtype, weak_type=False),
            compiled.eval_shape(a, *rest),
        )

    primitive.def_impl(compiled)
    primitive.def_abstract_eval(output)
    mlir.register_lowering(primitive, mlir.lower_fun(compiled, multiple_results=results > 1))
    batching.primitive_batchers[primitive] = functools.partial(_one_at_a_time, primitive.bind)
    return primitive


def _present(tangents: Any) -> bool:
    return not all(isinstance(x, ad.Zero) for x in tangents)


def _filled(tangents: Any) -> list[jax.Array]:
    return [ad.instantiate_zeros(x) for x in tangents]


def _asked(args: Any, cotangents: Any) -> list[jax.Array | None]:
    """Keeps the cotangents of the arguments that are being transposed, with None for the rest."""
    return [c if ad.is_undefined_primal(x) else None for x, c in zip(args, cotangents, strict=True)]


def vary_together(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Under `shard_map`, makes both operands of a primitive vary over the same devices."""
    zero = jax.numpy.zeros_like(a, shape=()) + jax.numpy.zeros_like(b, shape=())
    return a + zero, b + zero


def _one_at_a_time(fn: Linear, args: Any, axes: Any) -> tuple[Any, Any]:
    mapped = {
        i: jax.numpy.moveaxis(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def one(row: dict[int, jax.Array]) -> jax.Array:
        return fn(*(row.get(i, arg) for i, arg in enumerate(args)))

    results = jax.lax.map(one, mapped)
    return results, jax.tree.map(lambda _: 0, results)
