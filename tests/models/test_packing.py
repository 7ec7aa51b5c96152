"""Tasks along the channel axis, against one task at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import tsa_jax
from tsa_jax.core import packing
from tsa_jax.core.mapping import map_tasks

RNG = np.random.default_rng(0)
TASKS = {
    "x": RNG.normal(size=(3, 2, 5, 4, 3)),
    "k": RNG.normal(size=(3, 3, 3, 3, 3)),
    "s": np.array([0.5, -1.0, 2.0]),
}
SHARED = RNG.normal(size=(3, 3, 3, 32))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def conv(x, kernel, stride=1, layout=("NHWC", "HWIO", "NHWC"), **options):
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, **options
    )


def convolutions(x, k, s):
    def loss(x, k):
        return jnp.sin(conv(x, k, stride=2)).sum()

    second = jax.grad(lambda *a: sum(jnp.sin(g).sum() for g in jax.grad(loss, (0, 1))(*a)), (0, 1))
    return (
        second(x, k),
        conv(x, SHARED),
        conv(TASKS["x"][0], k),
        conv(x, k[:, :, :1], feature_group_count=3),
        conv(x.transpose(0, 3, 1, 2), k, layout=("NCHW", "HWIO", "NCHW")),
    )


def broadcasts(x, k, s):
    return (
        x * s + SHARED[0, 0, :, 0] - x.mean(-1, keepdims=True) * SHARED[:2, :1, :1, :1],
        lax.select(s > 0, x, jnp.ones_like(x)),
        lax.broadcast_in_dim(k[0, 0, 0], (3, 2, 2, 3), (0,)) + k[0, 0, 1],
        jnp.where(x[..., :1] > 0, SHARED[:2, :1, :1, :1], x[..., 1:2]),
    )


def rearrangements(x, k, s):
    """Each of these once along another axis, and once along the channels with their count kept."""
    return (
        (k[1:, ::2], k[..., ::-1], k[::-1], k.transpose(1, 0, 2, 3), k.transpose(0, 1, 3, 2)),
        (k.sum(0), k.sum(-1), k.max((0, 1, 2)), k.sum(), k.reshape(27, 3), k.reshape(3, 27)),
        (jnp.concatenate([k, SHARED[..., :3]]), jnp.concatenate([k, k], -1), jnp.cumsum(k, -1)),
        lax.pad(k, 0.0, [(1, 0, 1), (0, 0, 0), (0, 0, 0), (0, 0, 0)]),
        lax.pad(k, 0.0, [(0, 0, 0), (0, 0, 0), (0, 0, 0), (1, -1, 0)]),
        lax.pad(k, s, [(1, 0, 0), (0, 0, 0), (0, 0, 0), (0, 0, 0)]),
    )


def loops(x, k, s):
    def step(carry, row):
        count, total, late = carry
        return (count + 1, total + row[0].sum() * row[1], late + total.sum()), (total, late, row[0])

    scanned = lax.scan(step, (0, jnp.ones_like(x), 0.0), (k, jnp.arange(3.0)), reverse=True)
    together = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, conv(c[1], k)), (0, x))
    apart = lax.while_loop(lambda c: c[0] < s, lambda c: (c[0] + 1, 2 * c[1]), (0, x))
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), (s > 0).astype(int)), x.shape)
    rebuilt = jax.grad(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)).sum()))(x)
    return scanned, together, apart, lax.cond(s > 0, jnp.sin, jnp.cos, x), noise, rebuilt


def run(fn, *args):
    return jax.jit(fn)(*args)


def packed(fn, tasks):
    return packing.trace(lambda task: fn(**task), tasks).packed(tasks)


def in_turn(fn, tasks):
    return lax.map(lambda task: fn(**task), tasks)


def assert_close(actual, expected):
    def compare(a, b):
        np.testing.assert_allclose(a, b, 1e-9, 1e-9, strict=True)

    jax.tree.map(compare, actual, expected)


@pytest.mark.parametrize("fn", [convolutions, broadcasts, rearrangements, loops])
def test_operations_give_what_each_task_gives_alone(fn):
    assert_close(*run(lambda tasks: (packed(fn, tasks), in_turn(fn, tasks)), TASKS))


@pytest.mark.parametrize("name", ["x", "k"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_task_that_diverges_does_so_alone(name, value):
    broken = TASKS | {name: TASKS[name].copy()}
    broken[name][1, 0, 0, 0, 0] = value
    sound, found = (TWICE(tasks) for tasks in (TASKS, broken))
    assert_close(found[::2], sound[::2])
    assert not np.isfinite(found[1]).all()


TWICE = jax.jit(lambda tasks: packed(lambda x, k, s: conv(conv(x, k), k), tasks))


def test_a_derivative_from_outside_keeps_custom_rules():
    @jax.custom_jvp
    def steep(x):
        return x

    steep.defjvps(lambda dx, *_: 3 * dx)

    def gradient(mapper):
        def loss(kernel):
            return jnp.sin(mapper(lambda x, k, s: steep(conv(x, kernel)), TASKS)).sum()

        return run(jax.grad(loss), SHARED)

    assert_close(gradient(packed), gradient(in_turn))


def test_uneven_packs_and_maps_within_maps_on_two_devices():
    def task(x):
        return conv(x, SHARED), map_tasks(lambda row: conv(row[None], SHARED), x, 2)

    x, spec = RNG.normal(size=(10, 2, 2, 2, 3)), PartitionSpec("tasks")
    mesh = Mesh(np.array(jax.devices()[:2]), ("tasks",))
    sharded = jax.shard_map(lambda x: map_tasks(task, x), mesh=mesh, in_specs=spec, out_specs=spec)
    with tsa_jax.formulation("channels"):
        found, text = run(sharded, x), jax.jit(sharded).lower(x).as_text()
    assert_close(found, run(lambda x: lax.map(task, x), x))
    assert "3x3x9x96" in text and "x192x" not in text  # Two packs of three, packed only once.
