"""The kinds of task. The first that claims a `--dataset` gets it."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from tsa_jax.core.errors import UserError
from tsa_jax.kinds.kind import TaskKind

_LISTED = [
    "tasks.table_kind:Tables",
    "tasks.curve_kind:Curves",
    "recipes.feature_kind:Embedded",
    "tasks.image_kind:Images",
    "tasks.source_kind:OwnSource",
]
KINDS: list[type[TaskKind]] = [pkgutil.resolve_name(f"tsa_jax.{place}") for place in _LISTED]


def kind_of(dataset: Sequence[Any], given: Mapping[str, Any]) -> type[TaskKind]:
    """The kind that opens `dataset`."""
    return next(kind for kind in KINDS if kind.claims(dataset, given))


def kind_named(name: str) -> type[TaskKind]:
    """The kind of a stored model."""
    for kind in KINDS:
        if kind.name == name:
            return kind
    raise UserError(f"This version of tsa-jax has no tasks of the kind {name!r}. Upgrade it.")
