"""Saying how long a run will take."""

import pytest

import tsa_jax
from tsa_jax.cli.main import main
from tsa_jax.io.workdir import Workdir
from tsa_jax.pipeline import duration, run

pytestmark = pytest.mark.slow

SMALL = {"hidden": 4, "inner_steps": 1, "meta_batch": 8, "clusters": 2, "cluster_tasks": 40}
SMALL |= {"dataset": "regression", "control": True}


def test_a_dry_run_scales_each_phases_speed_by_its_budget_and_writes_nothing(tmp_path, monkeypatch):
    note = Workdir.note_seconds

    def at_100_steps_a_second(self, phase, seconds, timed=None):
        note(self, phase, seconds, timed and (100, 1, 0))

    monkeypatch.setattr(Workdir, "note_seconds", at_100_steps_a_second)
    monkeypatch.setattr(duration, "_episode_seconds", lambda run, model: 0.01)
    budget = {"steps": 30_000, "cluster_steps": 5000, "episodes": 100, "val_episodes": 10}
    found = tsa_jax.run(
        tmp_path / "run", dry_run=True, seeds=[1, 2], validations=4, **SMALL, **budget
    )
    seconds = found["estimated_seconds"]
    assert [seconds[phase] for phase in ("meta", "tsa", "control")] == [600, 100, 100]
    # Two seeds and three families; three models are validated five times, and two are tested.
    assert seconds["validation"] == pytest.approx(2 * 3 * 3 * 5 * 10 * 0.01)
    assert seconds["test"] == pytest.approx(2 * 3 * 2 * 100 * 0.01)
    assert found["config"]["steps"] == 30_000 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("steps", "is_announced"), [(1000, False), (100_000, True)])
def test_only_a_long_run_starts_with_its_time(tmp_path, monkeypatch, capsys, steps, is_announced):
    def stop(_):
        raise tsa_jax.UserError("Training would begin here.")

    monkeypatch.setattr(run, "_train_and_test", stop)
    monkeypatch.setattr(duration, "measure", lambda *_: {"meta": 7000.0, "test": 200.0, "x": 1.0})
    command = ["train", f"--workdir={tmp_path}", "--method=maml", f"--steps={steps}"]
    expected = "about 2.0 h on this machine (meta-training 1.9 h, test 3 min)."
    assert main(command) == 1 and (expected in capsys.readouterr().err) == is_announced
    assert main([*command, "--dry_run"]) == 0 and expected in capsys.readouterr().out
