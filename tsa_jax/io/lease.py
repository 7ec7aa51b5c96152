"""A lock for storage without file locks: a lease file that its holder keeps rewriting.

It needs only that a listing shows every file written before it, which buckets guarantee. Clocks on
different hosts are never compared. A holder counts as dead once a newcomer has watched its file
stay unchanged for the duration that the file states.

A file is named `GENERATION-RANDOM.json`. A newcomer writes a file of the next generation and then
checks that the others are unchanged. A holder rewrites its own file and then checks for a later
generation. So if the two race, at least one sees the other and backs off. The last file stays
behind, marked as free, so that a generation number is never reused.
"""

import contextlib
import errno
import json
import logging
import math
import os
import pathlib
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from tsa_jax.core.errors import UserError
from tsa_jax.io import files

FOLDER, FORMAT_VERSION = ".lease", 1
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # How mounts refuse `flock`.
_SECONDS, _HEARTBEATS = (
    "30",
    6,
)  # The default duration of a lease, and how many times its holder renews it in that time.
_NAME = re.compile(r"\d+-\w+\.json")
_log = logging.getLogger(__name__)


class Taken(UserError):
    """Raised when another live run holds the directory."""

    def __init__(self, directory: pathlib.Path, holder: str = "") -> None:
        super().__init__(
            f"Another run{f' ({holder})' if holder else ''} is using {directory}. Wait for it, or "
            "use another --workdir."
        )


@contextlib.contextmanager
def held(directory: pathlib.Path) -> Iterator[None]:
    """Holds the directory's lease, and renews it from a background thread.

    If another run takes the lease over in the meantime, any later write to the directory raises.
    """
    lease, ended = _Lease(directory), threading.Event()
    lease.take()

    def keep() -> None:
        with contextlib.suppress(UserError):  # The next write will raise it again.
            while not ended.wait(lease.seconds / _HEARTBEATS):
                with contextlib.suppress(OSError):
                    lease.renew()

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        with files.guarded(directory, lease.confirm):
            yield
    finally:
        ended.set()
        keeper.join()
        with contextlib.suppress(OSError):  # If the release fails, the lease expires by itself.
            lease.release()


class _Lease:
    def __init__(self, directory: pathlib.Path) -> None:
        self.directory, self.folder, self.seconds = directory, directory / FOLDER, _seconds()
        self._name, self._beat, self._lost = "", 0, False
        self._renewed, self._write_lock = -math.inf, threading.Lock()

    def take(self) -> None:
        """Waits until the last holder is known to be gone, or raises `Taken`."""
        while True:
            before = self._others()
            if not self._outlast(before):
                continue
            generation = 1 + max(map(_generation, before), default=0)
            self._name, began = f"{generation}-{uuid.uuid4().hex}.json", _now()
            self._write(self.seconds)
            if self._others() == before:
                break
            (self.folder / self._name).unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, self.seconds / _HEARTBEATS))
        self._renewed = began
        for name in before:
            (self.folder / name).unlink(missing_ok=True)

    def renew(self, unless_newer: float = 0) -> None:
        """Rewrites the file, unless that was done in the last `unless_newer` seconds."""
        if not self._lost and 0 <= _now() - self._renewed < unless_newer:
            return
        with self._write_lock:
            if not self._lost:
                began = _now()
                self._write(self.seconds)
                self._lost = any(
                    _generation(name) > _generation(self._name) for name in self._names()
                )
                self._renewed = began
        if self._lost:
            raise UserError(
                f"Another run took over {self.directory} while this one was suspended or cut off. "
                "This one has stopped writing there."
            )

    def confirm(self) -> None:
        """Raises unless the lease will last for at least half its time."""
        self.renew(unless_newer=self.seconds / 2)

    def release(self) -> None:
        if self._lost:
            (self.folder / self._name).unlink(missing_ok=True)
        else:
            self._write(0)

    def _write(self, seconds: float) -> None:
        self._beat += 1
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        record = {"format_version": FORMAT_VERSION, "holder": holder, "seconds": seconds}
        files.replace(self.folder / self._name, json.dumps(record | {"beat": self._beat}).encode())

    def _names(self) -> list[str]:
        names = (path.name for path in self.folder.glob("*.json"))
        return [name for name in names if _NAME.fullmatch(name) and name != self._name]

    def _others(self) -> dict[str, bytes]:
        found = {}
        for name in self._names():
            with contextlib.suppress(FileNotFoundError):
                found[name] = (self.folder / name).read_bytes()
        return found

    def _outlast(self, before: dict[str, bytes]) -> bool:
        """Watches the lease files until they expire, and returns whether they stayed unchanged.

        Raises `Taken` if a live holder renews one.
        """
        wait = max((self._parse(content)[0] for content in before.values()), default=0)
        if wait:
            _log.warning("Waiting up to %g s to see whether %s is in use.", wait, self.directory)
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(wait / _HEARTBEATS / 4)
            if (now := self._others()) != before:
                for name in now.keys() & before.keys():
                    seconds, holder = self._parse(now[name])
                    if seconds and now[name] != before[name]:
                        raise Taken(self.directory, holder)
                return False
        return True

    def _parse(self, content: bytes) -> tuple[float, str]:
        """Returns a lease file's duration and holder. A damaged file gets this run's duration."""
        try:
            record = json.loads(content)
            newer = record["format_version"] > FORMAT_VERSION
            parsed = (0.0, "") if newer else (float(record["seconds"]), str(record["holder"]))
        except (ValueError, KeyError, TypeError):
            return self.seconds, ""
        if newer:
            raise UserError(f"{self.folder} was written by a newer tsa-jax. Upgrade to use it.")
        return parsed


def _generation(name: str) -> int:
    return int(name.partition("-")[0])


def _now() -> float:
    return time.time()  # The monotonic clock stops while a machine sleeps.


def _seconds() -> float:
    text = os.environ.get("TSA_JAX_LEASE_SECONDS") or _SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UserError(f"TSA_JAX_LEASE_SECONDS must be a number above 0, not {text!r}.")
