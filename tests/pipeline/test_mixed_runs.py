"""Runs whose clusters are mixed: by evidence, with intervals, or softly."""

import jax
import numpy as np
import pytest

import tsa_jax
from tsa_jax import UserError
from tsa_jax.data import RegressionTasks
from tsa_jax.pipeline import diagnostics, exporting, presets
from tsa_jax.pipeline.plan import Fitted
from tsa_jax.report.summary import summarize

pytestmark = pytest.mark.slow

SETTINGS = {"method": "tsa_alpaca", "dataset": "regression2", "hidden": (16,), "clusters": 6}
SETTINGS |= {"steps": 50, "cluster_steps": 600, "outer_lr": 0.03, "meta_batch": 8}
SETTINGS |= {"cluster_tasks": 100, "episodes": 40, "val_episodes": 100, "validations": 1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    results = tsa_jax.run(folder, **SETTINGS, method_options={"rank": 3})
    exporting.export(folder, folder.parent / "mixed.safetensors")
    return folder, results, tsa_jax.load(folder.parent / "mixed.safetensors")


def test_the_families_get_clusters_of_their_own_and_the_rest_are_dropped(finished):
    _, results, model = finished
    sinusoids, lines = map(np.array, results["usage"].values())
    assert 2 <= len(lines) == len(model.params.centroids) < 6
    assert np.minimum(sinusoids, lines).sum() < 0.3
    assert results["mean"] < 1.0
    assert f"Validation kept {len(lines)} clusters" in summarize(results)


def test_forecasts_repeat_the_runs_error_and_coverage(finished):
    _, results, model = finished
    support, query = RegressionTasks("regression2").sample("test", np.arange(80))
    found = [model.forecast(*rows) for rows in zip(*support, query.inputs, strict=True)]
    mean, low, high, cluster, weights = map(np.array, zip(*found, strict=True))
    errors = np.square(mean - query.targets).mean((1, 2))
    np.testing.assert_allclose(errors, results["per_episode"], rtol=2e-3)
    inside = (low <= query.targets) & (query.targets <= high)
    assert inside.mean() == pytest.approx(results["coverage90"], abs=1e-3)
    assert 0.8 < inside.mean() < 0.97
    assert (weights.argmax(1) == cluster).all()
    assert f"intervals hold {100 * results['coverage90']:.1f}" in summarize(results)


def test_flat_lists_give_flat_answers(finished):
    x, y, at = np.linspace(-2, 2, 5), np.linspace(-3, 5, 5), np.linspace(-2, 2, 15)
    found = finished[2].forecast(x.tolist(), y.tolist(), at.tolist())
    np.testing.assert_allclose(found.mean, 2 * at + 1, atol=0.5)
    assert found.low.shape == found.high.shape == (15,)
    with pytest.raises(UserError, match="no inputs"):
        finished[2].forecast(x, y, [])


@pytest.mark.parametrize(
    ("known", "level", "message"),
    [
        (([1, 2], [1]), 0.9, "numbers of rows"),
        (([1, 2], [1, np.nan]), 0.9, "known_targets .* row 1 is not finite"),
        (([[1, 2]], [1]), 0.9, r"known_inputs .* shape \(1,\)"),
        ((["a"], [1]), 0.9, "known_inputs"),
        (([1], [1]), 90, "level"),
    ],
)
def test_bad_rows_are_named(finished, known, level, message):
    with pytest.raises(UserError, match=message):
        finished[2].forecast(*known, [0.0], level=level)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"routing": "evidence"}, "no evidence"),
        ({"prune": True}, "--prune needs"),
        ({"routing": "soft", "routing_temperature": 0}, "routing_temperature"),
    ],
)
def test_a_route_that_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        tsa_jax.run(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_hard_routing_is_the_default_and_the_soft_flags_reach_the_route():
    for preset in ("fast", "paper"):
        assert not presets.resolve({"preset": preset})[0].config.mixed
    assert not presets.resolve({"method": "tsa_alpaca", "routing": "centroids"})[0].config.prune
    route = presets.resolve({"routing": "soft", "routing_top": 3})[0].route()
    assert (route.top, route.logits) == (3, False)


def test_the_inner_curve_of_a_soft_run_is_the_mixtures():
    given = {"routing": "soft", "routing_temperature": 100, "hidden": (4,), "inner_steps": 1}
    plan, data = presets.resolve(given)
    tasks, rng = data.tasks(plan.config), np.random.default_rng(0)
    stack = jax.tree.map(lambda x: np.float32(rng.normal(size=(3, *x.shape))), plan.shapes())
    params = tsa_jax.Clustered(stack, None, np.zeros((3, 1), np.float32))
    curve = diagnostics.inner_curves({"a": Fitted(plan, params)}, tasks, steps=[1], episodes=6)
    learner, metric = plan.learner_for(params), plan.problem.metric_fn
    found = tsa_jax.evaluate(learner, params, tasks, metric, split="val", episodes=2)
    assert curve["curves"]["a"]["query_metric"] == pytest.approx([found.mean], rel=1e-4)
