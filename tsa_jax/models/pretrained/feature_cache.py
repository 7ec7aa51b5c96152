"""A frozen network's features of a dataset or of loose images, computed once.

The folder is named by the weights' checksum and the image size. A file holds the features of a few
images of one class, and is named by a hash of their pixels. So an interrupted pass loses only one
file's work, and runs on other mixtures, splits or subsets reuse the files that they have in common.

A file is a NumPy array followed by a checksum. One that is damaged is computed again.
"""

import contextlib
import hashlib
import io
import itertools
import pathlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core import interrupts, progress
from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason
from tsa_jax.data.images.capping import class_keys
from tsa_jax.data.images.dataset import ImageDataset
from tsa_jax.io.files import cache_root, write_atomically
from tsa_jax.models.pretrained.features import Extractor

_VERSION = 1  # Raise it when the features of an image change.
_FILE_IMAGES = 20
_LOOSE_BLOCK = 100  # The loose images in memory at once.
_SPARE_BYTES = 2 * 10**9  # Loose images are not cached on a disk with less room than this.


class _Piece(NamedTuple):
    """One cache file, with the class and the positions in that class of the images it covers."""

    path: pathlib.Path
    label: int
    positions: np.ndarray


def cached_features(
    extractor: Extractor, dataset: ImageDataset, split: str, names: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """The features of every image of a split, one class after another.

    Args:
        names: Which of the features to keep in memory; all by default.

    Returns:
        By name, float16 `[images, parts, width]`.
    """
    record, pieces = extractor.layout, list(_pieces(extractor, dataset, split))
    if missing := [piece for piece in pieces if _open(piece, record) is None]:
        _embed(extractor, dataset, split, missing)
    kept = {
        name: np.empty(dataset.size(split), record[name]) for name in names or record.names or ()
    }
    start = 0
    for piece in pieces:
        rows = _open(piece, record)
        if rows is None:
            raise UserError(f"{piece.path} was removed or changed while it was in use. Try again.")
        for name, array in kept.items():
            array[start : start + len(rows)] = rows[name]
        start += len(rows)
    return kept


def cached_photos(
    extractor: Extractor, images: Iterable[np.ndarray], hashes: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yields the features of loose images, which are cached one to a file under their `hashes`.

    Labelling does not depend on the cache, so a file that cannot be written is passed over.
    """
    record, folder, one = extractor.layout, _folder(extractor) / "loose", np.zeros(1)
    pieces = [_Piece(folder / f"{value:016x}.npy", 0, one) for value in hashes]
    images = iter(images)
    for start in range(0, len(pieces), _LOOSE_BLOCK):
        block = pieces[start : start + _LOOSE_BLOCK]
        stored, pixels = [_open(x, record) for x in block], itertools.islice(images, len(block))
        fresh = extractor([x for x, rows in zip(pixels, stored, strict=True) if rows is None])
        for piece, rows in zip(block, stored, strict=True):
            if rows is None:
                rows = next(fresh)[None]
                with contextlib.suppress(OSError):
                    if free_bytes() > _SPARE_BYTES:
                        _write(piece, rows)
            yield rows[0]


def free_bytes() -> int:
    """The room on the cache's disk."""
    return shutil.disk_usage(
        next(x for x in (cache_root(), *cache_root().parents) if x.exists())
    ).free


def bytes_to_write(extractor: Extractor, dataset: ImageDataset, split: str) -> int:
    """About how much the cache will grow by when `cached_features` is asked for a split."""
    missing = (piece for piece in _pieces(extractor, dataset, split) if not piece.path.exists())
    return extractor.layout.itemsize * sum(len(piece.positions) for piece in missing)


def _folder(extractor: Extractor) -> pathlib.Path:
    return cache_root() / "features" / f"{extractor.name}-v{_VERSION}"


def _pieces(extractor: Extractor, dataset: ImageDataset, split: str) -> Iterator[_Piece]:
    folder = _folder(extractor)
    for index in range(len(dataset.classes(split))):
        keys = class_keys(dataset, split, index).astype("<u8")
        for positions in np.split(
            np.arange(len(keys)), range(_FILE_IMAGES, len(keys), _FILE_IMAGES)
        ):
            name = hashlib.sha256(keys[positions].tobytes()).hexdigest()[:32]
            yield _Piece(folder / f"{name}.npy", index, positions)


def _open(piece: _Piece, record: np.dtype) -> np.ndarray | None:
    """Reads a file, or returns None if it is missing or damaged."""
    try:
        content = piece.path.read_bytes()
    except OSError:
        return None
    # The expected header is compared, not parsed, since a damaged one could claim any size.
    blank = _as_npy(np.zeros(len(piece.positions), record))
    start, end = len(blank) - len(piece.positions) * record.itemsize, len(blank)
    if len(content) < end or content[:start] != blank[:start]:
        return None
    rows = np.frombuffer(content[start:end], record)
    if len(content) == end:  # The first release wrote no checksum.
        return rows if _could_be_features(rows) else None
    return rows if content[end:] == _checksum(piece, content[:end]) else None


def _write(piece: _Piece, rows: np.ndarray) -> None:
    content = _as_npy(rows)
    write_atomically(piece.path, content + _checksum(piece, content))


def _as_npy(rows: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), rows)
    return file.getvalue()


def _checksum(piece: _Piece, content: bytes) -> bytes:
    """The checksum of a file's name and content. With the name, a swapped file is detected too."""
    return hashlib.sha256(piece.path.name.encode() + content).digest()


def _could_be_features(rows: np.ndarray) -> bool:
    """Checks a file with no checksum: its vectors must be finite, and not zeroed by a crash."""
    arrays = (rows[name] for name in rows.dtype.names or ())
    return all(np.isfinite(x).all() and x.any(axis=-1).all() for x in arrays)


def _embed(extractor: Extractor, dataset: ImageDataset, split: str, missing: list[_Piece]) -> None:
    # Hosts start at different places and skip what is there, so that they share the work.
    first = len(missing) * jax.process_index() // jax.process_count()
    record, total = extractor.layout, sum(len(x.positions) for x in missing)
    needed = (x for x in missing[first:] + missing[:first] if _open(x, record) is None)
    to_read, to_write = itertools.tee(needed)
    images = (
        image for x in to_read for image in dataset.take(split, np.array(x.label), x.positions)
    )
    found = extractor(images)
    with progress.bar(f"Embedding {dataset.name} ({split})", total, "image") as bar:
        for piece in to_write:
            rows = np.stack(list(itertools.islice(found, len(piece.positions))))
            try:
                _write(piece, rows)
            except OSError as error:
                raise UserError(
                    f"Cannot write features to {piece.path.parent}: {reason(error)}. Free some "
                    "space there, or set TSA_JAX_CACHE to another folder."
                ) from error
            bar.update(len(piece.positions))
            if interrupts.requested():
                raise interrupts.Interrupted
