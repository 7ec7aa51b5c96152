"""Reading dataset releases that pack each split into a pickle, an npz or an HDF5 file.

A file's name gives its split. Different releases use the same file names, so the format is detected
from the keys inside.
"""

import collections
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason, some
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.splits import UNSPLIT, check_disjoint, split_named
from tsa_jax.data.readers import pickles
from tsa_jax.data.readers.trees import File, Parts, Tree, describe

SUFFIXES = (".pkl", ".pickle", ".npz", ".hdf5", ".h5")
# The image files that go with a labels file, in order of preference.
_COMPANIONS = ("images_png.pkl", "images.npz")


class _Part(NamedTuple):
    """One split: a label for each image, and the names of any labels that are numbers."""

    file: File
    images: Iterable[Any]
    labels: Sequence[Any]
    names: dict[Any, Any]


def read(tree: Tree) -> Contents | None:
    """Lists the examples of a packed release, or returns None if the tree holds none."""
    try:
        return _read_cifar100(tree) or _read_splits(tree)
    except UserError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{tree.name} has the keys of a known release, but other kinds of values "
            f"({reason(error)}). Check its files, or load them yourself and call "
            "dataset_from_arrays."
        ) from error


def _read_splits(tree: Tree) -> Contents | None:
    """Groups files whose names differ only in the split, and reads the most complete group."""
    releases: dict[Parts, dict[str, Parts]] = {}
    for parts in sorted(tree.files):
        name = parts[-1].lower()
        # Gidaris's train_phase_val and train_phase_test hold more of the training classes.
        extra = re.search(r"train_phase_(val|test)", name)
        if tree.files[parts].suffix in SUFFIXES and not name.endswith(_COMPANIONS) and not extra:
            words = re.split(r"[\W_]+", name.replace("train_phase_", ""))
            split = next(filter(None, map(split_named, words)), UNSPLIT)
            release = (*parts[:-1], *(word for word in words if not split_named(word)))
            releases.setdefault(release, {}).setdefault(split, parts)
    if not releases:
        if lone := [f.name for f in tree.files.values() if f.name.lower().endswith(_COMPANIONS)]:
            raise UserError(f"{lone[0]} has no labels. Put its _labels.pkl file beside it.")
        return None
    chosen = max(releases.values(), key=lambda release: len(release.keys() - {UNSPLIT}))
    ignored = ["/".join(p) for r in releases.values() if r is not chosen for p in r.values()]
    loaded = {split: _read_part(tree, parts) for split, parts in chosen.items()}
    names = _class_names(loaded)
    check_disjoint(tree.name, ((split, name) for (split, _), name in names.items()))
    examples = (
        Example(split, names[split, label], image, f"Image {row} of {part.file.name}")
        for split, part in loaded.items()
        for row, (image, label) in enumerate(zip(part.images, part.labels, strict=True))
    )
    notices = (f"Left out files of another release: {some(ignored, 3)}.",) if ignored else ()
    return Contents(examples, sum(len(part.labels) for part in loaded.values()), notices)


def _read_cifar100(tree: Tree) -> Contents | None:
    """Reads CIFAR-100's `train`, `test` and `meta`. Its two parts have the same classes."""
    wanted = ("train", "test", "meta")
    found = collections.Counter(parts[:-1] for parts in tree.files if parts[-1] in wanted)
    if not found:
        return None
    folder = max(sorted(found), key=found.__getitem__)
    if missing := [name for name in wanted if (*folder, name) not in tree.files]:
        raise UserError(f"{tree.name} lacks CIFAR-100's {some(missing)}. Unpack the archive again.")
    *files, meta = (tree.files[*folder, name] for name in wanted)
    names = _fields(meta, pickles.load(meta), "fine_label_names")[0]
    parts = []
    for file in files:
        data, labels = _fields(file, pickles.load(file), "data", "fine_labels")
        if np.shape(data)[1:] != (3072,) or not set(labels) <= set(range(len(names))):
            raise UserError(f"{file.name} is not laid out as in CIFAR-100. Download it again.")
        parts.append(_part(file, data.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels))
    examples = (
        Example(UNSPLIT, _text(names[label]), image, f"Image {row} of {part.file.name}")
        for part in parts
        for row, (image, label) in enumerate(zip(part.images, part.labels, strict=True))
    )
    return Contents(examples, sum(len(part.labels) for part in parts))


def _fields(file: File, content: Any, *keys: str) -> list[Any]:
    if not isinstance(content, dict) or not content.keys() >= set(keys):
        has = f"the keys {some(content)}" if isinstance(content, dict) else "no dictionary"
        raise UserError(
            f"{file.name} is not a known release: it holds {has}, where {' and '.join(keys)} were "
            "expected. Check the file, or load it yourself and call dataset_from_arrays."
        )
    return [content[key] for key in keys]


