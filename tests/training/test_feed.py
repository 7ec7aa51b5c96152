"""Every feed mode gives the tasks of `sample`, which are those of the first release."""

import dataclasses
import gc
import hashlib

import jax
import numpy as np
import pytest

from tsa_jax.core import parallel, target
from tsa_jax.core.errors import UserError
from tsa_jax.data import ImageTasks
from tsa_jax.data.images.cluster_images import ClusterImages
from tsa_jax.data.images.dataset import StoredClass, assemble
from tsa_jax.data.images.episode_indices import ImageTransform
from tsa_jax.data.images.feature_episodes import FeatureTasks
from tsa_jax.data.images.labelled_batches import LabelledImages, PooledImages
from tsa_jax.training import batches, feed

SHAPE = {"ways": 3, "shots": 2, "queries": 3, "seed": 4}
INDICES = 2**31 + np.arange(48).reshape(8, 6)


def noise(seed, copies, **options):
    """Classes of unequal sizes, out of order. Every other one may hold copies."""
    rng, classes, first = np.random.default_rng(seed), [], 0
    counts = [6 + c % 4 for c in range(12)]
    pixels = rng.integers(0, 256, (sum(counts), 16, 16, 3), np.uint8)
    order = rng.permutation(len(pixels))
    for c, count in enumerate(counts):
        rows, first = order[first : first + count], first + count
        hashes = (rows + 1000 * seed).astype(np.uint64)
        if c % 2 and copies:
            pixels[rows[:2]], hashes[:2] = pixels[rows[2]], hashes[2]
        split = ("train", "train", "val", "test")[c // 3]
        classes.append(StoredClass(f"{c:02d}", split, rows, f"{seed}/{c}", hashes))
    return assemble(f"noise{seed}", pixels, classes, **options)


def embed(dataset, split):
    images = np.concatenate([dataset.images(split, name) for name in dataset.classes(split)])
    return {"row": np.float16(images[:, 0] / 7), "dot": np.float16(images[:, 1, 2])}


def mixture(copies):
    options = {"mirror": True}, {"rotations": True}, {"mirror": True, "rotations": True}
    return tuple(noise(seed, copies, **x) for seed, x in enumerate(options))


def released_sources(datasets):
    return {
        "none": (ImageTasks(datasets[0], **SHAPE), "train"),
        "flip_support": (ImageTasks(datasets, **SHAPE, augment="flip_support"), "train"),
        "full": (ImageTasks(datasets, **SHAPE, augment="full"), "train"),
        "test": (ImageTasks(datasets, **SHAPE, augment="full"), "test"),
        "labelled": (LabelledImages(datasets, batch=5, seed=4), "train"),
        "pooled": (PooledImages(datasets, np.array([0, 0, 7, 9, 40]), batch=5), "train"),
    }


DATASETS = mixture(copies=True)
CLASSES = np.array([[0, 7, -1], [7, 9, 40], [1, 9, 41]])
SOURCES = released_sources(DATASETS) | {
    "padded": (ImageTasks(DATASETS, **SHAPE, augment="full", min_ways=2, min_shots=1), "train"),
    "features": (FeatureTasks(DATASETS, embed, **SHAPE, min_shots=1), "val"),
    "clusters": (ClusterImages(DATASETS, CLASSES, np.array([0, 2, 2]), batch=5), "train"),
}
# What release 0.1.0 draws.
RELEASED = {
    "none": "0c9d29534d35b27f",
    "flip_support": "68d6aca977842c95",
    "full": "41dd68eac57df0e2",
    "test": "97bbffaf041d47b7",
    "labelled": "c41088cf018e4ef5",
    "pooled": "285b5e4a0d26b629",
}


def digest(tree):
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(tree))).hexdigest()[:16]


@pytest.mark.parametrize("name", RELEASED)
def test_the_tasks_are_the_released_ones(name):
    source = released_sources(mixture(copies=False))[name]
    assert digest(batches.build(*source, INDICES)) == RELEASED[name]


@pytest.mark.parametrize(
    ("mode", "name"),
    [*(("resident", name) for name in SOURCES), ("streamed", "full"), ("streamed", "features")],
)
def test_devices_gather_exactly_what_the_host_samples(monkeypatch, mode, name):
    monkeypatch.setenv("TSA_JAX_FEED", mode)
    source = feed.Feed(*SOURCES[name])
    assert source.mode == mode
    found, expected = jax.device_get(source(INDICES)), batches.build(*SOURCES[name], INDICES)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), found, expected)


def test_the_augment_codes_of_large_images_fit_their_type():
    pixels = ImageTransform(512, 64)
    augment_codes = pixels.empty_codes((1,))
    augment_codes[:] = largest = pixels.encode(
        np.array([1]), np.array([True]), 128, 128, reflect=True
    )
    assert augment_codes == largest > 2**16


def test_an_accelerator_holds_a_split_that_fits_and_is_streamed_a_larger_one(monkeypatch):
    tasks, size = SOURCES["none"][0], DATASETS[0].size("train") * 16 * 16 * 3
    assert feed.Feed(tasks, "train").mode == "host"
    monkeypatch.setattr(target, "platform", lambda: "tpu")
    for have, mode in ((8 * size, "resident"), (8 * size - 1, "streamed")):
        monkeypatch.setattr(target, "device_memory", lambda have=have: have)
        assert feed.Feed(tasks, "train").mode == mode


def test_a_source_that_samples_its_own_way_is_asked(monkeypatch):
    class Dark(ImageTasks):
        def sample(self, split, indices):
            return jax.tree.map(np.zeros_like, super().sample(split, indices))

    monkeypatch.setenv("TSA_JAX_FEED", "resident")
    patched = ImageTasks(DATASETS, **SHAPE)
    patched.sample = Dark(DATASETS, **SHAPE).sample
    for tasks in (Dark(DATASETS, **SHAPE), patched):
        assert not np.any(jax.device_get(feed.Feed(tasks, "train")(INDICES).query.inputs))


def upload_split(tasks, split):
    assert feed.Feed(tasks, split).stored is not None


def test_a_split_is_uploaded_once_for_all_sources_and_freed_with_its_dataset(monkeypatch):
    monkeypatch.setenv("TSA_JAX_FEED", "resident")
    monkeypatch.setattr(feed, "_resident_splits", {})
    uploads, upload = [], parallel.upload
    monkeypatch.setattr(parallel, "upload", lambda x: uploads.append(x.shape) or upload(x))
    dataset = dataclasses.replace(DATASETS[0])
    upload_split(ImageTasks(dataset, **SHAPE), "train")
    upload_split(LabelledImages(dataset, batch=4), "train")
    assert uploads == [(8, dataset.size("train"), 768)]
    for split in ("val", "test", "train"):
        upload_split(ImageTasks(dataset, **SHAPE), split)
    assert len(uploads) == 3
    upload_split(*SOURCES["test"])
    assert [key[1][0] for key in feed._resident_splits] == ["test", "train", "test"]
    del dataset
    gc.collect()
    assert len(feed._resident_splits) == 1


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("TSA_JAX_FEED", "device")
    with pytest.raises(UserError, match="TSA_JAX_FEED must be one of resident, streamed, host"):
        feed.Feed(*SOURCES["none"])
