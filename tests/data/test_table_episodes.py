"""A table's splits, episodes, scores and simple rivals."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from tsa_jax import UserError
from tsa_jax.core.types import Padded
from tsa_jax.data.tables.folds import split_dates, split_tasks
from tsa_jax.data.tables.table import read_table
from tsa_jax.data.tables.table_episodes import TableTasks
from tsa_jax.kinds.tables import baselines
from tsa_jax.kinds.tables.metrics import choose_metric, episode_scores, task_scores

SIZES = [2, 3, 5, 9, 20, 20, 40, 41, 200, 300]


def table_of(sizes, **options):
    rng, task = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x, day = rng.normal(size=len(task)), rng.integers(12, size=len(task))
    y = 2 * x + 3 * rng.normal(size=len(sizes))[task] + 0.3 * rng.normal(size=len(task))
    frame = pd.DataFrame({"task": task, "x": x, "day": day, "y": y})
    return read_table(frame.sample(frac=1, random_state=0), "task", "y", **options)


def test_every_task_is_tested_once_and_never_trained_on_in_that_fold():
    kept, *folds = split_tasks(table_of(SIZES), 3, seed=1)
    assert sorted(np.concatenate([fold.tasks["test"] for fold in folds])) == list(range(10))
    for fold in (kept, *folds):
        assert sorted(np.concatenate(list(fold.tasks.values()))) == list(range(10))
        assert len(fold.tasks["val"]) and len(fold.tasks["train"])


@pytest.mark.parametrize("order", ["", "day"])
def test_an_episode_is_distinct_rows_of_one_task(order):
    table = table_of(SIZES, order_column=order)
    fold = split_tasks(table, 1, 0)[0]._replace(tasks={"val": np.arange(10)})
    tasks, indices = TableTasks(table, fold, shots=5, queries=8), np.arange(200)
    supports, queries = tasks.rows("val", indices)
    for i, support, query in zip(indices, supports, queries, strict=True):
        support, query, task = support[support >= 0], query[query >= 0], i % 10
        assert len(support) and len(query)
        assert len({*support, *query} & set(table.rows_of([task]))) == len(support) + len(query)
        if order:
            assert table.order[support].max() < table.order[query].min()
        else:
            known = 5 if SIZES[task] > 5 else SIZES[task] // 2
            assert (len(support), len(query)) == (known, min(8, SIZES[task] - known))
    assert len({tuple(rows) for rows in supports[9::10]}) > 5
    np.testing.assert_equal(tasks.rows("val", np.array([17]))[1], queries[17:18])


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_is_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels, mask = rng.integers(classes, size=(5, 60)), rng.random((5, 60)) < 0.8
    labels[4] = 1
    shares = softmax(rng.integers(3, size=(5, 60, classes)), axis=-1)  # With many ties.
    found = episode_scores("auc", shares, Padded(None, np.eye(classes)[labels], mask))
    for i in range(4):
        scores = shares[i, mask[i]] if classes > 2 else shares[i, mask[i], 1]
        assert found[i] == pytest.approx(
            roc_auc_score(labels[i, mask[i]], scores, multi_class="ovr")
        )
    assert np.isnan(found[4])


def test_a_task_has_one_score_and_rare_classes_get_the_auc():
    scores = np.array([1, np.nan, np.nan, 3, 5, np.nan])
    np.testing.assert_equal(task_scores(scores, 3), [2, 5, np.nan])
    assert choose_metric(np.arange(100) % 2, 2) == "accuracy"
    assert choose_metric((np.arange(100) < 6).astype(int), 2) == "auc"


@pytest.mark.parametrize("width", [3, 12])
def test_the_task_alone_is_ridge_regression(width):
    rng = np.random.default_rng(0)
    x, y, new = (rng.normal(size=(1, *shape)) for shape in ((9, width), (9, 1), (4, width)))
    found = baselines.task_alone(2.0, Padded(x, y, np.arange(9)[None] < 7), new)
    np.testing.assert_allclose(
        found[0, :, 0], Ridge(2.0).fit(x[0, :7], y[0, :7, 0]).predict(new[0])
    )


def test_the_offset_for_classes_minimizes_its_penalized_loss():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(1, 12, 3)), np.eye(3)[rng.integers(2, size=(1, 12))]
    best = minimize(lambda b: b @ b - np.sum(y * log_softmax(logits + b, axis=-1)), np.zeros(3)).x
    support = Padded(logits, y, np.ones((1, 12), bool))
    found = baselines.with_offset("softmax", 2.0, support, logits, logits)
    np.testing.assert_allclose(found, softmax(logits + best, axis=-1), atol=1e-4)


def test_the_rival_that_matches_the_data_wins():
    table = table_of([30] * 30)
    tasks = TableTasks(table, split_tasks(table, 1, 0)[0], shots=4, queries=20)
    rivals = baselines.fit_baselines(tasks, "mse", tasks.sample("val", np.arange(50)))
    support, query = tasks.sample("test", np.arange(60))
    errors = {
        name: episode_scores("mse", rival(support, query.inputs), query).mean()
        for name, rival in rivals.items()
    }
    assert min(errors, key=errors.get) == "pooled_linear_offset"
    assert errors["pooled_linear_offset"] * tasks.fold.encoding.scale**2 < 0.25
    for rival in rivals.values():
        stored = baselines.Baseline.from_json(json.loads(json.dumps(rival.to_json())))
        np.testing.assert_equal(stored(support, query.inputs), rival(support, query.inputs))


def test_the_last_value_is_that_of_the_last_real_row():
    y, mask = np.arange(8.0).reshape(2, 4, 1), np.arange(4) < np.array([[4], [2]])
    found = baselines.Baseline("last", 1)(Padded(y, y, mask), np.zeros((2, 3, 1)))
    np.testing.assert_equal(found[..., 0], [[3] * 3, [5] * 3])


@pytest.mark.parametrize("folds", [0, 1, 2])
def test_a_forecast_is_validated_and_tested_on_dates_after_every_training_row(folds):
    table = table_of([30, 45, 60, 60, 80, 200], order_column="day")
    found = split_dates(table, folds, horizon=5)
    assert len(found) == {0: 4, 1: 1, 2: 3}[folds]
    for fold in found:
        tasks, latest = TableTasks(table, fold, shots=5, queries=5), -np.inf
        for split in (name for name in ("train", "val", "test") if len(fold.tasks[name])):
            known, asked = tasks.rows(split, np.arange(300))
            dates = np.where(asked >= 0, table.order[asked], np.nan)
            assert np.all(table.order[known.max(1)] < np.nanmin(dates, 1))
            assert np.nanmin(dates) > latest
            latest = max(np.nanmax(dates), table.order[fold.rows(table, split)].max())


def test_too_few_dates_or_too_long_a_horizon_says_what_to_do():
    frame = pd.DataFrame({"task": np.arange(30) // 3, "day": np.arange(30) % 3, "y": np.arange(30)})
    with pytest.raises(UserError, match=r"3 different values of 'day'.*leave out --order_column"):
        split_dates(read_table(frame, "task", "y", order_column="day"), 0, 1)
    with pytest.raises(UserError, match="Give --queries=14 or less"):
        split_dates(table_of([40] * 6, order_column="day"), 0, 30)
