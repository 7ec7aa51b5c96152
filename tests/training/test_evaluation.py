import jax
import numpy as np
import pytest
import scipy.stats

import tsa_jax
from tests.toys import Planes, linear_maml
from tsa_jax import learners
from tsa_jax.data import ImageTasks, dataset_from_arrays
from tsa_jax.models import MLP

LEARNER, MSE = linear_maml(), tsa_jax.mean_squared_error
PARAMS = {"weights": np.array([[0.3], [-0.2]], np.float32)}


def test_scores_on_eight_devices_match_numpy_and_padding_is_dropped():
    tasks = Planes()
    found = tsa_jax.evaluate(LEARNER, PARAMS, tasks, MSE, episodes=7)
    assert {split for split, _ in tasks.asked} == {"test"}
    expected = []
    for i in range(21):
        (x, y), query = jax.tree.map(lambda a: a[0], Planes().sample("test", np.array([i])))
        w = PARAMS["weights"]
        for _ in range(2):
            w = w - 0.1 * 2 * x.T @ (x @ w - y) / len(x)
        expected.append(np.mean((query.inputs @ w - query.targets) ** 2))
    np.testing.assert_allclose(found.per_episode, expected, rtol=1e-4)
    assert found.by_domain["falling"].mean == pytest.approx(np.mean(expected[1::3]), rel=1e-4)
    assert found.clusters is None


def test_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=9)
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert tsa_jax.estimate(values) == pytest.approx(((low + high) / 2, (high - low) / 2))


def test_a_mixtures_interval_covers_its_mean_95_times_in_100():
    draws = np.random.default_rng(0).normal([0, 5, 20], [1, 2, 0.5], (2000, 30, 3))
    means, widths = np.array([tsa_jax.estimate(values.ravel(), 3) for values in draws]).T
    assert np.mean(np.abs(means - 25 / 3) < widths) == pytest.approx(0.95, abs=0.015)
    found = tsa_jax.evaluate(LEARNER, PARAMS, Planes(), MSE, episodes=7)
    variance = found.per_episode.reshape(7, 3).var(0, ddof=1).mean() / 21
    assert found.ci95 == pytest.approx(scipy.stats.t.ppf(0.975, 18) * variance**0.5)


def test_accuracy_before_adaptation_is_at_chance_and_after_it_is_not():
    images = np.repeat(np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8), 4, 0)
    images[:, 0, 0, 0] = np.arange(80) % 4  # Alike, but not copies.
    data = dataset_from_arrays(images, np.repeat(np.arange(20), 4), image_size=4)
    tasks = ImageTasks(data, ways=5, shots=1, queries=2)
    scores = []
    for steps in (0, 40):
        learner = learners.maml(MLP((), 5), tsa_jax.cross_entropy, inner_lr=0.3, inner_steps=steps)
        params = tsa_jax.initialize(learner, tasks)
        scores.append(tsa_jax.evaluate(learner, params, tasks, tsa_jax.accuracy, episodes=400))
    assert abs(scores[0].mean - 0.2) < 0.03
    assert scores[1].mean > 0.9


def test_a_loss_refuses_shapes_that_would_broadcast():
    with pytest.raises(tsa_jax.UserError, match=r"\(3, 1\).*\(3,\)"):
        MSE(np.zeros((3, 1)), np.zeros(3))


def test_losses_by_hand():
    logits = np.log(np.float32([[1, 3], [1, 1]]))
    for targets in (np.array([1, 0]), np.array([[0.0, 1.0], [1.0, 0.0]])):
        assert tsa_jax.cross_entropy(logits, targets) == pytest.approx(-np.log(0.75 * 0.5) / 2)
        assert tsa_jax.accuracy(logits, targets) == 1
    assert np.isnan(tsa_jax.accuracy(logits * np.nan, np.array([0, 0])))


def absolute_error(outputs, targets):
    return abs(outputs - targets).mean()


@pytest.mark.parametrize(
    "metrics",
    [
        {"mse": MSE, "mae": absolute_error},
        lambda *pair: {"mse": MSE(*pair), "mae": absolute_error(*pair)},
    ],
)
def test_a_dict_of_metrics_gives_a_dict_of_evaluations(metrics):
    found = tsa_jax.evaluate(LEARNER, PARAMS, Planes(), metrics, episodes=7)
    assert set(found) == {"mse", "mae"}
    for name, metric in (("mse", MSE), ("mae", absolute_error)):
        alone = tsa_jax.evaluate(LEARNER, PARAMS, Planes(), metric, episodes=7)
        np.testing.assert_allclose(found[name].per_episode, alone.per_episode, rtol=1e-6)
        assert found[name].by_domain["rising"] == pytest.approx(alone.by_domain["rising"], 1e-5)


def test_a_metric_of_each_example_is_refused():
    with pytest.raises(tsa_jax.UserError, match=r"scalar.*\(8, 1\).*mean"):
        tsa_jax.evaluate(LEARNER, PARAMS, Planes(), lambda a, b: abs(a - b), episodes=7)
