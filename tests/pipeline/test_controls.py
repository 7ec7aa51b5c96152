import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import tsa_jax
from tests.toys import write_classes
from tsa_jax.data.curves import RegressionTasks
from tsa_jax.data.images.cluster_images import ClusterImages
from tsa_jax.io import metrics_log
from tsa_jax.pipeline import controls, diagnostics, presets, scoring
from tsa_jax.pipeline.trained import open_trained
from tsa_jax.report import write_report
from tsa_jax.report.summary import summarize
from tsa_jax.training import loop, optimizers
from tsa_jax.training.feed import Feed

pytestmark = pytest.mark.slow

SETTINGS = {"image_size": 8, "filters": 4, "depth": 2, "ways": 3, "shots": 2, "queries": 2}
SETTINGS |= {"warm_steps": 2, "steps": 0, "cluster_warm_steps": 6, "cluster_steps": 2}
SETTINGS |= {"clusters": 2, "cluster_tasks": 20, "signature": "moments", "inner_steps": 0}
SETTINGS |= {"episodes": 8, "task_chunk": 1, "validations": 1, "warm_muon": 0}
CURVES = {"hidden": (6, 6), "steps": 2, "cluster_steps": 3, "clusters": 3, "cluster_tasks": 20}
CURVES |= {"episodes": 30, "val_episodes": 2, "validations": 1, "inner_steps": 1, "meta_batch": 4}
CURVES |= {"routing": "centroids", "signature_steps": 1}


def bright_and_dark(folder):
    data = [
        write_classes(folder / name, {f"c{i}": i for i in range(16)}, range(4))
        for name in ("bright", "dark")
    ]
    for path in data[1].rglob("*.png"):
        Image.open(path).point(lambda value: value // 8).save(path)
    return tuple(map(str, data))


def size(params):
    return sum(np.size(x) for x in jax.tree.leaves(params))


def steps_of(folder, phase):
    lines = metrics_log.read_lines(folder)
    return [x["step"] for x in lines if x["phase"] == phase and "loss" in x]


@pytest.fixture(scope="module", autouse=True)
def no_curves():
    """They are most of what these runs would compile, and other tests have them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnostics, "inner_curves", lambda *_, **__: None)
        patch.setattr("tsa_jax.kinds.curve_kind.Curves.examples", lambda *_: {})
        yield


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A run with the default control, and what each supervised phase drew, by batch number."""
    folder, seen, sample = tmp_path_factory.mktemp("mixture"), {}, ClusterImages.sample

    def noting(self, split, indices):
        found = sample(self, split, indices)
        rows = (jax.tree.map(lambda x, i=i: x[i], found) for i in range(len(indices)))
        seen.setdefault(self, {}).update(zip(indices, rows, strict=True))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClusterImages, "sample", noting)
        results = tsa_jax.run(
            folder / "run", dataset=bright_and_dark(folder), control=True, **SETTINGS
        )
    return folder / "run", results, list(seen.values())


def test_the_default_control_meets_tsas_own_batches_each_of_one_cluster(mixture):
    folder, results, (ours, theirs, _) = mixture
    assert results["control"]["kind"] == "shared" and "`shared`" in summarize(results)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert len(ours) == 24 and sum(group.cluster for group in ours.values()) == 12
    for batch, cluster in ours.values():
        assert set(batch.inputs.max((1, 2, 3)) > 1 / 8) == {results["usage"]["bright"][cluster]}
        assert batch.classes[batch.targets].all() and batch.classes.sum() < len(batch.classes)
    for phase, count in (("tsa_warm", 6), ("control_warm", 6), ("tsa", 2), ("control", 2)):
        assert steps_of(folder, phase) == list(range(1, count + 1))


def test_a_warm_start_is_compared_with_the_single_control_too(mixture):
    folder, results, _ = mixture
    assert results["baselines"]["single_control"]["kind"] == "single"
    assert steps_of(folder, "single_control") == steps_of(folder, "tsa")
    assert steps_of(folder, "single_control_warm") == steps_of(folder, "tsa_warm")


def test_the_single_control_draws_from_all_images_and_has_the_statistics_of_all(mixture):
    folder, results, (*_, single) = mixture
    bright = [group.batch.inputs.max((1, 2, 3)) > 1 / 8 for group in single.values()]
    assert np.mean(bright) == pytest.approx(0.5, abs=0.05)
    model = open_trained(folder, {})
    variances = model.params.initializations["stats"]["body"]["block0"]["var"].sum(1)
    control = controls.stored(model)["single_control"].params
    dark = variances[np.argmax(results["usage"]["dark"])]
    assert 10 * dark < control["stats"]["body"]["block0"]["var"].sum()
    assert "6 cluster supervised" in summarize(results)


def test_devices_gather_the_cluster_batches_that_the_host_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("TSA_JAX_FEED", "resident")
    folder = write_classes(tmp_path, {f"c{i}": i for i in range(16)}, range(4))
    tasks = tsa_jax.data.ImageTasks(
        tsa_jax.data.load_dataset(folder, image_size=4), ways=2, queries=1
    )
    classes, indices = tasks.classes("train", np.arange(8)), np.arange(jax.local_device_count())
    images = ClusterImages(tasks.datasets, classes, np.arange(8) % 2, batch=4)
    feed, expected = Feed(images, "train"), images.sample("train", indices)
    assert feed.mode == "resident" and set(expected.cluster) == {0, 1}
    found = jax.tree.map(lambda x: np.asarray(x)[:, 0], feed(indices[:, None]))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_the_control_shares_every_weight_and_tsa_none(mixture):
    model = open_trained(mixture[0], {})
    control = controls.stored(model)["control"].params
    np.testing.assert_array_equal(control.centroids, model.params.centroids)
    for params, is_shared in ((control, True), (model.params, False)):
        stack = params.initializations
        early, late = stack["weights"]["body"]["block0"], stack["weights"]["head"]["block1"]
        assert not np.array_equal(
            early["kernel"][0], params.reference["weights"]["body"]["block0"]["kernel"]
        )
        assert {np.array_equal(*x) for x in (*early.values(), *late.values())} == {is_shared}
        dark, bright = np.sort(stack["stats"]["body"]["block0"]["var"].sum(1))
        assert 20 * dark < bright


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curves")
    return folder, tsa_jax.run(folder, dataset="regression", controls="wide,random", **CURVES)


