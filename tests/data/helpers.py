"""A small dataset, and ways to write it to disk."""

import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

SIZE = 32
SPLITS = {"train": ["ant", "bee", "zèbre"], "val": ["cat", "dog"], "test": ["eel", "fox"]}
_rng = np.random.default_rng(0)
PIXELS = {
    name: _rng.integers(0, 256, (2 + i % 3, SIZE, SIZE, 3), np.uint8)
    for i, name in enumerate(sorted(name for names in SPLITS.values() for name in names))
}
"""Noise, so that a swap of channels or axes shows. The classes differ in size."""
ROWS = [
    (split, name, f"{name}_{i}.png", image)
    for split, names in SPLITS.items()
    for name in names
    for i, image in enumerate(PIXELS[name])
]


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer, format, **options)
    return buffer.getvalue()


def layout(pattern):
    """The images as {path: bytes}, for a pattern such as `{split}/{name}/{file}`."""
    return {pattern.format(split=s, name=n, file=f): encode(image) for s, n, f, image in ROWS}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name in reversed(files):
            archive.writestr(name, files[name])
    return buffer.getvalue()


def tarred(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name in reversed(files):
            member = tarfile.TarInfo(name)
            member.size = len(files[name])
            archive.addfile(member, io.BytesIO(files[name]))
    return buffer.getvalue()


class _Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's `str`."""

    def save_str(self, value):
        data = value.encode() if isinstance(value, str) else value
        if len(data) < 256:
            self.write(pickle.SHORT_BINSTRING + bytes([len(data)]) + data)
        else:
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)
        self.memoize(value)

    dispatch = pickle._Pickler.dispatch | {str: save_str, bytes: save_str}


def python2(value):
    buffer = io.BytesIO()
    _Python2Pickler(buffer, 2).dump(value)
    return buffer.getvalue().replace(b"cnumpy._core.", b"cnumpy.core.")


def cifar100(classes):
    """Krizhevsky's files for {name: images}, with each class's last image in `test`."""

    def part(chosen):
        rows = [(i, image) for i, images in enumerate(classes.values()) for image in images[chosen]]
        data = np.stack([image.transpose(2, 0, 1).ravel() for _, image in rows])
        return python2({"data": data, "fine_labels": [label for label, _ in rows]})

    return {
        "cifar-100-python/train": part(slice(-1)),
        "cifar-100-python/test": part(slice(-1, None)),
        "cifar-100-python/meta": python2({"fine_label_names": list(classes)}),
    }


def contents(dataset):
    """{class: pixels}, over all splits."""
    return {name: dataset.images(s, name) for s in SPLITS for name in dataset.classes(s)}


def assert_standard(dataset):
    """The dataset has exactly the classes, splits and pixels above."""
    assert {split: list(dataset.classes(split)) for split in SPLITS} == SPLITS
    np.testing.assert_equal(contents(dataset), PIXELS)
