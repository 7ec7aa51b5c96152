"""Damaged or misarranged files are reported by name, and leave nothing in the cache."""

import pickle
import zipfile

import numpy as np
import pytest

from tests.data.helpers import PIXELS, layout, python2, tarred, write, zipped
from tsa_jax.core.errors import UserError
from tsa_jax.data import load_dataset
from tsa_jax.data.images import pictures
from tsa_jax.data.readers import archives
from tsa_jax.io.files import cache_root

GOOD = layout("{split}/{name}/{file}")
PNG = GOOD["val/cat/cat_0.png"]
PAGE = b"<html><body>Quota exceeded</body></html>"
ARRAYS = python2({"data": PIXELS["ant"], "labels": [4, 5]})


def refused(path, message):
    with pytest.raises(UserError, match=message) as error:
        load_dataset(path)
    assert "\n" not in str(error.value)
    assert all(p.suffix == ".lock" for p in cache_root().rglob("*") if p.is_file())


FOLDERS = {
    r"train/ant/x.png is damaged.*Also unreadable: .*cat/y.jpg": GOOD
    | {"train/ant/x.png": PNG[:99], "val/cat/y.jpg": b""},
    r"IMG_1.HEIC is not an image": GOOD | {"val/cat/IMG_1.HEIC": b"\0\0\0\x18ftypheic"},
    r"val has class folders with no images: owl": GOOD | {"val/owl/.keep": b""},
    r"more than one split: ant \(test, train\)": GOOD | {"test/ant/1.png": PNG},
    r"no class folders with images": {"1.png": PNG, "2.png": PNG},
    r"split folders but no class folders": {"train/1.png": PNG, "test/2.png": PNG},
    r"a_train.pkl is cut off": {"a_train.pkl": ARRAYS[:3000]},
    r"a_train.pkl is a web page": {"a_train.pkl": PAGE},
    r"holds the keys x, y, where data and labels": {"train.pkl": pickle.dumps({"x": 1, "y": 2})},
    r"other kinds of values": {"val.pkl": python2({"image_data": [], "class_dict": [1]})},
    r"2 images for 1 labels": {"train.pkl": python2({"data": PIXELS["ant"], "labels": [0]})},
    r"more than one split: 005": {
        "train.pkl": ARRAYS,
        "val.pkl": python2({"data": PIXELS["ant"], "labels": [5, 6]}),
    },
    r"Put val_images_png.pkl or val_images.npz": {"val_labels.pkl": python2({"labels": [0]})},
    r"val_images.npz has no labels": {"val_images.npz": b"PK"},
    r"Cannot read .*val_images.npz": {
        "val_labels.pkl": python2({"labels": [0]}),
        "val_images.npz": zipped({"images.npy": bytes(99)})[:50],
    },
    r"lacks CIFAR-100's test, meta": {"cifar-100-python/train": ARRAYS},
    r"several tables of labels: a.csv, b.csv": {
        "1.png": PNG,
        **dict.fromkeys(["a.csv", "b.csv"], "path,label\n1.png,cat"),
    },
}


@pytest.mark.parametrize("message", FOLDERS)
def test_bad_folders(tmp_path, message):
    refused(write(tmp_path, FOLDERS[message]), message)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


ARCHIVES = [
    (b"", "is empty"),
    (PAGE, "is a web page"),
    (b"Rar!\x1a\x07", "is not a zip or tar archive"),
    (zipped(GOOD)[:-200], "is cut off"),
    (tarred(GOOD)[:5000], "is cut off"),
    (tarred(GOOD)[:4096], "is cut off"),  # Exactly at the end of the first member.
    *[(tarred(GOOD, kind)[:-9], "is cut off") for kind in ("gz", "bz2", "xz")],
    (flipped(tarred(GOOD, "gz"), 9000), "is cut off or damaged"),
    (flipped(zipped(GOOD, zipfile.ZIP_STORED), 500), "test/fox/fox_3.png: Bad CRC"),
    (zipped(GOOD | {"../outside.png": PNG}), "leads out of the archive"),
    (tarred(GOOD | {"train/../../outside.png": PNG}), "leads out of the archive"),
]


@pytest.mark.parametrize(("data", "message"), ARCHIVES, ids=range(len(ARCHIVES)))
def test_bad_archives(tmp_path, data, message):
    refused(write(tmp_path, {"in/pets.zip": data}) / "in/pets.zip", f"pets.zip.*{message}")
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "pets.zip"]


@pytest.mark.parametrize("pack", [zipped, lambda files: tarred(files, "gz")])
def test_an_archive_that_expands_past_the_limit(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "SMALL_BYTES", 2**20)
    write(tmp_path, {"big.zip": pack({"a/1.png": bytes(2**22)})})
    refused(tmp_path / "big.zip", "big.zip unpacks to more than")


def test_an_image_file_past_the_limit(tmp_path):
    with open(write(tmp_path, GOOD) / "val/cat/huge.tif", "wb") as file:
        file.truncate(pictures.MAX_FILE_BYTES + 1)
    refused(tmp_path, "huge.tif is 1,024 MiB, over the limit")


def test_a_broken_link_is_named_and_a_loop_is_harmless(tmp_path):
    (write(tmp_path, GOOD) / "val/cat/up").symlink_to(tmp_path)
    (tmp_path / "val/cat/gone.png").symlink_to(tmp_path / "nowhere")
    refused(tmp_path, "Cannot read .*gone.png")
    (tmp_path / "val/cat/gone.png").unlink()
    np.testing.assert_array_equal(load_dataset(tmp_path)[0].images("val", "cat"), PIXELS["cat"])


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "as a CSV"), ("a.png", "one image")])
def test_a_file_that_is_no_dataset(tmp_path, name, message):
    refused(write(tmp_path, {name: PNG}) / name, message)
