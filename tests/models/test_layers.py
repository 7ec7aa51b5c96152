"""The layers against a network written out in lax.conv and reduce_window."""

import flax.linen as nn
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from tsa_jax.core.adaptation import adapt
from tsa_jax.core.errors import UserError
from tsa_jax.models import BatchNorm, ConvBlock, as_model
from tsa_jax.models.cpu import convolution, pooling

FILTERS = 8  # With 3 input channels, the two blocks take both forms of the kernel gradient.


class Net(nn.Module):
    formulation: str = "cpu"
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        for name in "ab":
            x = ConvBlock(FILTERS, True, True, self.dtype, self.formulation, name=name)(x)
        return x


def reference(params, x, stats=None):
    used = {}
    for name, p in params.items():
        x = lax.conv(x.transpose(0, 3, 1, 2), p["kernel"].transpose(3, 2, 0, 1), (1, 1), "SAME")
        x = x.transpose(0, 2, 3, 1)
        s = stats[name] if stats else {"mean": x.mean((0, 1, 2)), "var": x.var((0, 1, 2))}
        x = (x - s["mean"]) / jnp.sqrt(s["var"] + 1e-3) * p["norm_scale"] + p["norm_offset"]
        x = lax.reduce_window(nn.relu(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        used[name] = s
    return x, used


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def parameters():
    """Scales of both signs."""
    return {
        name: {
            "kernel": 0.3 * normal(seed, 3, 3, channels, FILTERS),
            "norm_scale": np.linspace(-1.5, 1.3, FILTERS),
            "norm_offset": 0.3 * normal(seed + 1, FILTERS),
        }
        for name, channels, seed in [("a", 3, 0), ("b", FILTERS, 2)]
    }


def score(outputs):
    return jnp.mean(jnp.sin(outputs + normal(4, *outputs.shape).astype(outputs.dtype)))


def first_order(apply):
    def loss(params, x, stats):
        outputs, used = apply(params, x, stats)
        return score(outputs), (outputs, used)

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


def run(fn, *args):
    return jax.jit(fn)(*args)


def assert_close(actual, expected, atol=1e-10):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, atol), actual, expected)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("formulation", ["cpu", "plain"])
def test_values_statistics_and_gradients_match_the_reference(float64, formulation):
    ours, theirs = first_order(as_model(Net(formulation)).apply), first_order(reference)
    noise = normal(5, 2, 11, 7, 3)
    constant = np.full_like(noise, 0.5)  # Pooling ties; the input's gradient shows who won.
    for x in (noise, constant, np.concatenate([noise[:1], 0 * noise[1:]])):
        assert_close(ours(parameters(), x, None), theirs(parameters(), x, None))


def test_given_statistics_are_used_and_differentiated(float64):
    stats = {n: {"mean": normal(6, FILTERS), "var": 1 + normal(7, FILTERS) ** 2} for n in "ab"}
    args = parameters(), normal(5, 2, 8, 8, 3), stats
    assert_close(first_order(as_model(Net()).apply)(*args), first_order(reference)(*args))


def test_second_order_meta_gradients_match_the_reference(float64):
    support, query = normal(8, 2, 6, 5, 3), normal(9, 2, 6, 5, 3)

    def meta_gradient(apply):
        def loss(params):
            inner = lambda p, x: score(apply(p, x)[0])  # noqa: E731
            return inner(adapt(inner, params, support, steps=2, learning_rate=0.5), query)

        return run(jax.value_and_grad(loss), parameters())

    assert_close(meta_gradient(as_model(Net()).apply), meta_gradient(reference))


def test_forward_mode_gives_the_same_hessian_products(float64):
    x, direction = normal(5, 2, 4, 4, 3), jax.tree.map(np.cos, parameters())

    def product(apply):
        gradient = jax.grad(lambda p: score(apply(p, x)[0]))
        return run(lambda p: jax.jvp(gradient, (p,), (direction,)), parameters())

    assert_close(product(as_model(Net()).apply), product(reference))


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (0, 1)])
def test_convolution_under_vmap(float64, axes):
    x = normal(0, 2, 2, 3, 4, 3) if axes[0] is not None else normal(0, 2, 3, 4, 3)
    kernel = normal(1, 3, 2, 3, 3, 5) if axes[1] is not None else normal(1, 3, 3, 3, 5)

    def gradients(convolve):
        return run(jax.grad(lambda *a: score(jax.vmap(convolve, axes)(*a)), (0, 1)), x, kernel)

    assert_close(gradients(convolution.convolve_on_cpu), gradients(convolution.convolve))


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (2, 3, 2, 3), (1, 4, 5, 7), (2, 2, 3, 8)])
def test_convolution_at_odd_and_even_widths_and_few_channels(float64, shape):
    x, kernel = normal(0, *shape), normal(1, 3, 3, shape[-1], 5)
    assert_close(*(run(f, x, kernel) for f in (convolution.convolve_on_cpu, convolution.convolve)))


