"""The linear fit, the trees and the codes that a table's model builds on."""

import json

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from tests.table_toys import opened, shops
from tsa_jax.core.random_intercepts import fit_random_intercepts
from tsa_jax.data.tables.boosted_trees import Trees
from tsa_jax.data.tables.encoding import Encoding


def test_random_intercepts_recover_the_truth_and_are_generalized_least_squares():
    frame, tasks = shops(100, 6), np.arange(600) // 6
    x, y = frame[["a", "b"]].to_numpy(), frame.y.to_numpy()
    fit = fit_random_intercepts(x, y, tasks)
    assert (fit.noise, fit.spread) == pytest.approx((1, 3), rel=0.15)
    covariance = fit.noise**2 * np.eye(600) + fit.spread**2 * (tasks == tasks[:, None])
    design = np.column_stack([x, np.ones(600)])
    weighted = np.linalg.solve(covariance, design).T
    expected = np.linalg.solve(weighted @ design, weighted @ y)
    np.testing.assert_allclose([*fit.weights, fit.intercept], expected, atol=0.01)
    np.testing.assert_allclose(fit.errors, np.diag(weighted @ design) ** -0.5, rtol=0.02)


def test_stored_trees_predict_as_scikit_learn_does():
    x, new = np.random.default_rng(0).normal(size=(2, 400, 3))
    y = np.sin(3 * x[:, 0]) * x[:, 1]
    regressor = HistGradientBoostingRegressor(max_iter=10).fit(x, y)
    classifier = HistGradientBoostingClassifier(max_iter=10).fit(x, np.digitize(y, [-0.3, 0.3]))
    for model, raw in ((regressor, regressor.predict), (classifier, classifier.decision_function)):
        trees = Trees(*json.loads(json.dumps(Trees.of([model]))))
        np.testing.assert_allclose(trees(new).squeeze(), raw(new), atol=1e-5)


def learned_on_test_rows(frame):
    """The first learned input of a stored encoding, and the frame's rows that it is for."""
    data = opened(frame, folds=1)
    table, rows = data.table, data.fold.rows(data.table, "test")
    encoding = Encoding.from_json(json.loads(json.dumps(data.fold.encoding.to_json())))
    inputs = encoding.inputs(table.values, len(table.target))[rows, encoding.learned.start]
    return inputs, frame.sort_values("shop", kind="stable").iloc[rows]


def test_trees_learn_a_step_that_tasks_share_and_are_dropped_without_one():
    frame = shops()
    assert not learned_on_test_rows(frame)[0].any()
    inputs, rows = learned_on_test_rows(frame.assign(y=frame.y + 6 * (frame.a.abs() < 0.5)))
    assert np.corrcoef(inputs, rows.a.abs() < 0.5)[0, 1] > 0.9


def test_each_of_many_categories_gets_a_code_for_its_effect():
    frame, rng = shops(60), np.random.default_rng(1)
    item, effects = rng.integers(300, size=2400), 3 * rng.normal(size=300)
    frame = frame.assign(item=[f"item {i}" for i in item], y=frame.y + effects[item])
    codes = opened(frame, folds=1).fold.encoding.codes["item"]
    rare = [i for i in range(300) if f"item {i}" in codes and np.sum(item == i) < 8]
    assert np.corrcoef([codes[f"item {i}"] for i in rare], effects[rare])[0, 1] > 0.8


def test_a_training_row_s_code_knows_nothing_of_its_own_target():
    frame = shops(60)
    frame["item"] = [f"item {i}" for i in np.random.default_rng(1).integers(400, size=2400)]
    data = opened(frame, folds=1)
    table, rows = data.table, data.fold.rows(data.table, "train")
    noise = (table.target - 5 * table.values["a"] - 2 * table.values["b"]).reshape(60, 40)
    noise = (noise - noise.mean(1, keepdims=True)).ravel()
    assert abs(np.corrcoef(data.fold.learned[rows, 0], noise[rows])[0, 1]) < 0.08
