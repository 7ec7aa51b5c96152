"""Winograd's convolution against `lax.conv`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from tsa_jax.models.cpu import convolution, winograd


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def ours(x, kernel, dy):
    both = winograd.gradients(dy, x, kernel)
    return winograd.convolve(x, kernel), *both, winograd.kernel_gradient(x, dy)


def plain(x, kernel, dy):
    y, pull = jax.vjp(convolution.convolve, x, kernel)
    dx, dkernel = pull(dy)
    return y, dx, dkernel, dkernel


def errors(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return [np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs]


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 10), (6, 23, 20)])  # The last is in chunks.
def test_maps_that_do_not_fill_their_tiles(shape):
    args = normal(0, *shape, 3), normal(1, 3, 3, 3, 2), normal(2, *shape, 2)
    with jax.enable_x64():
        assert max(errors(jax.jit(ours)(*args), plain(*args))) < 1e-13


@pytest.mark.parametrize(("dtype", "bound"), [(jnp.float32, 3e-6), (jnp.bfloat16, 3e-3)])
def test_rounding_is_near_that_of_the_type(dtype, bound):
    args = abs(normal(0, 4, 8, 8, 64)), normal(1, 3, 3, 64, 32), normal(2, 4, 8, 8, 32)
    args = [x.astype(dtype) for x in args]
    found = jax.jit(ours)(*args)
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    with jax.enable_x64():
        assert max(errors(found, plain(*(np.float64(x) for x in args)))) < bound


def test_it_is_used_for_wide_layers_and_has_their_derivatives_under_shard_map():
    x, kernel, spec = normal(0, 16, 16, 16, 32), normal(1, 3, 3, 32, 32), PartitionSpec("images")
    mesh = Mesh(np.array(jax.devices()[:2]), ("images",))

    def gradients(convolve):
        spread = jax.shard_map(
            convolve, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec
        )
        return jax.jit(jax.grad(lambda *a: jnp.sin(spread(*a)).sum(), (0, 1))).lower(x, kernel)

    with jax.enable_x64():
        fast, slow = gradients(convolution.convolve_on_cpu), gradients(convolution.convolve)
        assert "stablehlo.convolution" not in fast.as_text()
        assert max(errors(*(f.compile()(x, kernel) for f in (fast, slow)))) < 1e-12


def second_orders(convolve, x, kernel):
    """Each order of the two modes, along both arguments and along the kernel alone."""

    def loss(x, kernel):
        return jnp.sin(convolve(x, kernel) / 8).sum()

    def slope(x, kernel):
        return jax.jvp(loss, (x, kernel), (jnp.cos(x), jnp.cos(kernel)))[1]

    def size(x, kernel):
        return sum((part**2).sum() for part in jax.grad(loss, (0, 1))(x, kernel))

    return (
        jax.grad(size, (0, 1))(x, kernel),
        jax.grad(slope, (0, 1))(x, kernel),
        jax.jvp(jax.grad(loss, (0, 1)), (x, kernel), (jnp.cos(x), kernel))[1],
        jax.jvp(lambda kernel: slope(x, kernel), (kernel,), (kernel,))[1],
        jax.vmap(jax.grad(size, 1), (None, 0))(x, jnp.stack([kernel, 2 * kernel])),
    )


def test_gradients_that_share_their_work_have_derivatives_in_both_modes(monkeypatch):
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    args = normal(0, 2, 7, 5, 9), normal(1, 3, 3, 9, 10)
    with jax.enable_x64():
        found, expected = (
            jax.jit(second_orders, static_argnums=0)(convolve, *args)
            for convolve in (convolution.convolve_on_cpu, convolution.convolve)
        )
        assert max(errors(found, expected)) < 1e-12
