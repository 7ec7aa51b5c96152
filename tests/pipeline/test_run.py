import gzip
import json
import re
import shutil

import filelock
import numpy as np
import pytest
import scipy.stats
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import tsa_jax
from tsa_jax import UserError
from tsa_jax.cli.main import main
from tsa_jax.data import RegressionTasks
from tsa_jax.io import metrics_log
from tsa_jax.pipeline.scoring import run_evaluation
from tsa_jax.report.summary import summarize

pytestmark = pytest.mark.slow

SETTINGS = {"hidden": (8,), "inner_steps": 1, "steps": 20, "cluster_steps": 20, "clusters": 3}
SETTINGS |= {"cluster_tasks": 19, "episodes": 10, "val_episodes": 5, "validations": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run's directory, its results, and the tasks it asked for."""
    folder, asked, sample = tmp_path_factory.mktemp("run"), [], RegressionTasks.sample

    def noting(self, split, indices):
        asked.append((split, (folder / "control.safetensors").exists(), indices))
        return sample(self, split, indices)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RegressionTasks, "sample", noting)
        return folder, tsa_jax.run(folder, **SETTINGS, profile=True), asked


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def test_results_have_the_documented_shape_and_a_paired_control(finished):
    folder, results, _ = finished
    assert json.loads((folder / "results.json").read_text()) == results
    assert (results["method"], results["metric"], results["devices"]) == ("tsa_maml", "mse", 8)
    ours, control = np.array(results["per_episode"]), results["control"]
    assert len(ours) == 30 and results["mean"] == pytest.approx(ours.mean())
    assert results["by_domain"]["linear"]["mean"] == pytest.approx(ours[1::3].mean())
    assert [sum(shares) for shares in results["usage"].values()] == pytest.approx([1] * 3)
    paired = (ours - control["per_episode"]).reshape(10, 3)  # A column for each domain.
    within = ((paired - paired.mean(0)) ** 2).sum() / 27
    low, high = scipy.stats.t.interval(0.95, 27, paired.mean(), np.sqrt(within / 30))
    assert control["difference"] == pytest.approx((low + high) / 2)
    assert control["difference_ci95"] == pytest.approx((high - low) / 2)
    assert Image.open(folder / "overview.png").width > 500


def test_each_phase_leaves_a_trace_and_its_speed(finished):
    folder, results, _ = finished
    phases = {"meta", "tsa", "control"}
    assert {path.name for path in (folder / "profile").iterdir()} == set(results["speed"]) == phases
    (trace,) = (folder / "profile" / "tsa").rglob("perfetto_trace.json.gz")
    assert b"outer_steps" in gzip.decompress(trace.read_bytes())
    assert "profile" not in results["config"]
    for speed in results["speed"].values():
        assert speed["steps_per_second"] > 0 and 0 <= speed["waiting_for_input"] <= 1
    assert re.search(r"\nSteps a second: meta \S+, tsa .*% waiting for input", summarize(results))


def test_test_tasks_are_untouched_until_training_is_over(finished):
    assert {over for split, over, _ in finished[2] if split == "test"} == {True}


def test_the_control_gets_the_same_steps_and_tasks(finished):
    folder, results, asked = finished
    lines = metrics_log.read_lines(folder)
    steps = {p: [x["step"] for x in lines if x["phase"] == p] for p in ("tsa", "control")}
    assert steps["tsa"] == steps["control"] and max(steps["tsa"]) == 20
    first = 20 * results["config"]["meta_batch"]
    later = [set(ids) for split, _, ids in asked if split == "train" and ids.min() >= first]
    assert later[: len(later) // 2] == later[len(later) // 2 :] != []


def test_tensorboard_holds_what_the_log_holds(finished):
    data, found = next((finished[0] / "tensorboard" / "tsa").iterdir()).read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [v.simple_value for v in event.summary.value if v.tag == "loss"]
    lines = [x for x in metrics_log.read_lines(finished[0]) if x["phase"] == "tsa" and "loss" in x]
    assert found == pytest.approx([line["loss"] for line in lines]) and len(found) == 20


def test_a_finished_run_is_left_alone(finished, capsys):
    folder, results, _ = finished
    before = contents(folder)
    assert main(["train", f"--workdir={folder}", f"--flagfile={folder / 'flags.txt'}"]) == 0
    assert summarize(results) in capsys.readouterr().out
    with pytest.raises(UserError, match=r"--steps was 20, now 21"):
        tsa_jax.run(folder, **SETTINGS | {"steps": 21})
    with filelock.FileLock(folder / ".lock"), pytest.raises(UserError, match="Another run"):
        tsa_jax.run(folder, **SETTINGS)
    assert main(["evaluate", f"--workdir={folder}", f"--output={folder / 'results.json'}"]) == 1
    assert contents(folder) == before


def test_somebody_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        tsa_jax.run(tmp_path, **SETTINGS)
    assert (tmp_path / "results.json").read_text() == "mine"


def test_evaluate_repeats_the_result_and_other_episodes_are_marked(finished):
    folder, results, _ = finished
    again = run_evaluation(folder)
    for key in ("per_episode", "control", "usage", "episode_set"):
        assert again[key] == results[key]
    other = run_evaluation(folder / "model.safetensors", {"seed": 1})
    assert other["episode_set"] != results["episode_set"] and other["mean"] != results["mean"]


def test_a_damaged_model_is_remade_from_its_checkpoint(finished, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    whole = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(UserError, match="damaged"):
        run_evaluation(copy)
    tsa_jax.run(copy, **SETTINGS)
    assert (copy / "model.safetensors").read_bytes() == whole


def test_a_reused_first_phase_gives_the_same_control_and_one_cluster_equals_it(finished, tmp_path):
    folder, results, _ = finished
    given = {k: SETTINGS[k] for k in ("cluster_steps", "episodes", "val_episodes", "validations")}
    given |= {"init_from": str(folder), "clusters": 1, "cluster_tasks": 19}
    reused = tsa_jax.run(tmp_path / "one", **given)
    assert reused["config"]["steps"] == 20
    assert not (tmp_path / "one" / "checkpoints" / "meta").exists()
    np.testing.assert_allclose(reused["per_episode"], results["control"]["per_episode"], rtol=1e-4)
    assert "Clustering added nothing" in summarize(reused)
    for change, cause in (({"hidden": (9,)}, "--hidden"), ({"method": "reptile"}, "trained maml")):
        with pytest.raises(UserError, match=cause):
            tsa_jax.run(tmp_path / "other", **given | change)


@pytest.mark.parametrize(
    ("difference", "verdict"), [(-1.0, "helped"), (1.0, "hurt"), (0.05, "no measurable")]
)
def test_the_summary_says_whether_clustering_helped(finished, difference, verdict):
    control = finished[1]["control"] | {"difference": difference, "difference_ci95": 0.1}
    assert verdict in summarize(finished[1] | {"control": control})
