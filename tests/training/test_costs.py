"""Costs read from programs, against counts made from the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tsa_jax.core import parallel
from tsa_jax.pipeline import compiling

ARGUMENT_BYTES = 4 * (30 * 50 + 50 * 50 + 1)


def steps(x, w, count):
    """`count` steps, each of 7 rounds of a product and an exchange."""

    def one(x, _):
        return jax.lax.psum(jax.jit(jnp.matmul)(x, w), parallel.AXIS), None

    return jax.lax.fori_loop(0, count, lambda i, x: jax.lax.scan(one, x, length=7)[0], x)


def traced(mesh, donate=()):
    rows = np.ones((30, 50), np.float32), np.ones((50, 50), np.float32), np.int32(9)
    return parallel.Program(steps, donate).trace(mesh, *parallel.replicate(rows))


@pytest.mark.parametrize("chips", [8, 256])
def test_arguments_are_counted_for_one_device_of_any_slice(chips):
    mesh = jax.sharding.AbstractMesh((chips,), (parallel.AXIS,))
    assert (
        compiling.argument_bytes(traced(mesh).lower(lowering_platforms=("tpu",))) == ARGUMENT_BYTES
    )


def test_the_compiler_counts_one_device_one_round_and_a_donated_buffer_once():
    mesh = jax.sharding.Mesh(jax.devices(), (parallel.AXIS,))
    kept, given = (compiling.compiled_costs(traced(mesh, x).lower().compile()) for x in ((), (0,)))
    assert kept["flops_per_step"] == pytest.approx(2 * 30 * 50 * 50, rel=0.03)
    assert kept["collectives"] == {"all-reduce": 1}
    assert kept["argument_bytes"] == ARGUMENT_BYTES < kept["bytes_per_step"]
    besides = [x["memory_bytes"] - x["scratch_bytes"] - x["argument_bytes"] for x in (kept, given)]
    assert besides == [4 * 30 * 50, 0]
