"""The posteriors of a task's random effects against closed forms, optimizers and quadrature."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal, multivariate_t, nbinom

from tsa_jax.core.types import Padded
from tsa_jax.learners import random_effects


def regression(count=7, real=5):
    """The last column of the design is the task's offset."""
    rng = np.random.default_rng(0)
    prior, y, slopes = (rng.normal(size=shape) for shape in (count, (count, 1), (count, 2)))
    rows = Padded(None, y, np.arange(count) < real)
    return prior, np.column_stack([slopes, np.ones(count)]), rows, rng.uniform(0.5, 1, count)


def mode_and_evidence(log_joint, size, reach, step):
    mode = minimize(lambda z: -log_joint(z), np.zeros(size)).x
    grid = np.stack(np.meshgrid(*[np.arange(-reach, reach, step)] * size), -1).reshape(-1, size)
    volume = size * np.log(step / np.sqrt(2 * np.pi))
    return mode, logsumexp([log_joint(mode + point) for point in grid]) + volume


def test_normal_noise_gives_a_gaussian_process_s_posterior_and_evidence():
    prior, design, rows, noise = regression()
    found = jax.jit(random_effects.normal)(prior, design, rows, noise)
    a, residuals = design[:5], (rows.targets[:, 0] - prior)[:5]
    covariance = a @ a.T + np.diag(noise[:5] ** 2)
    np.testing.assert_allclose(found.z, a.T @ np.linalg.solve(covariance, residuals), atol=1e-3)
    left = np.eye(3) - a.T @ np.linalg.solve(covariance, a)
    np.testing.assert_allclose(found.root.T @ found.root, left, atol=1e-3)
    exact = multivariate_normal(cov=covariance).logpdf(residuals)
    assert found.evidence == pytest.approx(exact, abs=1e-3)


def test_a_task_s_own_scale_makes_its_rows_a_multivariate_t():
    prior, design, rows, noise = regression()
    found = jax.jit(random_effects.student)(prior, design, rows, noise, 1e6, 4.0)
    shape = design[:5] @ design[:5].T + np.diag(noise[:5] ** 2)
    exact = multivariate_t(shape=shape, df=4).logpdf((rows.targets[:, 0] - prior)[:5])
    assert found.evidence == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("wild", [-9999.0, 60.0])
def test_a_wild_row_counts_for_nothing(wild):
    prior, design, rows, noise = regression(10, 9)
    solve = jax.jit(lambda rows: random_effects.student(prior, design, rows, noise, 8.0, 8.0))
    spoilt = Padded(None, np.append(rows.targets[:9], [[wild]], 0), np.ones(10, bool))
    np.testing.assert_allclose(solve(spoilt).z, solve(rows).z, atol=0.02)
    assert solve(spoilt).rows == 9 and solve(spoilt).evidence < solve(rows).evidence


def test_counts_get_the_mode_and_nearly_the_true_evidence():
    rng = np.random.default_rng(0)
    prior, design = rng.normal(size=30), np.column_stack([0.3 * rng.normal(size=30), np.ones(30)])
    y = rng.poisson(np.exp(prior + design @ [1, 1.5]))
    rows = Padded(None, y[:, None].astype(float), np.ones(30, bool))
    found = jax.jit(random_effects.negative_binomial)(prior, design, rows, 0.2)

    def log_joint(z):
        return nbinom.logpmf(y, 5, 5 / (5 + np.exp(prior + design @ z))).sum() - z @ z / 2

    mode, exact = mode_and_evidence(log_joint, 2, 2, 0.1)
    np.testing.assert_allclose(found.z, mode, atol=5e-3)
    assert found.evidence == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("bias", [0.0, 8.0])  # The second makes a plain Newton step overshoot.
def test_classes_get_the_mode_and_nearly_the_true_evidence(bias):
    rng = np.random.default_rng(1)
    prior, slopes = rng.normal(size=(40, 2)) + np.array([bias, 0]), rng.normal(size=(40, 2, 1))
    slopes[:, 0, 0] += 2
    y = np.eye(2)[rng.integers(2, size=40)]
    rows = Padded(None, y, np.ones(40, bool))
    found = jax.jit(random_effects.categorical)(prior, slopes, 0.7, rows)

    def log_joint(z):
        return np.sum(y * log_softmax(prior + slopes @ z[:1] + 0.7 * z[1:], axis=-1)) - z @ z / 2

    mode, exact = mode_and_evidence(log_joint, 3, 3, 0.25)
    np.testing.assert_allclose(found.z, mode, atol=2e-3)
    assert found.evidence == pytest.approx(exact, abs=0.05)
