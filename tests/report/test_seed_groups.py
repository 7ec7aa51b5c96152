import pathlib

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from tests.report.helpers import results, write_run
from tests.report.test_page import Page
from tsa_jax.io.results import read_results
from tsa_jax.report import across_seeds, plots, seed_groups, tables, write_report
from tsa_jax.report.runs import load_runs
from tsa_jax.report.summary import summarize

STORED = pathlib.Path(__file__).parents[1] / "stored" / "seeds_v1"
LUCK = {0: 0.0, 1: 0.3, 2: 0.1, 7: 0.2}  # What a seed adds to every method.


def run(seed, gain=0.0, episodes=None, **config):
    found = results(np.array([0.2, 0.4]) + LUCK[seed] + gain, episode_set=episodes or f"of {seed}")
    found["config"] |= {"seed": seed, "data_dir": f"/machine {seed}", **config}
    return found


def groups(**runs):
    return seed_groups.grouped(load_runs(runs))


def test_only_runs_that_differ_in_seed_alone_are_grouped():
    found = groups(
        a=run(0), longer=run(1, steps=90), b=run(1), twin=run(1), unknown=results([0, 1])
    )
    assert [group.name for group in found] == ["a, b", "longer", "twin", "unknown"]
    assert found[0].results["mean"] == pytest.approx(0.45)
    assert seed_groups.settings_table(found).rows == [
        ["steps", "60", "90", "60", "60"],
        ["seeds", "0, 1", "1", "1", "n/a"],
    ]


def test_seeds_may_differ_in_their_further_controls_but_not_in_the_first():
    asked = {"a": ["shared", "wide"], "b": ["shared"], "c": ["wide"]}
    found = groups(**{name: run(i, controls=x) for i, (name, x) in enumerate(asked.items())})
    assert [group.name for group in found] == ["a, b", "c"]


def test_one_model_on_other_episodes_is_no_second_seed():
    assert len(groups(a=run(0), b=run(1) | {"training_seed": 0})) == 2


@pytest.mark.parametrize("episodes", [None, "shared by all"])
def test_groups_are_paired_on_the_seeds_that_both_have(episodes):
    gains = {2: 0.05, 7: 0.5, 0: 0.04, 1: 0.06}
    base = across_seeds.combine([run(seed, episodes=episodes) for seed in (0, 1, 2)])
    new = across_seeds.combine([run(*item, episodes, steps=90) for item in gains.items()])
    low, high = stats.ttest_1samp([5, 4, 6], 0).confidence_interval()
    assert tables.paired_table(groups(base=base, new=new)).rows == [
        ["new", "base", "Accuracy, points", "3 seeds × 2", f"+5.00 ± {(high - low) / 2:.2f}", "A"]
    ]


def test_a_users_names_are_not_taken_for_estimates():
    options = {"dataset_options": {"kind": "a", "mean": 1.0, "ci95": 2.0}}
    both = [run(seed, **options) | {"usage": {"kind": [1.0]}} for seed in (0, 1)]
    assert across_seeds.combine(both)["config"].items() >= (options | {"steps": 60}).items()


def test_seeds_on_a_table_keep_their_baselines():
    first, second = (read_results(STORED.parent / "tables_v1") for _ in range(2))
    second["config"]["seed"] += 1
    second["baselines"]["task_alone"]["mean"] += 2
    combined, baseline = across_seeds.combine([first, second]), first["baselines"]["task_alone"]
    assert f"{baseline['mean'] + 1:.3f} ± {np.hypot(12.7062, baseline['ci95']):.3f}" in summarize(
        combined
    )
    assert "2 seeds, each on 12 test tasks" in plots.title("", combined)[1]
    plots.score_panels(combined)["Scores"](axes := Figure().subplots())
    assert baseline["mean"] + 1 in [pytest.approx(line.get_xdata()[0]) for line in axes.lines]


def test_a_stored_workdir_of_seeds_is_summarized_and_reported(tmp_path):
    stored = read_results(STORED)
    figure = tables.score("mse", stored["mean"], stored["ci95"])
    assert figure in summarize(stored)
    other = write_run(tmp_path / "other", results([1, 2], metric="mse"))
    write_report([STORED, other], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    for words in (figure, "The seeds of seeds_v1", "Settings that differ", "seeds_v1/seed_4"):
        assert words in text
