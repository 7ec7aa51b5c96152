import numpy as np
import pytest

from tsa_jax.core.errors import UserError
from tsa_jax.data import RegressionTasks
from tsa_jax.data.curves import SUITES
from tsa_jax.data.images.benchmarks import CURVES

X = np.linspace(-5, 5, 41)


@pytest.mark.parametrize("suite", SUITES)
def test_targets_are_the_curve_plus_the_stated_noise(suite):
    tasks = RegressionTasks(suite, shots=5, queries=15)
    task = tasks.sample("val", np.arange(400))
    assert task.support.inputs.shape == task.support.targets.shape == (400, 5, 1)
    assert task.query.inputs.dtype == task.query.targets.dtype == np.float32
    x, y = (np.concatenate(pair, 1) for pair in zip(task.support, task.query, strict=True))
    noise = y - np.stack([tasks.curve("val", i, x[i]) for i in range(400)])
    assert noise.std() == pytest.approx(0.0 if suite == "regression_hsml" else 0.3, abs=0.01)
    assert abs(noise.mean()) < 0.01
    np.testing.assert_allclose(np.quantile(x, [0, 0.25, 0.5, 1]), [-5, -2.5, 0, 5], atol=0.2)


def test_a_task_depends_on_seed_split_and_index_alone():
    def targets(split, indices, seed=0):
        return RegressionTasks(seed=seed).sample(split, np.array(indices)).query.targets

    np.testing.assert_array_equal(targets("train", [7, 3, 2**40])[1], targets("train", [3])[0])
    for other in (targets("val", [3]), targets("train", [6]), targets("train", [3], seed=1)):
        assert np.abs(other - targets("train", [3])).min() > 0


def fit(suite, family, *columns):
    """The coefficients of 300 of a family's curves, which must fit the basis exactly."""
    tasks = RegressionTasks(suite)
    indices = np.arange(300) * len(tasks.domains) + tasks.domains.index(family)
    curves = np.stack([tasks.curve("train", i, X) for i in indices], 1)
    basis = np.stack(columns, 1)
    coefficients = np.linalg.lstsq(basis, curves)[0]
    np.testing.assert_allclose(basis @ coefficients, curves, atol=1e-4)
    return coefficients


def assert_spans(values, low, high):
    slack = 0.04 * (high - low)
    assert low - 1e-3 <= values.min() < low + slack
    assert high - slack < values.max() <= high + 1e-3


def test_families_have_the_published_forms_and_ranges():
    sine, cosine = fit("regression", "sinusoid", np.sin(X), -np.cos(X))
    assert_spans(np.hypot(sine, cosine), 0.1, 5)
    assert_spans(np.arctan2(cosine, sine), 0, np.pi)
    for coefficient in fit("regression", "linear", X, X**0):
        assert_spans(coefficient, -3, 3)
    a, b, _ = fit("regression", "quadratic", X**2, X, X**0)
    assert_spans(np.abs(a), 0.02, 0.15)
    assert_spans(-b / (2 * a), -3, 3)
    assert 0.4 < np.mean(a > 0) < 0.6
    cubic = fit("regression_hsml", "cubic", X**3, X**2, X, X**0)
    for coefficient, reach in zip(cubic, [0.1, 0.2, 2, 3], strict=True):
        assert_spans(coefficient, -reach, reach)


def test_mistakes_are_named():
    with pytest.raises(UserError, match="regression5"):
        RegressionTasks("regression4")
    with pytest.raises(UserError, match="train, val or test"):
        RegressionTasks().sample("validation", np.arange(2))


def test_no_suite_is_mistaken_for_a_file():
    assert set(CURVES) == set(SUITES)
