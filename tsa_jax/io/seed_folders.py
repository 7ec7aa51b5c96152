"""A workdir of several seeds: an ordinary run in `seed_N` for each, and their combined results."""

import logging
import os
import pathlib
import re

from tsa_jax.io.files import as_path
from tsa_jax.io.workdir import SETTINGS

_log = logging.getLogger(__name__)


def folder_name(seed: object) -> str:
    return f"seed_{seed}"


def find(workdir: str | os.PathLike[str]) -> dict[int, pathlib.Path]:
    """Returns the run folders in `workdir` by seed, in order. A single run has none."""
    path = as_path(workdir)
    if not path.is_dir() or (path / SETTINGS).exists():
        return {}
    folders = (file.parent for file in path.glob(f"{folder_name('*')}/{SETTINGS}"))
    named = ((re.fullmatch(folder_name(r"(0|[1-9][0-9]*)"), x.name), x) for x in folders)
    return dict(sorted((int(match[1]), folder) for match, folder in named if match))


def one_run(workdir: str | os.PathLike[str]) -> pathlib.Path:
    """Returns the folder of a single run: `workdir` itself, or the run with the lowest seed.

    The best seed is not chosen, because selecting by test score would bias that score.
    """
    if not (runs := find(workdir)):
        return as_path(workdir)
    seed, folder = next(iter(runs.items()))
    if len(runs) > 1:
        listed = ", ".join(map(str, runs))
        _log.warning(
            "Of seeds %s, this uses %d: %s. Name another's folder to use it.", listed, seed, folder
        )
    return folder
