"""The same images give the same pixels and classes through every layout."""

import collections
import io
import pickle
import unicodedata

import numpy as np
import pytest

from tests.data import helpers
from tests.data.helpers import (
    PIXELS,
    ROWS,
    SPLITS,
    assert_standard,
    contents,
    encode,
    layout,
    python2,
    tarred,
    write,
    zipped,
)
from tsa_jax.core.errors import UserError
from tsa_jax.data import dataset_from_arrays, load_dataset
from tsa_jax.data.images.benchmarks import CIFAR_FS_HELD_OUT

NAMES = list(PIXELS)
FOLDERS = layout("{split}/{name}/{file}")
JUNK = [
    *(".DS_Store", "__MACOSX/train/ant/._1.png", "train/ant/._ant_0.png", "val/cat/Thumbs.db"),
    *("test/.ipynb_checkpoints/1.png", "test/desktop.ini", "train/ant/1.png:Zone.Identifier"),
]


def each_split(make):
    """The files that `make(split, class names, images)` gives, with the classes interleaved."""
    files = {}
    for split in SPLITS:
        rows = sorted((row for row in ROWS if row[0] == split), key=lambda row: row[2][-5])
        files |= make(split, [row[1] for row in rows], np.stack([row[3] for row in rows]))
    return files


def tables(header, pattern):
    rows = {s: [pattern.format(n=n, f=f) for split, n, f, _ in ROWS if split == s] for s in SPLITS}
    return {f"{split}.csv": "\n".join([header, *rows[split][::-1]]).encode() for split in SPLITS}


def local_ids(split, names):
    return [SPLITS[split].index(name) for name in names]


def npz(images):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, images=images)
    return buffer.getvalue()


def png_array(image):
    return np.frombuffer(encode(image), np.uint8)


def ren_mini(split, names, images, dump=python2):
    classes = collections.defaultdict(list)
    for row, name in enumerate(names):
        classes[name].append(np.int64(row))
    name = f"mini-imagenet-cache-{'validation' if split == 'val' else split}.pkl"
    return {name: dump({"image_data": images, "class_dict": classes})}


def gidaris(split, names, images):
    ids = {name: NAMES.index(name) for name in names}
    content = python2({"data": images, "labels": [ids[n] for n in names], "catname2label": ids})
    parts = [f"train_phase_{s}" for s in SPLITS] if split == "train" else [split]
    return {f"miniImageNet_category_split_{part}.pickle": content for part in parts}


def ren_labels(split, names):
    ids = np.array(local_ids(split, names), np.int32)
    labels = {"label_specific": ids, "label_specific_str": SPLITS[split], "label_general": 0 * ids}
    return {f"{split}_labels.pkl": python2(labels)}


def ren_tiered_png(split, names, images):
    blobs = [png_array(image).reshape((-1, 1) if i % 2 else -1) for i, image in enumerate(images)]
    return ren_labels(split, names) | {f"{split}_images_png.pkl": python2(blobs)}


def ren_tiered_npz(split, names, images):
    return ren_labels(split, names) | {f"{split}_images.npz": npz(images[..., ::-1])}


def torchmeta(split, names, images, as_png=False):
    h5py = pytest.importorskip("h5py")
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for name in SPLITS[split]:
            if as_png:
                kind = h5py.vlen_dtype(np.uint8)
                stored = file.create_dataset(f"datasets/{name}", (len(PIXELS[name]),), kind)
                for i, image in enumerate(PIXELS[name]):
                    stored[i] = png_array(image)
            else:
                file[f"datasets/{name}"] = PIXELS[name]
    return {f"{split}_data.hdf5": buffer.getvalue(), f"{split}_labels.json": b"[]"}


def bytes_keys(content):
    return pickle.dumps({key.encode(): value for key, value in content.items()})


