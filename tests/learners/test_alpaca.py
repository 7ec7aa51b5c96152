import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import tsa_jax
from tests.toys import assert_trees_close
from tsa_jax import Batch, Padded, Task, learners
from tsa_jax.core.distributions import Predictive
from tsa_jax.models import MLP, as_model

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
NOISE = np.array([0.3, 0.7])
LEARNER = learners.alpaca(as_model(lambda w, x: jnp.tanh(x), {}), rank=3, least_noise=0)
PARAMS = {
    "weights": {},
    "mean": np.float32(RNG.normal(size=(2, 5))),
    "basis": np.float32(RNG.normal(size=(2, 5, 3))),
    "log_noise": np.float32(np.log(NOISE)),
    "log_share": np.float32(0),
}
X, Y = np.float32(RNG.normal(size=(11, 4))), np.float32(RNG.normal(size=(11, 2)))
TASK = Task(Batch(X[:6], Y[:6]), Batch(X[6:], Y[6:]))
HIDDEN = np.c_[np.tanh(X), np.ones(11)]


@jax.jit
def answers(params, task):
    adapted = LEARNER.adapt(params, KEY, task.support)
    found = LEARNER.predict.distribution(adapted, X[6:])
    loss, grads = jax.value_and_grad(lambda p: LEARNER.loss(p, KEY, task)[0])(params)
    evidence = LEARNER.predict.evidence(adapted)
    return found.mean(), found.variance(), evidence, loss, grads


def log_density(rows, params=PARAMS):
    total = 0
    for mean, basis, log_noise, y in zip(
        params["mean"], params["basis"], params["log_noise"], Y[:rows].T, strict=True
    ):
        design = HIDDEN[:rows] @ basis
        covariance = design @ design.T + np.exp(2.0 * log_noise) * np.eye(rows)
        total += stats.multivariate_normal(HIDDEN[:rows] @ mean, covariance).logpdf(y)
    return total


def test_each_output_is_scikit_learns_gaussian_process():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    means, variances, *_ = answers(PARAMS, TASK)
    for i in range(2):
        design, prior = HIDDEN @ PARAMS["basis"][i], HIDDEN @ PARAMS["mean"][i]
        kernel = kernels.DotProduct(0, "fixed") + kernels.WhiteKernel(NOISE[i] ** 2, "fixed")
        process = GaussianProcessRegressor(kernel).fit(design[:6], Y[:6, i] - prior[:6])
        mean, deviation = process.predict(design[6:], return_std=True)
        assert_trees_close(means[:, i], prior[6:] + mean, atol=2e-4)
        assert_trees_close(variances[:, i], deviation**2, rtol=2e-4)


def test_the_evidence_the_loss_and_its_gradient_are_a_multivariate_normals():
    def expected(params):
        return -log_density(11, params) / 11

    _, _, evidence, loss, grads = answers(PARAMS, TASK)
    assert_trees_close((evidence, loss), (log_density(6), expected(PARAMS)), rtol=1e-4)
    for name in ("mean", "basis", "log_noise"):
        step = 1e-5 * np.random.default_rng(1).normal(size=PARAMS[name].shape)
        up, down = (expected(PARAMS | {name: PARAMS[name] + s}) for s in (step, -step))
        assert np.vdot(grads[name], step) == pytest.approx((up - down) / 2, rel=5e-3)


def padded(batch, extra):
    inputs, targets = (np.pad(x, ((extra, 0), (0, 0)), constant_values=np.nan) for x in batch)
    return Padded(inputs, targets, np.arange(len(inputs)) >= extra)


def test_padding_changes_nothing_whatever_it_holds():
    task = Task(padded(TASK.support, 2), padded(TASK.query, 3))
    assert_trees_close(answers(PARAMS, task), answers(PARAMS, TASK), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("extra", [None, 3])
def test_an_empty_support_gives_the_prior(extra):
    empty = Batch(X[:0], Y[:0])
    support = padded(empty, extra) if extra else empty
    means, variances, evidence, _, grads = answers(PARAMS, Task(support, TASK.query))
    assert_trees_close(means, HIDDEN[6:] @ PARAMS["mean"].T, atol=1e-5)
    assert_trees_close(variances, np.square(HIDDEN[6:] @ PARAMS["basis"]).sum(-1).T + NOISE**2)
    assert evidence == 0
    assert np.isfinite(grads["basis"]).all()


def test_repeated_noiseless_rows_stay_solvable():
    sharp = PARAMS | {"basis": 30 * PARAMS["basis"], "log_noise": np.float32([-6, -6])}
    same = Batch(np.repeat(X[6:7], 6, 0), np.repeat(Y[:1], 6, 0))
    means, variances, *_ = answers(sharp, Task(same, TASK.query))
    assert_trees_close(means[0], Y[0], atol=1e-3)
    assert (variances > 0).all()


def test_the_last_layer_asks_for_the_highest_precision():
    program = jax.jit(jax.grad(lambda p: LEARNER.loss(p, KEY, TASK)[0])).lower(PARAMS).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "lapack" not in program  # Batched, it can deadlock CPU devices.


def test_a_mixtures_moments_and_interval_match_its_samples():
    weights, means, deviations = np.array([[0.8, 0.2], [0.0, 6.0], [1.0, 0.5]])
    mixture = Predictive(np.log(weights), means[:, None, None], deviations[:, None, None] ** 2)
    rng = np.random.default_rng(0)
    which = rng.choice(2, 400_000, p=weights)
    samples = rng.normal(means[which], deviations[which])
    found = np.ravel([mixture.mean(), mixture.variance(), *mixture.interval(0.9)])
    expected = [samples.mean(), samples.var(), *np.quantile(samples, [0.05, 0.95])]
    assert_trees_close(found, np.array(expected), rtol=0.01)
    with pytest.raises(tsa_jax.UserError, match="level"):
        mixture.interval(90)


def test_targets_of_another_shape_are_refused():
    with pytest.raises(tsa_jax.UserError, match=r"\[rows, outputs\]"):
        learners.alpaca(MLP()).init(KEY, Batch(X, Y[:, 0]))
    with pytest.raises(tsa_jax.UserError, match="2 outputs"):
        LEARNER.adapt(PARAMS, KEY, Batch(X, Y[:, :1]))


def test_spread_puts_the_first_bends_evenly_along_the_input():
    layer = jax.jit(MLP((5,), spread=4.0).init)(KEY, X[:, :1])["params"]["layer0"]
    assert_trees_close(layer["bias"] / np.abs(layer["kernel"][0]), np.array([-4, -2, 0, 2, 4]))
