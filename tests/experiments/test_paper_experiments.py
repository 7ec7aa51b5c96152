import pathlib
import shlex

import numpy as np
import pytest
from absl import flags

from experiments import (
    accuracy_table,
    cluster_count,
    grouped_table,
    inner_steps,
    larger_maml,
    published,
    study,
)
from experiments.study import Setting, Study
from tests.report.helpers import results, tsa_results
from tsa_jax.cli import flags as cli_flags
from tsa_jax.core.config import SETTINGS
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice
from tsa_jax.io.results import write_record
from tsa_jax.kinds.images import image_kind
from tsa_jax.pipeline import presets

ONE_SHOT = Setting(5, 1)
FLAG_FILES = sorted((pathlib.Path(study.__file__).parent / "flags").glob("*way*shot.flags"))


@pytest.fixture(autouse=True)
def no_data(monkeypatch):
    """The paper's preset needs to know only how many domains there are."""
    monkeypatch.setattr(
        image_kind, "load_dataset", lambda spec, **_: (None,) * (3 if "birds" in spec else 1)
    )


@pytest.fixture
def no_timing(monkeypatch):
    """Every run's first phase takes an hour, and TSA's own two."""

    def dry_run(workdir, *, dry_run, method, **given):
        assert dry_run and "init_from" not in given
        return {"estimated_seconds": {"meta": 3600} | ({"tsa": 7200} if "tsa" in method else {})}

    monkeypatch.setattr(study, "run_training", dry_run)


def make(folder, scale=1.0, dataset="cifar_fs", **overrides):
    return Study(str(folder), scale, {"dataset": (dataset,), **overrides})


def parse(arguments):
    values = flags.FlagValues()
    cli_flags.define_settings(values, SETTINGS)
    cli_flags.parse(values, arguments)
    return cli_flags.given_settings(values)


def budget(config):
    return config.steps, config.cluster_steps, config.cluster_tasks, config.episodes


def test_the_default_is_the_papers_budget_and_scale_shrinks_only_training(tmp_path):
    def planned(*args, **overrides):
        return budget(make(tmp_path, *args, **overrides).plan("tsa_maml", ONE_SHOT).config)

    assert planned() == (60_000, 40_000, 10_000, 600)
    assert planned(1, "tiered_imagenet") == (100_000, 80_000, 10_000, 600)
    assert planned(0.1) == (6000, 4000, 1000, 600)
    assert planned(1e-9) == (1, 1, 100, 600)
    assert planned(0.1, steps=7) == (7, 4000, 1000, 600)


def test_experiments_share_one_first_phase_and_one_control(tmp_path):
    shared = make(tmp_path)
    counts = cluster_count.plan(shared, ONE_SHOT, [7, 3, 5])
    larger = larger_maml.plan(shared, ONE_SHOT, None, None)
    names = [path.name for path in shared.jobs]
    assert names == ["maml", "tsa_maml", "tsa_maml_m3", "tsa_maml_m7", "maml_12x32"]
    assert counts[5] == larger["tsa_maml"]
    assert {job.given["init_from"] for job in counts.values()} == {str(larger["maml"].path)}
    assert [(job.config.clusters, job.config.control) for job in counts.values()] == [
        (3, False),
        (5, True),
        (7, False),
    ]


def test_cluster_flags_leave_the_first_phase_reusable(tmp_path):
    other = make(tmp_path, clusters=9, signature="magnitude", control=True)
    assert other.plan("maml", ONE_SHOT) == make(tmp_path).plan("maml", ONE_SHOT)
    assert other.plan("tsa_maml", ONE_SHOT).config.clusters == 9


def test_maml_l_on_grouped_data_has_about_three_times_the_parameters(tmp_path):
    jobs = larger_maml.plan(make(tmp_path, 1, published.GROUPED), Setting(5, 5), None, None)
    small, large = (
        larger_maml.parameters(jobs[name].config.as_dict()) for name in ("maml", "maml_l")
    )
    assert jobs["maml_l"].config.depth == 7 and 2.7 < large / small < 3.3


def test_a_dry_run_prints_commands_that_train_the_same_runs(
    tmp_path, capsys, monkeypatch, no_timing
):
    told = []
    monkeypatch.setattr(study._log, "info", lambda text, *values: told.append(text % values))
    dry = Study(str(tmp_path / "my runs"), 0.5, {"dataset": ("cifar_fs",)}, dry_run=True)
    dry.plan("tsa_maml", Setting(10, 5))
    with pytest.raises(SystemExit, match="0"):
        dry.train()
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    for words, job in zip(lines, dry.jobs.values(), strict=True):
        assert words[:3] == ["tsa-jax", "train", f"--workdir={job.path}"]
        assert parse(words[3:]) == job.given
    assert not list(tmp_path.iterdir()) and told[-1] == "In all, about 3.0 h on this machine."