NAMED = {
    "folders": lambda: FOLDERS,
    "wrapped": lambda: layout("My photos/v2/{split}/{name}/{file}") | {"README.md": b"Hello"},
    "junk": lambda: FOLDERS | dict.fromkeys(JUNK, b"junk"),
    "spellings": lambda: {
        unicodedata.normalize("NFD", name)
        .replace("train/", "Train/")
        .replace("val/", "valid/")
        .replace(".png", ".PNG"): data
        for name, data in FOLDERS.items()
    },
    "subfolders": lambda: layout("{split}/{name}/day 1/{file}"),
    "archive_per_split": lambda: {
        f"{s}.zip": zipped({n: d for n, d in FOLDERS.items() if n.startswith(s)}) for s in SPLITS
    },
    "bertinetto": lambda: (
        layout("cifar100/data/{name}/{file}")
        | {f"cifar100/splits/bertinetto/{s}.txt": "\n".join(SPLITS[s]).encode() for s in SPLITS}
    ),
    "lists_left_behind": lambda: (
        FOLDERS | {f"{s}.txt": "\n".join(SPLITS[s]).encode() for s in SPLITS}
    ),
    "ravi": lambda: layout("images/{file}") | tables("filename,label", "{f},{n}"),
    "ravi_moved": lambda: FOLDERS | tables("filename,label", "{f},{n}"),
    "easyfsl": lambda: layout("all/{name}/{file}") | tables("class_name,image_name", "{n},{f}"),
    "one_csv": lambda: (
        layout("pictures/{file}")
        | {
            "labels.csv": "".join(
                ["path,label,split\n", *(f"pictures/{f},{n},{s}\n" for s, n, f, _ in ROWS)]
            ).encode()
        }
    ),
    "ren_mini": lambda: each_split(ren_mini),
    "ren_mini_bytes_keys": lambda: each_split(lambda *args: ren_mini(*args, dump=bytes_keys)),
    "gidaris": lambda: each_split(gidaris),
    "ren_tiered_png": lambda: each_split(ren_tiered_png),
    "ren_tiered_bgr": lambda: each_split(ren_tiered_npz),
    "torchmeta": lambda: each_split(torchmeta),
    "torchmeta_png": lambda: each_split(lambda *args: torchmeta(*args, as_png=True)),
}


@pytest.mark.parametrize(
    "pack", [None, zipped, lambda files: tarred(files, "gz")], ids=["dir", "zip", "tgz"]
)
@pytest.mark.parametrize("name", NAMED)
def test_layouts_with_class_names(tmp_path, name, pack):
    files = NAMED[name]()
    path = write(tmp_path, {"set.zip": pack(files)}) / "set.zip" if pack else write(tmp_path, files)
    (dataset,) = load_dataset(path)
    assert_standard(dataset)
    in_memory = dataset_from_arrays([r[3] for r in ROWS], [r[1] for r in ROWS], splits=SPLITS)
    assert dataset.fingerprint == in_memory.fingerprint


@pytest.mark.parametrize("compression", ["", "bz2", "xz"])
def test_other_tars(tmp_path, compression):
    files = {f"./{name}": data for name, data in FOLDERS.items()}
    assert_standard(*load_dataset(write(tmp_path, {"a.tar": tarred(files, compression)}) / "a.tar"))


def test_zips_from_macos_and_windows(tmp_path):
    # Same length as the UTF-8 of "è", and ASCII, so the zip does not flag its names as UTF-8.
    files = {name.replace("è", "@@").replace("/", "\\"): data for name, data in FOLDERS.items()}
    data = zipped(files).replace(b"z@@bre", "zèbre".encode())
    assert_standard(*load_dataset(write(tmp_path, {"a.zip": data}) / "a.zip"))


def metaoptnet_cifar(split, names, images):
    labels = [NAMES.index(name) for name in names]
    return {f"CIFAR_FS_{split}.pickle": python2({"data": images, "labels": labels})}


def metaoptnet_tiered(split, names, images):
    return {
        f"tieredImageNet/{split}_images.npz": npz(images[..., ::-1]),
        f"tieredImageNet/{split}_labels.pkl": python2({"labels": local_ids(split, names)}),
    }


def home_made(split, names, images):
    content = pickle.dumps({"data": images, "labels": local_ids(split, names)})
    return {f"meta-dataset/{name}-{split}.pkl": content for name in ("Aircraft", "Bird", "Fungi")}


@pytest.mark.parametrize(
    ("spec", "make"),
    [
        ("cifar_fs", metaoptnet_cifar),
        ("tiered_imagenet", metaoptnet_tiered),
        ("birds", home_made),
    ],
)
def test_layouts_with_class_numbers(tmp_path, spec, make, caplog):
    (dataset,) = load_dataset(spec, data_dir=write(tmp_path, each_split(make)), image_size=32)
    for split, names in SPLITS.items():
        found = [dataset.images(split, name) for name in dataset.classes(split)]
        np.testing.assert_equal(found, [PIXELS[name] for name in names])
    assert (dataset.name, dataset.mirror) == (spec, True)
    assert "3/2/2 classes, not the standard" in caplog.text


