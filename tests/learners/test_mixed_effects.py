"""The mixed-effects learner against closed forms, quadrature and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal

from tsa_jax import learners
from tsa_jax.core.types import Batch, Padded, Task
from tsa_jax.learners import mixed_effects
from tsa_jax.learners.mixed_effects import _gaussian, _laplace
from tsa_jax.learners.registry import METHODS
from tsa_jax.models.networks import MLP

KEY = jax.random.key(0)


def test_regression_has_a_gaussian_process_s_mean_and_evidence():
    rng = np.random.default_rng(0)
    prior, y, design = (rng.normal(size=shape) for shape in ((7, 1), (7, 1), (7, 1, 3)))
    noise, rows = rng.uniform(0.3, 1, 7), Padded(None, y, np.arange(7) < 5)
    z, _, evidence = jax.jit(_gaussian)(prior, design, rows, noise)
    a, residuals = design[:5, 0], (y - prior)[:5, 0]
    covariance = a @ a.T + np.diag(noise[:5] ** 2)
    np.testing.assert_allclose(z, a.T @ np.linalg.solve(covariance, residuals), atol=1e-3)
    assert evidence == pytest.approx(
        multivariate_normal(cov=covariance).logpdf(residuals), abs=1e-3
    )


@pytest.mark.parametrize("bias", [0.0, 8.0])  # The second makes a plain Newton step overshoot.
def test_classes_get_the_mode_and_nearly_the_true_evidence(bias):
    rng = np.random.default_rng(1)
    prior, design = rng.normal(size=(40, 3)) + np.array([bias, 0, 0]), rng.normal(size=(40, 3, 2))
    design[:, 0, 0] += 2
    y = np.eye(3)[rng.integers(3, size=40)]
    z, _, evidence = jax.jit(_laplace)(prior, design, Padded(None, y, np.ones(40, bool)))

    def log_joint(z):
        return np.sum(y * log_softmax(prior + design @ z, axis=-1)) - z @ z / 2

    mode = minimize(lambda z: -log_joint(z), np.zeros(2)).x
    np.testing.assert_allclose(z, mode, atol=2e-3)
    grid = [mode + np.array([a, b]) for a in np.arange(-2, 2, 0.1) for b in np.arange(-2, 2, 0.1)]
    exact = logsumexp([log_joint(point) for point in grid]) + np.log(0.01 / (2 * np.pi))
    assert evidence == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_gradient_is_right_and_padding_changes_nothing(outputs):
    rng, learner = np.random.default_rng(0), mixed_effects(MLP((), 3), classify=outputs > 1, rank=2)
    x = rng.normal(size=(16, 2)).astype(np.float32)
    y = x[:, :1] ** 2 if outputs == 1 else np.eye(3, dtype=np.float32)[rng.integers(3, size=16)]
    junk = [np.pad(a[:8], ((0, 3), (0, 0)), constant_values=np.nan) for a in (x, y)]
    plain = Task(Batch(x[:8], y[:8]), Batch(x[8:], y[8:]))
    padded = plain._replace(support=Padded(*junk, np.arange(11) < 8))
    start = jax.jit(learner.init)(KEY, plain.support)
    params, way = (
        jax.tree.map(lambda p: 0.4 * rng.normal(size=p.shape).astype(np.float32), start)
        for _ in range(2)
    )

    def loss(t, task):
        return learner.loss(jax.tree.map(lambda p, w: p + t * w, params, way), KEY, task)[0]

    value, slope = jax.jit(jax.value_and_grad(loss))(0.0, padded)
    around = np.array(jax.jit(jax.vmap(loss, (0, None)))(jnp.array([-3e-3, 0, 3e-3]), plain))
    assert value == pytest.approx(around[1], rel=1e-5)
    assert slope == pytest.approx((around[2] - around[0]) / 6e-3, rel=2e-2)


def test_no_module_hides_the_function_of_a_built_in_method():
    assert [name for name in METHODS if not callable(getattr(learners, name))] == []