def test_the_wide_control_is_just_as_large_as_all_clusters_and_takes_all_steps(curves):
    folder, results = curves
    model = open_trained(folder, {})
    wide = controls.stored(model)["control"]
    assert results["control"]["kind"] == "wide"
    assert (steps_of(folder, "control_meta"), steps_of(folder, "control")) == ([1, 2], [1, 2, 3])
    assert size(model.params.initializations) == 3 * 61  # h² + 4h + 1 weights.
    assert wide.plan.config.hidden == (12, 12) and size(wide.params) == 193  # 11 gives 166.


def test_the_wide_control_has_tsas_settings_and_schedule_in_every_phase(tmp_path, monkeypatch):
    """Nothing is trained: each phase only says how it would be."""
    loops, annealed = [], set()

    def train(update, params, tasks, *, steps, schedule, first_task, validations, label, **_):
        loops.append((label, steps, schedule(np.arange(steps)).tolist(), first_task, validations))
        return params

    def method(network, loss_fn, *, steps, **_):  # MAML++ anneals its loss over a share of these.
        annealed.add(steps)
        return tsa_jax.learners.maml(network(1), loss_fn, inner_steps=0)

    rates, optimizer = [], optimizers.optimizer
    monkeypatch.setattr(loop, "train", train)
    monkeypatch.setattr(optimizers, "optimizer", lambda c, x: rates.append(x) or optimizer(c, x))
    settings = {"steps": 7, "cluster_steps": 3, "clusters": 2, "cluster_tasks": 4, "hidden": 2}
    settings |= {"schedule": "linear", "outer_lr": 0.02, "cluster_lr": 0.005, "episodes": 2}
    tsa_jax.run(tmp_path, method=method, tsa=True, controls="wide", **settings)
    assert ["control" in label for label, *_ in loops] == [False, False, True, True]
    assert [x[1:] for x in loops[2:]] == [x[1:] for x in loops[:2]]
    assert rates == [0.02, 0.005] * 2 and annealed == {7}


def test_a_wide_control_does_not_go_on_from_work_that_had_another_start(curves, tmp_path):
    folder = shutil.copytree(curves[0], tmp_path / "run")
    for name in ("results.json", "control.safetensors", "control_first_phase.safetensors"):
        (folder / name).unlink()
    (folder / "checkpoints/control/3").rename(folder / "checkpoints/control/5")
    with open(folder / "metrics.jsonl", "a") as log:
        log.write('{"phase": "control", "step": 5, "loss": 1.0}\n')
    again = tsa_jax.run(folder, dataset="regression", controls="wide,random", **CURVES)
    assert again["control"] == curves[1]["control"] and steps_of(folder, "control") == [1, 2, 3]


def test_the_random_control_sends_every_family_to_every_cluster(curves):
    model = open_trained(curves[0], {})
    plan, params, _ = controls.stored(model)["random_control"]
    tasks = RegressionTasks()
    found = tsa_jax.evaluate(plan.learner_for(params), params, tasks, plan.problem.metric_fn)
    for family in range(3):
        assert np.bincount(found.clusters[family::3]) == pytest.approx([200] * 3, abs=45)


def test_every_control_is_scored_again_and_reported(curves, tmp_path):
    folder, results = curves
    again = scoring.run_evaluation(folder)
    assert (again["control"], again["baselines"]) == (results["control"], results["baselines"])
    write_report([str(folder)], str(tmp_path / "report.html"))
    assert "random" in (tmp_path / "report.html").read_text().lower()


def test_the_verdict_is_against_the_best_control(curves):
    results = curves[1]
    random = results["baselines"]["random_control"]
    beaten, winning = ({"difference": x, "difference_ci95": 0.1} for x in (-1, 1))
    results = results | {"control": results["control"] | beaten}
    text = summarize(results | {"baselines": {"random_control": random | winning}})
    assert "Clustering hurt" in text and "`random`" in text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"controls": "wider"}, "one of: shared"),
        ({"controls": ""}, "one or more"),
        (
            {"controls": "wide", "network": lambda outputs: tsa_jax.models.MLP((3,), outputs)},
            "neither",
        ),
        ({"shared_blocks": 1}, "--shared_blocks=1 has been removed"),
        ({"recluster": True}, "--recluster=true has been removed"),
        ({"inner_loss": "held_out"}, "--head=prototype"),
    ],
)
def test_what_cannot_be_trained_is_refused_at_the_start(tmp_path, settings, cause):
    with pytest.raises(tsa_jax.UserError, match=cause):
        tsa_jax.run(tmp_path / "run", **CURVES | settings)
    assert not (tmp_path / "run").exists()


def test_without_stored_statistics_the_shared_control_is_the_single_one():
    plan, _ = presets.resolve({"controls": "shared,single"})
    assert controls.kinds(plan) == {"control": "single"}
