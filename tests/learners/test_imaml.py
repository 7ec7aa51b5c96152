"""iMAML against its equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    half_square,
    key,
    meta_gradient,
    quadratic_task,
    random_like,
    scalar_model,
)
from tsa_jax.core.types import Batch, Task
from tsa_jax.learners.imaml import conjugate_gradient, imaml
from tsa_jax.models import as_model


@pytest.mark.parametrize(
    ("options", "factor"), [({"damping": (0, 0)}, 3 / (3 + 2)), ({}, 1 / (2 + 2 / (3 + 10)))]
)
def test_closed_form(options, factor):
    # With λ = 3 the optimum is (2 × 1 + 3 × 2) / 5 = 1.6, where the query loss's slope is 1.1.
    learner = imaml(
        scalar_model(2.0), half_square, strength=3.0, inner_lr=0.1, inner_steps=40, **options
    )
    loss, grads = meta_gradient(learner, {"weights": 2.0}, quadratic_task(a=2, s=1, q=0.5))
    assert_close((loss, grads["weights"]), (1.1**2 / 2, factor * 1.1))


@jax.enable_x64(True)
def test_converged_meta_gradient_matches_finite_differences():
    weights = random_like([np.zeros((2, 3)), np.zeros((3, 1))])
    model = as_model(lambda w, x: jnp.tanh(x @ w[0]) @ w[1], weights)
    learner = imaml(model, half_square, inner_lr=0.2, inner_steps=300, cg_steps=12, damping=(0, 0))
    task = random_like(Task(*[Batch(np.zeros((5, 2)), np.zeros((5, 1)))] * 2), seed=9, scale=1)
    assert_gradient_matches_differences(
        lambda p: learner.loss(p, key(), task)[0], {"weights": weights}
    )


@pytest.mark.parametrize(
    ("diagonal", "target", "expected"),
    [
        pytest.param([1, 4], [1, 2], [1, 0.5], id="solved"),
        pytest.param([2, 2], [1, 2], [0.5, 1], id="solved at once"),
        pytest.param([1, 4], [0, 0], [0, 0], id="zero gradient"),
        pytest.param([-1, -4], [1, 2], [1, 2], id="concave"),
        pytest.param([3, -1], [1, 1], [1, 1], id="saddle"),
    ],
)
def test_conjugate_gradient(diagonal, target, expected):
    solve = jax.jit(lambda d, b: conjugate_gradient(lambda v: d * v, b, 5))
    assert_close(solve(np.float32(diagonal), np.float32(target)), np.float32(expected))
