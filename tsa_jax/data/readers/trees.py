"""A read-only tree of files, which lets readers treat folders and archives alike."""

import contextlib
import errno
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason
from tsa_jax.io.files import cache_root
from tsa_jax.io.text import composed

Parts = tuple[str, ...]
"""A path within a tree."""

_JUNK = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
    | {"$recycle.bin", "system volume information", "lost+found"}
)
_TOOL_FOLDERS = (
    *("._", ".git", ".hg", ".svn", ".dvc", ".venv", ".idea", ".vscode", ".cache", ".tmp"),
    *(".ipynb_checkpoints", ".thumb", ".trash", ".appledouble", ".@__thumb", ".picasa"),
)


class File(NamedTuple):
    """A file on disk or in an archive. `name` is for messages; on disk it is the path."""

    name: str
    size: int
    opener: Callable[[], IO[bytes]]
    on_disk: bool = False

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file. A failure while it is open is reported under its name."""
        try:
            with self.opener() as stream:
                yield stream
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Each decompressor and parser has error types of its own.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # Not this file's fault: the cache is full.
            raise UserError(
                f"Cannot read {self.name}: {reason(error)}. Fetch or copy it again, or remove it."
            ) from error

    def read(self, limit: int) -> bytes:
        """Returns the file's bytes, or raises an error if it has more than `limit`."""
        if self.size > limit:
            raise UserError(
                f"{self.name} is {self.size / 2**20:,.0f} MiB, over the limit of "
                f"{limit / 2**20:,.0f} MiB for such a file. Shrink or remove it."
            )
        with self.open() as stream:
            return stream.read()

    def head(self) -> bytes:
        """Returns the first bytes, which are enough to detect the format."""
        with self.open() as stream:
            return stream.read(512)


class Tree(NamedTuple):
    """The files and folders below a root, without hidden ones.

    Attributes:
        hidden: The hidden files that may be the user's data, so that a notice can name them.
    """

    name: str
    files: dict[Parts, File]
    folders: set[Parts]
    hidden: set[Parts]

    @classmethod
    def empty(cls, name: str) -> "Tree":
        return cls(name, {}, set(), set())

    def add_folder(self, parts: Parts) -> None:
        while parts and parts not in self.folders:
            self.folders.add(parts)
            parts = parts[:-1]

    def add(self, parts: Parts, file: File) -> None:
        if parts in self.files:
            raise UserError(f"{self.name} holds two files called {'/'.join(parts)}. Remove one.")
        self.add_folder(parts[:-1])
        self.files[parts] = file

    def mount(self, at: Parts, other: "Tree") -> None:
        """Adds all of another tree below the path `at`."""
        for parts in [(), *other.folders]:
            self.add_folder(at + parts)
        for parts, file in other.files.items():
            self.add(at + parts, file)
        self.hidden.update(at + parts for parts in other.hidden)


def is_junk(name: str) -> bool:
    """Whether this is a hidden file, or one that a system or a program left behind."""
    name = name.casefold()
    return name.startswith((".", "~$")) or name in _JUNK or name.endswith("zone.identifier")


def is_clutter(name: str) -> bool:
    """Whether a name is junk that a system or program wrote, and so needs no notice."""
    folded = name.casefold()
    by_user = (
        folded.startswith(".") and folded != ".ds_store" and not folded.startswith(_TOOL_FOLDERS)
    )
    return is_junk(name) and not by_user


def describe(head: bytes) -> str | None:
    """Recognizes an empty file, an error page or a Git LFS pointer from its first bytes."""
    start = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "is empty"
    if start.startswith((b"<!doctype html", b"<html", b"<head", b"<body")) or b"<error>" in start:
        return "is a web page, probably the error page of a failed download"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself (run `git lfs pull`)"
    return None


def walk(
    folder: str | os.PathLike[str], hidden: set[Parts]
) -> Iterator[tuple[Parts, os.DirEntry[str]]]:
    """Yields every file and folder below `folder` in a fixed order, except for junk.

    Symbolic links are followed unless they form a loop.

    Args:
        hidden: A set to which hidden files are added, including those directly in a hidden folder.
            Clutter is left out.
    """
    cache = os.path.realpath(cache_root())

    def below(
        path: str | os.PathLike[str], parts: Parts, above: frozenset[str]
    ) -> Iterator[tuple[Parts, os.DirEntry[str]]]:
        try:
            with os.scandir(path) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(
                f"Cannot list {os.fspath(path)}: {reason(error)}. Check the path and its "
                "permissions."
            ) from error
        for entry in entries:
            here = (*parts, composed(entry.name))
            if is_junk(entry.name):
                if not is_clutter(entry.name) and os.path.realpath(entry.path) not in above:
                    inside = next(os.walk(entry.path), (None, None, []))[2]
                    hidden.update([(*here, n) for n in inside if not is_clutter(n)] or [here])
            elif not _is_folder(entry):
                yield here, entry
            elif (real := os.path.realpath(entry.path)) not in above:
                yield here, entry
                yield from below(entry.path, here, above | {real})

    return below(folder, (), frozenset({os.path.realpath(folder), cache}))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself. Reading it as a file reports it.
        return False


def disk_file(path: str | os.PathLike[str]) -> File:
    """A file on disk. One that is missing is reported when it is read."""
    path = os.fspath(path)
    size = os.path.getsize(path) if os.path.exists(path) else 0
    return File(path, size, lambda: open(path, "rb"), on_disk=True)


def folder_tree(folder: pathlib.Path) -> Tree:
    """Lists a folder on disk as a tree."""
    tree = Tree.empty(str(folder))
    for parts, entry in walk(folder, tree.hidden):
        if _is_folder(entry):
            tree.add_folder(parts)
        elif entry.is_symlink() or entry.is_file():  # Reading a pipe would wait for ever.
            tree.add(parts, disk_file(entry.path))
    return tree
