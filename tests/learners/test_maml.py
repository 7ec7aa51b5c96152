"""MAML, FOMAML, ANIL and Meta-SGD against their equations."""

import jax
import numpy as np
import pytest

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    blobs,
    flat,
    half_square,
    key,
    meta_gradient,
    pick,
    quadratic_task,
    random_like,
    random_params,
    scalar_model,
)
from tests.learners.registry import VECTORS
from tsa_jax.core import adaptation
from tsa_jax.core.losses import cross_entropy
from tsa_jax.core.types import Batch, Task
from tsa_jax.learners.maml import anil, fomaml, maml, meta_sgd
from tsa_jax.models import MLP, ConvNet, as_model
from tsa_jax.models.model import chain

TASK = pick(blobs(1, seed=0), 0)


@pytest.mark.parametrize(("factory", "factor"), [(maml, 0.512), (fomaml, 1.0)])
def test_closed_form(factory, factor):
    # From 2, three steps end at 1 + 0.8³ = 1.512, where the query loss's slope is 1.012.
    learner = factory(scalar_model(2.0), half_square, inner_lr=0.1, inner_steps=3)
    loss, grads = meta_gradient(learner, {"weights": 2.0}, quadratic_task(a=2, s=1, q=0.5))
    assert_close((loss, grads["weights"]), (1.012**2 / 2, factor * 1.012))


@pytest.mark.parametrize("mode", ["support", "transductive"])
@jax.enable_x64(True)
def test_conv_net_meta_gradient_matches_finite_differences(mode):
    learner = maml(ConvNet(3, 2, depth=2), cross_entropy, inner_lr=0.1, inner_steps=2, bn_mode=mode)
    task = Task(*(Batch(random_like(np.zeros((3, 4, 4, 3)), seed), np.eye(3)) for seed in (5, 6)))
    params = random_params(learner, task.support)
    assert_gradient_matches_differences(lambda p: learner.loss(p, key(), task)[0], params)


def test_first_order_differs_and_remat_does_not():
    plain, first_order, remat = (
        maml(VECTORS.model, cross_entropy, inner_lr=0.3, **options)
        for options in ({}, {"first_order": True}, {"remat": True})
    )
    params = random_params(plain, TASK.support)
    loss, grads = meta_gradient(plain, params, TASK)
    assert_close(meta_gradient(remat, params, TASK), (loss, grads))
    first_loss, first_grads = meta_gradient(first_order, params, TASK)
    assert_close(first_loss, loss)
    assert np.abs(flat(first_grads) - flat(grads)).max() > 0.01


def test_norm_offsets_are_meta_learned_but_not_adapted():
    learner = maml(VECTORS.model, cross_entropy, inner_lr=0.3)
    params = random_params(learner, TASK.support)
    adapted = jax.jit(learner.adapt)(params, key(), TASK.support).params
    assert_close(adapted["weights"]["BatchNorm_0"], params["weights"]["BatchNorm_0"], 0)
    assert np.abs(flat(meta_gradient(learner, params, TASK)[1]["weights"]["BatchNorm_0"])).max() > 0


def test_anil_is_maml_with_no_step_in_the_body():
    body, head = MLP((6,)), MLP((), 3)
    learner, network = anil(body, head, cross_entropy), chain(as_model(body), as_model(head))
    params = random_params(learner, TASK.support)

    def batch_loss(weights, batch):
        return cross_entropy(network.apply(weights, batch.inputs)[0], batch.targets)

    def expected(params):
        weights = params["weights"]
        rates = {
            part: jax.tree.map(lambda _, rate=rate: rate, weights[part])
            for part, rate in (("body", 0.0), ("head", 0.1))
        }
        end = adaptation.adapt(batch_loss, weights, TASK.support, steps=5, learning_rate=rates)
        return batch_loss(end, TASK.query)

    assert_close(
        meta_gradient(learner, params, TASK), jax.jit(jax.value_and_grad(expected))(params)
    )


def test_meta_sgd_starts_as_maml():
    options = {"inner_lr": 0.3, "inner_steps": 2}
    learner = meta_sgd(VECTORS.model, cross_entropy, **options)
    params = jax.jit(learner.init)(key(), TASK.support)
    loss, grads = meta_gradient(learner, params, TASK)
    plain = maml(VECTORS.model, cross_entropy, **options)
    expected = meta_gradient(plain, {"weights": params["weights"]}, TASK)
    assert_close((loss, {"weights": grads["weights"]}), expected)


def test_meta_sgd_rate_gradient():
    # ∇L_S = 2, so a rate of −0.25 moves 2 to 2.5, where ∇L_Q = 2.
    learner = meta_sgd(scalar_model(2.0), half_square)
    params = {"weights": 2.0, "rates": -0.25}
    _, grads = meta_gradient(learner, params, quadratic_task(a=2, s=1, q=0.5))
    assert_close(grads, {"rates": -2.0 * 2.0, "weights": 1.5 * 2.0})
