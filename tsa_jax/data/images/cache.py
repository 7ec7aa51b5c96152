"""Decoded images, kept in one memory-mapped file per source and image size.

The file holds the pixels, each class's row numbers, a hash of each of those rows, a JSON index, and
the index's length. It is written in one pass under a lock, and renamed into place when it is whole.
"""

import contextlib
import hashlib
import json
import os
import pathlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason
from tsa_jax.data.images.dataset import StoredClass
from tsa_jax.data.images.examples import Contents, Example, decode_all
from tsa_jax.data.images.image_files import has_image_name
from tsa_jax.data.readers import trees
from tsa_jax.io.files import cache_root
from tsa_jax.io.locks import cache_lock

_VERSION = 3  # Raise it when the layout, or the pixels that a source decodes to, change.
_READ_BYTES = 1 << 18

Reader = Callable[[contextlib.ExitStack], Contents]
"""Lists a source's examples. It registers the files that it opens on the given exit stack."""


class Decoded(NamedTuple):
    """The contents of a cache file. `pixels` is a memory map, uint8 `[n, size, size, 3]`."""

    pixels: np.ndarray
    classes: list[StoredClass]
    notices: list[str]
    rotations: bool
    bit_depth: int | None


def cached(
    name: str,
    sources: Sequence[pathlib.Path],
    size: int,
    read: Reader,
    bits: int | None,
    depth: int | None,
) -> Decoded:
    """Returns a source's decoded images, and decodes them again only if its files have changed.

    Args:
        name: The dataset's name, for the cache file and for messages.
        sources: The files and folders that hold the dataset.
        size: The side that images are resized to.
        read: Lists the examples. It is called only when the cache has to be built.
        bits: The bit depth, if the user gave one.
        depth: The class depth that `read` uses, if the user gave one. It is part of the cache key.
    """
    roots = [os.path.realpath(source) for source in sources]
    key = hashlib.sha256(json.dumps([name, roots, bits, depth]).encode()).hexdigest()[:12]
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40]
    path = cache_root() / "datasets" / f"{label}-{size}px-{key}.bin"
    stamp = _files_stamp(roots)
    if decoded := _open(path, stamp):
        return decoded
    try:
        with cache_lock(path, name):
            if decoded := _open(path, stamp):
                return decoded
            with contextlib.ExitStack() as stack:
                _write(path, name, lambda: read(stack), size, bits, sources, stamp)
            decoded = _open(path, stamp)
    except OSError as error:
        raise UserError(
            f"Cannot write the decoded images to {path.parent}: {reason(error)}. Free some space "
            "there, or set TSA_JAX_CACHE to another folder."
        ) from error
    if decoded is None:
        raise UserError(f"The files of {name} changed while they were being read. Try again.")
    return decoded


def _files_stamp(paths: Iterable[str]) -> str:
    """Hashes the names, sizes and times of these files, and of all files in these folders."""
    digest = hashlib.sha256()

    def add(path: str) -> None:
        try:
            stat = os.stat(path)
            state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        except OSError:
            state = "missing"
        digest.update(os.fsencode(f"{path}\0{state}\0"))

    for path in paths:
        if not os.path.isdir(path):
            add(path)
            continue
        hidden: set[trees.Parts] = set()
        for _, entry in trees.walk(path, hidden):
            # Skip a folder's times, because writing a hidden file changes them.
            if entry.is_dir(follow_symlinks=False):
                digest.update(os.fsencode(f"{entry.path}\0"))
            else:
                add(entry.path)
        digest.update(ascii(sorted(p for p in hidden if has_image_name(p[-1]))).encode())
    return digest.hexdigest()


def _write(
    path: pathlib.Path,
    name: str,
    read: Callable[[], Contents],
    size: int,
    bits: int | None,
    sources: Sequence[pathlib.Path],
    stamp: str,
) -> None:
    """Decodes every example into a temporary file, and renames that to `path`."""
    from tqdm import tqdm

    inside = tuple(os.path.join(os.path.abspath(source), "") for source in sources)
    # A CSV may list images outside the sources. Changes to those must invalidate the cache too.
    outside: list[str] = []

    contents = Contents(())

    def watched() -> Iterator[Example]:
        nonlocal contents
        contents, outside[:] = read(), []
        title = f"Preparing {name}"
        for example in tqdm(
            contents.examples, title, contents.total, leave=False, unit=" images", disable=None
        ):
            if isinstance(example.image, trees.File) and example.image.on_disk:
                file = os.path.abspath(example.image.name)
                if not file.startswith(inside):
                    outside.append(file)
            yield example

    # The lock makes a fixed name safe, and the next build overwrites what a killed one left.
    draft = path.with_suffix(".tmp")
    try:
        with open(draft, "w+b") as file:
            classes, bits, notices = decode_all(watched, size, file, bits)
            if not classes:
                raise UserError(f"{name} holds no images. Check that its files are complete.")
            file.writelines(stored.rows.astype("<i8").tobytes() for stored in classes)
            file.writelines(stored.hashes.tobytes() for stored in classes)
            index = {
                "version": _VERSION,
                "checksum": _checksum(file, file.tell()),
                "stamp": stamp,
                "outside": outside,
                "outside_stamp": _files_stamp(outside),
                "size": size,
                "classes": [(c.name, c.split, len(c.rows), c.digest) for c in classes],
                "notices": [*contents.notices, *notices],
                "bit_depth": bits,
                "rotations": contents.rotations,
            }
            length = file.write(json.dumps(index).encode())
            file.write(length.to_bytes(8, "little"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(file: BinaryIO, length: int) -> int:
    """Returns the CRC-32 of a file's first `length` bytes, and leaves the file at that offset."""
    checksum = 0
    file.seek(0)
    for start in range(0, length, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, length - start)), checksum)
    return checksum


def _open(path: pathlib.Path, stamp: str) -> Decoded | None:
    """Maps a cache file, or returns None if it is missing, stale or damaged."""
    try:
        with open(path, "rb") as file:
            end = file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(8), "little")
            start = file.seek(end - length)
            index = json.loads(file.read(length))
            found = (index["version"], index["stamp"], index["outside_stamp"])
            if found != (_VERSION, stamp, _files_stamp(index["outside"])):
                return None
            counts = [count for _, _, count, _ in index["classes"]]
            total, size = sum(counts), index["size"]
            if total * (size * size * 3 + 16) != start:
                return None
            if _checksum(file, start) != index["checksum"]:
                return None
            file.seek(total * size * size * 3)
            rows, hashes = (
                np.split(np.frombuffer(file.read(8 * total), dtype), np.cumsum(counts)[:-1])
                for dtype in ("<i8", "<u8")
            )
            pixels = np.memmap(file, np.uint8, "r", shape=(total, size, size, 3))
    except (OSError, ValueError, OverflowError, KeyError, TypeError):
        return None
    classes = [
        StoredClass(name, split, rows[i], digest, hashes[i])
        for i, (name, split, _, digest) in enumerate(index["classes"])
    ]
    return Decoded(pixels, classes, index["notices"], index["rotations"], index["bit_depth"])