@pytest.mark.parametrize("shape", [(6, 32, 31, 3), (3, 47, 48, 8), (2, 1, 1, 8)])
def test_kernel_gradient_in_chunks_and_on_one_pixel(float64, shape):
    x, kernel = normal(0, *shape), normal(1, 3, 3, shape[-1], 2)

    def gradient(convolve):
        return run(jax.grad(lambda k: score(convolve(x, k))), kernel)

    assert_close(gradient(convolution.convolve_on_cpu), gradient(convolution.convolve))


def test_the_first_of_equals_wins_in_every_pattern_of_ties():
    x = np.array(list(np.ndindex(3, 3, 3, 3)), np.float32).reshape(81, 2, 2, 1)
    gradient = run(jax.grad(lambda x: pooling.max_pool_on_cpu(x).sum()), x)
    np.testing.assert_array_equal(gradient.reshape(81, 4), np.eye(4)[x.reshape(81, 4).argmax(1)])


def test_a_diverged_value_is_not_pooled_away():
    x = np.where(np.eye(4), np.nan, 1).astype(np.float32).reshape(4, 2, 2, 1)
    assert np.isnan(run(pooling.max_pool_on_cpu, x)).all()


def test_shard_map_sums_the_gradient_of_shared_parameters(float64):
    x, spec = normal(5, 2, 4, 4, 3), PartitionSpec("images")

    def gradient(apply):
        def loss(params):
            mesh = Mesh(np.array(jax.devices()[:2]), ("images",))
            options = {"mesh": mesh, "in_specs": (PartitionSpec(), spec), "out_specs": spec}
            return score(jax.shard_map(lambda p, x: apply(p, x)[0], **options)(params, x))

        return run(jax.grad(loss), parameters())

    assert_close(gradient(as_model(Net()).apply), gradient(reference))


@pytest.mark.parametrize("formulation", ["cpu", "plain"])
def test_bfloat16_computes_with_float32_parameters_and_statistics(formulation):
    params, x = jax.tree.map(np.float32, (parameters(), normal(5, 4, 8, 8, 3)))
    model = as_model(Net(formulation, jnp.bfloat16))
    (grads, _, _), (outputs, stats) = first_order(model.apply)(params, x, None)
    (exact_grads, _, _), (exact_outputs, exact_stats) = first_order(reference)(params, x, None)

    assert outputs.dtype == jnp.bfloat16
    fresh = jax.eval_shape(model.init, jax.random.key(0), x)
    assert {leaf.dtype for leaf in jax.tree.leaves((fresh, grads, stats))} == {np.dtype("float32")}
    program = jax.jit(model.apply).lower(params, x).as_text().splitlines()
    convolutions = [line for line in program if "stablehlo.convolution" in line]
    assert convolutions and all("f32" not in line for line in convolutions)
    assert_close((outputs.astype(np.float32), stats), (exact_outputs, exact_stats), atol=0.1)
    ours, exact = (jax.flatten_util.ravel_pytree(g)[0] for g in (grads, exact_grads))
    assert np.linalg.norm(ours - exact) < 0.25 * np.linalg.norm(exact)


def test_the_variance_of_large_values_does_not_cancel():
    x = (1e4 + 0.5 * normal(0, 256, 3)).astype(np.float32)
    x[:, 2] = 1234.567
    outputs, stats = run(as_model(BatchNorm(offset=False)).apply, {}, x)
    np.testing.assert_allclose(stats["var"], x.astype(np.float64).var(0), rtol=1e-3, atol=1e-6)
    assert (stats["var"] >= 0).all() and np.isfinite(outputs).all()


def test_blank_images_have_finite_second_derivatives():
    apply, x = as_model(Net()).apply, np.zeros((2, 4, 4, 3), np.float32)
    gradient = jax.grad(lambda p: score(apply(p, x)[0]))
    params = jax.tree.map(np.float32, parameters())
    result = run(lambda p: jax.vjp(gradient, p)[1](p), params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize(
    ("size", "pool", "expected"), [((5, 4), True, 2), ((1, 4), True, 4), ((4, 4), False, 4)]
)
def test_pooling_is_skipped_when_off_or_impossible(size, pool, expected):
    x = np.zeros((2, *size, 3), np.uint8)
    outputs, _ = jax.eval_shape(ConvBlock(4, pool=pool).init_with_output, jax.random.key(0), x)
    assert (outputs.shape[2], outputs.dtype) == (expected, np.float32)


def test_mistakes_are_named():
    with pytest.raises(UserError, match="formulation must be one of"):
        ConvBlock(4, formulation="gpu").init(jax.random.key(0), np.zeros((1, 2, 2, 3)))
    with pytest.raises(UserError, match="height, width"):
        ConvBlock(4).init(jax.random.key(0), np.zeros((2, 2, 3)))
