import concurrent.futures
import io
import os
import pickle
import shutil
import threading
import tracemalloc

import numpy as np
import pytest

from tests.data.helpers import PIXELS, ROWS, assert_standard, encode, layout, python2, write
from tsa_jax.core.errors import UserError
from tsa_jax.data import load_dataset
from tsa_jax.data.images import cache
from tsa_jax.data.readers import layouts
from tsa_jax.io.files import cache_root


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "photos", layout("{split}/{name}/{file}"))


@pytest.fixture
def reads(monkeypatch):
    """Grows by one each time a source is read."""
    calls, read = [], layouts.read
    monkeypatch.setattr(layouts, "read", lambda *args: calls.append(args) or read(*args))
    return calls


def cache_files():
    return sorted(path for path in cache_root().rglob("*.*") if path.suffix != ".lock")


def test_images_are_decoded_once_and_outside_the_data(photos, reads):
    before = sorted(photos.parent.rglob("*"))
    load_dataset(photos)
    assert sorted(photos.parent.rglob("*")) == before
    write(photos, {"val/.DS_Store": "x"})
    assert_standard(*load_dataset(photos))
    assert len(reads) == len(cache_files()) == 1
    assert load_dataset(photos, image_size=8)[0].images("val", "cat").shape[1:] == (8, 8, 3)


def test_a_changed_source_is_decoded_again_while_the_old_stays_readable(photos):
    (old,) = load_dataset(photos)
    write(photos, {"val/cat/cat_0.png": encode(PIXELS["ant"][0])})
    (new,) = load_dataset(photos)
    np.testing.assert_array_equal(new.images("val", "cat")[0], PIXELS["ant"][0])
    assert_standard(old)
    (photos / "val/cat").rename(photos / "val/cow")
    (renamed,) = load_dataset(photos)
    assert len({old.fingerprint, new.fingerprint, renamed.fingerprint}) == 3
    assert len(cache_files()) == 1


def test_images_named_by_a_csv_are_watched(tmp_path, photos):
    rows = "".join(f"photos/{s}/{n}/{f},{n},{s}\n" for s, n, f, _ in ROWS)
    table = write(tmp_path, {"a.csv": "path,label,split\n" + rows}) / "a.csv"
    assert_standard(*load_dataset(table))
    write(photos, {"val/cat/cat_0.png": encode(PIXELS["ant"][0])})
    np.testing.assert_array_equal(load_dataset(table)[0].images("val", "cat")[0], PIXELS["ant"][0])


def test_the_fingerprint_ignores_place_and_time(tmp_path, photos):
    copy = shutil.copytree(photos, tmp_path / "elsewhere")
    os.utime(copy / "val/cat/cat_0.png", (0, 0))
    assert load_dataset(copy)[0].fingerprint == load_dataset(photos)[0].fingerprint


@pytest.mark.parametrize("keep", [0, 5000, -3])
def test_a_cut_off_cache_is_rebuilt(photos, keep):
    load_dataset(photos)
    (path,) = cache_files()
    path.write_bytes(path.read_bytes()[:keep])
    assert_standard(*load_dataset(photos))


def test_a_cache_with_a_zeroed_block_is_rebuilt(photos):
    load_dataset(photos)
    (path,) = cache_files()
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    assert_standard(*load_dataset(photos))


def test_simultaneous_loads_build_once(photos, reads):
    start = threading.Barrier(4)

    def load(_):
        start.wait()
        return load_dataset(photos)[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(load, range(4)):
            assert_standard(dataset)
    assert len(reads) == 1


def test_a_full_disk_is_explained_and_leaves_no_draft(photos, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.os, "fsync", full)
    with pytest.raises(UserError, match=r"No space left on device.*TSA_JAX_CACHE"):
        load_dataset(photos)
    assert cache_files() == []


@pytest.mark.parametrize("kind", ["python2", "protocol2", "protocol5", "npz"])
def test_pixels_never_gather_on_the_heap(tmp_path, photos, kind):
    images, labels = np.zeros((200, 192, 192, 3), np.uint8), list(range(200))
    if kind == "npz":
        np.savez(buffer := io.BytesIO(), images=images)
        files = {"val_images.npz": buffer.getvalue(), "val_labels.pkl": python2({"labels": labels})}
    else:
        dump = python2 if kind == "python2" else lambda value: pickle.dumps(value, int(kind[-1]))
        files = {"val.pkl": dump({"data": images, "labels": labels})}
    write(tmp_path / "big", files)
    load_dataset(photos)  # Imports what is imported lazily.
    tracemalloc.start()
    try:
        (dataset,) = load_dataset(tmp_path / "big", image_size=192)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert dataset.size("val") == 200 and peak < images.nbytes / 4
