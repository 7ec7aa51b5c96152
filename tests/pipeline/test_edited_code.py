"""An edit that no source file shows is noticed by what the code computes."""

import json
import logging
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tsa_jax
from tests.toys import Planes, linear_maml
from tsa_jax import UserError, learners
from tsa_jax.cli.main import main
from tsa_jax.io import model_file
from tsa_jax.pipeline import diagnostics, presets, probes, trained
from tsa_jax.report import curve_plots

pytestmark = pytest.mark.slow

SMALL = {"method": "r2d2", "steps": 2, "episodes": 2, "val_episodes": 2, "validations": 1}
NETWORK = """
import flax.linen as nn
from edited_constants import GAIN

class Net(nn.Module):
    outputs: int | None

    @nn.compact
    def __call__(self, x):
        return nn.tanh(GAIN * nn.Dense(4)(x))
"""
CELL = """
class Net(nn.Module):
    outputs: int | None

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.Dense(8, kernel_init=nn.initializers.normal(1.0))(x))
        return nn.Dropout(0.1, deterministic=not train)(x)
"""


@pytest.fixture(scope="module", autouse=True)
def no_pictures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curve_plots, "overview", lambda _: b"")
        patch.setattr(diagnostics, "inner_curves", lambda *_, **__: None)
        patch.setattr("tsa_jax.kinds.curve_kind.Curves.examples", lambda *_: {})
        yield


def notebook_class(old="", new=""):
    """The class that a cell defines, which has no file behind it."""
    names = {"nn": nn, "jax": jax, "__name__": "a_notebook"}
    exec(CELL.replace(old, new), names)
    return names["Net"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits") / "run"
    return folder, tsa_jax.run(folder, network=notebook_class(), **SMALL)


def test_a_class_that_is_defined_again_unchanged_is_the_same_run(finished, caplog):
    with caplog.at_level(logging.WARNING):
        assert tsa_jax.run(finished[0], network=notebook_class(), **SMALL) == finished[1]
        tsa_jax.load(finished[0], network=notebook_class())
    assert not caplog.records


def test_a_redefined_class_is_refused_wherever_the_old_weights_would_meet_it(finished, tmp_path):
    folder, edited = finished[0], notebook_class("relu", "tanh")
    with pytest.raises(UserError, match="results are the old code's"):
        tsa_jax.run(folder, network=edited, allow_edits=True, **SMALL)
    with pytest.raises(UserError, match="other outputs"):
        tsa_jax.load(folder, network=edited)
    with pytest.raises(UserError, match="other outputs"):
        tsa_jax.run(tmp_path / "next", network=edited, init_from=folder, seed=1, **SMALL)
    assert not (tmp_path / "next").exists()

    stopped = shutil.copytree(folder, tmp_path / "stopped")
    (stopped / "results.json").unlink()
    with pytest.raises(UserError, match="--allow_edits"):
        tsa_jax.run(stopped, network=edited, **SMALL)


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("0.1", "0.5", "outputs in training"),
        ("normal(1.0)", "normal(0.5)", "initial parameters"),
    ],
)
def test_an_edit_to_training_alone_is_another_run_but_the_same_model(finished, old, new, result):
    with pytest.raises(UserError, match=f"other ({result}|gradients)"):
        tsa_jax.run(finished[0], network=notebook_class(old, new), **SMALL)
    tsa_jax.load(finished[0], network=notebook_class(old, new))


def test_a_clip_that_only_large_inputs_reach_is_noticed(finished):
    with pytest.raises(UserError, match="outputs for large inputs"):
        tsa_jax.load(finished[0], network=notebook_class("relu", "relu6"))


