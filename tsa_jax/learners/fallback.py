"""Falling back to the frozen network wherever an adapter is not known to help.

An adapter is a small learner on a frozen network's features. Its parameters carry an `OodGate`,
which says whether the adapter beat the frozen network in validation, and how far from the training
data a task may be. For all other tasks, the frozen network's own head answers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core.losses import outputs_on
from tsa_jax.core.padding import blank, fill, mean_of_rows
from tsa_jax.core.post_update import WithPostUpdate, apply_post_update
from tsa_jax.core.types import (
    Adapted,
    Array,
    Batch,
    Clustered,
    Learner,
    Metrics,
    Padded,
    PyTree,
    Task,
)
from tsa_jax.models.pretrained.features import Features, image_descriptors

USAGES = ADAPTED, UNCHANGED, FAR = "adapted", "unchanged", "far"
"""How a task is answered: by the adapter; or by the frozen network, because the adapter did no
better in validation, or because the task is unlike any that it was validated on."""
EVERYWHERE = 1e30  # A threshold that accepts every task. Parameters must be finite.


class OodGate(NamedTuple):
    """Decides whether an adapter answers a task. It is set after training, and has no gradient.

    Attributes:
        mean, variance: The moments of the training images' `image_descriptors`.
        reach: The out-of-distribution threshold: the largest `distance` at which the adapter is
            used.
        active: 1 if the adapter is enabled, and 0 if the frozen network answers every task.
    """

    mean: Array
    variance: Array
    reach: Array
    active: Array

    def distance(self, support: Batch) -> jax.Array:
        """A score of how far the task lies from the distribution of the training images.

        The descriptors are standardized and averaged within each class. The score is the mean
        product of two different classes' averages, so it measures only the shift that all classes
        share. Near the training tasks its expected value is 0, for any ways and shots.
        """
        labels, rows = blank(support.targets, support.mask), fill(support.inputs, support.mask)
        counts = labels.sum(0)
        scores = (image_descriptors(rows) - self.mean) * jax.lax.rsqrt(self.variance)
        means, ways = labels.T @ scores / jnp.maximum(counts, 1)[:, None], jnp.sum(counts > 0)
        return (means.sum(0) ** 2 - (means**2).sum(0)).mean() / jnp.maximum(ways * (ways - 1), 1)

    def usage(self, support: Batch) -> jax.Array:
        """How this task will be answered, as an index into `USAGES`."""
        return jnp.where(self.distance(support) > self.reach, 2, jnp.where(self.active > 0, 0, 1))


class GatedParams(NamedTuple):
    """The parameters of `with_fallback`. Model files store these field names.

    Attributes:
        learned: The wrapped learner's parameters.
        scope: The gate that decides when they are used.
    """

    learned: PyTree
    scope: OodGate


class _Context(NamedTuple):
    usage: jax.Array
    ours: PyTree
    key: jax.Array
    support: Batch


def learned_parts(params: PyTree) -> list[PyTree]:
    """The wrapped learner's parameters in each cluster, or in a model without clusters."""
    if not isinstance(params, Clustered):
        return [params.learned]
    stack = params.initializations.learned
    return [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(len(params.centroids))]


def with_learned_parts(params: PyTree, parts: Sequence[PyTree]) -> PyTree:
    """Puts what `learned_parts` gave back into `params`."""
    if not isinstance(params, Clustered):
        return params._replace(learned=parts[0])
    stack = jax.tree.map(lambda *each: np.stack(each), *parts)
    return params._replace(initializations=params.initializations._replace(learned=stack))


def without_fallback(params: PyTree) -> PyTree:
    """The same parameters, clustered or not, with every adapter used for every task."""

    def everywhere(node: PyTree) -> PyTree:
        if not isinstance(node, GatedParams):
            return node
        reach, active = (
            jnp.full_like(node.scope.reach, EVERYWHERE),
            jnp.ones_like(node.scope.active),
        )
        return node._replace(scope=node.scope._replace(reach=reach, active=active))

    return jax.tree.map(everywhere, params, is_leaf=lambda node: isinstance(node, GatedParams))


def signature(params: PyTree, key: jax.Array, support: Batch) -> jax.Array:
    """A signature for clustering that needs no labels: the support's mean image descriptor."""
    return mean_of_rows(image_descriptors(support.inputs), support.mask)


def with_fallback(learner: Learner, baseline: Learner) -> Learner:
    """Wraps `learner` so that `baseline` answers the tasks that the gate rejects.

    Training ignores the gate, which starts out accepting every task.

    Args:
        baseline: A learner with no parameters, such as `frozen_head()`.
    """

    def init(key: jax.Array, support: Batch) -> GatedParams:
        zeros = jnp.zeros_like(image_descriptors(support.inputs)[0])
        gate = OodGate(zeros, zeros + 1, jnp.float32(EVERYWHERE), jnp.float32(1))
        return GatedParams(learner.init(key, support), gate)

    def adapt(params: GatedParams, key: jax.Array, support: Batch) -> Adapted:
        ours = learner.adapt(params.learned, key, support)
        context = _Context(params.scope.usage(support), ours, key, support)
        moved = ours.params if isinstance(ours, Adapted) else params.learned
        return Adapted(params._replace(learned=moved), context)

    def loss(params: GatedParams, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        return learner.loss(params.learned, key, task)

    def post_update(before: GatedParams, after: GatedParams, metrics: Metrics) -> GatedParams:
        return after._replace(
            learned=apply_post_update(learner, before.learned, after.learned, metrics)
        )

    def predict(adapted: Adapted, inputs: Features, *, mask: Array = None) -> jax.Array:
        context, queries = adapted.context, Padded(inputs, None, mask)
        return jax.lax.cond(
            context.usage == 0,
            lambda: outputs_on(learner, context.ours, queries),
            lambda: outputs_on(baseline, baseline.adapt({}, context.key, context.support), queries),
        )

    return Learner(init, adapt, WithPostUpdate(loss, post_update), predict)
