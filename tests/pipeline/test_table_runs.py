"""From a table to predictions, as a user goes."""

import base64
import hashlib
import io
import json
import logging
import pathlib
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import tsa_jax
from experiments.benchmarks.benchmark_mixed_models import TABLES
from tsa_jax import UserError
from tsa_jax.cli.main import main
from tsa_jax.io.model_file import read_model
from tsa_jax.io.results import read_results
from tsa_jax.io.workdir import Workdir, read_settings
from tsa_jax.kinds.tables.table_kind import Tables
from tsa_jax.pipeline import phases, presets
from tsa_jax.pipeline.phase import Run, run_phases
from tsa_jax.pipeline.scoring import run_evaluation
from tsa_jax.pipeline.trained import open_for_scoring
from tsa_jax.report.summary import summarize

pytestmark = pytest.mark.slow

STORED = pathlib.Path(__file__).parents[1] / "stored" / "tables_v1"
NAMES = ["=1+1", "<b>$x$", *(f"shop {i}" for i in range(2, 32))]
SETTINGS = {"task_column": "shop", "target_column": "sales", "ignore_columns": "truth"}
SETTINGS |= {"steps": 100, "clusters": 2, "cluster_tasks": 64, "folds": 2, "queries": 16}
SETTINGS |= {"episodes": 128, "val_episodes": 16, "validations": 1, "meta_batch": 8}


def shops(names=NAMES, seed=0):
    """Sales rise with the price in odd shops and fall in even ones. The noise has variance 4."""
    rng = np.random.default_rng(seed)
    shop = rng.permutation(np.repeat(np.arange(len(names)), rng.integers(20, 40, len(names))))
    price, sunny = rng.normal(5, 1, len(shop)).round(2), rng.random(len(shop)) < 0.5
    level = rng.normal(500, 3, len(names))[shop]
    truth = level + np.where(shop % 2, 8, -8) * (price - 5) + 4 * sunny
    columns = {"shop": np.array(names)[shop], "price": price, "sky": np.where(sunny, "sun", "rain")}
    columns["mail"] = [f"owner{i}@example.org" for i in shop]
    return pd.DataFrame(columns | {"truth": truth, "sales": rng.normal(truth, 2).round(2)})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    shops().to_csv(folder / "shops.csv", index=False)
    return folder / "run", tsa_jax.run(folder / "run", dataset=folder / "shops.csv", **SETTINGS)


@pytest.fixture(scope="module")
def model(finished):
    return tsa_jax.load(finished[0])


@pytest.fixture(scope="module")
def rows():
    """Known and new rows of four shops that training never met."""
    frame = shops(list("abcd"), seed=1)
    known = frame.groupby("shop").cumcount() < 12
    return frame[known], frame[~known].drop(columns="sales")


def test_intervals_count_tasks_and_the_rivals_are_paired(finished):
    results = finished[1]
    ours, control = results["per_episode"], results["control"]
    assert sorted(results["table"]["tasks"]) == sorted(NAMES) and len(ours) == len(NAMES)
    low, high = scipy.stats.ttest_1samp(ours, 0).confidence_interval()
    assert (results["mean"], results["ci95"]) == pytest.approx(((low + high) / 2, (high - low) / 2))
    low, high = scipy.stats.ttest_rel(ours, control["per_episode"]).confidence_interval()
    assert control["difference_ci95"] == pytest.approx((high - low) / 2)
    assert len(results["baselines"]) == 6
    for rival in results["baselines"].values():
        assert rival["difference"] == pytest.approx(results["mean"] - rival["mean"])
    assert 4 < results["mean"] < 8 and 0.8 < results["coverage90"] < 0.97
    assert "won: it beats the best simple baseline, task_alone" in summarize(results)


@pytest.mark.parametrize(
    ("lead", "words"), [(1.0, "A simple baseline won: support_mean"), (0.1, "A tie: support_mean")]
)
def test_the_summary_admits_a_loss_or_a_tie(finished, lead, words):
    rival = {"mean": 0.0, "ci95": 0.2, "difference": lead, "difference_ci95": 0.5}
    baselines = finished[1]["baselines"] | {"support_mean": rival}
    assert words in summarize(finished[1] | {"baselines": baselines})


