"""The interval of a mean over seeds holds the true mean 95% of the time, by simulation."""

import pathlib

import numpy as np
import pytest

from tests.report.helpers import results
from tsa_jax.io.results import read_results
from tsa_jax.report import across_seeds, tables
from tsa_jax.report.summary import summarize

TRIALS, TASKS = 400, 60


def simulated(rng, seeds, spreads, tasks):
    """Results whose true mean is 0. `spreads` are those of the seed, the task and their noise."""
    of_seed, of_task, noise = spreads
    scores = of_seed * rng.normal(size=(seeds, 1)) + noise * rng.normal(size=(seeds, TASKS))
    scores += of_task * rng.normal(size=(seeds if tasks == "drawn anew" else 1, TASKS))
    found = []
    for seed, row in enumerate(scores):
        if tasks == "a table":  # Its folds put the tasks in another order for each seed.
            one = results(rng.permutation(row), episode_set=f"of {seed}", table={})
        else:
            one = results(row, episode_set="one" if tasks == "one episode set" else f"of {seed}")
        one["config"]["seed"] = seed
        found.append(one)
    return found


@pytest.mark.parametrize("tasks", ["drawn anew", "a table", "one episode set", "a fixed source"])
@pytest.mark.parametrize(("seeds", "spreads"), [(8, (0.02, 1, 0.3)), (3, (0.5, 1, 0.3))])
def test_the_interval_holds_the_true_mean_and_is_not_much_wider_than_it_must_be(
    tasks, seeds, spreads
):
    rng = np.random.default_rng(0)
    combined = [across_seeds.combine(simulated(rng, seeds, spreads, tasks)) for _ in range(TRIALS)]
    errors, widths = (np.array([abs(x[key]) for x in combined]) for key in ("mean", "ci95"))
    assert np.mean(errors <= widths) > 0.925  # 95%, less 2.3 standard errors of this simulation.
    assert np.mean(errors <= widths / 2) < 0.9


@pytest.mark.parametrize("tasks", ["one episode set", "a fixed source"])
def test_equal_methods_are_seldom_told_apart_however_many_seeds_they_have(tasks):
    rng, verdicts = np.random.default_rng(1), []
    for _ in range(TRIALS // 2):
        pair = (across_seeds.combine(simulated(rng, 8, (0.02, 1, 0.3), tasks)) for _ in range(2))
        (difference, ci95), _ = tables.paired_by_seed(*pair)
        verdicts.append(abs(difference) > ci95)
    assert np.mean(verdicts) < 0.085


def test_a_tie_on_a_table_stays_a_tie_when_every_seed_repeats_it():
    seeds = [read_results(pathlib.Path(__file__).parents[1] / "stored/tables_v1") for _ in range(8)]
    for seed, one in enumerate(seeds):
        one["config"]["seed"], one["episode_set"] = seed, f"of {seed}"
        for baseline in one["baselines"].values():
            baseline.update(difference=-1 + seed / 100, difference_ci95=2.0)
    assert "A tie" in summarize(seeds[0]) and "A tie" in summarize(across_seeds.combine(seeds))
