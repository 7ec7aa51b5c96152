"""Which parameters move, and the pytree helpers that split them by name.

Each parameter of a network has one of three roles.

- **Frozen** parameters never change. `as_model(..., frozen=PATTERN)` and `freeze`, in `model.py`,
  choose them by their dotted names, and `lora` freezes a whole network. They are left out of what
  `init` returns, so no learner, optimizer or checkpoint sees them. `core/constants.py` passes them
  to compiled programs as arguments.
- **Meta-learned but not adapted** parameters are trained by the outer loop and left alone by the
  inner loop. They are those of a learner's `body`, which `chain` in `model.py` puts in front of
  the adapted network, and the batch-norm offsets, which `split_offsets` holds back. Despite its
  name, `--frozen_blocks` says how many blocks go into this body (see `learners/heads.py`).
- **Adapted** parameters are all the others. The outer loop learns their initial values, and the
  inner loop (`core/adaptation.py`) fits them to each task.

Under TSA, frozen parameters are also **shared among the clusters**, since they are outside the
learner's parameters. Every other parameter has one copy for each cluster, in
`Clustered.initializations`.

`grafting.py` copies a network's weights into and out of a learner's parameters, however the
learner has split the network.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree
from tsa_jax.models.layers import OFFSET

Pattern = str | re.Pattern[str] | Callable[[str], bool]
"""A regular expression that is searched for in a name such as `block0.kernel`, or a test of it."""


KeyPath = tuple[Any, ...]
"""The path to a leaf, as `jax.tree.leaves_with_path` gives it."""


def key_names(path: KeyPath) -> tuple[str, ...]:
    """The parts of a leaf's dotted name, such as `("block0", "kernel")`."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def by_name(tree: PyTree) -> dict[str, Any]:
    """The leaves, under their dotted names."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_by_name(fn: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Replaces each leaf with `fn(dotted name, leaf)`."""
    return jax.tree.map_with_path(lambda path, leaf: fn(_name(path), leaf), tree)


def matching(
    tree: PyTree, pattern: Pattern, argument: str = "frozen", noun: str = "parameter"
) -> dict[str, Any]:
    """The leaves whose dotted names match `pattern`. It is an error if there are none.

    Args:
        argument, noun: What an error calls the pattern, and a leaf.
    """
    try:
        matches = pattern if callable(pattern) else re.compile(pattern).search
    except (re.error, TypeError) as error:
        raise UserError(f"{argument}={pattern!r} is not a regular expression: {error}.") from None
    leaves = by_name(tree)
    found = {name: leaf for name, leaf in leaves.items() if matches(name)}
    if not found:
        names = ", ".join(list(leaves)[:12]) + (", ..." if len(leaves) > 12 else "")
        raise UserError(f"{argument}={pattern!r} matches no {noun}. Their names are: {names}")
    return found


def select(tree: PyTree, keep: Callable[[str, Any], bool]) -> PyTree:
    """Keeps the leaves for which `keep(name, leaf)` is true.

    The others are removed from dicts, and become None in lists and tuples.
    """
    return _pruned(map_by_name(lambda name, x: x if keep(name, x) else None, tree))


def overlay(under: PyTree, over: PyTree) -> PyTree:
    """Joins two results of `select`. Where both have a leaf, that of `over` is used."""
    if under is None or over is None:
        return under if over is None else over
    if isinstance(under, Mapping):
        return {name: overlay(under.get(name), over.get(name)) for name in {**under, **over}}
    return jax.tree.map(
        lambda a, b: a if b is None else b, under, over, is_leaf=lambda x: x is None
    )


def split_by_key(tree: PyTree, keys: Collection[str]) -> tuple[PyTree, PyTree]:
    """Splits `tree` into the leaves that are stored under one of these dict keys, and the rest.

    Both results keep the structure of `tree`, with None in place of the other's leaves.
    """

    def part(wanted: bool) -> PyTree:
        def keep(path: KeyPath, leaf: Any) -> Any:
            is_listed = bool(path) and getattr(path[-1], "key", None) in keys
            return leaf if is_listed == wanted else None

        return jax.tree.map_with_path(keep, tree)

    return part(True), part(False)


def replace_leaves(tree: PyTree, part: PyTree) -> PyTree:
    """Returns `tree` with its leaves replaced by those of `part`, except where `part` has None."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, part)


def split_offsets(weights: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Holds back the batch-norm offsets, which MAML meta-learns but does not adapt.

    Returns:
        `weights` with None in place of each offset, and a function that puts the offsets back
        into a tree of that structure.
    """
    return split_by_key(weights, [OFFSET])[1], lambda adapted: replace_leaves(weights, adapted)


def _pruned(tree: PyTree) -> PyTree:
    if not isinstance(tree, Mapping):
        return tree
    return {name: _pruned(part) for name, part in tree.items() if jax.tree.leaves(part)}


def _name(path: KeyPath) -> str:
    return ".".join(key_names(path))