def test_a_fold_learns_nothing_from_its_test_tasks(finished):
    table, frame = finished[1]["table"], shops()
    tested = [name for name, fold in zip(table["tasks"], table["fold"], strict=True) if fold == 0]
    frame.loc[frame.shop.isin(tested), ["price", "sales"]] *= 100
    _, data = presets.resolve({"dataset": frame, **SETTINGS, "target_type": "real"})
    stored = read_settings(finished[0] / "folds" / "1")["task"]["notes"]["encoding"]
    assert json.loads(json.dumps(data.all_folds[0].encoding.to_json())) == stored
    assert data.all_folds[1].encoding.center > 10 * stored["center"]


def test_the_report_counts_the_two_kinds_of_shop_and_names_no_shop_or_folder(finished, tmp_path):
    groups = [set(group) for group in finished[1]["table"]["together"]]
    assert groups in ([set(NAMES[::2]), set(NAMES[1::2])], [set(NAMES[1::2]), set(NAMES[::2])])
    assert main(["report", str(finished[0]), f"--output={tmp_path / 'page.html'}"]) == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count('<td class="r">16</td>') == 2 and "--dataset=shops.csv" in page
    figures = [base64.b64decode(x).decode() for x in re.findall(r"base64,([^\"]+)", page)]
    assert figures
    for text in (page, *figures):
        assert not re.search(r"shop \d|=1\+1|\$x\$|example\.org", text)
        assert str(finished[0].parent) not in text and str(pathlib.Path.cwd()) not in text


