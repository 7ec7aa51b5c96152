"""What `predict` learns from the examples beyond the last layer, and a classifier that is saved."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import log_loss

import tsa_jax
from tests.frozen_toys import CHECKPOINT, STORED, image
from tsa_jax.cli.main import main
from tsa_jax.io.model_file import read_model
from tsa_jax.learners.stacking import stack
from tsa_jax.models.pretrained.backbone import cell_means
from tsa_jax.models.pretrained.features import Extractor
from tsa_jax.models.pretrained.loading import open_pretrained
from tsa_jax.pipeline.pretrained import tuning

TOY = {"network": CHECKPOINT, "image_size": 8}
CLASSES = range(50, 54)


def examples(numbers=CLASSES, which=range(6)):
    """Classes that differ in where their colours are, which the toy's last layer hardly sees."""
    return {f"c{n}": [image("red", n, i) for i in which] for n in numbers}


QUERIES = np.concatenate(list(examples(which=range(20, 35)).values()))
TRUTH = np.repeat(list(examples()), 15)


def accuracy(classifier):
    return np.mean(classifier.predict(QUERIES).labels == TRUTH)


@pytest.fixture(scope="module")
def stepped():
    return tsa_jax.Classifier(examples(), adapt=True, **TOY)


@pytest.fixture
def steps(monkeypatch):
    """The list of the supports on which steps were taken. The steps themselves learn nothing."""
    taken = []

    def no_steps(found, start):
        taken.append(found)
        return [], np.zeros((len(found.labels), found.classes), np.float32)

    monkeypatch.setattr(tuning, "_take_steps", no_steps)
    return taken


def write(folder, support):
    for name, images in support.items():
        (folder / name).mkdir(parents=True)
        for i, pixels in enumerate(images):
            Image.fromarray(pixels).save(folder / name / f"{i}.png")


def test_stacking_finds_the_least_penalized_loss_and_ignores_a_misleading_score():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    scores = rng.normal(size=(3, 60, 3)) + np.array([1, 0.5, -1])[:, None, None] * np.eye(3)[labels]

    def loss(weights):
        logits = np.exp(np.tensordot(weights, scores, 1))
        total = log_loss(labels, logits / logits.sum(1, keepdims=True), normalize=False)
        return total + 0.01 * weights @ weights

    found = stack(scores, labels)
    assert found.weights[0] > found.weights[1] > found.weights[2] == 0
    assert found.loss == pytest.approx(loss(found.weights))
    assert all(found.loss < loss(np.abs(found.weights + x)) for x in rng.normal(0, 0.05, (50, 3)))


@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (3, 5), (1, 7)])
def test_the_coarse_map_is_the_mean_over_each_cells_area_and_ignores_padding(rows, columns):
    x = np.random.default_rng(0).normal(size=(rows, columns, 2))
    expected = x.repeat(4, 0).repeat(4, 1).reshape(4, rows, 4, columns, 2).mean((1, 3))
    padded = np.concatenate([x.reshape(-1, 2), np.full((9, 2), 100)])[None]
    found = cell_means(padded, np.array([[rows, columns]]), 4)
    np.testing.assert_allclose(found[0], expected.reshape(16, 2), atol=1e-5)


def test_other_layers_are_read_where_they_help(steps, monkeypatch):
    tuned = tsa_jax.Classifier(examples(), **TOY)
    assert "feature map" in tuned.report
    monkeypatch.setattr(tuning, "MOST_EXAMPLES", 0)
    plain = tsa_jax.Classifier(examples(), **TOY)
    assert plain.report == "" and accuracy(tuned) > accuracy(plain) + 0.15
    with pytest.raises(tsa_jax.UserError, match="--adapt takes at most 0 examples"):
        tsa_jax.Classifier(examples(), adapt=True, **TOY)


def test_steps_are_tried_only_on_hard_examples_and_kept_only_if_they_help(steps):
    easy = {tint: [image(tint, 0, i) for i in range(6)] for tint in ("red", "green", "blue")}
    assert tsa_jax.Classifier(easy, **TOY).report == "" and not steps
    alike = {name: [image("red", 0, 10 * i + j) for j in range(6)] for i, name in enumerate("abcd")}
    assert "steps" not in tsa_jax.Classifier(alike, adapt=False, **TOY).report and not steps
    guessing = tsa_jax.Classifier(alike, **TOY)
    assert len(steps) == 1 and "did not help" in guessing.report


