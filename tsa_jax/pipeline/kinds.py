"""The kinds of task, and the recipe of each family of networks."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.io import migrations
from tsa_jax.io.results import Record
from tsa_jax.kinds.kind import TaskKind
from tsa_jax.models.architectures import NETWORKS
from tsa_jax.pipeline.pretrained.adapter_recipe import AdapterRecipe
from tsa_jax.pipeline.recipe import Recipe

# The first kind that claims a `--dataset` gets it.
_LISTED = [
    "tables.table_kind:Tables",
    "curve_kind:Curves",
    "images.image_kind:Images",
    "source_kind:OwnSource",
]

KINDS: list[type[TaskKind]] = [pkgutil.resolve_name(f"tsa_jax.kinds.{name}") for name in _LISTED]
RECIPES = Recipe(), AdapterRecipe()


def recipe_for(network: str) -> Recipe:
    """How the network of this name is trained. The user's own is trained from scratch."""
    from_scratch, adapters = RECIPES
    return adapters if network in NETWORKS and NETWORKS[network].pretrained else from_scratch


def kind_of(dataset: Sequence[Any], config: Config) -> type[TaskKind]:
    """The kind that opens `dataset`."""
    claimed = next(kind for kind in KINDS if kind.claims(dataset, config))
    return recipe_for(config.network).task_kind(claimed)


def stored_kind(about: Record, config: Config) -> tuple[type[TaskKind], Record]:
    """The kind of a stored run or model, and the notes that the kind stored with it."""
    if "task" not in about:
        return kind_of(config.dataset, config), {}
    name = migrations.stored_kind(about["task"]["kind"])
    for kind in KINDS:
        if kind.name == name:
            return recipe_for(config.network).task_kind(kind), about["task"]["notes"]
    raise UserError(f"This version of tsa-jax has no tasks of the kind {name!r}. Upgrade it.")
