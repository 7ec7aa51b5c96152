"""Regression on one's own arrays with a trained model, with intervals if it gives them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.distributions import Probabilistic
from tsa_jax.core.errors import UserError
from tsa_jax.core.padding import count_rows
from tsa_jax.core.types import Batch, Clustered, Learner, PyTree
from tsa_jax.kinds.kind import Problem
from tsa_jax.learners.tsa import Mixed


class Forecast(NamedTuple):
    """The answer for each row, in order. Rows have the shape of the known targets' rows.

    Attributes:
        mean: The prediction.
        low, high: The central interval, noise included; None if the method gives none.
        cluster: The initialization that the known rows were routed to; None without TSA.
        weights: Every cluster's weight, under soft routing; otherwise None.
    """

    mean: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None
    cluster: int | None
    weights: np.ndarray | None


def forecast(
    learner: Learner,
    params: PyTree,
    problem: Problem,
    key: jax.Array,
    known: tuple[Any, Any],
    inputs: Any,
    level: float,
    *,
    keep_order: bool = False,
) -> Forecast:
    """Adapts to the `known` inputs and targets, then answers `inputs`.

    Args:
        keep_order: Give the learner the known rows in their order. By default they are sorted,
            since dropout and recurrent encoders would make the answer depend on that order.
    """
    if problem.classify:
        raise UserError(f"This model classifies ({problem.title}), so it gives no forecasts.")
    if not 0 < level < 1:
        raise UserError(f"level must be between 0 and 1, such as 0.9, not {level}.")
    like = problem.support
    support = Batch(
        _rows("known_inputs", known[0], like.inputs), _rows("known_targets", known[1], like.targets)
    )
    counts = sorted({len(x) for x in jax.tree.leaves(support)})
    if len(counts) > 1:
        raise UserError(f"The known inputs and targets differ in their numbers of rows: {counts}.")
    if counts == [0] and not isinstance(learner.predict, Probabilistic):
        raise UserError("This method needs at least one known row to adapt to.")
    if not count_rows(inputs := _rows("inputs", inputs, like.inputs)):
        raise UserError("There are no inputs to answer.")
    if not keep_order:
        support = _sorted(support)
    found = jax.device_get(answer(learner, level, params, key, support, inputs))
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(found.mean)):
        raise UserError("Adaptation diverged on these rows. Are they on the scale of training's?")
    if isinstance(like.targets, jax.ShapeDtypeStruct) and np.ndim(known[1]) == 1:
        found = Forecast(*jax.tree.map(np.ravel, found[:3]), *found[3:])
    return found._replace(cluster=None if found.cluster is None else int(found.cluster))


@functools.partial(jax.jit, static_argnums=(0, 1))
def answer(
    learner: Learner, level: float, params: PyTree, key: jax.Array, support: Batch, inputs: PyTree
) -> Forecast:
    """`forecast` without its checks, on JAX arrays."""
    adapted, low, high = learner.adapt(params, key, support), None, None
    if isinstance(learner.predict, Probabilistic):
        low, high = learner.predict.distribution(adapted, inputs).interval(level)
    cluster, state = adapted if isinstance(params, Clustered) else (None, None)
    weights = jnp.exp(state.log_weights) if isinstance(state, Mixed) else None
    return Forecast._make([learner.predict(adapted, inputs), low, high, cluster, weights])


def _sorted(support: Batch) -> Batch:
    arrays = jax.tree.leaves(support)
    order = sorted(range(count_rows(support)), key=lambda i: [x[i].tobytes() for x in arrays])
    return jax.tree.map(lambda x: x[order], support)


def _rows(name: str, values: Any, like: PyTree) -> PyTree:
    """`values` as rows like training's. A flat list serves where a row is one number."""

    def convert(wanted: jax.ShapeDtypeStruct, value: Any) -> np.ndarray:
        rows = np.asarray(value, wanted.dtype)
        rows = rows[:, None] if rows.ndim == 1 and wanted.shape[1:] == (1,) else rows
        if rows.ndim == 0 or rows.shape[1:] != wanted.shape[1:]:
            raise ValueError(f"each should have shape {wanted.shape[1:]}, and got {rows.shape}")
        if len(odd := np.argwhere(~np.isfinite(rows))):
            raise ValueError(f"row {odd[0, 0]} is not finite")
        return rows

    try:
        return jax.tree.map(convert, like, values)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be rows like those of training: {error}.") from None
