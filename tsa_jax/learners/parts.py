"""Building blocks that give every learner padding, dropout, and integer or one-hot labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import has_labels, loss_and_metrics, mask_logits, one_hot
from tsa_jax.core.padding import cleared, count_rows
from tsa_jax.core.types import Array, Batch, Learner, LossFn, Metrics, Padded, PyTree, Task
from tsa_jax.models import modes
from tsa_jax.models.model import Model, split_key


class _Limited(NamedTuple):
    """The batch-norm context of a task, with the mask of its real classes."""

    norm: PyTree
    classes: Array


def batch_loss(
    network: Model, loss_fn: LossFn, weights: PyTree, batch: Batch, key: jax.Array | None
) -> jax.Array:
    """The training loss on one batch, normalized by its own statistics."""
    outputs, _ = network.apply(weights, batch.inputs, key=key, mask=batch.mask)
    return loss_and_metrics(loss_fn, outputs, batch)[0]


def context_of(network: Model, weights: PyTree, support: Batch, mode: str) -> PyTree:
    """What `respond` needs from the support set: its batch-norm context and its class mask."""
    norm = modes.remember(network, weights, support.inputs, mode, mask=support.mask)
    return norm if support.classes is None else _Limited(norm, support.classes)


def respond(
    network: Model, weights: PyTree, context: PyTree, inputs: PyTree, mode: str, **options: Any
) -> PyTree:
    """The network's outputs on queries, with the logits of padded classes masked."""
    norm, classes = context if isinstance(context, _Limited) else (context, None)
    return mask_logits(modes.answer(network, weights, norm, inputs, mode, **options), classes)


def query_loss(
    network: Model,
    loss_fn: LossFn,
    weights: PyTree,
    context: PyTree,
    query: Batch,
    mode: str,
    key: jax.Array | None,
) -> tuple[jax.Array, Metrics]:
    """The training loss of `respond` on the queries, and any metrics that `loss_fn` gives."""
    outputs = respond(network, weights, context, query.inputs, mode, key=key, mask=query.mask)
    return loss_and_metrics(loss_fn, outputs, query)


def fitted(
    init: Callable[[jax.Array, Batch], PyTree],
    fit: Callable[[PyTree, jax.Array | None, Batch, str], PyTree],
    answer: Callable[..., PyTree],
    loss_fn: LossFn,
    bn_mode: str,
) -> Learner:
    """Builds a learner that adapts in closed form, and trains on its query loss.

    Args:
        fit: `(params, key, support, mode) -> adapted`. The key is None outside training.
        answer: `(adapted, inputs, mode, **options) -> outputs`, with `modes.answer`'s options.
    """

    def adapt(params: PyTree, key: jax.Array, support: Batch) -> PyTree:
        return fit(params, None, support, bn_mode)

    def predict(adapted: PyTree, inputs: PyTree, *, mask: Array = None) -> PyTree:
        return answer(adapted, inputs, bn_mode, mask=mask)

    def loss(params: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        mode, (support_key, query_key) = modes.training_mode(bn_mode), split_key(key)
        adapted = fit(params, support_key, task.support, mode)
        outputs = answer(adapted, task.query.inputs, mode, key=query_key, mask=task.query.mask)
        return loss_and_metrics(loss_fn, outputs, task.query)

    return Learner(init, adapt, loss, predict)


def with_one_hot(support: Batch, ways: int | None) -> Any:
    """`support` with its padding cleared, and any integer labels made one-hot.

    Shapes cannot depend on values under `jit`. So if neither `ways` nor `support.classes` gives the
    number of classes, it is taken to be the number of rows, and classes with no example are marked
    as padding.
    """
    batch = cleared(support)
    if not has_labels(batch):
        return batch
    count = ways if batch.classes is None else len(batch.classes)
    if count is not None:
        return batch._replace(targets=one_hot(batch.targets, count))
    advice = " Give the learner ways=, or number a task's classes from 0."
    targets = one_hot(batch.targets, max(count_rows(batch.targets), 2), advice=advice)
    return Padded(batch.inputs, targets, batch.mask, jnp.any(targets != 0, axis=0))


def classified(method: str, support: Batch, ways: int | None) -> Any:
    """Like `with_one_hot`, but refuses targets that are not class labels, naming the `method`."""
    batch = with_one_hot(support, ways)
    if getattr(batch.targets, "ndim", 0) != 2 or batch.targets.shape[1] < 2:
        raise UserError(
            f"{method} needs integer or one-hot class labels, but the targets have shape "
            f"{jax.tree.map(jnp.shape, support.targets)} and are not whole numbers, one a row. "
            "Give such labels, or use a learner for regression."
        )
    return batch
