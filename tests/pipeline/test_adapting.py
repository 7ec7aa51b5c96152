"""A run over a frozen network, from folders of images to an export that labels new ones."""

import json
import shutil

import jax
import numpy as np
import pytest
from scipy import special

import tsa_jax
from tests.frozen_toys import CHECKPOINT, STORED, image, labelling, write_checkpoint, write_domain
from tsa_jax import UserError
from tsa_jax.io.model_file import read_model
from tsa_jax.learners.frozen_head import frozen_head
from tsa_jax.pipeline import exporting, presets, scoring, trained
from tsa_jax.pipeline.pretrained import adapter_recipe
from tsa_jax.report import write_report
from tsa_jax.report.summary import summarize

pytestmark = pytest.mark.slow

SMALL = {"network": CHECKPOINT, "image_size": 8, "ways": 3, "shots": 1, "queries": 3}
SMALL |= {"adapter_rank": 2, "clusters": 2, "cluster_tasks": 24, "inner_steps": 1, "meta_batch": 8}
SMALL |= {"cluster_steps": 10, "validations": 2, "checkpoint_every": 5}
SMALL |= {"episodes": 32, "val_episodes": 32, "adapted_blocks": 0}


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    folder = tmp_path_factory.mktemp("domains")
    return [write_domain(folder, name) for name in ("red", "green", "blue")]


