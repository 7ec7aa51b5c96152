"""The examples that every reader yields, and the loop that decodes them into pixels."""

import array
import collections
import concurrent.futures
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import counted, some
from tsa_jax.data.images import image_files, pictures
from tsa_jax.data.images.bit_depth import bits_for
from tsa_jax.data.images.copies import image_hash
from tsa_jax.data.images.dataset import StoredClass
from tsa_jax.data.images.pictures import ImageIssue, Picture
from tsa_jax.data.readers.trees import File

_THREADED_BYTES = 2**15  # For smaller files, a thread costs more time than it saves.
_MAX_FAULTS = 100


class Example(NamedTuple):
    """A labelled image that has not been decoded yet.

    `image` is a `File`, a path, encoded bytes, an array or a Pillow image. `name` is for messages.
    """

    split: str
    label: str
    image: Any
    name: str


class Contents(NamedTuple):
    """What a reader found.

    Attributes:
        examples: In a fixed order within each class, produced lazily where they are large.
        total: How many there are, if that is known beforehand.
        notices: What the user should know, such as files left out. Read after `examples`.
        rotations: Whether each rotation of a class by a right angle is a class too.
    """

    examples: Iterable[Example]
    total: int | None = None
    notices: Iterable[str] = ()
    rotations: bool = False


class Written(NamedTuple):
    """What `decode_all` wrote.

    Attributes:
        bit_depth: The bit depth that images were scaled down from; None if all were 8-bit.
    """

    classes: list[StoredClass]
    bit_depth: int | None
    notices: list[str]


class Tally:
    """Collects the issues of many decoded images, to report each kind in a single notice.

    Attributes:
        peaks: The largest value of each image that had more than 8 bits.
    """

    def __init__(self) -> None:
        self.peaks = array.array("Q")
        self._first_wide, self._sensor = "", False
        self._counts: collections.Counter[ImageIssue] = collections.Counter()
        self._names: dict[ImageIssue, list[str]] = collections.defaultdict(list)

    def add(self, example: Example, picture: Picture) -> None:
        name = example.name
        if picture.peak is not None:
            # NumPy's default integers, up to 255, are ordinary pixels.
            self._sensor |= picture.peak > 255 or getattr(example.image, "dtype", "") != np.int64
            self.peaks.append(picture.peak)
            self._first_wide = self._first_wide or name
        for issue in picture.issues:
            self._counts[issue] += 1
            self._names[issue] = [*self._names[issue], name][:3]

    def notices(self, bits: int | None) -> list[str]:
        """Returns the messages. `bits` is the common bit depth, or None if each had its own."""
        lines = [
            issue.value.format(some(names, 3, self._counts[issue]))
            for issue, names in self._names.items()
        ]
        if not self._sensor:
            return lines
        which = some([self._first_wide], 1, len(self.peaks))
        if bits is None:
            lines.append(f"Each is scaled to 8 bits by its own largest value: {which}.")
        elif dark := self._mostly_dark(bits):
            lines.append(
                f"Read as {bits}-bit, {counted(dark, 'image')} came out nearly black, among "
                f"{which}. Set bit_depth to the bits that the sensor gives."
            )
        elif bits != 16:
            lines.append(
                f"Read as {bits}-bit, with {2**bits - 1:,} as white: {which}. Set bit_depth for "
                "another scale."
            )
        return lines

    def _mostly_dark(self, bits: int) -> int:
        """Counts the images that are nearly black at this depth, or gives 0 if most are not."""
        dark = sum(peak < 2 ** (bits - 4) for peak in self.peaks)
        return dark if dark > len(self.peaks) / 2 else 0


def decode_all(
    examples: Callable[[], Iterable[Example]], size: int, file: IO[bytes], bits: int | None = None
) -> Written:
    """Writes each example's pixels to an empty file, holding only a few images at a time.

    Args:
        examples: Lists the examples. It is called a second time if the bit depth, which is first
            assumed to be 16, turns out to be another.
        size: The side that images are resized to.
        file: Receives uint8 `[n, size, size, 3]`.
        bits: The bit depth of images with more than 8 bits. By default, the smallest that holds the
            largest value of all.

    Raises:
        UserError: If any image cannot be decoded. The message lists up to 100 such images.
    """
    rows: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    digests: dict[tuple[str, str], Any] = collections.defaultdict(hashlib.sha256)
    faults: list[tuple[str, UserError]] = []
    hashes, tally = bytearray(), Tally()
    for row, (example, picture) in enumerate(decoded(examples(), size, bits or 16)):
        if isinstance(picture, UserError):
            faults.append((example.name, picture))
            if len(faults) == _MAX_FAULTS:
                break
        elif not faults:
            data = picture.image.tobytes()
            file.write(data)
            hashes += image_hash(data)
            tally.add(example, picture)
            rows[example.label, example.split].append(row)
            digests[example.label, example.split].update(data)
    if faults:
        others = f" Also unreadable: {', '.join(n for n, _ in faults[1:])}." if faults[1:] else ""
        stopped = f" Stopped looking after {_MAX_FAULTS}." if len(faults) == _MAX_FAULTS else ""
        raise UserError(f"{faults[0][1]}{others}{stopped}") from faults[0][1]
    if not bits and tally.peaks and (bits := bits_for(max(tally.peaks))) != 16:
        file.seek(0)
        return decode_all(examples, size, file, bits)
    each = np.frombuffer(hashes, "<u8")
    classes = [
        StoredClass(*key, np.array(rows[key]), digests[key].hexdigest()[:32], each[rows[key]])
        for key in sorted(rows)
    ]
    return Written(classes, bits if tally.peaks else None, tally.notices(bits))


def decoded(
    examples: Iterable[Example],
    size: int,
    bits: int | None,
    read: Callable[[Any, int, str, int | None], Picture] | None = None,
) -> Iterator[tuple[Example, Picture | UserError]]:
    """Yields each example in order, with its picture or the error that decoding it raised.

    Files are read on the calling thread, and large ones are decoded on a thread pool.

    Args:
        read: `(image, size, name, bits) -> Picture`. By default `image_files.decode_square`.
    """
    workers = min(8, os.cpu_count() or 1)
    pending: collections.deque[tuple[Example, Any]] = collections.deque()

    def oldest() -> tuple[Example, Picture | UserError]:
        example, result = pending.popleft()
        return example, result.result() if isinstance(result, concurrent.futures.Future) else result

    def decode(image: Any, name: str) -> Picture | UserError:
        try:
            return (read or image_files.decode_square)(image, size, name, bits)
        except UserError as error:
            return error

    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        for example in examples:
            image = example.image
            try:
                if isinstance(image, File):
                    image = image.read(pictures.MAX_FILE_BYTES)
            except UserError as error:
                pending.append((example, error))
            else:
                if isinstance(image, bytes) and len(image) > _THREADED_BYTES:
                    pending.append((example, pool.submit(decode, image, example.name)))
                else:
                    pending.append((example, decode(image, example.name)))
            if len(pending) > 2 * workers:
                yield oldest()
        while pending:
            yield oldest()
