"""Runs that train low-rank adapters inside a pretrained network, and runs that extend them."""

import json
import shutil
from functools import partial

import jax
import numpy as np
import pytest

import tsa_jax
from tests.frozen_toys import CHECKPOINT, STORED, labelling, write_checkpoint, write_domain
from tsa_jax import Batch, UserError
from tsa_jax.data.images.unequal_queries import UnequalQueries
from tsa_jax.io.model_file import read_model
from tsa_jax.learners import fallback
from tsa_jax.learners.lora_head import prototype_loss
from tsa_jax.pipeline import exporting, presets, scoring, trained
from tsa_jax.pipeline.pretrained import lora_phase, predict_scoring, tuning
from tsa_jax.pipeline.pretrained.run_tuning import RunTuner
from tsa_jax.report import write_report
from tsa_jax.report.summary import summarize
from tsa_jax.training.evaluation import measure
from tsa_jax.training.inference import answer

pytestmark = pytest.mark.slow

TASKS = {"ways": 3, "shots": 1, "queries": 3, "episodes": 24, "val_episodes": 24}
BUDGET = {"cluster_tasks": 24, "cluster_steps": 0, "lora_steps": 40, "checkpoint_every": 20}
SMALL = {"network": CHECKPOINT, "image_size": 8, "adapter_rank": 2, "lora_rank": 2, "clusters": 2}
SMALL |= {"inner_steps": 1, **TASKS, **BUDGET}


@pytest.fixture(scope="module", autouse=True)
def no_curves(small_blocks):
    with pytest.MonkeyPatch.context() as patch:  # They are two more programs to compile.
        patch.setattr("tsa_jax.pipeline.diagnostics.inner_curves", lambda *_, **__: None)
        yield


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    folder = tmp_path_factory.mktemp("domains")
    return [write_domain(folder, name) for name in ("red", "green", "blue")]


