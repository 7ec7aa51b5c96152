"""Adapting to a support set and answering queries. Validation, tests and predictions all call it.

A learner is given the support set and the query inputs only, so it never sees the query targets.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax.core.distributions import Predictive, Probabilistic
from tsa_jax.core.losses import outputs_on
from tsa_jax.core.padding import fill
from tsa_jax.core.types import Array, Batch, Clustered, Learner, Padded, PyTree
from tsa_jax.learners.tsa import Mixed

COVERAGE_LEVEL = 0.9  # The probability of the intervals that results and tables report.


class Answer(NamedTuple):
    """What a learner says about the queries of one task. Under `jit`, unused parts cost nothing.

    Attributes:
        outputs: Logits, or regression values.
        distribution: The predictive distribution, which gives intervals; None for most learners.
        cluster: The initialization that the task was routed to; None without TSA.
        cluster_weights: The weight of every cluster under soft routing; otherwise None.
        adapted: What the base learner's `adapt` returned.
    """

    outputs: PyTree
    distribution: Predictive | None
    cluster: jax.Array | None
    cluster_weights: jax.Array | None
    adapted: PyTree


def answer(
    learner: Learner,
    params: PyTree,
    key: jax.Array,
    support: Batch | Padded,
    inputs: PyTree,
    mask: Array = None,
) -> Answer:
    """Adapts to `support`, then answers `inputs`. If they are padded, `mask` marks real rows."""
    adapted = learner.adapt(params, key, support)  # type: ignore[arg-type]
    return answer_adapted(learner, params, adapted, inputs, mask)


def answer_adapted(
    learner: Learner, params: PyTree, adapted: PyTree, inputs: PyTree, mask: Array = None
) -> Answer:
    """The second half of `answer`, so that one adaptation can serve many batches of queries."""
    distribution = None
    if isinstance(learner.predict, Probabilistic):
        distribution = learner.predict.distribution(adapted, fill(inputs, mask))
        outputs = distribution.mean()
    else:
        outputs = outputs_on(learner, adapted, Padded(inputs, None, mask))
    cluster, state = adapted if isinstance(params, Clustered) else (None, adapted)
    weights = jnp.exp(state.log_weights) if isinstance(state, Mixed) else None
    return Answer(outputs, distribution, cluster, weights, state)


def gives_intervals(learner: Learner) -> bool:
    """Whether the learner's answers have a `distribution`."""
    return isinstance(learner.predict, Probabilistic)
