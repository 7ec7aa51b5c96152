"""Costs read from programs, against counts made from the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tsa_jax.core import parallel, rehearsal
from tsa_jax.training import costs


def lowered(fn, *rows, donate=(), chips=None):
    mesh = jax.sharding.Mesh(jax.devices(), (parallel.AXIS,))
    mesh = jax.sharding.AbstractMesh((chips,), (parallel.AXIS,)) if chips else mesh
    args = [np.broadcast_to(x, (mesh.size, *np.shape(x))) for x in rows]
    (program,) = rehearsal.record(lambda: rehearsal.note(fn, args, donate), mesh, None, list)
    return program.traced.lower(lowering_platforms=("tpu",) if chips else None)


def steps(x, w, count):
    """`count` steps, each of 7 rounds of a product and an exchange."""

    def one(x, _):
        return jax.lax.psum(jax.jit(jnp.matmul)(x, w), parallel.AXIS), None

    return jax.lax.fori_loop(0, count, lambda i, x: jax.lax.scan(one, x, length=7)[0], x)


STEPS = steps, np.ones((30, 50), np.float32), np.ones((50, 50), np.float32), np.int32(9)


@pytest.mark.parametrize("chips", [8, 256])
def test_a_fixed_loop_counts_in_full_and_a_dispatch_as_one_step(chips):
    assert costs.of_lowered(lowered(*STEPS, chips=chips)) == {
        "product_flops_per_step": 7 * 2 * 30 * 50 * 50,
        "exchanged_bytes_per_step": 7 * 4 * 30 * 50,
        "collectives": {"all-reduce": 1},
        "argument_bytes": 4 * (30 * 50 + 50 * 50 + 1),
    }


@pytest.mark.parametrize(
    "window",
    [((2, 2), "SAME", None, None), ((1, 2), ((5, 1), (-1, 4)), (2, 1), (1, 3))],
    ids=["strided", "dilated"],
)
def test_a_grouped_convolution_counts_no_padding(window):
    def fn(x, w):
        return jax.lax.conv_general_dilated(x, w, *window, ("NHWC", "HWIO", "NHWC"), 2)

    x, w = np.ones((5, 8, 7, 6), np.float32), np.ones((3, 2, 3, 10), np.float32)
    found = costs.of_lowered(lowered(fn, x, w, chips=64))
    assert found["product_flops_per_step"] == 2 * np.sum(fn(x, w))  # Each real product adds 1.


def test_gathers_of_narrow_types():
    def fn(x):
        return jax.lax.all_gather((x.astype(jnp.bfloat16), x > 0), parallel.AXIS)

    found = costs.of_lowered(lowered(fn, np.ones(10, np.float32), chips=64))
    assert (found["exchanged_bytes_per_step"], found["collectives"]) == (30, {"all-gather": 2})


def test_the_compiler_counts_one_device_one_round_and_a_donated_buffer_once():
    kept, given = (costs.of_compiled(lowered(*STEPS, donate=x).compile()) for x in ((), (0,)))
    assert kept["flops_per_step"] == pytest.approx(2 * 30 * 50 * 50, rel=0.03)
    assert kept["collectives"] == {"all-reduce": 1}
    assert kept["argument_bytes"] == 4 * (30 * 50 + 50 * 50 + 1) < kept["bytes_per_step"]
    besides = [x["memory_bytes"] - x["scratch_bytes"] - x["argument_bytes"] for x in (kept, given)]
    assert besides == [4 * 30 * 50, 0]