def test_a_number_from_a_neighbouring_file_is_noticed(tmp_path, monkeypatch, capsys):
    def set_gain(value):
        """As in a new process, which imports both files again."""
        (tmp_path / "edited_constants.py").write_text(f"GAIN = {value}\n")
        for name in [x for x in sys.modules if x.startswith(("edited_const", "tsa_jax_user_"))]:
            monkeypatch.delitem(sys.modules, name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text(NETWORK)
    set_gain(1.0)
    plan, data = presets.resolve(SMALL | {"network": "net.py:Net"})
    params = tsa_jax.initialize(plan.base, data.tasks(plan.config))
    model_file.write_model("model", model_file.as_stored(params, trained.describe(plan, data)))
    evaluate = ["evaluate", "--model=model", "--network=net.py:Net"]
    set_gain(100.0)
    assert main(evaluate) == 1 and "gives other outputs" in capsys.readouterr().err
    assert main([*evaluate, "--allow_edits"]) == 0
    assert "gives other outputs" in capsys.readouterr().err


def test_a_model_from_before_the_probes_still_opens(finished, tmp_path):
    stored = model_file.read_model(finished[0] / "model.safetensors")
    for key in ("probes", "task_probe", "unused"):
        del stored.about[key]
    model_file.write_model(tmp_path / "old", stored)
    loaded = tsa_jax.load(tmp_path / "old", network=notebook_class())
    assert jax.tree.leaves(loaded.params)[0].size


def edit_between(before, after):
    """What a run under the first settings would say of the second."""
    stored = json.loads(json.dumps(probes.record(presets.resolve(before)[0])))
    assert stored["subjects"]
    plan = presets.resolve(after)[0]
    edit = probes.find_edit(stored, plan, plan.code, training=True)
    return edit and (edit.flags, edit.result)


def test_edits_to_a_method_are_noticed_even_if_only_its_gradient_changes():
    def settings(**options):
        model = tsa_jax.models.MLP((4,), 1)
        options = {"inner_lr": 0.1, "inner_steps": 1} | options
        return {"method": learners.maml(model, tsa_jax.mean_squared_error, **options)}

    assert edit_between(settings(), settings(inner_lr=0.12)) == (("method",), "predictions")
    assert edit_between(settings(), settings(first_order=True)) == (("method",), "meta-gradients")


def test_edits_to_the_loss_or_the_metric_of_a_source_are_noticed():
    def settings(power=2, **attributes):
        source = Planes()
        source.loss_fn = lambda outputs, targets: jnp.mean(jnp.abs(outputs - targets) ** power)
        vars(source).update(attributes)
        return {"dataset": source, "method": "maml", "hidden": 2, "inner_steps": 1}

    assert edit_between(settings(), settings(power=1)) == (("dataset",), "predictions")
    scored = settings(metric_fn=lambda outputs, targets: outputs.mean(), maximize=True)
    assert edit_between(settings(), scored) == (("dataset",), "losses or scores")


def test_rounding_and_other_random_numbers_are_no_edit():
    """Formulations round as other devices do, and this setting changes what keys give."""

    class Net(nn.Module):
        outputs: int | None
        dtype: object = None

        @nn.compact
        def __call__(self, x, train=False):
            x = nn.Dense(16, dtype=self.dtype)(x).reshape(len(x), 4, 4, 1)
            x = tsa_jax.models.ConvBlock(4, dtype=self.dtype)(x).reshape(len(x), -1)
            return nn.Dropout(0.5, deterministic=not train)(x)

    for dtype in (None, jnp.bfloat16):
        settings = SMALL | {"network": lambda outputs, dtype=dtype: Net(outputs, dtype)}
        with tsa_jax.formulation("plain"):
            stored = probes.record(presets.resolve(settings)[0])
        assert stored["subjects"]
        with tsa_jax.formulation("products"), jax.threefry_partitionable(False):
            plan = presets.resolve(settings)[0]
            assert probes.find_edit(stored, plan, plan.code, training=True) is None


def test_tasks_may_differ_by_rounding_only():
    task = Planes().sample("train", np.arange(17))
    then = probes.sketch_tasks(task)
    for factor, same in ((1 + 2e-7, True), (1.001, False)):
        now = probes.sketch_tasks(jax.tree.map(lambda x, by=factor: x * np.float32(by), task))
        assert probes.same_tasks(then, now) == same


def test_a_saved_tsa_learner_opens_only_with_what_it_computed(tmp_path):
    def learner(rate):
        base = linear_maml(rate=rate)
        return learners.tsa(base, learners.route_by_centroid(tsa_jax.signatures.weights(base)))

    start = tsa_jax.initialize(linear_maml(), Planes())
    stack = jax.tree.map(lambda x: np.stack([x, -x]), start)
    params = tsa_jax.Clustered(stack, start, np.eye(2, dtype=np.float32))
    tsa_jax.save(tmp_path / "model", learner(0.1), params, Planes())
    tsa_jax.load(tmp_path / "model", method=learner(0.1))
    with pytest.raises(UserError, match="other predictions"):
        tsa_jax.load(tmp_path / "model", method=learner(0.3))
