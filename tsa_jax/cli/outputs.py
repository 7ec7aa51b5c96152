"""The files that commands write. None replaces a file of the user's without `--overwrite`."""

import os
import pathlib
import re

from absl import flags

from tsa_jax.core.errors import UserError
from tsa_jax.io import workdir
from tsa_jax.io.files import as_path, full_name, is_stream, is_url

_HEAD_BYTES = 2**16


def define(
    values: flags.FlagValues, text: str, name: str = "output", default: str | None = None
) -> None:
    """Defines a flag that names a file to write, and `--overwrite` if it is not yet defined."""
    flags.DEFINE_string(name, default, text, flag_values=values)
    if "overwrite" not in values:
        text = "Replace a file although it is not an earlier output of this command."
        flags.DEFINE_boolean("overwrite", False, text, flag_values=values)


def checked(
    values: flags.FlagValues, earlier: bytes, *inputs: str | None, name: str = "output"
) -> pathlib.Path | None:
    """The path of the flag `name`, if given. Call it before any work, so that none is wasted.

    Args:
        earlier: A regular expression that matches the start of this command's own outputs.
        inputs: What the command reads. These, and a run's files, are never replaced.
    """
    if not (text := values[name].value):
        return None
    path = as_path(text)
    if is_stream(path):
        return path
    if path.is_dir() or text.endswith(os.sep):
        raise UserError(f"--{name} must be a file, and {path} is a directory.")
    _check_folder(path, name)
    sources = [full_name(source, follow_links=True) for source in inputs if source]
    if full_name(path, follow_links=True) in sources or workdir.belongs_to_a_run(path):
        raise UserError(f"--{name} would overwrite {path}, which is needed. Choose another name.")
    if path.exists() and not values.overwrite:
        head, writable = _head(path), is_url(path) or os.access(path, os.W_OK)
        if head and not (re.match(earlier, head, re.DOTALL) and writable):
            raise UserError(
                f"--{name} would overwrite {path}, which is not an earlier output of this command, "
                "or is read-only. Choose another name, or add --overwrite."
            )
    return path


def _check_folder(path: pathlib.Path, name: str) -> None:
    if is_url(path):  # Only writing would show whether a bucket can be written to.
        if not (bucket := as_path("/".join(str(path).split("/")[:3]))).is_dir():
            raise UserError(f"--{name}: there is no bucket {bucket}.")
        return
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"--{name}: {folder} is not a folder that you can write to.")


def _head(path: pathlib.Path) -> bytes:
    if is_url(path):
        return path.read_bytes()[:_HEAD_BYTES]
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)
