"""Scores and predictions on tables that are not clean and normal: wild cells, counts, forecasts."""

import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import tsa_jax
from tests import table_toys
from tests.table_toys import COLUMNS, shops
from tsa_jax import UserError
from tsa_jax.report.summary import summarize

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    monkeypatch.setattr(logging.getLogger("tsa_jax"), "propagate", True)


def trained(folder, frame, **more):
    settings = COLUMNS | {"method": "mixed_effects", "folds": 1, "episodes": 200} | more
    return tsa_jax.run(folder, dataset=frame, **settings), tsa_jax.load(folder)


def held(found, y):
    return np.mean((found.lower90 <= y) & (y <= found.upper90))


def test_a_wild_cell_spoils_neither_the_score_nor_a_prediction(tmp_path, caplog):
    frame = shops()
    frame.loc[45, "a"] = -9999
    results, model = trained(tmp_path, frame, folds=2)
    assert results["mean"] < 1.35 and 0.87 < results["coverage90"] < 0.94
    assert "cells of 'a' are far from all others" in caplog.text and "has -9999" in caplog.text

    known, new = frame[:10], frame[10:13]
    clean = model.predict(known, new)
    assert "Check them" not in caplog.text and "outside_training_range" not in clean
    found = model.predict(known.assign(y=[-9999, *known.y[1:]]), new)
    answers = ["prediction", "lower90", "upper90"]
    np.testing.assert_allclose(found[answers], clean[answers], atol=0.5)
    assert caplog.text.split("Check them: ")[1].count("-9999") == 1

    far = model.predict(known, new.assign(a=[499, 0, 0]))
    assert list(far.outside_training_range) == ["a", "", ""]


def test_counts_are_never_negative_and_a_new_count_is_no_unknown_class(tmp_path):
    frame = table_toys.counts()
    results, model = trained(tmp_path / "counts", frame)
    assert results["table"]["target_type"] == "count"
    is_known = frame.groupby("shop").cumcount() < 10
    found = model.predict(frame[is_known], frame[~is_known])
    assert found.prediction.min() > 0 and found.lower90.min() == 0 and held(found, found.y) > 0.9
    assert found.prediction.sum() == pytest.approx(found.y.sum(), rel=0.1)
    with pytest.raises(UserError, match="--target_type=real"):
        model.predict(frame[:5].assign(y=[1, 0, -2, 3, 1]), frame[5:6])

    frame = table_toys.small_counts()
    model = trained(tmp_path / "small", frame)[1]
    found = model.predict(frame[:10].assign(y=[9, *frame.y[1:10]]), frame[10:20])
    assert found.prediction.between(0.4, 3).all()


def test_a_small_shop_among_large_ones_gets_an_interval_of_its_own_size(tmp_path):
    frame = table_toys.scales()
    results, model = trained(tmp_path, frame)
    assert results["table"]["log_mse"]["mean"] < 0.004
    assert "The MSE of the logarithm is" in summarize(results)
    found = model.predict(frame[:10], frame[10:11].assign(a=0, b=0))
    np.testing.assert_allclose(
        found[["lower90", "prediction", "upper90"]], [[0.91, 1, 1.1]], atol=0.05
    )


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """All shops share a random walk, in steps of 3. The run sees the first 60 days of 70."""
    frame, day = shops(20, 70).assign(number=np.tile(np.arange(70), 20)), np.arange(1400) % 70
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    frame["y"] += 3 * np.cumsum(np.random.default_rng(1).normal(size=70))[day]
    given = {"order_column": "day", "ignore_columns": "number", "folds": 0}
    return frame, *trained(tmp_path_factory.mktemp("walk"), frame[day < 60], **given)


def test_a_forecast_s_score_and_intervals_come_true_on_later_dates(walk):
    frame, results, model = walk
    assert "last_value" in results["baselines"] and "3 periods" in summarize(results)
    found = model.predict(frame[frame.number < 60], frame[frame.number >= 60])
    # No forecast can know the walk. These are the errors over many ways in which it could go on.
    steps = 3 * np.random.default_rng(2).normal(size=(500, 10)).cumsum(1)
    seen = 3 * np.cumsum(np.random.default_rng(1).normal(size=70))
    futures = found.y.to_numpy() + np.tile(steps + seen[59] - seen[60:], 20)
    error = np.mean(np.square(futures - found.prediction.to_numpy()))
    assert error < 1.3 * (1 + 9 * 5.5) and error / 2 < results["mean"] < 2 * error
    assert np.mean([held(found, y) for y in futures]) > 0.85
    widths = (found.upper90 - found.lower90).groupby(found.number).mean()
    assert widths.is_monotonic_increasing and widths[69] > 2 * widths[60]


def test_a_date_is_predicted_from_the_rows_before_it(walk):
    frame, _, model = walk
    new = frame[frame.number == 20]
    found = model.predict(frame[frame.number != 20], new)
    pd.testing.assert_frame_equal(found, model.predict(frame[frame.number < 20], new))
    assert np.abs(found.prediction - found.y).max() < 12


def test_a_far_date_does_not_extrapolate_wildly(walk):
    frame, _, model = walk
    new = frame[frame.number == 60].assign(day=pd.Timestamp("2027-01-01"))
    found = model.predict(frame[frame.number < 60], new)
    assert np.abs(found.prediction - found.y).max() < 30


def test_a_baseline_that_validates_clearly_better_answers_in_the_model_s_place(tmp_path):
    """With no training, the model cannot know that tasks have slopes of their own."""
    frame = shops(60, 30)
    frame["y"] += np.tile([-6, 6], 30).repeat(30) * frame.a
    given = {"steps": 1, "cluster_tasks": 30, "clusters": 1, "control": False}
    given |= {"method": "tsa_mixed_effects", "method_options": {"rank": 0}}
    results, model = trained(tmp_path, frame, **given)
    assert results["table"]["kept_baselines"] == ["task_alone"]
    assert results["mean"] == pytest.approx(results["baselines"]["task_alone"]["mean"])
    assert results["baselines"]["model_alone"]["mean"] > 5 * results["mean"]
    assert "answered in the model's place: task_alone" in summarize(results)
    is_known = frame.groupby("shop").cumcount() < 10
    found = model.predict(frame[is_known], frame[~is_known])
    assert np.mean(np.square(found.prediction - found.y)) < 3 and held(found, found.y) > 0.85


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
def test_fifty_classes_and_forty_thousand_known_rows_are_answered_within_6_gb(tmp_path):
    def labelled(frame):
        return frame.assign(y=[f"class {i}" for i in pd.qcut(frame.y, 50, labels=False)])

    trained(tmp_path / "run", labelled(shops(8, 100)), steps=2, episodes=4, val_episodes=4)
    labelled(shops(1, 40_000)).to_csv(tmp_path / "known.csv", index=False)
    shops(1, 5).to_csv(tmp_path / "new.csv", index=False)
    script = 'ulimit -v 6000000; exec "$0" -m tsa_jax predict "$@"'
    flags = [f"--workdir={tmp_path / 'run'}", f"--support={tmp_path / 'known.csv'}"]
    command = ["sh", "-c", script, sys.executable, *flags, str(tmp_path / "new.csv")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.count(",40000") == 5, done.stderr
