"""A model as one safetensors file: its arrays, and the facts that rebuild its learner."""

import json
import os
from typing import Any, NamedTuple

import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.io import named_arrays
from tsa_jax.io.files import as_path, fetched, write_atomically

FORMAT_VERSION = 1
CLASSIFIER = "classifier"
_KEY = "tsa_jax"


class DamagedModel(UserError):
    """The file is cut off, or its contents do not match its checksum."""


class StoredModel(NamedTuple):
    """What a file holds. Reading one runs no code of anybody's.

    Attributes:
        kind: `single`, `clustered`, `warm_start`, or `CLASSIFIER` for a saved `Classifier`.
        about: The run's `config`; and, unless the file is older, its `task`, `code` and `data`.
        arrays: The parameters by dotted path.
    """

    kind: str
    about: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write_model(path: str | os.PathLike[str], model: StoredModel) -> None:
    from safetensors.numpy import save

    header = {"format_version": FORMAT_VERSION, "kind": model.kind, **model.about}
    header["sha256"] = named_arrays.digest(model.arrays)
    write_atomically(path, save(model.arrays, metadata={_KEY: json.dumps(header)}))


def read_model(path: str | os.PathLike[str], *, warm: bool = False) -> StoredModel:
    """Opens a learner's parameters, or with `warm` the result of a warm start."""
    from safetensors import SafetensorError, safe_open

    if not as_path(path).is_file():
        raise UserError(f"There is no model file or run directory at {path}.")
    try:
        with fetched(as_path(path)) as local, safe_open(local, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise UserError(f"{path} is not a tsa-jax model. Make one with `tsa-jax export`.")
            about = json.loads(text)
            if about.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer tsa-jax. Upgrade to open it.")
            arrays = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        kind = about.pop("kind")
        sound = named_arrays.digest(arrays) == about.pop("sha256") and "config" in about
    except (SafetensorError, json.JSONDecodeError, KeyError):
        sound = False
    if not sound:
        raise DamagedModel(f"{path} is damaged, cut off, or not a model. Copy or export it again.")
    if (kind == "warm_start") != warm:
        raise UserError(f"{path} holds another phase of a run. Use the run's model.safetensors.")
    return StoredModel(kind, about, arrays)


def trained_on(about: dict[str, Any]) -> list[dict[str, Any]]:
    """The records of a model's own data, and of any run that it was started from."""
    return [*about.get("data", []), *about.get("earlier_data", [])]


def as_stored(params: PyTree, about: dict[str, Any], warm: bool = False) -> StoredModel:
    """What a file holds of these parameters, or with `warm` of the result of a warm start."""
    kind = "warm_start" if warm else "clustered" if isinstance(params, Clustered) else "single"
    return StoredModel(kind, about, named_arrays.flatten(params))


def restore(stored: StoredModel, like: PyTree, path: str | os.PathLike[str]) -> PyTree:
    """The stored arrays in the structure of `like`, whose shapes are one initialization's."""
    try:
        params = named_arrays.unflatten(like, stored.arrays)
        ours, theirs = (x.reference if isinstance(x, Clustered) else x for x in (like, params))
        shapes = zip(jax.tree.leaves(ours), named_arrays.flatten(theirs).items(), strict=True)
        odd = [name for wanted, (name, array) in shapes if wanted.shape != np.shape(array)]
    except KeyError as error:
        odd = list(error.args)
    if odd:
        raise UserError(
            f"{path} holds a model of another shape: {odd[0]} differs. Give the network, the "
            "method and the --ways, --head and --frozen_blocks that it was trained with."
        )
    return params