def test_a_run_that_stopped_among_its_folds_ends_the_same(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    for name in ("results.json", "folds/2/scores.json"):
        (run / name).unlink()
    assert main(["train", f"--workdir={run}", f"--flagfile={run / 'flags.txt'}"]) == 0
    for key in ("per_episode", "baselines", "table", "episode_set"):
        assert read_results(run)[key] == finished[1][key]
    shops(seed=2).to_csv(tmp_path / "shops.csv", index=False)
    with pytest.raises(UserError, match="other settings"):
        tsa_jax.run(run, dataset=tmp_path / "shops.csv", **SETTINGS)


def test_an_export_has_no_way_back_to_a_task_and_says_what_it_holds(
    finished, model, rows, tmp_path, capsys
):
    export = tmp_path / "model.safetensors"
    assert main(["export", f"--workdir={finished[0]}", f"--output={export}"]) == 0
    said, stored = capsys.readouterr().out, json.dumps(read_model(export).about)
    assert "the categories of 'sky': 'rain', 'sun'" in said and "'shops.csv'" in said
    assert not re.search(r'shop \d|example\.org|"/', stored)
    hashes = [hashlib.blake2b(name.encode(), digest_size=6).hexdigest() for name in NAMES]
    assert all(x in json.dumps(read_settings(finished[0])) and x not in stored for x in hashes)
    pd.testing.assert_frame_equal(tsa_jax.load(export).predict(*rows), model.predict(*rows))


def test_an_export_keeps_no_hash_of_rows_that_could_be_guessed():
    frame = shops()
    frame = frame[(frame.shop == "shop 5") | (frame.groupby("shop").cumcount() < 4)]
    notes = presets.resolve({"dataset": frame, **SETTINGS})[1].notes()
    assert len(notes["seen"]) == 2 * len(NAMES) and len(Tables.exported_notes(notes)["seen"]) == 1


def test_a_model_is_scored_only_on_tasks_that_it_never_met(finished, tmp_path, caplog, monkeypatch):
    export, other = tmp_path / "model.safetensors", tmp_path / "other.parquet"
    assert main(["export", f"--workdir={finished[0]}", f"--output={export}"]) == 0
    with pytest.raises(UserError, match="trained on every task"):
        run_evaluation(export, {"dataset": finished[0].parent / "shops.csv"})
    copy = shops().query("shop == 'shop 5'").iloc[::-1].assign(shop="renamed")
    pd.concat([shops([*"abcd", *NAMES[:2]], seed=1), copy]).to_parquet(other)
    results = run_evaluation(finished[0], {"dataset": other})
    assert results["table"]["tasks"] == list("abcd") and 3 < results["mean"] < 8

    monkeypatch.setattr(logging.getLogger("tsa_jax"), "propagate", True)
    _, data, _ = open_for_scoring(export, {"dataset": other}, "test")
    assert "renamed" not in np.array(data.table.tasks)[data.fold.tasks["test"]]
    assert "does not know the names of its training tasks" in caplog.text


def test_known_and_new_rows_may_come_from_a_workbook(model, rows, tmp_path):
    for frame, name in zip(rows, ("known.xlsx", "new.xlsx"), strict=True):
        frame.to_excel(tmp_path / name, index=False)
    found = model.predict(tmp_path / "known.xlsx", tmp_path / "new.xlsx")
    np.testing.assert_equal(found.prediction.to_numpy(), model.predict(*rows).prediction.to_numpy())


def test_predictions_are_in_order_and_in_the_targets_units(model, rows):
    known, new = rows
    found = model.predict(known, new)
    pd.testing.assert_frame_equal(found[new.columns], new)
    assert np.mean(np.square(found.prediction - new.truth)) < 2
    assert (found.upper90 - found.lower90).mean() == pytest.approx(2 * 1.645 * 2.2, rel=0.25)
    cluster = found.groupby("shop").cluster.mean()
    assert cluster["a"] == cluster["c"] == 1 - cluster["b"] == 1 - cluster["d"]
    alone = model.predict(*(x[x.shop == "b"].drop(columns="shop") for x in rows))
    np.testing.assert_allclose(alone.prediction, found.prediction[new.shop == "b"], atol=1e-3)
    with pytest.raises(UserError, match="no column 'shop'"):
        model.predict(known, new.drop(columns="shop"))


def test_what_the_model_cannot_know_is_answered_and_announced(model, rows, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tsa_jax"), "propagate", True)
    new = pd.DataFrame(
        {"shop": ["a", "a", "e"], "price": [7, None, 7], "sky": ["fog", "SUN", "sun"]}
    )
    found = model.predict(rows[0], new)
    assert list(found.known_rows) == [12, 12, 0]
    widths = found.upper90 - found.lower90
    assert widths[2] > 3 * widths[0]
    for words in ("'fog'", "price (1)", "typical task's answer: e"):
        assert words in caplog.text
    with pytest.raises(UserError, match="Did you mean 'prise'"):
        model.predict(rows[0], new.rename(columns={"price": "prise"}))


def test_the_command_gives_the_same_and_writes_no_formula(finished, model, rows, tmp_path, capsys):
    known, new = (x.replace({"shop": {"a": "=1+1"}}) for x in rows)
    known.to_csv(tmp_path / "known.csv", sep=";", decimal=",", index=False)
    new.to_csv(tmp_path / "new.tsv", sep="\t", index=False)
    command = ["predict", f"--workdir={finished[0]}", f"--support={tmp_path / 'known.csv'}"]
    assert main([*command, str(tmp_path / "new.tsv")]) == 0
    found = pd.read_csv(io.StringIO(text := capsys.readouterr().out))
    np.testing.assert_allclose(found.prediction, model.predict(*rows).prediction, atol=1e-3)
    assert set(found.shop) == {"'=1+1", *"bcd"}
    (tmp_path / "out.csv").write_text(text)
    command = ["predict", "--workdir=gone", str(tmp_path / "new.tsv")]
    for name, cause in (("out.csv", "no model file"), ("known.csv", "would overwrite")):
        assert main([*command, f"--output={tmp_path / name}"]) == 1
        assert cause in capsys.readouterr().err


def test_clusters_that_validate_worse_give_way_to_one_initialization(finished, tmp_path):
    run = shutil.copytree(finished[0] / "folds" / "1", tmp_path / "run")
    (run / "model.safetensors").unlink()
    plan, data = presets.resolve({"dataset": shops(), **SETTINGS, "cluster_steps": 0})
    fold = data.folds()[0]
    work = Run(plan, fold, fold.tasks(plan.config), Workdir(run, 100), {})
    starts = run_phases(work, [phases.CLUSTERING])
    stack = starts.initializations
    ruined = starts._replace(initializations=stack | {"mean": stack["mean"] + 1})
    kept = phases.model_phases(plan)[-1].train(work, ruined)
    np.testing.assert_equal(kept.initializations["mean"], starts.reference["mean"][None])


def test_rare_classes_in_time_from_a_data_frame(tmp_path):
    frame = shops().drop(columns="truth")
    frame["sales"] = np.where(frame.price + 0.5 * (frame.sky == "sun") > 6.3, "Sold out", "NA")
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index, "D")
    given = {"method": "mixed_effects", "folds": 1, "order_column": "day", "ignore_columns": ()}
    given |= {"queries": 8, "clusters": None, "cluster_tasks": None}  # This method has no clusters.
    results = tsa_jax.run(tmp_path, dataset=frame, **SETTINGS | given)
    assert results["metric"] == "auc" and results["mean"] > 0.9
    assert results["baselines"]["support_mean"]["mean"] == 0.5

    model, new = tsa_jax.load(tmp_path), frame.tail(40)
    found = model.predict(frame.iloc[:-40], new.drop(columns="sales"))
    assert np.mean(found.label == new.sales) > 0.85 and set(found.label) == {"NA", "Sold out"}
    shares = found[["probability_NA", "probability_Sold out"]]
    np.testing.assert_allclose(shares.max(axis=1), found.probability)
    latest = frame.iloc[:-40].groupby("shop").tail(10).iloc[::-1]
    np.testing.assert_allclose(model.predict(latest, new).probability, found.probability, atol=1e-5)


def test_a_stored_run_scores_and_predicts_as_it_did():
    then, table = read_results(STORED), STORED / "shops.csv"
    now = run_evaluation(STORED, {"dataset": table})
    assert (
        now["episode_set"] == then["episode_set"]
        and now["table"]["tasks"] == then["table"]["tasks"]
    )
    np.testing.assert_allclose(now["per_episode"], then["per_episode"], rtol=1e-3)
    assert f"{then['mean']:.3f}" in summarize(then)
    expected = pd.read_csv(STORED / "answers.csv")
    found = tsa_jax.load(STORED / "model.safetensors").predict(table, expected.iloc[:, :4])
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-3)


