"""`predict` and `evaluate` with no run, mostly on a tiny network that tells colours apart."""

import csv
import json
import re
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import tsa_jax
from tests.frozen_toys import write_checkpoint
from tsa_jax.cli.main import main
from tsa_jax.data.images.photos import Photos, fitted_shape
from tsa_jax.data.images.queries import as_examples
from tsa_jax.learners.leave_one_out import LeaveOneOut
from tsa_jax.pipeline.pretrained import classifier as module

COLOURS = {"=red": (200, 40, 40), "<b>green": (40, 200, 40), "blue": (40, 40, 200)}


def picture(colour, seed):
    rng = np.random.default_rng(seed)
    noise = rng.integers(-30, 30, (*rng.integers(30, 90, 2), 3)) + rng.integers(-10, 10, 3)
    return (COLOURS[colour] + noise).astype(np.uint8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`examples/` has five of each colour, and one more red that is filed as blue."""
    root = tmp_path_factory.mktemp("photos")
    write_checkpoint(root / "net", 0)
    (root / "new").mkdir()
    for c, colour in enumerate(COLOURS):
        (root / "examples" / colour).mkdir(parents=True)
        for i in range(5):
            Image.fromarray(picture(colour, 10 * c + i)).save(root / f"examples/{colour}/{i}.png")
        Image.fromarray(picture(colour, 100 + c)).save(root / "new" / f"{c}.png")
    Image.fromarray(picture("=red", 99)).save(root / "examples/blue/stray.png")
    return root


@pytest.fixture(scope="module")
def classifier(root):
    return tsa_jax.Classifier(root / "examples", network=root / "net", image_size=32)


def test_an_image_gets_one_answer_in_any_form_and_company(classifier, root):
    found = classifier.predict(root / "new")
    assert found.labels == list(COLOURS)
    np.testing.assert_allclose(found.probabilities.sum(1), 1, rtol=1e-5)
    crowd = [picture("blue", i) for i in range(70)] + [Image.open(root / "new/0.png")]
    among = classifier.predict(crowd)
    np.testing.assert_array_equal(among.probabilities[-1], found.probabilities[0])
    assert among.paths == [None] * 71
    assert found.top(1) == [[(x, p.max())] for x, p in zip(*found[:2], strict=True)]


def test_leave_one_out_names_the_stray(classifier):
    check = classifier.leave_one_out
    assert (check.right, check.tested) == (15, 16)
    ((name, label, likelier, _),) = check.suspects
    assert (name.endswith("stray.png"), label, likelier) == (True, "blue", "=red")


@pytest.mark.parametrize(("right", "tested"), [(0, 4), (15, 16), (25, 25)])
def test_the_interval_is_wilsons(right, tested):
    expected = stats.binomtest(right, tested).proportion_ci(method="wilson")
    assert LeaveOneOut(right, tested, (), ()).interval == pytest.approx(expected, abs=1e-4)


def test_two_classes_of_one_example_and_copies_that_vouch_for_nothing(root):
    support = {"r": [picture("=red", 0)] * 3, 7: picture("blue", 1)}
    classifier = tsa_jax.Classifier(support, network=root / "net", image_size=32)
    assert classifier.predict([picture("blue", 2), picture("=red", 3)]).labels == ["7", "r"]
    assert classifier.leave_one_out == (0, 0, ("r", "7"), ())


def test_every_unreadable_image_is_named_and_may_be_skipped(classifier, root, tmp_path):
    folder = shutil.copytree(root / "new", tmp_path / "new")
    for name in ("0a.jpg", "9.png"):
        (folder / name).write_bytes(b"\xff\xd8\xff")
    with pytest.raises(tsa_jax.UserError, match=r"(?s)2 of 5 images.*0a\.jpg.*9\.png"):
        classifier.predict(folder)
    found = classifier.predict(folder, skip_unreadable=True)
    assert [path.name for path in found.paths] == ["0.png", "1.png", "2.png"]
    assert (found.labels, len(found.skipped)) == (list(COLOURS), 2)
    with pytest.raises(tsa_jax.UserError, match=r"(?s)2 of the examples.*0a\.jpg"):
        tsa_jax.Classifier({"a": folder, "b": root / "new"}, network=root / "net")


def test_heic_opens(classifier, tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.fromarray(picture("blue", 5))).save(tmp_path / "IMG_1.HEIC")
    assert classifier.predict(tmp_path).labels == ["blue"]


def test_photos_keep_their_proportions_and_edges():
    assert fitted_shape(3000, 4000, 224, 14) == (196, 252)
    assert fitted_shape(32, 32, 224, 14) == (224, 224)
    for height, width in np.random.default_rng(0).integers(1, 5000, (300, 2)).tolist():
        rows, columns = fitted_shape(height, width, 224, 14)
        assert 0 < rows * columns <= 224**2
        if 1 / 3 < height / width < 3:
            assert rows / columns == pytest.approx(height / width, rel=0.15)
    wide = np.zeros((100, 400, 3), np.uint8)
    wide[:, :20] = 255
    (pixels,) = Photos(as_examples([wide]), 32, 8, None)
    assert (pixels.shape, pixels[:, 0].min(), pixels[:, -1].max()) == ((16, 64, 3), 255, 0)


def test_a_support_past_the_limit_is_refused_before_any_work(root, monkeypatch):
    monkeypatch.setattr(module, "MAX_PAIRS", 47)
    with pytest.raises(tsa_jax.UserError, match="16 examples times 3 classes is over the limit"):
        tsa_jax.Classifier(root / "examples", network="nowhere")


def test_the_command_writes_top_labels_and_a_sheet(root, monkeypatch, capsys):
    monkeypatch.chdir(root)
    line = "predict --support=examples --network=net --image_size=32 new --top=9 --none_of_these"
    assert main([*line.split(), "--output=out.csv", "--sheet=out.html"]) == 0
    assert re.search(r"15 of 16 examples.*\n.*stray.png looks like =red", capsys.readouterr().out)
    header, *rows = csv.reader((root / "out.csv").read_text().splitlines())
    assert header[:3] + header[-2:] == ["path", "label", "probability", "label_4", "probability_4"]
    assert [row[1] for row in rows] == ["'=red", "<b>green", "blue"]
    for row in rows:
        assert "none of these" in row
        assert sum(map(float, row[2::2])) == pytest.approx(1, abs=1e-4)
    page = (root / "out.html").read_text()
    assert "<b>" not in page
    assert page.count("data:image/jpeg") == 4
    least_sure = [row[0] for row in sorted(rows, key=lambda row: float(row[2]))]
    assert re.findall('<figure title="(.*?)"', page) == ["examples/blue/stray.png", *least_sure]
    assert main([*line.split(), "--output=out.csv", "--sheet=out.html", "--top=0"]) == 1
    assert "--top" in capsys.readouterr().err  # Its own files would have been replaced.


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --support=examples new --sheet=new/0.png", "would overwrite"),
        ("predict --support=examples new --sheet=a --output=a", "would overwrite"),
        ("predict --support=examples new --bn_mode=support", "needs --workdir"),
        ("predict --support=examples new --workdir=", "Give one of --workdir"),
        ("predict --support=examples new --workdir=x --none_of_these", "without --workdir"),
        ("predict --support=examples new --network=conv4", "neither a pretrained network"),
        ("predict --support=examples new --network=net --image_size=4", "must be from 8"),
        ("predict --support=examples nowhere", "nowhere does not exist"),
        ("predict --support=known.csv new.csv", "need a trained model"),
        ("evaluate --network=net", "--dataset="),
        ("evaluate --network=net --dataset=regression", "takes images"),
        ("evaluate --network=net --dataset=examples --test_steps=3", "is for a trained model"),
        ("evaluate --network=net --dataset=examples --ways=3 --image_size=32", "--all_test"),
    ],
)
def test_mistakes_are_named(root, monkeypatch, capsys, line, message):
    monkeypatch.chdir(root)
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err


def test_evaluate_scores_a_network_with_no_run(root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(root / "examples", "clean", ignore=shutil.ignore_patterns("stray.png"))
    for i in range(15):
        (tmp_path / f"noise/{i % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture("blue", i)).save(f"noise/{i % 3}/{i}.png")
    line = "evaluate --dataset=clean,noise --all_test --ways=3 --shots=2 --image_size=32"
    assert (
        main([*line.split(), f"--network={root / 'net'}", "--episodes=50", "--output=r.json"]) == 0
    )
    results = json.loads((tmp_path / "r.json").read_text())
    clean, noise = results["by_domain"].values()
    assert clean["mean"] == 1
    assert 0.1 < noise["mean"] < 0.55
    assert 1 / 3 < noise["confidence"] < clean["confidence"] <= 1
    assert (len(results["per_episode"]), results["config"]["queries"]) == (100, 3)
    assert f"{100 * noise['confidence']:.2f}" in capsys.readouterr().out
    assert results["confidence"] == pytest.approx((clean["confidence"] + noise["confidence"]) / 2)


@pytest.mark.slow
def test_real_birds_are_told_apart_and_from_a_flower(pretrained, real_data, tmp_path):
    pretrained("dinov2_small")
    zipfile.ZipFile(real_data / "bird_photos.zip").extractall(tmp_path)
    with zipfile.ZipFile(real_data / "flowers.zip") as flowers:
        flower = flowers.read(max(flowers.namelist()))
    files = {x.name: sorted(x.iterdir()) for x in sorted((tmp_path / "bird_photos").iterdir())[:3]}
    classifier = tsa_jax.Classifier({name: paths[:2] for name, paths in files.items()})
    found = classifier.predict([*(x[2] for x in files.values()), flower], none_of_these=True)
    assert found.labels == [*files, "none of these"]
