"""Saving task signatures as they are computed, so that a stopped clustering pass can resume."""

import functools
import io
import logging
import pathlib
import time
import zipfile
from collections.abc import Iterator

import jax
import numpy as np

from tsa_jax.core import parallel
from tsa_jax.core.errors import UserError
from tsa_jax.io.files import write_atomically

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 20
_PIECE_BYTES = 1 << 25  # About how much a file holds, and hosts exchange at once.
_log = logging.getLogger(__name__)


class Journal:
    """An append-only store of signatures by task index. With no folder, it keeps nothing.

    All hosts call `read` and `add` together. Only the leader touches the folder, so a pass
    resumes on any number of hosts.
    """

    def __init__(self, directory: pathlib.Path | None) -> None:
        self._directory, self._written = directory, time.monotonic()
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []

    def read(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the task indices and the signatures in each undamaged file."""
        parts = self._parts()
        while self._directory and (part := parallel.from_leader(lambda: next(parts, None))):
            yield part

    def _parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for path in sorted(self._directory.glob("*.npz")) if self._directory else ():
            content = io.BytesIO(path.read_bytes())
            try:
                with np.load(content) as part:
                    if part["format_version"] == _FORMAT_VERSION:
                        yield part["indices"], part["rows"]
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
                _log.warning("%s is damaged. Its signatures will be computed again.", path)

    def foreign(self) -> UserError:
        """Returns the error to raise if the stored signatures belong to another experiment."""
        return UserError(
            f"The signatures in {self._directory} are of another experiment. Use a new directory, "
            "or delete that one."
        )

    def add(self, indices: np.ndarray, rows: np.ndarray, new: np.ndarray) -> None:
        """Buffers newly computed signatures, and writes them out from time to time.

        Args:
            indices: This host's task indices, `[local devices, tasks]`.
            rows: Their signatures, `[local devices, tasks, ...]`.
            new: A mask shaped as `indices`, of the signatures to store.
        """
        if not self._directory:
            return
        width = max(1, _PIECE_BYTES // (jax.device_count() * rows[0, 0].nbytes))
        for start in range(0, rows.shape[1], width):
            piece = [parallel.of_all_hosts(x[:, start:][:, :width]) for x in (indices, rows, new)]
            parallel.from_leader(functools.partial(self._buffer, *piece))

    def _buffer(self, indices: np.ndarray, rows: np.ndarray, new: np.ndarray) -> None:
        if new.any():
            self._pending.append((indices[new], rows[new]))
        full = sum(rows.nbytes for _, rows in self._pending) >= _PIECE_BYTES
        if full or time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        """Writes the rows not yet stored. It waits for no other host."""
        if self._directory and self._pending:
            indices, rows = (np.concatenate(column) for column in zip(*self._pending, strict=True))
            buffer = io.BytesIO()
            np.savez(buffer, format_version=_FORMAT_VERSION, indices=indices, rows=rows)
            write_atomically(
                self._directory / f"{indices[0]}-{len(indices)}.npz", buffer.getvalue()
            )
        self._pending, self._written = [], time.monotonic()