def test_labels_without_signal_seldom_lead_it_to_other_layers(steps):
    network, used = TOY | {"network": open_pretrained(CHECKPOINT)}, 0
    for draw in range(20):
        classes = np.split(np.stack([image("red", 0, 24 * draw + i) for i in range(24)]), 4)
        found = tsa_jax.Classifier(dict(zip("abcd", classes, strict=True)), **network)
        used += "also uses" in found.report
    assert used <= 2


def test_an_adapter_never_trains_on_the_examples_that_test_it(monkeypatch):
    labels, seen = np.array([2, 2, 2, 2, 0, 1, 1]), {}
    tokens, tested = np.arange(7.0)[:, None], {}

    class Blocks:
        def model_of(self, start):
            return None

        def embed(self, adapter, tokens):
            return np.random.default_rng(0).normal(size=(7, 4))

    def train(blocks, starts, groups, **options):
        for rows, fold in zip(*groups.sample("train", np.arange(90)), strict=True):
            seen.setdefault(int(fold), set()).update(rows.ravel().astype(int))
        return starts

    def head(examples, name, features, mask, fit=tuning._head):
        tested[len(tested)] = set(np.flatnonzero(~mask))
        return fit(examples, name, features, mask)

    monkeypatch.setattr(tuning, "train_adapters", train)
    monkeypatch.setattr(tuning, "_head", head)
    tuning._take_steps(tuning.Examples(labels, 3, {}, lambda: tokens, Blocks()), {})
    assert sorted(row for rows in tested.values() for row in rows) == [0, 1, 2, 3, 5, 6]
    assert all(seen[fold] == set(range(7)) - tested[fold] for fold in range(3))


@pytest.mark.slow
def test_forced_steps_change_the_answers_whatever_the_order_of_the_examples(stepped):
    assert "25 gradient steps" in stepped.report
    found = stepped.predict(QUERIES)
    without = tsa_jax.Classifier(examples(), adapt=False, **TOY).predict(QUERIES)
    assert not np.allclose(found.probabilities, without.probabilities, atol=1e-2)
    backwards = {name: images[::-1] for name, images in reversed(examples().items())}
    again = tsa_jax.Classifier(backwards, adapt=True, **TOY).predict(QUERIES[7])
    np.testing.assert_allclose(again.probabilities[0, ::-1], found.probabilities[7], atol=1e-4)
    single = tsa_jax.Classifier(examples(which=[0]), adapt=True, **TOY)
    assert single.predict(image("red", 52, 0)).labels == ["c52"] and "steps" in single.report


@pytest.mark.slow
def test_a_saved_classifier_answers_as_it_did_without_learning_again(stepped, tmp_path, steps):
    stepped.save(tmp_path / "saved")
    loaded = tsa_jax.load(tmp_path / "saved", network=CHECKPOINT)
    before, after = (x.predict(QUERIES, none_of_these=True) for x in (stepped, loaded))
    np.testing.assert_array_equal(before.probabilities, after.probabilities)
    assert (loaded.report, loaded.leave_one_out) == (stepped.report, stepped.leave_one_out)
    assert not steps and str(CHECKPOINT).encode() not in (tmp_path / "saved").read_bytes()
    with pytest.raises(tsa_jax.UserError, match="as --network=FOLDER"):
        tsa_jax.load(tmp_path / "saved")


def test_a_stored_classifier_answers_as_it_did():
    loaded = tsa_jax.load(STORED / "classifier.safetensors", network=CHECKPOINT)
    expected = json.loads((STORED / "classifier_answers.json").read_text())
    np.testing.assert_allclose(loaded.predict(QUERIES[::6]).probabilities, expected, atol=5e-3)


