import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import tsa_jax
from tests.toys import class_image, write_classes
from tsa_jax.cli.main import main
from tsa_jax.pipeline.scoring import run_evaluation

pytestmark = pytest.mark.slow

SETTINGS = {"image_size": 8, "filters": 8, "depth": 2, "ways": 3, "shots": 2, "queries": 2}
SETTINGS |= {"warm_steps": 30, "steps": 2, "cluster_steps": 0, "inner_steps": 1, "clusters": 2}
SETTINGS |= {"cluster_tasks": 19, "episodes": 8, "validations": 1, "task_chunk": 1}
NEW = {"=SUM(A1)": 100, "café": 101, "cat, big": 102, "dog": 103}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    data = write_classes(folder / "data", {f"c{i}": i for i in range(16)}, range(6))
    tsa_jax.run(folder / "run", **SETTINGS | {"dataset": (str(data),)})
    return folder / "run"


def test_an_exported_model_labels_new_classes_without_its_run(run, tmp_path):
    model, output = tmp_path / "m.safetensors", tmp_path / "labels.csv"
    assert main(["export", f"--workdir={run}", f"--output={model}"]) == 0
    assert str(run.parent).encode() not in model.read_bytes()
    support = write_classes(tmp_path / "support", NEW, range(1))
    write_classes(support, {"dog": 103}, range(1, 4))  # 4 classes, of unequal size.
    unknown = write_classes(tmp_path / "unknown", NEW, range(10, 20))
    arguments = [f"--model={model}", f"--support={support}", f"--output={output}", str(unknown)]
    assert main(["predict", *arguments]) == 0
    with open(output, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["path", "label", "probability"] and len(rows) == 40
    assert {row["label"] for row in rows} == {"'=SUM(A1)", "café", "cat, big", "dog"}
    assert np.mean([row["label"].lstrip("'") == row["path"].split("/")[-2] for row in rows]) > 0.9

    predictor = tsa_jax.load(run)
    in_batch = predictor.predict(support, unknown)
    assert in_batch.cluster in (0, 1)
    assert in_batch.probabilities.max(1) == pytest.approx(
        [float(row["probability"]) for row in rows], abs=1e-6
    )
    for image in (in_batch.paths[37], Image.open(in_batch.paths[37]), class_image(103, 17)):
        alone = predictor.predict(support, image)
        np.testing.assert_array_equal(alone.probabilities[0], in_batch.probabilities[37])
    in_memory = {name: [class_image(number, 0)] for name, number in NEW.items()}
    in_memory["dog"] = np.stack([class_image(103, i) for i in range(4)])
    same = predictor.predict(in_memory, unknown)
    np.testing.assert_allclose(same.probabilities, in_batch.probabilities, atol=1e-6)


def test_bad_input_to_predict_is_named(run, tmp_path):
    predictor, image = tsa_jax.load(run), class_image(0, 0)
    (tmp_path / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    for support, images, cause in (
        ({"a": [image]}, image, "at least 2"),
        ({"a": [image], "b": []}, image, "no images: b"),
        ({"a": [image], "b": [image]}, [], "no images"),
        ({"a": [image], "b": [tmp_path / "broken.png"]}, image, "broken.png"),
    ):
        with pytest.raises(tsa_jax.UserError, match=cause):
            predictor.predict(support, images)
    with pytest.raises(tsa_jax.UserError, match="not a model"):
        tsa_jax.load(tmp_path / "broken.png")


def test_changed_data_is_refused_for_resuming_and_seen_classes_for_scoring(run, tmp_path):
    seen = {f"c{i}": i for i in range(16)}
    for split, classes in (("train", {"x": 50}), ("val", {"y": 51}), ("test", seen)):
        write_classes(tmp_path / "data" / split, classes, range(4))
    with pytest.raises(tsa_jax.UserError, match="trained on"):
        run_evaluation(run, {"dataset": (str(tmp_path / "data"),)})
    data = run.parent / "data"
    shutil.copy(data / "c0" / "0.png", data / "c0" / "extra.png")
    try:
        with pytest.raises(tsa_jax.UserError, match="have changed"):
            tsa_jax.run(run, **SETTINGS | {"dataset": (str(data),)})
    finally:
        (data / "c0" / "extra.png").unlink()


def blends(count):
    """Images halfway between two classes, on which no answer is near 0% or 100%."""
    return [class_image(100, 50 + i) // 2 + class_image(101, 50 + i) // 2 for i in range(count)]


def test_a_support_in_blocks_gives_the_whole_supports_answer(run, caplog):
    predictor = tsa_jax.load(run)
    support = {name: [class_image(NEW[name], i) for i in range(5)] for name in ("=SUM(A1)", "café")}
    whole, in_blocks = (predictor.predict(support, blends(6), block_size=x) for x in (None, 4))
    np.testing.assert_allclose(in_blocks.probabilities, whole.probabilities, atol=1e-4)
    assert in_blocks.cluster == whole.cluster and whole.probabilities.min() > 1e-3
    assert not caplog.text


def test_labels_that_carry_no_signal_give_probabilities_near_chance(run):
    predictor, rng = tsa_jax.load(run), np.random.default_rng(0)
    # The images are of two real classes, and each label has some of both.
    images = np.stack([class_image(100 + i % 2, i) for i in range(40)])
    confidence = []
    for _ in range(5):
        support = dict(zip("abcd", np.split(rng.permutation(images), 4), strict=True))
        confidence.append(predictor.predict(support, images[:2] ^ 1).probabilities.max(1))
    assert np.mean(confidence) < 0.25 + 0.05