def test_the_papers_mixture_from_hsml_folders(tmp_path):
    for folder in ("FGVC_Aircraft", "CUB_Bird", "FGVCx_Fungi"):
        write(tmp_path / "meta-dataset" / folder, FOLDERS)
    datasets = load_dataset("aircraft_birds_fungi", data_dir=tmp_path, image_size=32)
    assert [dataset.name for dataset in datasets] == ["aircraft", "birds", "fungi"]
    for dataset in datasets:
        assert_standard(dataset)


def test_two_tiered_classes_may_share_a_name(tmp_path):
    files = {n: d.replace(b"U\x03eel", b"U\x03cat") for n, d in each_split(ren_tiered_npz).items()}
    (dataset,) = load_dataset(write(tmp_path, files))
    np.testing.assert_array_equal(dataset.images("test", "test_000 cat"), PIXELS["eel"])
    np.testing.assert_array_equal(dataset.images("val", "val_000 cat"), PIXELS["cat"])


def test_cifar100_gets_the_cifar_fs_split_in_any_layout(tmp_path):
    rng = np.random.default_rng(0)
    names = ["train", "apple", *CIFAR_FS_HELD_OUT]  # CIFAR-100 does have a class called train.
    classes = {name: rng.integers(0, 256, (2, 32, 32, 3), np.uint8) for name in names}
    write(tmp_path / "a", {"cifar-100-python.tar.gz": tarred(helpers.cifar100(classes), "gz")})
    pngs = {f"{n}/{i}.png": encode(images[i]) for n, images in classes.items() for i in (0, 1)}
    write(tmp_path / "b" / "CIFAR-FS", pngs)
    for folder in "ab":
        (dataset,) = load_dataset("cifar_fs", data_dir=tmp_path / folder)
        np.testing.assert_equal(contents(dataset), classes)
        assert dataset.classes("train") == ("apple", "train")
        assert (dataset.classes("val")[0], dataset.classes("test")[0]) == ("beaver", "baby")
    swapped = {"val": "test", "test": "val"}
    lists = collections.defaultdict(str)
    for name, split in CIFAR_FS_HELD_OUT.items():
        lists[f"{swapped[split]}.txt"] += f"{name}\n"
    write(tmp_path / "b" / "CIFAR-FS", lists)
    with pytest.raises(UserError, match="other splits than CIFAR-FS"):
        load_dataset("cifar_fs", data_dir=tmp_path / "b")


@pytest.mark.parametrize("as_zips", [False, True])
def test_omniglot_has_vinyals_split_and_rotations(tmp_path, as_zips):
    parts = {
        "images_background": {"Greek/character01": "ant", "Hebrew/character01": "bee"},
        "images_evaluation": {"Gurmukhi/character41": "cat", "Gurmukhi/character42": "dog"},
    }
    for part, characters in parts.items():
        files = {
            f"{part}/{character}/{i}.png": encode(image)
            for character, name in characters.items()
            for i, image in enumerate(PIXELS[name])
        }
        write(tmp_path / "omniglot", {f"{part}.zip": zipped(files)} if as_zips else files)
    (dataset,) = load_dataset("omniglot", data_dir=tmp_path, image_size=32)
    assert [len(dataset.classes(split)) for split in SPLITS] == [8, 4, 4]
    assert not dataset.mirror
    for k in range(4):
        turned = dataset.images("test", f"Gurmukhi/character42/rot{90 * k:03d}")
        np.testing.assert_array_equal(turned, np.rot90(PIXELS["dog"], k, (1, 2)))
    np.testing.assert_array_equal(dataset.images("val", "Hebrew/character01/rot000"), PIXELS["bee"])


def test_unsplit_folders_are_split_and_leftovers_reported(tmp_path, caplog):
    extras = {"ant/notes.txt": "x", "cover.png": FOLDERS["val/cat/cat_0.png"]}
    extras["predictions.csv"] = "path,label\nant/ant_0.png,bee"
    write(tmp_path, layout("{name}/{file}") | extras)
    for _ in ("decoded", "from the cache"):
        caplog.clear()
        (dataset,) = load_dataset(tmp_path)
        np.testing.assert_equal(contents(dataset), PIXELS)
        assert [len(dataset.classes(split)) for split in SPLITS] == [3, 2, 2]
        assert all(name in caplog.text for name in extras)


@pytest.mark.slow
def test_real_traffic_signs(real_data):
    (dataset,) = load_dataset("traffic_signs", data_dir=real_data)
    assert [dataset.size(split) for split in SPLITS] == [25 * 120, 8 * 120, 10 * 120]