def test_adding_examples_equals_giving_them_all_and_a_new_label_corrects_the_old(tmp_path):
    options = {"adapt": False, **TOY}
    first = examples(CLASSES[:3], range(3))
    first["c50"].append(image("red", 53, 0))  # A mistake, which the later examples correct.
    tsa_jax.Classifier(first, **options).save(tmp_path / "saved")
    grown = tsa_jax.load(tmp_path / "saved", network=CHECKPOINT)
    grown.add(examples(CLASSES[:3], range(3, 6))).add(examples(CLASSES[3:]))
    whole = tsa_jax.Classifier(examples(), **options)
    assert grown.classes == whole.classes and grown.leave_one_out.tested == 24
    np.testing.assert_array_equal(*(x.predict(QUERIES).probabilities for x in (grown, whole)))
    with pytest.raises(tsa_jax.UserError, match="leave only the class all"):
        grown.add({"all": np.concatenate(list(examples().values()))})
    assert grown.classes == whole.classes


def test_images_are_embedded_once_and_an_unwritable_cache_stops_nothing(tmp_path, monkeypatch):
    embedded, extract = [], Extractor.__call__

    def counting(extractor, images):
        embedded.extend(images)
        return extract(extractor, images)

    monkeypatch.setattr(Extractor, "__call__", counting)
    monkeypatch.setattr("tsa_jax.models.pretrained.feature_cache.free_bytes", lambda: 10**12)
    network = {**TOY, "network": open_pretrained(CHECKPOINT), "adapt": False}
    monkeypatch.setenv("TSA_JAX_CACHE", str(tmp_path))
    found = [tsa_jax.Classifier(examples(), **network).predict(QUERIES) for _ in range(2)]
    assert len(embedded) == 24 + 60
    (tmp_path / "file").touch()
    monkeypatch.setenv("TSA_JAX_CACHE", str(tmp_path / "file"))
    found.append(tsa_jax.Classifier(examples(), **network).predict(QUERIES))
    for other in found[1:]:
        np.testing.assert_array_equal(other.probabilities, found[0].probabilities)


def test_corrected_labels_can_be_given_back_and_the_classifier_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "examples", examples(CLASSES[:3], range(2)))
    write(tmp_path / "new", examples(which=range(10, 16)))
    predict = ["predict", f"--network={CHECKPOINT}"]
    first = [*predict, "--image_size=8", "--noadapt"]
    assert main([*first, "--support=examples", "new", "--output=out/labels.csv", "--top=2"]) == 0
    header, *rows = pathlib.Path("out/labels.csv").read_text().splitlines()
    rows = [row.split(",") for row in rows]
    for row in rows:
        row[1] = "none of these" if row[0].endswith("5.png") else row[0].split("/")[1]
    lines = [header.replace(",", ";"), *map(";".join, rows)]
    pathlib.Path("out/labels.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")

    assert main([*first, "--support=out/labels.csv", "--save=kept"]) == 0
    stored = read_model("kept").about
    assert stored["labels"] == [f"c{n}" for n in CLASSES for _ in range(5)]
    assert {name.count("/") for name in stored["names"]} == {1}
    assert main([*predict, "--model=kept", "--support=examples", "--save=kept"]) == 0
    assert len(read_model("kept").about["labels"]) == 26
    shutil.rmtree("examples")
    capsys.readouterr()
    assert main([*predict, "--model=kept", "new/c53/5.png"]) == 0
    assert "new/c53/5.png,c53," in capsys.readouterr().out
    for line, message in [
        ("predict --model=kept new --adapt", "cannot be changed in a saved classifier"),
        ("predict --support=new new --save=out/labels.csv", "would overwrite"),
        ("evaluate --model=kept", "is a saved classifier"),
        ("evaluate --network=resnet18 --adapt", "Add --as_predict"),
    ]:
        assert main(line.split()) == 1 and message in capsys.readouterr().err


def test_evaluate_scores_predict_beside_the_frozen_head(tmp_path, capsys, steps):
    write(tmp_path / "red", examples(which=range(10)))
    line = f"evaluate --network={CHECKPOINT} --dataset={tmp_path / 'red'} --all_test --image_size=8"
    line += f" --ways=4 --shots=6 --episodes=5 --output={tmp_path / 'r.json'}"
    found = []
    for extra in ("", " --as_predict"):
        assert main((line + extra).split()) == 0
        found.append(json.loads((tmp_path / "r.json").read_text()))
    head = found[1]["baselines"]["frozen"]
    assert head["per_episode"] == found[0]["per_episode"] and head["difference"] > 0.1
    assert f"{100 * head['difference']:+.2f}" in capsys.readouterr().out