def _read_part(tree: Tree, parts: Parts) -> _Part:
    file = tree.files[parts]
    if file.suffix in (".hdf5", ".h5"):
        return _read_torchmeta(file)
    if file.suffix == ".npz":
        raise UserError(
            f"{file.name} is not a known release. Load it yourself and call dataset_from_arrays."
        )
    content = pickles.load(file)
    keys = content if isinstance(content, dict) else {}
    if "class_dict" in keys:  # Ren's miniImageNet.
        data, classes = _fields(file, content, "image_data", "class_dict")
        owner = {int(row): name for name, rows in classes.items() for row in rows}
        if sum(map(len, classes.values())) != len(data) or set(owner) != set(range(len(data))):
            raise UserError(f"{file.name} does not give each image one class. Download it again.")
        return _part(file, data, [owner[row] for row in range(len(data))])
    if "label_specific" in keys:  # Ren's tieredImageNet.
        names = dict(enumerate(content.get("label_specific_str", ())))
        return _with_companion(tree, parts, content["label_specific"])._replace(names=names)
    if "labels" in keys and "data" not in keys:  # MetaOptNet's tieredImageNet.
        return _with_companion(tree, parts, content["labels"])
    part = _part(file, *_fields(file, content, "data", "labels"))
    return part._replace(names={n: name for name, n in content.get("catname2label", {}).items()})


def _part(file: File, images: Any, labels: Any, count: int | None = None) -> _Part:
    labels = np.ravel(labels).tolist()
    if count is None:
        count = len(images) if isinstance(images, list | np.ndarray) else 0
    if count != len(labels) or not count:
        raise UserError(
            f"{file.name} has {count:,} images for {len(labels):,} labels. Download the files "
            "again, all from one release."
        )
    return _Part(file, map(_unpacked, images), labels, {})


def _unpacked(image: Any) -> Any:
    """Pixels as they are, or the bytes of an encoded image that was stored as an array."""
    # Python 2's bytes are unpickled as text. They must never be opened as a path.
    if isinstance(image, str):
        return image.encode("latin-1", "replace")
    encoded = isinstance(image, np.ndarray) and image.shape[1:] in ((), (1,))
    return image.tobytes() if encoded else image


def _with_companion(tree: Tree, parts: Parts, labels: Any) -> _Part:
    """Finds the images that belong with `S_labels.pkl`."""
    prefix = re.sub(r"labels\.\w+$", "", parts[-1])
    beside = (tree.files.get((*parts[:-1], prefix + ending)) for ending in _COMPANIONS)
    file = next(filter(None, beside), None)
    if file is None:
        raise UserError(
            f"{tree.files[parts].name} holds labels only. Put {prefix}images_png.pkl or "
            f"{prefix}images.npz beside it, and give their folder."
        )
    if file.suffix == ".pkl":
        return _part(file, pickles.load(file), labels)
    rows = _npz_rows(file)
    count = next(rows)
    # These files were written with OpenCV, so their channels are in BGR order.
    return _part(file, (row[..., ::-1] for row in rows), labels, count)


def _npz_rows(file: File) -> Iterator[Any]:
    """Yields the number of images, then each one, since an npz cannot be memory-mapped."""
    if what := describe(file.head()):
        raise UserError(f"{file.name} {what}. Download it again.")
    npy = np.lib.format
    with file.open() as stream, zipfile.ZipFile(stream) as npz, npz.open("images.npy") as member:
        first = npy.read_magic(member) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = header(member)
        if fortran or dtype != np.uint8 or len(shape) != 4 or shape[3] != 3:
            raise UserError(
                f"{file.name} holds {dtype} {shape}. Save it as a C-ordered uint8 array "
                "[images, height, width, 3]."
            )
        yield shape[0]
        for _ in range(shape[0]):
            yield np.frombuffer(member.read(shape[1] * shape[2] * 3), dtype).reshape(shape[1:])


def _read_torchmeta(file: File) -> _Part:
    """Reads Torchmeta's HDF5 layout, where `datasets/<class>` holds pixels or PNG bytes."""
    try:
        import h5py
    except ImportError as error:
        raise UserError(f"Reading {file.name} needs h5py: pip install 'tsa-jax[hdf5]'.") from error

    def rows() -> Iterator[Any]:
        with file.open() as stream, h5py.File(stream, "r") as content:
            classes = _fields(file, dict(content), "datasets")[0]
            yield [name for name in sorted(classes) for _ in range(len(classes[name]))]
            for name in sorted(classes):
                yield from classes[name]

    if what := describe(file.head()):
        raise UserError(f"{file.name} {what}. Download it again.")
    images = rows()
    labels = next(images)
    return _part(file, images, labels, len(labels))


def _class_names(loaded: dict[str, _Part]) -> dict[tuple[str, Any], str]:
    """Returns a class name for each (split, label).

    If every split restarts its numbering, equal numbers are different classes. So are equal names:
    ImageNet has two classes called crane. Both then get the split and the number as a prefix.
    """
    ids = {split: sorted(set(part.labels)) for split, part in loaded.items()}
    numbered = all(isinstance(label, int) for labels in ids.values() for label in labels)
    restarts = numbered and len(ids) > 1 and len({labels[0] for labels in ids.values()}) == 1
    given = {(s, n): loaded[s].names.get(n) for s, labels in ids.items() for n in labels}
    uses = collections.Counter(given.values())
    names = {}
    for (split, label), name in given.items():
        number = f"{label:03d}" if numbered else _text(label)
        if name is None:
            names[split, label] = f"{split}_{number}" if restarts else number
        elif restarts and uses[name] > 1:
            names[split, label] = f"{split}_{number} {_text(name)}"
        else:
            names[split, label] = _text(name)
    return names


def _text(name: Any) -> str:
    """Decodes a class name. Python 2's UTF-8 strings arrive as bytes, or misread as Latin-1."""
    try:
        return (name if isinstance(name, bytes) else str(name).encode("latin-1")).decode("utf-8")
    except UnicodeError:
        return os.fsdecode(name)
