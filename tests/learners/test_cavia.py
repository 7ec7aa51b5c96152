"""CAVIA against a closed form and finite differences."""

import jax
import numpy as np

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    blobs,
    half_square,
    key,
    meta_gradient,
    pick,
    random_params,
)
from tsa_jax import Batch, Task, cross_entropy
from tsa_jax.learners import cavia
from tsa_jax.models import MLP, as_model


def test_only_the_context_adapts_and_only_the_weights_are_meta_learned():
    w, u, rate, (x, y), (x2, y2) = 0.5, np.array([1.0, -2.0]), 0.1, (2.0, 3.0), (-1.0, 1.0)
    model = as_model(lambda weights, rows: rows @ weights, np.array([w, *u]))
    learner = cavia(model, half_square, context_size=2, inner_lr=rate)
    task = Task(Batch(np.array([[x]]), np.array([y])), Batch(np.array([[x2]]), np.array([y2])))
    params, error = learner.init(key(), task.support), w * x - y
    adapted = jax.jit(learner.adapt)(params, key(), task.support).params
    assert_close(adapted, params | {"context": -rate * error * u})

    miss = w * x2 - rate * error * u @ u - y2
    loss, grads = meta_gradient(learner, params, task)
    slope = miss * np.array([x2 - rate * x * u @ u, *(-2 * rate * error * u)])
    assert_close((loss, grads["weights"]["head"]["head"]), (miss**2 / 2, slope))
    assert not grads["context"].any()


@jax.enable_x64(True)
def test_meta_gradient_through_film_matches_finite_differences():
    learner = cavia(MLP((), 3), cross_entropy, body=MLP((6,)), inner_lr=0.3, inner_steps=2)
    task = jax.tree.map(np.float64, pick(blobs(1, seed=0), 0))
    params = random_params(learner, task.support)
    assert_gradient_matches_differences(
        lambda weights: learner.loss(params | {"weights": weights}, key(), task)[0],
        params["weights"],
    )
