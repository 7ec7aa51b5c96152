"""A network that is run in blocks against the same network in one pass."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from tsa_jax.models import ConvNet, ResNet12, as_model
from tsa_jax.models.blockwise import blockwise
from tsa_jax.training import memory

RNG = np.random.default_rng(0)
# Later rows are brighter, so that no block has the statistics of the whole.
IMAGES = np.float32(RNG.random((7, 4, 4, 3)) + np.arange(7).reshape(-1, 1, 1, 1) / 4)


class OneNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x.reshape(len(x), -1)))
        return nn.Dense(3)(nn.tanh(x))


@pytest.mark.parametrize(
    ("network", "mask"),
    [
        (ConvNet(3, filters=2, depth=2, scale=True), None),
        (ResNet12(3, width=2, blocks=(0, 1)), np.arange(7) != 4),
        (OneNorm(), np.arange(7) < 5),
    ],
    ids=["conv", "resnet", "own"],
)
def test_outputs_statistics_and_gradients_are_those_of_one_pass(network, mask):
    whole, real = as_model(network), slice(None) if mask is None else mask
    shapes = jax.eval_shape(whole.init, jax.random.key(0), IMAGES)
    params = jax.tree.map(lambda x: np.float32(RNG.normal(0, 0.5, x.shape)), shapes)

    def results(model):
        def loss(params):
            outputs, stats = model.apply(params, IMAGES, mask=mask)
            return jax.nn.logsumexp(outputs[real], 1).mean(), (outputs[real], stats)

        return ravel_pytree(jax.jit(jax.grad(loss, has_aux=True))(params))[0]

    in_blocks = blockwise(network, 3, built_in=not isinstance(network, OneNorm))
    np.testing.assert_allclose(results(in_blocks), results(whole), rtol=1e-3, atol=1e-4)


def test_a_gradient_keeps_no_activations_of_other_blocks():
    network = ConvNet(3, filters=32, depth=2, features="mean")
    images = jax.ShapeDtypeStruct((400, 16, 16, 3), np.float32)
    params = jax.eval_shape(as_model(network).init, jax.random.key(0), images)

    def kept(model):
        def backward(params, images):
            return jax.vjp(lambda params: model.apply(params, images)[0], params)[1]

        return memory.size_of(jax.eval_shape(backward, params, images))

    assert kept(blockwise(network, 10, built_in=True)) < kept(as_model(network)) / 3