@pytest.fixture(scope="module")
def run(domains, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("lora")
    return workdir, tsa_jax.run(workdir, dataset=domains[:2], control=True, **SMALL)


@pytest.fixture(scope="module")
def extended(run, domains, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("extended")
    settings = {"extend": run[0], "dataset": domains[2], "clusters": 1, **TASKS, **BUDGET}
    return workdir, tsa_jax.run(workdir, **settings)


def with_share(params, share):
    parts = [x._replace(share=np.float32(share)) for x in fallback.learned_parts(params)]
    return fallback.without_fallback(fallback.with_learned_parts(params, parts))


def test_the_prototype_loss_classifies_each_example_without_itself():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(9, 5)), np.array([0, 0, 1, 1, 1, 2, 2, 0, 2])
    rows, losses = features / np.linalg.norm(features, axis=1, keepdims=True), []
    rows = (rows - rows.mean(0)) / np.linalg.norm(rows - rows.mean(0), axis=1, keepdims=True)
    for i, row in enumerate(rows):
        means = np.stack([rows[(labels == c) & (np.arange(9) != i)].mean(0) for c in range(3)])
        logits = 10 * means @ row / np.linalg.norm(means, axis=1)
        losses.append(np.log(np.exp(logits).sum()) - logits[labels[i]])
    assert prototype_loss(features, np.eye(3)[labels]) == pytest.approx(np.mean(losses), rel=1e-4)


def test_a_group_holds_two_images_of_distinct_classes_of_its_clusters_dataset(domains):
    plan, data = presets.resolve({"dataset": domains[:2], **SMALL})
    tasks = data.tasks(plan.config)
    shares = np.repeat([[0, 1], [1, 0]], 12, axis=1) / 12
    groups = lora_phase._Groups(tasks, shares, 2).sample("train", np.arange(6))
    row_of = {x.tobytes(): row for row, x in enumerate(tasks.features("train")["tokens"])}
    for tokens, cluster in zip(*groups, strict=True):
        rows = np.array([row_of[x.tobytes()] for x in tokens])
        classes = rows.reshape(10, 2) // 5
        assert len(set(rows)) == 20 and len(set(classes[:, 0])) == 10
        assert (classes[:, 0] == classes[:, 1]).all() and (classes // 12 != cluster).all()
    assert groups.adapter.tolist() == [0, 1] * 3


def test_by_default_each_cluster_trains_its_own_adapters_inside_the_network(run, domains):
    assert run[1]["config"]["adapted_blocks"] == 2  # The toy network has no third.
    lines = map(json.loads, (run[0] / "metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if line["phase"] == "tsa_lora"]
    assert len(losses) == 40 and np.mean(losses[-10:]) < 0.9 * np.mean(losses[:5])
    first, second = fallback.learned_parts(trained.open_trained(run[0], {}).params)
    assert len(first.lora) == 2 * 4
    for name, factors in first.lora.items():
        assert not np.allclose(factors["b"], second.lora[name]["b"])
    for domain in ("red", "green"):
        assert run[1]["baselines"]["frozen"]["by_domain"][domain]["difference"] > 0.2


def test_the_control_has_one_adapter_with_the_parameters_of_all(run):
    control = trained.open_trained(run[0], {}).open_phase("control.safetensors").params
    assert {len(factors["b"]) for factors in control.learned.lora.values()} == {4}
    sizes = run[1]["adapters"]
    assert sizes["parameters"] <= sizes["control_parameters"] < 1.1 * sizes["parameters"]


@pytest.mark.parametrize("changes", [{}, {"shots": 2, "min_ways": 2, "min_shots": 1}])
def test_scoring_from_cached_outputs_gives_the_logits_of_running_the_blocks(run, changes):
    model, _, tasks = trained.open_for_scoring(run[0], changes, "test")
    tasks = UnequalQueries(tasks, 2.0) if changes else tasks
    params, learner = with_share(model.params, 0.7), model.plan.learner_for(model.params)
    quick, clusters = measure(learner, params, tasks, lambda found, _: found.outputs, "test", 6)

    def plain(task):
        key, query = jax.random.key(0), task.query
        return answer(learner, params, key, task.support, query.inputs, query.mask).outputs

    stack = tasks.sample("test", np.arange(6))
    real = np.ones(quick.shape[:2], bool) if stack.query.mask is None else stack.query.mask
    assert "tokens" in stack.support.inputs and set(clusters) == {0, 1}
    np.testing.assert_allclose(quick[real], jax.jit(jax.vmap(plain))(stack)[real], atol=2e-3)


def test_an_export_labels_images_and_the_report_draws_the_phase(run, tmp_path):
    exporting.export(run[0], tmp_path / "model")
    model = tsa_jax.load(tmp_path / "model", network=CHECKPOINT)
    support, queries = labelling("green")
    found = model.predict(support, queries, adapt=False)
    encode = RunTuner(model, None).encode
    known = Batch(encode(np.concatenate(list(support.values()))), np.eye(3).repeat(2, 0))
    expected = jax.jit(partial(answer, model.learner))(
        model.params, jax.random.key(0), known, encode(np.stack(queries))
    )
    assert found.cluster == expected.cluster
    np.testing.assert_array_equal(found.probabilities.argsort(1), expected.outputs.argsort(1))
    write_report([run[0]], tmp_path / "report.html")
    assert "LoRA inside the network" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_steps_start_from_the_clusters_adapter_or_from_the_frozen_network(run, monkeypatch, caplog):
    model, starts, train = tsa_jax.load(run[0]), [], tuning.train_adapters

    def watched(blocks, each, *args, **options):
        starts.append(each[0])
        return train(blocks, each, *args, **options)

    monkeypatch.setattr(tuning, "train_adapters", watched)
    near = model.predict(*labelling("green"), adapt=True)
    own = fallback.learned_parts(model.params)[near.cluster].lora
    jax.tree.map(np.testing.assert_array_equal, starts[0], own)
    assert "25 gradient steps" in caplog.text
    assert model.predict(*labelling("blue"), adapt=True).cluster is None
    assert not any(factors["b"].any() for factors in starts[1].values())


def test_evaluate_scores_what_predict_does_beside_the_model_as_trained(run):
    results = predict_scoring.score_run(run[0], {"episodes": 3}, "test", False)
    # With one example a class and no steps, predict has nothing to add.
    assert results["per_episode"] == pytest.approx(run[1]["per_episode"][:6])
    assert results["baselines"]["as_trained"]["per_episode"] == run[1]["per_episode"][:6]
    assert "as predict" in summarize(results)


def test_timing_a_run_embeds_none_of_its_images(domains, tmp_path, monkeypatch):
    monkeypatch.setenv("TSA_JAX_CACHE", str(tmp_path / "cache"))
    found = tsa_jax.run(
        tmp_path / "run", dataset=domains[:2], dry_run=True, **SMALL | {"lora_steps": 1000}
    )
    assert min(found["estimated_seconds"][phase] for phase in ("embedding", "tsa_lora")) > 0
    assert not (tmp_path / "cache" / "features").exists()


def test_a_run_stopped_inside_the_lora_phase_resumes_to_the_same_model(run, domains, tmp_path):
    workdir = shutil.copytree(run[0], tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "tsa_lora" / "40")
    (workdir / "model.safetensors").unlink()
    tsa_jax.run(workdir, dataset=domains[:2], control=True, **SMALL)
    ours, theirs = (read_model(x / "model.safetensors").arrays for x in (workdir, run[0]))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_extending_keeps_the_old_clusters_and_their_scores(run, extended, domains):
    old, new = (read_model(x[0] / "model.safetensors").arrays for x in (run, extended))
    for name, array in old.items():
        kept = new[name] if name.startswith("reference") else new[name][:2]
        np.testing.assert_array_equal(kept, array)
    assert len(new["centroids"]) == 3 and extended[1]["usage"] == {"blue": [0, 0, 1]}
    assert extended[1]["baselines"]["frozen"]["difference"] > 0.2
    again = scoring.run_evaluation(extended[0], {"dataset": domains[:2]})
    assert again["per_episode"] == run[1]["per_episode"]


def test_a_run_from_scratch_can_be_extended_unless_it_has_no_centroids(domains, tmp_path):
    budget = {"cluster_tasks": 8, "cluster_steps": 2, "clusters": 1, "validations": 1, **TASKS}
    network = {"image_size": 8, "filters": 2, "depth": 1, "head": "linear", "warm_steps": 0}
    first = {"dataset": domains[0], "steps": 0, "inner_steps": 1, **network, **budget}
    tsa_jax.run(tmp_path / "old", **first)
    tsa_jax.run(tmp_path / "new", extend=tmp_path / "old", dataset=domains[1], **budget)
    old, new = (trained.open_trained(tmp_path / name, {}).params for name in ("old", "new"))
    jax.tree.map(np.testing.assert_array_equal, old.initialization(0), new.initialization(0))
    assert len(new.centroids) == 2
    single = tmp_path / "single"
    tsa_jax.run(single, dataset=domains[0], method="maml", steps=0, **network, **TASKS)
    with pytest.raises(UserError, match="routed to by their centroids"):
        tsa_jax.run(tmp_path / "other", extend=single, dataset=domains[1])


def test_extending_refuses_another_network_known_data_and_other_routes(
    run, extended, domains, tmp_path
):
    other = write_checkpoint(tmp_path / "other", seed=1)
    for source, changes, message in [
        (run, {"network": "resnet18"}, "--extend: .* has --network="),
        (run, {"network": other}, "has other weights"),
        (run, {"lora_rank": 3}, "has --lora_rank=2, not 3"),
        (run, {"dataset": domains[1:]}, "was trained on green already"),
        (extended, {"dataset": domains[0]}, "was trained on red already"),
        (run, {"inner_steps": 4}, "would answer differently"),
        (run, {"method": "maml"}, "--extend adds clusters"),
        (run, {"control": True}, "takes no --control"),
        (run, {"init_from": extended[0]}, "takes no --init_from"),
    ]:
        with pytest.raises(UserError, match=message):
            settings = {"dataset": domains[2], **TASKS, **changes}
            tsa_jax.run(tmp_path / "new", extend=source[0], **settings)
        assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("patched", "value", "message"),
    [
        ("tsa_jax.training.memory.on_host", 10_000, "GB in memory"),
        ("shutil.disk_usage", shutil.disk_usage(STORED)._replace(free=10_000), "TSA_JAX_CACHE"),
    ],
)
def test_tokens_that_do_not_fit_are_refused_before_embedding(
    domains, tmp_path, monkeypatch, patched, value, message
):
    monkeypatch.setenv("TSA_JAX_CACHE", str(tmp_path / "cache"))
    plan, data = presets.resolve({"dataset": domains[0], **SMALL})
    monkeypatch.setattr(patched, lambda *_: value)
    with pytest.raises(UserError, match=f"{message}.*--adapted_blocks=0"):
        data.tasks(plan.config)
    assert not (tmp_path / "cache" / "features").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapted_blocks": 3}, "more than the network's 2 blocks"),
        ({"adapted_blocks": 0}, "--lora_rank=2 would have no effect"),
        ({"signature_size": 8}, "needs --adapted_blocks=0"),
    ],
)
def test_what_cannot_work_is_refused(domains, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        tsa_jax.run(tmp_path / "run", **SMALL | {"dataset": domains[0]} | changes)
