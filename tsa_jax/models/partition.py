"""Splitting parameters into those that train and those that stay, by their dotted names."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree

Pattern = str | re.Pattern[str] | Callable[[str], bool]
"""A regular expression that is searched for in a name such as `block0.kernel`, or a test of it."""


def by_name(tree: PyTree) -> dict[str, Any]:
    """The leaves, under their dotted names."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def matching(tree: PyTree, pattern: Pattern) -> dict[str, Any]:
    """The leaves whose names match, of which there must be some."""
    try:
        matches = pattern if callable(pattern) else re.compile(pattern).search
    except (re.error, TypeError) as error:
        raise UserError(f"frozen={pattern!r} is not a regular expression: {error}.") from None
    leaves = by_name(tree)
    found = {name: leaf for name, leaf in leaves.items() if matches(name)}
    if not found:
        names = ", ".join(list(leaves)[:12]) + (", ..." if len(leaves) > 12 else "")
        raise UserError(f"frozen={pattern!r} matches no parameter. Their names are: {names}")
    return found


def select(tree: PyTree, keep: Callable[[str, Any], bool]) -> PyTree:
    """The leaves that `keep(name, leaf)` accepts. The others leave dicts, and are None in lists."""
    return _pruned(jax.tree.map_with_path(lambda p, x: x if keep(_name(p), x) else None, tree))


def overlay(under: PyTree, over: PyTree) -> PyTree:
    """Joins two results of `select`. Where both have a leaf, that of `over` is used."""
    if under is None or over is None:
        return under if over is None else over
    if isinstance(under, Mapping):
        return {name: overlay(under.get(name), over.get(name)) for name in {**under, **over}}
    return jax.tree.map(
        lambda a, b: a if b is None else b, under, over, is_leaf=lambda x: x is None
    )


def _pruned(tree: PyTree) -> PyTree:
    if not isinstance(tree, Mapping):
        return tree
    return {name: _pruned(part) for name, part in tree.items() if jax.tree.leaves(part)}


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
