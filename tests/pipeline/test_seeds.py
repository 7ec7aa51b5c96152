import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
import scipy.stats
from PIL import Image

import tsa_jax
from tsa_jax import UserError
from tsa_jax.cli.main import main
from tsa_jax.core.interrupts import Interrupted
from tsa_jax.io import workdir
from tsa_jax.pipeline import presets
from tsa_jax.report import curve_plots
from tsa_jax.report.runs import load_runs
from tsa_jax.report.summary import summarize

pytestmark = pytest.mark.slow

SETTINGS = {"method": "protonet", "filters": 2, "depth": 1, "shots": 1, "queries": 2, "steps": 4}
SETTINGS |= {"episodes": 6, "val_episodes": 6, "validations": 1, "meta_batch": 2, "image_size": 4}


@pytest.fixture(scope="module", autouse=True)
def no_pictures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curve_plots, "overview", lambda _: b"")  # Drawing is tested elsewhere.
        yield


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for i, noise in enumerate(np.random.default_rng(0).integers(0, 255, (60, 4, 4, 3), np.uint8)):
        (folder / str(i % 15)).mkdir(exist_ok=True)
        Image.fromarray(noise).save(folder / str(i % 15) / f"{i}.png")
    return SETTINGS | {"dataset": str(folder)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, settings):
    """A workdir of three seeds, its results, and for each compilation how many seeds had begun."""
    folder, compiled = tmp_path_factory.mktemp("run") / "three", []

    def note(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(len(list(folder.glob("seed_*"))))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        return folder, tsa_jax.run(folder, seeds=[3, 4, 5], **settings), compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def arrays(folder):
    return {name: x.tolist() for name, x in workdir.open_model(folder).arrays.items()}


def test_the_interval_covers_seeds_and_episodes(trained):
    folder, results, _ = trained
    assert json.loads((folder / "results.json").read_text()) == results
    means = [results["seeds"][seed]["mean"] for seed in "345"]
    assert len(set(means)) > 1
    low, high = scipy.stats.ttest_1samp(means, 0).confidence_interval()
    pooled = np.sqrt(sum(one["ci95"] ** 2 for one in results["seeds"].values())) / 3
    assert results["mean"] == pytest.approx((low + high) / 2)
    assert results["ci95"] == pytest.approx(max((high - low) / 2, pooled))
    assert "The mean of 3 seeds" in summarize(results)
    assert all(run.curves for run in load_runs([folder]))


def test_later_seeds_compile_nothing_and_equal_their_single_runs(trained, settings, tmp_path):
    folder, results, compiled = trained
    assert max(compiled) == 1
    single = tsa_jax.run(tmp_path, seed=5, **settings)
    assert single | {"seconds": 0} == results["seeds"]["5"] | {"seconds": 0}
    assert arrays(tmp_path) == arrays(folder / "seed_5") != arrays(folder / "seed_4")


def test_code_that_is_told_the_seed_is_not_shared():
    def shared(**code):
        first, second = (presets.resolve({"seed": seed, **code})[0] for seed in (1, 2))
        plan = first.for_seed(second)
        assert plan.config.seed == 2
        return plan.base is first.base

    def method(network, loss_fn, seed):
        return tsa_jax.learners.maml(network(1), loss_fn)

    assert shared() and shared(network=lambda outputs: tsa_jax.models.MLP((2,), outputs))
    assert not shared(network=lambda outputs, seed: tsa_jax.models.MLP((seed,), outputs))
    assert not shared(method=method) and not shared(frozen="0")


def test_a_signal_between_seeds_stops_the_next_and_it_resumes(
    trained, settings, tmp_path, monkeypatch
):
    shutil.copytree(trained[0] / "seed_3", tmp_path / "seed_3")
    (tmp_path / "seed_3" / "results.json").unlink()
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            curve_plots, "overview", lambda _: os.kill(os.getpid(), signal.SIGTERM) or b""
        )
        tsa_jax.run(tmp_path, seeds="3,4", **settings)
    assert (tmp_path / "seed_3/results.json").exists() and (
        tmp_path / "seed_4/checkpoints"
    ).exists()
    assert not (tmp_path / "results.json").exists()
    assert main(["evaluate", f"--workdir={tmp_path}"]) == 1
    resumed = tsa_jax.run(tmp_path, seeds="3,4", **settings)
    assert resumed["seeds"]["4"]["per_episode"] == trained[1]["seeds"]["4"]["per_episode"]
    assert arrays(tmp_path / "seed_4") == arrays(trained[0] / "seed_4")


def test_evaluate_scores_every_seed_and_export_takes_the_lowest(trained, tmp_path, capsys):
    folder, output = trained[0], tmp_path / "again.json"
    output.write_text((folder / "results.json").read_text())  # An earlier output may be replaced.
    assert main(["evaluate", f"--workdir={folder}", "--seed=4", f"--output={output}"]) == 0
    again = json.loads(output.read_text())["seeds"]
    assert list(again) == ["3", "4", "5"] and len({x["episode_set"] for x in again.values()}) == 1
    assert again["4"]["per_episode"] == trained[1]["seeds"]["4"]["per_episode"]
    assert main(["evaluate", f"--workdir={folder}", f"--output={folder / 'results.json'}"]) == 1
    assert main(["export", f"--workdir={folder}", f"--output={tmp_path / 'model'}"]) == 0
    assert "Of seeds 3, 4, 5, this uses 3" in capsys.readouterr().err
    assert arrays(tmp_path / "model") == arrays(folder / "seed_3")
    assert type(tsa_jax.load(folder)) is type(tsa_jax.load(tmp_path / "model"))


def test_each_seed_goes_on_from_its_own_and_outlives_it(trained, tmp_path):
    source = shutil.copytree(trained[0], tmp_path / "source")
    more = {"method": "protonet", "init_from": source, "episodes": 6}
    with pytest.raises(UserError, match="has seeds 3,4,5, and not 6"):
        tsa_jax.run(tmp_path / "next", seeds=(4, 6), **more)
    results = tsa_jax.run(tmp_path / "next", seeds=(4, 5), **more)
    assert arrays(tmp_path / "next/seed_5") == arrays(source / "seed_5")
    shutil.rmtree(source)
    assert tsa_jax.run(tmp_path / "next", seeds=(4, 5), **more) == results
    assert tsa_jax.run(tmp_path / "next", seeds=4, **more)["ci95"] is None


def test_mistakes_are_refused_before_anything_is_written(trained, settings, tmp_path):
    folder, before = trained[0], sorted(trained[0].rglob("*"))
    (tmp_path / "overview.png").write_text("mine")
    for target, changes, message in [
        (folder, {"seeds": "6,3", "steps": 5}, "--steps was 4, now 5"),
        (folder, {}, "Give --seeds=3,4,5"),
        (folder / "seed_3", {"seeds": "3,4"}, "holds a single run"),
        (folder, {"seeds": "3,3"}, "different numbers"),
        (folder, {"seeds": ""}, "different numbers"),
        (folder, {"seeds": "1-3"}, "--seeds must be a whole number"),
        (tmp_path, {"seeds": "1,2"}, "overview.png would be overwritten"),
    ]:
        with pytest.raises(UserError, match=message):
            tsa_jax.run(target, **settings | changes)
    assert sorted(folder.rglob("*")) == before and len(list(tmp_path.iterdir())) == 1
