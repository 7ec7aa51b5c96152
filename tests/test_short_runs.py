"""Runs train and score as in commit fe28fd3, and what it stored still opens and resumes."""

import dataclasses
import json
import os
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import tsa_jax
from experiments.examples import by_hand
from tests import short_runs
from tests.toys import class_image
from tsa_jax.cli.main import main
from tsa_jax.io import metrics_log
from tsa_jax.io.results import read_results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_blocks")]
STORED = short_runs.STORED / "fe28fd3"
SCORES = json.loads((STORED / "scores.json").read_text())


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return short_runs.mixture(tmp_path_factory.mktemp("data"))


def assert_same_weights(path, name):
    found = load_file(path)
    for key, expected in load_file(STORED / "mixture" / name).items():
        np.testing.assert_allclose(found[key], expected, atol=1e-3, rtol=1e-3, err_msg=key)


def assert_same_scores(results, name):
    expected = SCORES[name]
    assert (results["episode_set"], results["usage"]) == (
        expected["episode_set"],
        expected["usage"],
    )
    np.testing.assert_allclose(results["per_episode"], expected["model"], rtol=1e-3)
    np.testing.assert_allclose(results["control"]["per_episode"], expected["control"], rtol=1e-3)
    baselines = {key: value["mean"] for key, value in results.get("baselines", {}).items()}
    assert baselines == pytest.approx(expected["baselines"], rel=1e-3)


@pytest.mark.parametrize("name", ["curves", "table", "source", "adapters"])
def test_a_short_run_scores_as_it_did_and_leaves_the_process_as_it_was(name, tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, dict(os.environ)

    settings, before = short_runs.RUNS[name](tmp_path), state()
    assert_same_scores(tsa_jax.run(tmp_path / "run", **settings), name)
    assert state() == before


def test_a_half_done_mixture_resumes_within_each_supervised_phase(mixture, tmp_path):
    run = shutil.copytree(STORED / "half_mixture", tmp_path / "run")
    datasets = [f"--dataset={path}" for path in mixture["dataset"]]
    assert main(["train", f"--workdir={run}", f"--flagfile={run / 'flags.txt'}", *datasets]) == 0
    assert_same_scores(read_results(run), "mixture")
    for name in ("model", "control", "single_control"):
        assert_same_weights(run / f"{name}.safetensors", f"{name}.safetensors")
    for phase in ("tsa_warm", "control_warm", "single_control_warm"):
        assert [x["step"] for x in metrics_log.read_lines(run) if x["phase"] == phase] == [3, 4]


def test_the_public_functions_rebuild_a_default_run_on_a_mixture(mixture, tmp_path):
    config = json.loads((STORED / "half_mixture/settings.json").read_text())["config"]
    sizes = by_hand.Sizes(**{x.name: config[x.name] for x in dataclasses.fields(by_hand.Sizes)})
    results, learner = by_hand.main(str(tmp_path), mixture["dataset"], sizes)
    assert_same_weights(tmp_path / "model.safetensors", "model.safetensors")
    assert results["per_episode"] == SCORES["mixture"]["model"]
    assert results["control"]["mean"] == SCORES["mixture"]["baselines"]["single_control"]
    assert f"{100 * results['mean']:.2f}" in (tmp_path / "report.html").read_text()

    model = tsa_jax.load(tmp_path / "model.safetensors", method=learner)
    support = {name: [class_image(number, 0)] for name, number in (("a", 200), ("b", 201))}
    assert model.predict(support, [class_image(201, 1), class_image(200, 1)]).labels == ["b", "a"]


def test_a_run_with_a_removed_option_scores_as_it_did_but_trains_no_further(
    mixture, tmp_path, capsys
):
    run, output = shutil.copytree(STORED / "removed_options", tmp_path / "run"), tmp_path / "a.json"
    datasets = [f"--dataset={path}" for path in mixture["dataset"]]
    assert main(["evaluate", f"--workdir={run}", *datasets, f"--output={output}"]) == 0
    then, now = read_results(run), read_results(output)
    for key in ("per_episode", "episode_clusters", "episode_set", "control"):
        assert now[key] == then[key]
    assert main(["report", str(run), f"--output={tmp_path / 'report.html'}"]) == 0

    assert main(["train", f"--workdir={tmp_path / 'new'}", f"--flagfile={run / 'flags.txt'}"]) == 1
    assert "--shared_blocks=1 has been removed" in capsys.readouterr().err
    with pytest.raises(tsa_jax.UserError, match=r"--shared_blocks=1, which has been removed"):
        tsa_jax.run(run, **mixture, controls="shared")
