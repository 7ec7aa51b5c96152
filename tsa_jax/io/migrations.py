"""Bringing what earlier releases stored up to date. Nothing else knows about their layouts."""

import re
from collections.abc import Mapping
from typing import Any

from tsa_jax.core.config import SETTINGS, Config
from tsa_jax.core.errors import UserError
from tsa_jax.core.settings import as_text
from tsa_jax.io.checkpoints import Checkpoints

# What a stored run without one of these settings had, where that is not the declared default.
_WHEN_MISSING: dict[str, Any] = {"preset": "paper", "table_format": 1}

# Settings that stored runs and their flags.txt list, but that no longer exist. Each maps to the
# value that turned it off, or to None if any value can be ignored.
_REMOVED = {
    "shared_blocks": "0",
    "share_steps": "size",
    "stop_each": "false",
    "recluster": "false",
    "cluster_rounds": None,
    "warm_together": None,
}


def stored_config(values: Mapping[str, Any]) -> Config:
    """The settings of a stored run or model. The removed settings affected only its training."""
    current = {name: value for name, value in values.items() if name not in _REMOVED}
    if unknown := sorted(set(current) - set(SETTINGS)):
        raise UserError(f"This version of tsa-jax has no setting named {', '.join(unknown)}.")
    if "network" not in current:  # The first runs had one network for curves, and one for images.
        is_regression = re.fullmatch(r"regression\w*", current["dataset"][0])
        current["network"] = "mlp" if is_regression else "conv4"
    return Config(**_WHEN_MISSING | current)


def stored_kind(name: str) -> str:
    """Today's name for the kind of task that a model stores."""
    return "images" if name == "pretrained" else name


def is_removed(name: str, value: Any) -> bool:
    """Whether a given setting no longer exists and can be dropped. Refuses one that was in use."""
    if in_use := removed_in_use({name: value}):
        raise UserError(f"{in_use[0]} has been removed. Leave it out; CHANGELOG.md says why.")
    return name in _REMOVED


def removed_in_use(values: Mapping[str, Any]) -> list[str]:
    """The flags among `values` that turn on a removed option."""
    return [
        f"--{name}={as_text(values[name])}"
        for name, off in _REMOVED.items()
        if name in values and off is not None and as_text(values[name]).lower() != off
    ]


def warmed_in_turn(values: Mapping[str, Any]) -> bool:
    """Whether a stored run gave its clusters their supervised steps one after another."""
    is_older = "table_format" not in values or "warm_together" in values
    return is_older and bool(values.get("cluster_warm_steps")) and not values.get("warm_together")


def adopt_supervised_checkpoints(checkpoints: Checkpoints, is_clustered: bool) -> None:
    """Converts the checkpoint that an earlier release left of a supervised phase after clustering.

    A single network's was in `PHASE_0`. That of several clusters was in `PHASE_round0`, with the
    optimizer's state nested among the parameters.
    """
    folder = checkpoints.directory
    old = folder.with_name(folder.name + ("_round0" if is_clustered else "_0"))
    if checkpoints.newest() or not (found := Checkpoints(old).newest()):
        return
    arrays, notes = found
    if is_clustered:
        arrays = {
            re.sub(r"^(state|best)\.params\.", r"\1.", name): array
            for name, array in arrays.items()
            if not name.startswith("best.optimizer.")
        }
        if not any(".own." in name for name in arrays):  # The `shared` control.
            arrays = {name.replace(".shared.", ".", 1): array for name, array in arrays.items()}
    checkpoints.save(notes["step"], arrays, notes)
