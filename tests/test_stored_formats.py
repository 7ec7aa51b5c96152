"""Files that each format version wrote must open, whole, for good. Never regenerate a sample."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import tsa_jax
from tests.toys import class_image, write_classes
from tsa_jax.cli.main import main
from tsa_jax.io import checkpoints, model_file, results, workdir
from tsa_jax.kinds.images.image_kind import Images
from tsa_jax.report import write_report
from tsa_jax.report.summary import summarize

SAMPLES = pathlib.Path(__file__).parent / "stored" / "v1"


@pytest.mark.slow
def test_a_stored_run_resumes_from_its_checkpoints_to_its_stored_results(tmp_path):
    expected = results.read_results(SAMPLES / "run")
    run = shutil.copytree(SAMPLES / "run", tmp_path / "run")
    for name in ("results.json", "model.safetensors", "first_phase.safetensors"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints" / "tsa" / "8")
    found = tsa_jax.run(run, **workdir.read_settings(run)["config"])
    assert not list(run.glob("checkpoints/*/*.damaged"))
    np.testing.assert_allclose(found["per_episode"], expected["per_episode"], rtol=1e-3)
    assert found["control"]["mean"] == pytest.approx(expected["control"]["mean"], rel=1e-3)
    assert found["usage"] == expected["usage"]


def test_stored_results_are_summarized_and_reported(tmp_path):
    stored = results.read_results(SAMPLES / "run")
    assert f"{stored['mean']:.3f}" in summarize(stored)
    write_report([str(SAMPLES / "run")], str(tmp_path / "report.html"))
    assert f"{stored['mean']:.3f}" in (tmp_path / "report.html").read_text()


def test_a_stored_export_gives_its_stored_answers():
    support = {str(number): [class_image(number, 0)] for number in range(3)}
    found = tsa_jax.load(SAMPLES / "export.safetensors").predict(support, class_image(7, 0))
    expected = json.loads((SAMPLES / "export_answers.json").read_text())
    assert found.cluster == expected["cluster"]
    np.testing.assert_allclose(found.probabilities, expected["probabilities"], rtol=1e-3)


def test_a_stored_warm_start_opens():
    warm = model_file.read_model(SAMPLES / "warm_start.safetensors", warm=True).arrays
    assert warm["weights.block1.kernel"].shape == (3, 3, 4, 4)
    assert (warm["stats.block0.var"] > 0).all()


def test_files_from_a_newer_version_are_refused_and_left_alone(tmp_path, monkeypatch):
    for module in (results, model_file, checkpoints):
        monkeypatch.setattr(module, "FORMAT_VERSION", 0)
    saved = shutil.copytree(SAMPLES / "run" / "checkpoints" / "meta", tmp_path / "meta")
    for read in (
        lambda: results.read_results(SAMPLES / "run"),
        lambda: tsa_jax.load(SAMPLES / "export.safetensors"),
        tsa_jax.Checkpoints(saved).notes,
    ):
        with pytest.raises(tsa_jax.UserError, match="newer"):
            read()
    assert sorted(path.name for path in saved.iterdir()) == ["4", "8"]


@pytest.fixture
def patterns(tmp_path):
    """The images that the stored image runs were trained on."""
    return write_classes(tmp_path / "patterns", {f"c{i}": i for i in range(16)}, range(4))


def test_a_stored_image_run_scores_and_predicts_as_it_did(patterns, tmp_path):
    run, output = SAMPLES / "image_run", tmp_path / "again.json"
    assert (
        main(["evaluate", f"--workdir={run}", f"--dataset={patterns}", f"--output={output}"]) == 0
    )
    then, now = results.read_results(run), results.read_results(output)
    for key in ("per_episode", "usage", "episode_set"):
        assert now[key] == then[key]
    assert now["control"]["per_episode"] == then["control"]["per_episode"]
    support = {str(number): [class_image(50 + number, 0)] for number in range(4)}
    found = tsa_jax.load(run).predict(support, [class_image(51, 1), class_image(7, 0)])
    expected = json.loads((SAMPLES / "image_run_answers.json").read_text())
    assert found.cluster == expected["cluster"]
    np.testing.assert_allclose(found.probabilities, expected["probabilities"], rtol=1e-3)


@pytest.mark.slow
def test_a_half_done_run_resumes_with_its_command_after_the_presets_change(
    patterns, tmp_path, monkeypatch, capsys
):
    quick = Images.quick
    monkeypatch.setattr(Images, "quick", lambda *x: quick(*x) | {"augment": "none", "gather": 3})
    run = shutil.copytree(SAMPLES / "half_run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    command = (SAMPLES / "half_run_command.txt").read_text().split()
    assert main(["train", f"--workdir={run}", *command]) == 0
    said = capsys.readouterr().err
    assert "keeps the settings that it began with: --augment=full" in said
    assert not list(run.glob("checkpoints/*/*.damaged"))
    # It began when clusters took turns at their supervised steps. All else is as it was.
    assert "They will warm together" in said and (run / "model.safetensors").exists()
    for name in ("first_phase.safetensors", "cluster_starts.safetensors", "control.safetensors"):
        expected = load_file(SAMPLES / "image_run" / name)
        for key, array in load_file(run / name).items():
            np.testing.assert_allclose(array, expected[key], atol=1e-3, rtol=1e-3, err_msg=key)
