"""Reading zip and tar archives as file trees.

Members are read in place and never extracted by name, so an archive cannot choose where
anything is written. A compressed tar is first decompressed into a temporary file in the cache.
"""

import bz2
import contextlib
import functools
import gzip
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason
from tsa_jax.data.readers.trees import File, Parts, Tree, describe, is_clutter, is_junk
from tsa_jax.io.files import cache_root
from tsa_jax.io.text import composed

MAX_UNPACKED_BYTES = 512 * 2**30  # All of ImageNet is about 150 GB.
MAX_EXPANSION = 200  # Applies to archives that unpack to more than SMALL_BYTES.
SMALL_BYTES = 2**30

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_INFLATERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, gzip.BadGzipFile),
    *(EOFError, UnicodeError, NotImplementedError),
)


def has_archive_name(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def stem(name: str) -> str:
    """A file name without its archive extension."""
    return _SUFFIX.sub("", name)


def open_archive(file: File, stack: contextlib.ExitStack) -> Tree:
    """Lists an archive, whose format is detected from its bytes. `stack` closes it."""
    head = file.head()
    inflate = next((f for magic, f in _INFLATERS.items() if head.startswith(magic)), None)
    if not (inflate or head.startswith(b"PK") or head[257:262] == b"ustar"):
        what = describe(head) or "is not a zip or tar archive"
        raise UserError(f"{file.name} {what}. Download it again, or unpack it and give the folder.")
    stream = stack.enter_context(file.opener())
    try:
        if head[257:262] == b"ustar":
            return _tar_tree(file, stream)
        if inflate:
            return _tar_tree(file, _inflated(file, stack.enter_context(inflate(stream)), stack))
        return _zip_tree(file, stack.enter_context(zipfile.ZipFile(stream)))
    except _DAMAGE as error:
        raise UserError(
            f"{file.name} is cut off or damaged ({reason(error)}). Download or copy it again."
        ) from error


def _check_size(archive: File, unpacked: int) -> None:
    """Refuses an archive that would unpack to an implausible size, as a zip bomb does."""
    limit = min(MAX_UNPACKED_BYTES, max(SMALL_BYTES, MAX_EXPANSION * archive.size))
    if unpacked > limit:
        raise UserError(
            f"{archive.name} unpacks to more than {limit / 2**30:,.1f} GiB, the limit for an "
            "archive of its size. If you trust it, unpack it and give the folder."
        )


def _parts(tree: Tree, member: str) -> Parts | None:
    """Splits a member's path, or returns None for junk. A path with `..` is refused."""
    parts = tuple(p for p in composed(member).replace("\\", "/").split("/") if p not in ("", "."))
    if ".." in parts:
        raise UserError(
            f"{tree.name} holds {member}, a path that leads out of the archive. Pack it again "
            "from within the dataset's folder."
        )
    if not any(map(is_junk, parts)):
        return parts or None
    if not any(map(is_clutter, parts)):
        tree.hidden.add(parts)
    return None


def _zip_tree(file: File, archive: zipfile.ZipFile) -> Tree:
    _check_size(file, sum(member.file_size for member in archive.infolist()))
    tree = Tree.empty(file.name)
    for member in archive.infolist():
        name = member.filename
        if member.flag_bits & 0x1:
            raise UserError(f"{file.name} is encrypted. Unpack it and give the folder.")
        if not member.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so.
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode("utf-8")
        if (parts := _parts(tree, name)) is None:
            continue
        if name.endswith(("/", "\\")):
            tree.add_folder(parts)
        else:
            opener = functools.partial(archive.open, member)
            tree.add(parts, File(f"{file.name}/{'/'.join(parts)}", member.file_size, opener))
    return tree


def _inflated(file: File, stream: IO[bytes], stack: contextlib.ExitStack) -> IO[bytes]:
    cache_root().mkdir(parents=True, exist_ok=True)
    scratch = stack.enter_context(tempfile.TemporaryFile(dir=cache_root()))  # noqa: SIM115
    while True:
        try:
            block = stream.read(2**20)
        # bz2 reports damage as OSError. A failed write, below, must not be mistaken for that.
        except OSError as error:
            raise tarfile.ReadError(reason(error)) from error
        if not block:
            break
        _check_size(file, scratch.tell() + len(block))
        scratch.write(block)
    scratch.seek(0)
    return scratch


def _tar_tree(file: File, stream: IO[bytes]) -> Tree:
    archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
    members = archive.getmembers()
    _check_size(file, sum(member.size for member in members))
    stream.seek(archive.offset)
    # tarfile accepts a truncated archive in silence, so check for the end marker.
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("its end is missing")

    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        if (content := archive.extractfile(member)) is None:  # Links resolve within the archive.
            raise tarfile.ReadError("it is not a regular file")
        return content

    tree = Tree.empty(file.name)
    for member in {member.name: member for member in members}.values():  # Appended copies win.
        if (parts := _parts(tree, member.name)) is None:
            continue
        if member.isdir():
            tree.add_folder(parts)
        else:
            opener = functools.partial(open_member, member)
            tree.add(parts, File(f"{file.name}/{'/'.join(parts)}", member.size, opener))
    return tree
