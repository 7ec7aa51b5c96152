"""Reptile against its equations."""

import jax
import numpy as np
import pytest

from tests.learners.helpers import (
    assert_close,
    blobs,
    half_square,
    key,
    pick,
    predictions,
    quadratic_task,
    random_params,
    scalar_model,
)
from tests.learners.registry import VECTORS
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import cross_entropy
from tsa_jax.core.types import Batch
from tsa_jax.learners.reptile import minibatch, reptile
from tsa_jax.models import as_model


def test_one_sgd_step_gives_the_scaled_gradient_of_the_pooled_loss():
    # At 2 the two examples have losses 1 and 1.125, and slopes 2 and 1.5.
    learner = reptile(
        scalar_model(2.0), half_square, inner_lr=0.1, inner_steps=1, inner_optimizer="sgd"
    )
    task = quadratic_task(a=2, s=1, q=0.5)
    grads, metrics = jax.jit(jax.grad(learner.loss, has_aux=True))({"weights": 2.0}, key(), task)
    assert_close((grads["weights"], metrics["task_loss"]), (0.1 * 1.75, 1.0625))


def test_inner_adam_has_no_momentum():
    # The slopes are 2, then 1 after a first step of exactly the rate.
    learner = reptile(scalar_model(2.0), half_square, inner_lr=0.5, test_steps=2)
    adapted = jax.jit(learner.adapt)({"weights": 2.0}, key(), quadratic_task(a=2, s=1, q=0).support)
    mean_square = (0.999 * 4 + 1) / 1.999
    assert_close(adapted.params["weights"], 1.5 - 0.5 / mean_square**0.5)


def test_minibatches_are_slices_of_repeated_shuffles():
    examples = Batch(np.arange(7), 10 * np.arange(7))
    batches = jax.jit(jax.vmap(lambda i: minibatch(jax.random.key(0), examples, i, 3)))(
        np.arange(7)
    )
    epochs = np.asarray(batches.inputs).reshape(3, 7)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(7), (3, 1)))
    assert len({tuple(epoch) for epoch in epochs}) == 3
    np.testing.assert_array_equal(batches.targets, 10 * np.asarray(batches.inputs))


def test_non_transductive_answer_is_a_pass_over_the_support_and_that_query():
    learner = reptile(VECTORS.model, cross_entropy, test_steps=0, bn_mode="support_plus_one")
    support, query = pick(blobs(1, seed=0), 0)
    params = random_params(learner, support)
    rows = np.concatenate([support.inputs, query.inputs[4:5]])
    expected = jax.jit(as_model(VECTORS.model).apply)(params["weights"], rows)[0][-1]
    assert_close(predictions(learner, params, support, query.inputs)[4], expected)


def test_unknown_optimizer_is_refused():
    with pytest.raises(UserError, match="inner_optimizer"):
        reptile(VECTORS.model, cross_entropy, inner_optimizer="lion")
