"""A user's own Linen, NNX or plain-function model can be meta-learned."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tests.learners.helpers import (
    blobs,
    in_batches,
    key,
    mean_score,
    meta_train,
    pick,
    random_like,
)
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import accuracy, cross_entropy
from tsa_jax.learners.maml import maml
from tsa_jax.models import as_model

TASK = pick(blobs(1, seed=0), 0)


class LinenNet(nn.Module):
    norm: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16)(x)
        x = nn.BatchNorm(use_running_average=False)(x) if self.norm else x
        return nn.Dense(3)(nn.relu(x))


def nnx_net(norm):
    rngs, rng = nnx.Rngs(0), np.random.default_rng(0)

    def linear(*shape):
        weights = jax.device_put(0.3 * rng.normal(size=shape))
        return nnx.Linear(*shape, kernel_init=lambda *_: weights, rngs=rngs)

    middle = [nnx.BatchNorm(16, rngs=rngs)] if norm else []
    return nnx.Sequential(linear(10, 16), *middle, nnx.relu, linear(16, 3))


def plain_function():
    params = random_like([np.zeros((10, 16)), np.zeros((16, 3))], scale=0.3)
    return as_model(lambda p, x: jax.nn.relu(x @ p[0]) @ p[1], params)


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        pytest.param(lambda: LinenNet(False), "support", id="linen"),
        pytest.param(lambda: LinenNet(True), "support_plus_one", id="linen with batch norm"),
        pytest.param(lambda: nnx_net(False), "support", id="nnx"),
        pytest.param(lambda: nnx_net(True), "support", id="nnx with batch norm"),
        pytest.param(plain_function, "support", id="function"),
    ],
)
def test_meta_learns(make, mode):
    learner = maml(make(), cross_entropy, inner_lr=0.5, inner_steps=2, bn_mode=mode)
    params = jax.jit(learner.init)(key(), TASK.support)
    tasks = in_batches(blobs(400, seed=1), 2)
    trained = jax.jit(lambda p: meta_train(learner, p, tasks, optax.adam(0.02)))(params)
    score = jax.jit(lambda p: mean_score(learner, p, blobs(50, seed=2), accuracy))
    assert score(params) < 0.6 and score(trained) > 0.8


def test_a_function_needs_starting_parameters():
    with pytest.raises(UserError, match="as_model"):
        maml(lambda p, x: x @ p, cross_entropy).init(key(), TASK.support)