def test_a_run_is_scored_again_only_for_a_new_mode_and_only_once(tmp_path, monkeypatch):
    calls, shared = [], make(tmp_path)
    monkeypatch.setattr(
        study.scoring, "run_evaluation", lambda path, changes: calls.append(changes) or {"mean": 2}
    )
    job = shared.plan("maml", ONE_SHOT)
    write_record(job.path / "results.json", {"mean": 1})
    modes = ("transductive", "support", "support")
    assert [shared.results(job, bn_mode=m, queries=15)["mean"] for m in modes] == [1, 2, 2]
    assert calls == [{"bn_mode": "support"}]


def test_published_figures_appear_only_for_their_own_case():
    runs = {"maml": {s: results([0.5, 0.5]) for s in (Setting(10, 1), Setting(20, 1))}}
    table = accuracy_table.table("cifar_fs", "transductive", runs)
    assert table.header == ["Method", "10-way 1-shot", "Published", "20-way 1-shot", "Published"]
    assert table.rows == [["MAML", "50.00 ± 0.00", "39.97", "50.00 ± 0.00", "n/a"]]
    assert accuracy_table.table("cifar_fs", "support_plus_one", runs).rows[0][2] == "38.48"
    assert accuracy_table.table("cifar_fs", "support", runs).rows[0][2] == "n/a"
    assert accuracy_table.table("omniglot", "transductive", runs).rows[0][2] == "n/a"


def test_the_grouped_table_has_a_pair_of_columns_for_each_domain():
    run = tsa_results(("aircraft", "birds", "fungi")) | {"bn_mode": "transductive"}
    table = grouped_table.table(published.GROUPED, Setting(5, 5), {"tsa_maml": run})
    ours, _, gains = table.rows
    assert table.header[1::2] == ["aircraft", "birds", "fungi", "All"]
    assert ours[2::2] == ["72.84", "74.80", "56.86", "68.17"]
    gaps = np.subtract(run["per_episode"], run["control"]["per_episode"])
    assert gains[3].startswith(f"+{100 * gaps[1::3].mean():.2f} ± ")
    assert study.gain(run, study.control_of(run)) == gains[-2]


def test_only_the_papers_m_gets_its_published_figure():
    maml = results([0.2, 0.4], bn_mode="transductive")
    runs = {3: results([0.3, 0.5]), 5: results([0.1, 0.3])}
    table = cluster_count.table("cifar_fs", Setting(10, 1), {"MAML": maml}, runs)
    assert [row[2:] for row in table.rows] == [
        ["39.97", ""],
        ["n/a", "+10.00 ± 0.00"],
        ["42.18", "−10.00 ± 0.00"],
    ]


def test_the_inner_step_table_has_a_row_for_each_step():
    rows = inner_steps.table(tsa_results(), {"TSA-MAML": "52.03"}).rows
    assert rows[1] == ["1", "1.0000", "50.00 ± 2.00", "0.8000", "50.00 ± 2.00"]
    assert rows[-1] == ["Published", "n/a", "n/a", "n/a", "52.03"]


def test_flag_files_give_the_settings_of_the_tables(tmp_path):
    assert len(FLAG_FILES) == 9
    for path in FLAG_FILES:
        config = presets.resolve(parse([f"--flagfile={path}"]))[0].config
        assert path.stem.endswith(f"_{config.ways}way{config.shots}shot")
        shared = make(tmp_path, 1, *config.dataset, control=False)
        assert config == shared.plan("tsa_maml", Setting(config.ways, config.shots)).config


def test_mistakes_are_named_before_any_training(tmp_path):
    for texts in (["5-1"], []):
        with pytest.raises(UserError, match="WAYSxSHOTS"):
            study.parse_settings(texts)
    with pytest.raises(UserError, match="--scale"):
        make(tmp_path, 0)
    with pytest.raises(UserError, match="--method must be one of"):
        make(tmp_path).plan("mamel", ONE_SHOT)


def test_a_flag_goes_to_the_methods_that_read_it_and_is_refused_if_none_does(tmp_path, no_timing):
    shared = Study(str(tmp_path), 1, {"dataset": ("cifar_fs",), "inner_batch": 3}, dry_run=True)
    assert "inner_batch" not in shared.plan("maml", ONE_SHOT).given
    with pytest.raises(UserError, match="--inner_batch=3 would have no effect"):
        shared.train()
    assert shared.plan("reptile", ONE_SHOT).config.inner_batch == 3
    with pytest.raises(SystemExit, match="0"):
        shared.train()


def test_an_experiment_gives_each_notice_once(monkeypatch, capsys):
    def run(*_):
        for _ in range(3):
            notice("A file was left out.")

    monkeypatch.setattr("sys.argv", ["accuracy_table"])
    study.main(run, study.define_flags("5x1"), "cifar_fs")
    assert capsys.readouterr().err == "A file was left out.\n"
