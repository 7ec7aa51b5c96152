"""The block that never stores its map, against the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from tsa_jax.models import ConvBlock, as_model
from tsa_jax.models.cpu import convolution, first_block, pooling

FILTERS = 4


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def run(fn, *args):
    return jax.jit(fn)(*args)


def assert_close(actual, expected):
    def check(a, b):
        np.testing.assert_allclose(a, b, 1e-9, 1e-9, equal_nan=False)

    jax.tree.map(check, actual, expected)


def plain(x, kernel):
    return pooling.max_pool(convolution.convolve(x, kernel))


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def test_a_padded_block_has_the_plain_ones_first_and_second_derivatives(float64, monkeypatch):
    monkeypatch.setattr(first_block, "_SMALL_MAP", 0)
    params = {
        "kernel": normal(0, 3, 3, 2, FILTERS),
        "norm_scale": np.linspace(-1.5, 1.3, FILTERS),
        "norm_offset": normal(1, FILTERS),
    }
    x, mask = normal(2, 3, 4, 6, 2), np.array([True, False, True])

    def derivatives(formulation):
        apply = as_model(ConvBlock(FILTERS, scale=True, formulation=formulation)).apply

        def loss(args):
            y, stats = apply(*args, mask=mask)
            return jnp.sin(y[mask]).sum(), stats

        def both(args):
            grads, pull, stats = jax.vjp(jax.grad(loss, has_aux=True), args, has_aux=True)
            return stats, grads, pull(jax.tree.map(jnp.cos, args))

        return both

    assert "at_winners" in str(jax.make_jaxpr(derivatives("cpu"))((params, x)))
    assert_close(*(run(derivatives(name), (params, x)) for name in ("cpu", "plain")))


def test_the_first_of_equals_wins_in_chunks_under_vmap_and_shard_map(float64):
    rng = np.random.default_rng(0)  # Small whole numbers tie often.
    x, kernel = rng.integers(0, 2, (2, 4, 64, 64, 1)) * 1.0, rng.integers(-1, 2, (3, 3, 1, 2)) * 1.0
    mesh, spec = Mesh(np.array(jax.devices()[:2]), ("images",)), PartitionSpec(None, "images")

    def gradients(block):
        spread = jax.shard_map(
            jax.vmap(block, (0, None)), mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec
        )
        return run(jax.value_and_grad(lambda *a: jnp.sin(spread(*a)).sum(), (0, 1)), x, kernel)

    assert_close(gradients(first_block.pooled), gradients(plain))


def test_float32_variances_of_edges_in_smooth_bright_images():
    x = (0.9 + 0.003 * normal(0, 8, 32, 32, 1).cumsum(1).cumsum(2) / 32).repeat(3, -1)
    kernel = normal(1, 3, 3, 3, FILTERS)
    kernel -= kernel.mean((0, 1))
    kernel[..., 0] -= kernel[..., 0].mean(-1, keepdims=True)  # It sees nothing in grey.
    _, var = run(first_block.moments, np.float32(x), np.float32(kernel), None)
    with jax.enable_x64():
        exact = np.asarray(convolution.convolve(x, kernel)).var((0, 1, 2))
    assert (var >= 0).all()
    np.testing.assert_allclose(var, exact, rtol=1e-4, atol=1e-6)
