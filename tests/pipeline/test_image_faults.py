"""A model of 12-bit scans: what it refuses to be scored on, and how it reads what it labels."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tsa_jax
from tests.toys import class_image, write_classes
from tsa_jax.cli.main import main
from tsa_jax.data import dataset_from_arrays
from tsa_jax.data.images import leakage
from tsa_jax.data.images.queries import decode_queries
from tsa_jax.kinds.images import blocks, labelling
from tsa_jax.pipeline import presets, reuse
from tsa_jax.pipeline.trained import open_for_scoring

SETTINGS = {"method": "protonet", "image_size": 8, "filters": 8, "depth": 1, "ways": 2, "shots": 1}
SETTINGS |= {"steps": 0, "episodes": 2, "queries": 2, "task_chunk": 1}


def scan(number, example, gain=16):
    return class_image(number, example)[..., 0].astype(np.uint16) * gain


def scans(folder, classes, examples=range(4), gain=16):
    for name, number in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for example in examples:
            Image.fromarray(scan(number, example, gain)).save(folder / name / f"{example}.tif")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for split, first in (("train", 0), ("val", 2), ("test", 4)):
        scans(folder / "data" / split, {f"c{i}": i for i in (first, first + 1)})
    tsa_jax.run(folder / "run", dataset=folder / "data", **SETTINGS)
    assert main(["export", f"--workdir={folder / 'run'}", f"--output={folder / 'model'}"]) == 0
    return folder / "model"


@pytest.fixture(scope="module")
def predictor(model):
    return tsa_jax.load(model)


def test_training_classes_are_refused_under_any_name(model, tmp_path, capsys):
    scans(tmp_path / "other" / "test", {"x": 0, "y": 50})
    for source in (f"--model={model}", f"--workdir={model.parent / 'run'}"):
        assert main(["evaluate", source, f"--dataset={tmp_path / 'other'}"]) == 1
        assert "that the model was trained on, in data: x." in capsys.readouterr().err


def test_a_stray_training_image_is_counted_and_new_data_gets_no_line(model, tmp_path, caplog):
    changes = {"dataset": scans(tmp_path, {"x": 50, "y": 51, "z": 52}), "all_test": True}
    data = open_for_scoring(model, changes, "test")[1]
    assert data.labelled[0].classes("test") == ("x", "y", "z")
    assert "training images" not in caplog.text
    shutil.copy(model.parent / "data/train/c1/0.tif", tmp_path / "y/stray.tif")
    open_for_scoring(model, changes, "test")
    assert "flatter the score: y (1 of 5 checked)" in caplog.text


def test_a_run_remembers_the_data_of_the_run_that_it_started_from(model, tmp_path):
    scans(tmp_path / "new", {f"n{i}": 60 + i for i in range(6)})
    given = {"init_from": model.parent / "run", "dataset": tmp_path / "new", "method": "protonet"}
    plan, data = presets.resolve(SETTINGS | given)
    earlier = reuse.earlier_data(plan.config, data, tmp_path / "run")["earlier_data"]
    old = presets.resolve(SETTINGS | {"dataset": model.parent / "data/train", "all_test": True})[1]
    data.refuse_seen(earlier, ["test"])
    with pytest.raises(tsa_jax.UserError, match="trained on, in data: c0, c1"):
        old.refuse_seen(earlier, ["test"])


def test_a_sample_of_digests_still_finds_a_copy(monkeypatch):
    monkeypatch.setattr(leakage, "KEPT", 100)
    images = np.random.default_rng(0).integers(0, 256, (1500, 4, 4, 3), np.uint8)
    first = dataset_from_arrays(images, np.arange(1500) // 100, image_size=4)
    stored = leakage.digests(first)
    found = list(leakage.overlaps(stored, first, "train"))
    assert len(found) == len(first.classes("train")) and sum(x.leaked for x in found) == 100
    assert all(x.leaked == x.checked for x in found)
    assert not list(leakage.overlaps(stored, first, "test"))


def test_a_small_class_that_shrinks_every_task_is_named(tmp_path, caplog):
    settings = {"dataset": tmp_path, "image_size": 8, "ways": 2}
    write_classes(tmp_path, {f"c{i}": i for i in range(6)}, range(8))
    assert presets.resolve(settings)[0].config.queries == 3
    assert "small classes" not in caplog.text
    write_classes(tmp_path, {"rare": 9}, range(6))
    assert presets.resolve(settings)[0].config.queries == 1
    assert "not 3, because of small classes: rare (6 images)" in caplog.text


def test_predict_keeps_the_scale_of_training(predictor):
    def answers(convert, **options):
        support = {name: [convert(scan(i, 0, 4))] for i, name in enumerate("ab")}
        return predictor.predict(
            support, convert(scan(0, 1, 2) + scan(1, 1, 2)), **options
        ).probabilities

    np.testing.assert_array_equal(answers(lambda x: x), answers(lambda x: np.uint8(x >> 4)))
    brighter = answers(lambda x: np.uint8(x >> 2))
    np.testing.assert_array_equal(answers(lambda x: x, bit_depth=10), brighter)
    assert brighter.min() > 0 and not np.allclose(brighter, answers(lambda x: x), atol=0)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_bad_image_is_named_and_a_flag_labels_the_rest(model, tmp_path, capsys):
    support = scans(tmp_path / "support", {"a": 70, "b": 71}, range(1))
    new, output = scans(tmp_path, {"new": 71}, range(1, 9)) / "new", tmp_path / "answers.csv"
    bad = [new / f"{i}.tif" for i in (1, 4, 8)]
    for path in bad:
        path.write_bytes(path.read_bytes()[:20])
    command = [
        "predict",
        f"--model={model}",
        f"--support={support}",
        f"--output={output}",
        f"{new}",
    ]
    for flags, status in (([], 1), (["--skip_unreadable"], 0)):
        assert main(command + flags) == status and output.exists() == (status == 0)
        told = capsys.readouterr().err
        assert "3 of 8 images" in told and all(str(path) in told for path in bad)
    rows = [line.split(",")[:2] for line in output.read_text().splitlines()[1:]]
    assert rows == [[str(new / f"{i}.tif"), "b"] for i in (2, 3, 5, 6, 7)]


def test_a_support_too_large_to_hold_is_averaged_in_parts(model, monkeypatch, caplog):
    monkeypatch.setattr(labelling, "_INPUT_VALUES", 0)
    predictor, support = tsa_jax.load(model), {"a": [scan(70, 0), scan(70, 1)], "b": [scan(71, 0)]}
    images = [scan(70, 9, a) + scan(71, 9, 16 - a) for a in (10, 6)]
    parts = [{"a": [a], "b": support["b"]} for a in support["a"]]
    logs = np.mean([np.log(predictor.predict(x, images).probabilities) for x in parts], 0)
    found = predictor.predict(support, images, block_size=2)
    expected = np.exp(logs) / np.exp(logs).sum(1, keepdims=True)
    np.testing.assert_allclose(found.probabilities, expected, rtol=1e-4)
    assert found.labels == ["a", "b"] and "--block_size=3 uses it whole" in caplog.text


def test_transductive_answers_come_back_in_order_and_do_not_depend_on_it(model):
    support = {name: [scan(70 + i, 0)] for i, name in enumerate("ab")}
    images = np.stack([scan(70 + i // 8, i, 9) + scan(71 - i // 8, i, 7) for i in range(15)])
    predictor = tsa_jax.load(model, bn_mode="transductive")
    found = predictor.predict(support, images, block_size=8)
    ranks = blocks.content_ranks(decode_queries(list(images), 8, 12, skip=False).pixels)
    expected = np.zeros((15, 2))
    for rows in blocks.query_blocks(ranks, 8)[::-1]:  # One image is in both; the first counts.
        assert len(set(rows // 8)) == 2
        expected[rows] = predictor.predict(support, images[rows], block_size=8).probabilities
    np.testing.assert_array_equal(found.probabilities, expected)
    assert expected.min() > 0
    backwards = predictor.predict(support, images[::-1], block_size=8)
    np.testing.assert_array_equal(backwards.probabilities[::-1], expected)


@pytest.mark.parametrize("seed", range(5))
def test_every_block_has_every_class_and_every_image_has_a_block(seed):
    rng = np.random.default_rng(seed)
    counts, most = rng.integers(1, 200, rng.integers(2, 12)), int(rng.integers(4, 60))
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    rows = blocks.support_blocks(labels, most)
    assert rows.shape[1] <= max(most, len(counts)) and set(rows.ravel()) == set(range(len(labels)))
    assert all(len(set(labels[r])) == len(counts) and len(set(r)) == len(r) for r in rows)
