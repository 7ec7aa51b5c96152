"""Batch norm inside Flax's transforms, which reuse their earlier traces."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

from tests.learners.helpers import assert_close, key
from tsa_jax import Batch, Padded, Task, learners, mean_squared_error
from tsa_jax.models import BatchNorm, as_model

X = np.random.default_rng(0).normal(2, 3, (2, 6, 3)).astype(np.float32)


def linen_network(transform, norm):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.tanh(norm()(nn.Dense(3)(x)))

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            block = transform(Block)
            return block(name="second")(block(name="first")(x))

    return Net()


def nnx_network(transform):
    @transform
    def block(dense, norm, x):
        return nnx.tanh(norm(dense(x)))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.dense = nnx.List([nnx.Linear(3, 3, rngs=rngs) for _ in range(2)])
            self.norms = nnx.List([nnx.BatchNorm(3, rngs=rngs) for _ in range(2)])

        def __call__(self, x):
            for dense, norm in zip(self.dense, self.norms, strict=True):
                x = block(dense, norm, x)
            return x

    return Net


def once(transform):
    """`transform`, applied to a class only once, as at the top of a file."""
    made = {}
    return lambda block: made.get(block) or made.setdefault(block, transform(block))


def flax_norm():
    return nn.BatchNorm(use_running_average=False)


# name -> (transform -> network, transform)
CASES = {
    "nn.jit": (lambda t: linen_network(once(t), flax_norm), nn.jit),
    "nn.remat": (lambda t: linen_network(once(t), flax_norm), nn.remat),
    "nn.jit, our norm": (lambda t: linen_network(once(t), BatchNorm), nn.jit),
    "nnx.jit": (nnx_network, nnx.jit),
    "nnx.remat": (nnx_network, nnx.remat),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_transform_changes_no_loss_or_gradient_with_or_without_padding(name):
    build, transform = CASES[name]
    plain, transformed = (
        learners.maml(build(t), mean_squared_error, inner_steps=1, bn_mode="transductive")
        for t in (lambda x: x, transform)
    )
    task = Task(Batch(X[0, :3], X[1, :3]), Batch(X[1, :5], X[0, :5]))
    # The support and the queries are padded to one size, so only their masks tell them apart.
    padded = Task(Padded(X[0], X[1], np.arange(6) < 3), Padded(X[1], X[0], np.arange(6) < 5))
    params = jax.jit(transformed.init)(key(), task.support)

    def loss(learner, task):
        return jax.jit(jax.value_and_grad(lambda p, task: learner.loss(p, key(), task)[0]))(
            params, task
        )

    expected = loss(plain, task)
    assert_close(loss(transformed, padded), expected, 1e-4)
    second_program = jax.jit(transformed.loss)(params, key(), padded)[0]
    assert_close(second_program, expected[0], 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_every_call_gives_the_statistics_of_every_block(name):
    build, transform = CASES[name]
    plain, transformed = as_model(build(lambda x: x)), as_model(build(transform))
    params = jax.jit(transformed.init)(key(), X[0])
    for x in X:
        found = jax.jit(lambda x: transformed.apply(params, x))(x)
        assert len(jax.tree.leaves(found[1])) == 4
        assert_close(found, jax.jit(plain.apply)(params, x))
