"""The calibration of a table's intervals, and which known rows answer each new row."""

import numpy as np
import pytest

from tsa_jax.core.types import Padded
from tsa_jax.data.tables.encoding import Encoding
from tsa_jax.kinds.tables import fold_scores, intervals, prediction_blocks
from tsa_jax.kinds.tables.intervals import FACTORS, Estimates


@pytest.mark.parametrize("deviation", [0.8, 1.0, 3.0])
def test_calibration_finds_the_factor_by_which_the_noise_was_misjudged(deviation):
    y = deviation * np.random.default_rng(0).normal(size=(100, 200, 1))
    found = Estimates(0 * y, 0 * y - 1.645, 0 * y + 1.645)
    needed = intervals.needed_factors(Encoding([], 1), found, y)
    index = intervals.calibration_index((needed[..., None] <= FACTORS).mean(1))
    assert FACTORS[index] == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize("kind", ["real", "positive", "count"])
@pytest.mark.parametrize("factor", [0.8, 1.7])
def test_the_coverage_that_is_reported_is_that_of_the_bounds_that_are_given(kind, factor):
    rng, encoding = np.random.default_rng(0), Encoding([], 1, scale=2.0, target_type=kind)
    y, mean = 1 + rng.poisson(4, 300), rng.uniform(0.5, 3, (1, 300, 1))
    found, targets = Estimates(mean, mean - 0.5, mean + 0.7, mean), encoding.targets(y)[None]
    support = Padded(None, targets, np.ones((1, 300), bool))
    low, high = (end.ravel() for end in intervals.bounds(encoding, found, support, factor))
    inside = intervals.needed_factors(encoding, found, targets)[0] <= factor
    assert 0 < inside.mean() < 1
    np.testing.assert_equal(inside, (low <= y) & (y <= high))


@pytest.mark.parametrize("by_date", [False, True])
def test_no_fold_is_calibrated_on_its_own_targets(by_date):
    def fold(name, needed):
        held = {"val": [list(FACTORS >= 1)] * 2, "test": [list(needed <= FACTORS)] * 2}
        tasks = {"tasks": [name, name.upper()], "episodes": 2, "scores": {"model": [1, 2]}}
        return tasks | {"coverage90": [], "coverages": held}

    folds = [fold("a", 1), fold("b", 1), fold("c", 4)]
    scores = fold_scores.pool(folds, by_date, 1.0)
    assert list(scores.coverage) == [1, 1, 1, 1, 0, 0]
    if by_date:  # Three periods say far less than their six tasks would.
        assert scores.details["coverage90_ci95"] == pytest.approx(np.hypot(0.542, 1.434), abs=0.01)
    assert fold_scores.interval_factor(folds, by_date) == 4


def test_blocks_give_each_new_row_the_latest_earlier_rows_of_its_task():
    rng = np.random.default_rng(0)
    (tasks, new_tasks), (times, new_times) = rng.integers(5, size=(2, 200)), rng.random((2, 200))
    supports, seen = prediction_blocks.latest_before(tasks, times, new_tasks, new_times, 4), []
    for block in prediction_blocks.blocks(supports, 4):
        for known, new in zip(*block, strict=True):
            for row in new[new >= 0]:
                earlier = times[(tasks == new_tasks[row]) & (times < new_times[row])]
                np.testing.assert_equal(times[known[known >= 0]], np.sort(earlier)[-4:])
                seen.append(row)
    assert sorted(seen) == list(range(200))