@pytest.fixture(scope="module")
def run(domains, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("adapted")
    with pytest.MonkeyPatch.context() as patch:  # The curves are two more programs to compile.
        patch.setattr("tsa_jax.pipeline.diagnostics.inner_curves", lambda *_, **__: None)
        return workdir, tsa_jax.run(workdir, dataset=domains[:2], control=True, **SMALL)


def test_each_domain_gets_an_adapter_that_beats_the_frozen_network(run):
    results = run[1]
    assert sorted(results["usage"].values()) == [[0, 1], [1, 0]]
    assert results["adapters"]["used"] == [True, True]
    for domain in ("red", "green"):
        assert results["adapters"]["answered"][domain]["adapted"] > 0.8
        assert results["baselines"]["frozen"]["by_domain"][domain]["difference"] > 0.2


def test_the_frozen_baseline_is_the_head_on_the_same_episodes(run, domains):
    plan, data = presets.resolve({"dataset": domains[:2], **SMALL})
    head, tasks = frozen_head(), data.tasks(plan.config)

    def accuracy(task):
        logits = head.predict(head.adapt({}, None, task.support), task.query.inputs)
        return tsa_jax.accuracy(logits, task.query.targets)

    expected = jax.jit(jax.vmap(accuracy))(tasks.sample("test", np.arange(64)))
    np.testing.assert_allclose(run[1]["baselines"]["frozen"]["per_episode"], expected, atol=1e-6)


def test_the_control_has_the_steps_and_the_parameters_of_all_clusters(run):
    model = trained.open_trained(run[0], {})
    control = model.open_phase("control.safetensors").params
    # Five views of width 16, of which the map has four cells; their gates, and the sharpness.
    each_rank, rest = 5 * 16, 8 * 16 + 5 + 1
    ours, theirs = (
        adapter_recipe.trained_size(model.params.initializations),
        adapter_recipe.trained_size(control),
    )
    assert ours == 2 * (2 * each_rank + rest) <= theirs < ours + each_rank
    sizes = run[1]["adapters"]
    assert (sizes["parameters"], sizes["control_parameters"]) == (ours, theirs)
    lines = list(map(json.loads, (run[0] / "metrics.jsonl").read_text().splitlines()))
    for phase in ("tsa", "control"):
        assert [x["step"] for x in lines if x["phase"] == phase and "val" in x] == [0, 5, 10]


def test_a_domain_left_out_is_far_and_scores_as_the_frozen_network(run, domains, tmp_path):
    exporting.export(run[0], tmp_path / "model")
    changes = {"dataset": domains[2], "network": CHECKPOINT}
    results = scoring.run_evaluation(tmp_path / "model", changes)
    assert results["adapters"]["answered"] == {"blue": {"adapted": 0, "unchanged": 0, "far": 1}}
    assert results["per_episode"] == results["baselines"]["frozen"]["per_episode"]


def test_an_export_names_the_weights_and_holds_none(run, tmp_path):
    exporting.export(run[0], tmp_path / "model")
    stored, content = read_model(tmp_path / "model"), (tmp_path / "model").read_bytes()
    assert stored.about["task"]["notes"]["weights"]["sha256"] == run[1]["config"]["weights_sha256"]
    names = {name.rpartition(".")[2] for name in stored.arrays} - {"centroids", "log_sharpness"}
    assert names == {"centre", "directions", "gates", "mean", "variance", "reach", "active"}
    assert str(CHECKPOINT).encode() not in content
    with pytest.raises(UserError, match=r"SHA-256 \w{64} as --network=FOLDER"):
        tsa_jax.load(tmp_path / "model").predict(*labelling("red"))
    other = write_checkpoint(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="has other weights"):
        tsa_jax.load(tmp_path / "model", network=other).predict(*labelling("red"))


def test_a_stored_export_answers_as_it_did_and_says_when_a_task_is_far(caplog):
    model = tsa_jax.load(STORED / "export.safetensors", network=CHECKPOINT)
    expected = json.loads((STORED / "answers.json").read_text())
    near = model.predict(*labelling("red"))
    assert near.labels == ["c50", "c51", "c52"] and near.cluster == expected["cluster"]
    # The stored probabilities are from before calibration, which scales all logits by one factor.
    now, then = (np.log(x) for x in (near.probabilities, expected["probabilities"]))
    now, then = now - now.mean(1, keepdims=True), then - then.mean(1, keepdims=True)
    unscaled = special.softmax(now * np.linalg.norm(then) / np.linalg.norm(now), 1)
    np.testing.assert_allclose(unscaled, expected["probabilities"], atol=5e-3)
    assert "far from" not in caplog.text
    assert model.predict(*labelling("blue")).cluster is None
    assert "far from every cluster" in caplog.text


def test_an_adapters_confidence_is_its_accuracy_with_or_without_signal():
    model = tsa_jax.load(STORED / "export.safetensors", network=CHECKPOINT)
    images = np.stack([image("red", number, i) for number in (50, 51, 52) for i in range(13)])

    def answers(images):
        classes = np.split(images, 3)
        support = {name: x[:10] for name, x in zip("abc", classes, strict=True)}
        found = model.predict(support, [x[10:] for x in classes])
        assert found.cluster is not None  # An adapter answered, and not the frozen network.
        return found

    sound, rng = answers(images), np.random.default_rng(0)
    assert sound.labels == list("aaabbbccc") and sound.probabilities.max(1).mean() > 0.95
    guesses = [answers(rng.permutation(images)).probabilities.max(1) for _ in range(6)]
    assert np.mean(guesses) < 1 / 3 + 0.05


def test_a_run_stopped_halfway_resumes_to_the_same_adapters(run, domains, tmp_path, monkeypatch):
    workdir = shutil.copytree(run[0], tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "tsa" / "10")
    (workdir / "model.safetensors").unlink()
    monkeypatch.setattr(
        "tsa_jax.models.pretrained.features.Extractor.__call__", None
    )  # All are cached.
    tsa_jax.run(workdir, dataset=domains[:2], control=True, **SMALL)
    ours, theirs = (read_model(x / "model.safetensors").arrays for x in (workdir, run[0]))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    other = SMALL | {"network": write_checkpoint(tmp_path / "other", seed=1)}
    with pytest.raises(UserError, match="has other weights"):
        tsa_jax.run(workdir, dataset=domains[:2], control=True, **other)


def test_an_adapter_that_gains_nothing_is_not_used(tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (18, 1, 1, 1, 3))
    noise = np.random.default_rng(1).integers(0, 2, (18, 4, 8, 8, 3))
    pixels = np.uint8((colours + noise).clip(0, 255)).reshape(-1, 8, 8, 3)
    plain = tsa_jax.data.dataset_from_arrays(pixels, np.arange(72) // 4)  # Frozen, it gets all.
    settings = {
        "network": CHECKPOINT,
        "ways": 3,
        "shots": 1,
        "steps": 0,
        "lora_steps": 2,
        "episodes": 8,
        "val_episodes": 8,
    }
    results = tsa_jax.run(tmp_path, dataset=plain, method="protonet", **settings)
    assert results["adapters"]["used"] == [False]
    assert next(iter(results["adapters"]["answered"].values()))["adapted"] == 0
    assert results["mean"] == results["baselines"]["frozen"]["mean"] == 1


def test_summary_and_report_show_the_frozen_network(run, tmp_path):
    frozen = run[1]["baselines"]["frozen"]["by_domain"]["green"]
    write_report([run[0]], tmp_path / "report.html")
    for text in (summarize(run[1]), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert f"{100 * frozen['mean']:.2f} ± {100 * frozen['ci95']:.2f}" in text
        assert "far from all" in text and "Adapters in use: 2 of 2" in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "regression", "image_size": None}, "needs an image --dataset"),
        ({"warm_steps": 5}, "no warm start"),
        ({"routing": "soft"}, "by their features"),
        ({"fall_back": True}, "Leave out --fall_back"),
        ({"augment": "full"}, "no --augment"),
        ({"images_per_class": 3}, "Give --images_per_class=4"),
        ({"classes_per_split": 2}, "Give --classes_per_split=3"),
        ({"network": "conv4", "signature": "features"}, "need a pretrained --network"),
        ({"network": "dinov2_small", "weights": CHECKPOINT}, "has other weights"),
        ({"network": STORED}, "lacks config.json"),
    ],
)
def test_what_cannot_work_is_refused(domains, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        tsa_jax.run(tmp_path / "run", **SMALL | {"dataset": domains[0]} | changes)
    assert not (tmp_path / "run").exists()


def test_photos_that_may_be_mirrored_are_embedded_once():
    images = np.random.default_rng(0).integers(0, 256, (180, 8, 8, 3), np.uint8)
    labels = np.arange(180) % 15
    photos = tsa_jax.data.dataset_from_arrays(images, labels, name="photos", mirror=True)
    config = presets.resolve(SMALL | {"dataset": photos})[0].config
    assert (config.mirror_average, config.augment) == (False, "none")
