"""Training for longer, after a divergence, and after somebody has edited the run's files."""

import json
import shutil

import optax
import pytest

import tsa_jax
from tests.toys import Planes, assert_trees_close, linear_maml
from tsa_jax import UserError
from tsa_jax.io import metrics_log
from tsa_jax.pipeline import exporting, reuse
from tsa_jax.pipeline.request import read_request
from tsa_jax.report import plots

LEARNER = linear_maml()
CODE = {"method": lambda network, loss_fn, compute_dtype: LEARNER, "dataset": Planes()}
SETTINGS = CODE | {"steps": 2, "optimizer": "sgd", "schedule": "constant", "outer_lr": 0.01}
SETTINGS |= {"episodes": 2, "val_episodes": 2, "validations": 1, "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """It diverges first, and then takes a lower rate in the same directory."""
    folder = tmp_path_factory.mktemp("runs") / "first"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "overview", lambda *_: b"")  # Drawing is slow, and tested elsewhere.
        with pytest.raises(UserError, match=r"diverged at step .* takes other settings"):
            tsa_jax.run(folder, **SETTINGS | {"outer_lr": 1e38})
        tsa_jax.run(folder, **SETTINGS)
        yield folder


def test_a_lower_rate_leaves_no_trace_of_the_higher(finished):
    assert "--outer_lr=0.01\n--" in (finished / "flags.txt").read_text()
    config = json.loads((finished / "results.json").read_text())["config"]
    assert config["outer_lr"] == config["cluster_lr"] == 0.01


def test_more_steps_are_the_steps_of_one_longer_run(finished, tmp_path):
    with pytest.raises(UserError, match=r"--init_from=.* and --more_steps"):
        tsa_jax.run(finished, **SETTINGS | {"steps": 5})
    source = shutil.copytree(finished, tmp_path / "source")
    given = CODE | {"init_from": source, "more_steps": 3, "episodes": 2, "val_episodes": 2}
    results = tsa_jax.run(tmp_path / "more", **given)
    assert (results["config"]["steps"], results["config"]["dtype"]) == (5, "bfloat16")
    losses = [line["step"] for line in metrics_log.read_lines(tmp_path / "more") if "loss" in line]
    assert losses == [1, 2, 3, 4, 5]
    params = tsa_jax.initialize(LEARNER, Planes())
    update = tsa_jax.meta_update(LEARNER, optax.sgd(0.01))
    batch = results["config"]["meta_batch"]
    expected = tsa_jax.train(update, params, Planes(), steps=5, meta_batch=batch)
    exporting.export(tmp_path / "more", tmp_path / "model")
    assert_trees_close(tsa_jax.load(tmp_path / "model", **CODE).params, expected)
    shutil.rmtree(source)
    assert tsa_jax.run(tmp_path / "more", **given)["config"]["steps"] == 5


def test_edited_settings_do_not_change_what_was_trained(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy")
    record = json.loads((copy / "settings.json").read_text())
    record["config"]["steps"] = 50
    (copy / "settings.json").write_text(json.dumps(record))
    (copy / "results.json").unlink()
    with pytest.raises(UserError, match="--steps was 2, now 50"):
        tsa_jax.run(copy, **SETTINGS | {"steps": 50})
    assert reuse.inherit(read_request(CODE | {"init_from": copy}), tmp_path).given["steps"] == 2
    assert tsa_jax.run(copy, **SETTINGS)["config"]["steps"] == 2


@pytest.mark.parametrize("key", ["config", "data", "format_version"])
def test_a_lost_key_names_the_file(finished, tmp_path, key):
    copy = shutil.copytree(finished, tmp_path / "copy")
    record = json.loads((copy / "settings.json").read_text())
    (copy / "settings.json").write_text(json.dumps({k: record[k] for k in record if k != key}))
    with pytest.raises(UserError, match=r"settings\.json"):
        tsa_jax.run(copy, **SETTINGS)