def test_a_run_of_the_first_table_format_goes_on_reading_as_it_did(tmp_path):
    """Its table has what is read otherwise today: zones, short years, units, NA, AA and Aa."""
    run = shutil.copytree(STORED.with_name("tables_v1_cells"), tmp_path / "run")
    then, table = read_results(run), run / "cells.tsv"
    (run / "results.json").unlink()
    given = {"task_column": "shop", "target_column": "y", "method": "mixed_effects", "folds": 1}
    given |= {"steps": 20, "episodes": 8, "val_episodes": 4, "validations": 1}
    now = tsa_jax.run(run, dataset=table, **given, method_options={"rank": 2}, hidden=(4,))
    assert now["episode_set"] == then["episode_set"]
    np.testing.assert_allclose(now["per_episode"], then["per_episode"], rtol=1e-3)

    export, expected = tmp_path / "model.safetensors", pd.read_csv(run / "answers.csv")
    assert main(["export", f"--workdir={run}", f"--output={export}"]) == 0
    assert read_model(export).about["task"]["notes"]["seen"] == []
    found = tsa_jax.load(export).predict(table, table)
    np.testing.assert_allclose(found[expected.columns], expected, rtol=1e-3)


def test_a_stored_forecast_with_trees_and_codes_predicts_as_it_did():
    folder = STORED.with_name("tables_v2")
    model, expected = (
        tsa_jax.load(folder / "model.safetensors"),
        pd.read_csv(folder / "answers.csv"),
    )
    found = model.predict(folder / "known.csv", expected.iloc[:, :5])
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-3)


def test_the_public_tables_are_read_as_published(real_data):
    for name, kind in {"epil": "count", "cigar": "positive", "imports": "positive"}.items():
        file, task, target, more = TABLES[name]
        given = {"dataset": real_data / file, "task_column": task, "target_column": target}
        table = presets.resolve(given | more)[1].table
        assert table.target_type == kind and "rownames" not in table.columns


def test_the_real_tables_get_their_metrics(real_data):
    for name, task, target, tasks, metric in (
        ("school.csv", "school", "score", 139, "mse"),
        ("landmine.csv", "field", "mine", 29, "auc"),
    ):
        given = {"dataset": real_data / name, "task_column": task, "target_column": target}
        _, data = presets.resolve(given)
        assert (len(data.table.tasks), data.metric, len(data.folds())) == (tasks, metric, 5)
