"""Decoded images in a temporary file, so that memory use does not grow with their number."""

import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

_IN_MEMORY = 2**24


class Spool:
    """A file-backed uint8 array `[n, size, size, 3]`. Append bytes to `file`, then index rows."""

    def __init__(self, size: int) -> None:
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._shape, self._bytes = (size, size, 3), size * size * 3

    def __len__(self) -> int:
        self.file.seek(0, os.SEEK_END)
        return self.file.tell() // self._bytes

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> np.ndarray:
        numbers = range(len(self))[rows] if isinstance(rows, slice) else rows
        pixels = np.empty((len(numbers), self._bytes), np.uint8)
        for row, number in zip(pixels, numbers, strict=True):
            self.file.seek(int(number) * self._bytes)
            row[:] = np.frombuffer(self.file.read(self._bytes), np.uint8)
        return pixels.reshape(-1, *self._shape)
