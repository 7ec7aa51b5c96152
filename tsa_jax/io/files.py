"""Paths on a disk or in a bucket, and writing a file so that it is never seen half-written."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any, cast

# A single slash is accepted too, because `pathlib` turns `gs://` into `gs:/`.
_URL = re.compile(r"(?:(gs|s3|az):/+|([a-zA-Z][a-zA-Z0-9+]+)://)(.*)", re.DOTALL)
_guards: dict[pathlib.Path, Callable[[], None]] = {}


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def as_path(path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns a local path with `~` expanded, or for a URL an `epath.Path` with the same methods.

    A URL cannot be given to `open`, `os` or `shutil`, nor be appended to or renamed.
    """
    if not (url := _URL.match(os.fspath(path))):
        return pathlib.Path(os.path.expanduser(path))
    from tsa_jax.io import urls

    return cast(pathlib.Path, urls.parse(url[1] or url[2], url[3]))


def full_name(path: str | os.PathLike[str], *, follow_links: bool = False) -> str:
    """Returns an absolute path or a normalized URL, which is valid from any working directory."""
    if is_url(path):
        return str(as_path(path))
    return (os.path.realpath if follow_links else os.path.abspath)(os.path.expanduser(path))


def cache_root() -> pathlib.Path:
    """`$TSA_JAX_CACHE`, or `tsa_jax` in the user's cache folder."""
    if chosen := os.environ.get("TSA_JAX_CACHE"):
        return pathlib.Path(chosen).expanduser().absolute()
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tsa_jax"


def is_stream(path: pathlib.Path) -> bool:
    """Whether `path` is a pipe, a device or a name like /dev/stdout, which cannot be replaced."""
    open_file = str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    there = not is_url(path) and path.exists() and not path.is_dir()
    return there and (open_file or not path.is_file())


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces `path` in one step, so that a crash or a full disk leaves the old file whole."""
    path = as_path(path)
    confirm(path)
    replace(
        path, content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
    )


def replace(path: pathlib.Path, data: bytes) -> None:
    """Writes atomically without checking the folder's lease. The lease itself uses this."""
    if is_url(path):
        path.write_bytes(data)  # An object appears whole or not at all.
        return
    if is_stream(path):
        with open(path, "ab") as stream:
            stream.write(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # A process id would not be unique among hosts.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_tree(folder: pathlib.Path) -> None:
    """Deletes as much as it can of a folder that is no longer needed, if it is there."""
    confirm(folder)
    if is_url(folder):
        with contextlib.suppress(OSError):
            cast(Any, folder).rmtree()
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str], last: str = "") -> Iterator[pathlib.Path]:
    """Yields a local folder to write to. For a URL, its files are uploaded when the block ends.

    Args:
        last: The name of a file to upload after all the others.
    """
    folder = as_path(folder)
    confirm(folder)
    if not is_url(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="tsa-jax-") as scratch:
        yield (local := pathlib.Path(scratch, folder.name))
        for path in sorted(local.rglob("*"), key=lambda path: path.name == last):
            if path.is_file():
                write_atomically(folder / path.relative_to(local).as_posix(), path.read_bytes())


@contextlib.contextmanager
def fetched(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a local path to read a file or folder from. For a URL, it is a temporary copy."""
    if not is_url(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tsa-jax-") as scratch:
        local = pathlib.Path(scratch, path.name)
        for file in cast(Any, path).files() if path.is_dir() else [path]:
            if ".." not in (inside := file.parts[len(path.parts) :]):
                (copy := local.joinpath(*inside)).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
        yield local


@contextlib.contextmanager
def guarded(folder: pathlib.Path, check: Callable[[], None]) -> Iterator[None]:
    """Calls `check` before every write below `folder` in this block. It raises to forbid one."""
    _guards[folder] = check
    try:
        yield
    finally:
        del _guards[folder]


def confirm(path: pathlib.Path) -> None:
    """Raises if `path` is in a folder whose lease another process has taken over."""
    for folder, check in list(_guards.items()):
        if path.parts[: len(folder.parts)] == folder.parts:
            check()
