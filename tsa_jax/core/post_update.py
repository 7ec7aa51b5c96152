"""For a method that changes as it trains, and not only along its gradient."""

import dataclasses
from collections.abc import Callable

import jax

from tsa_jax.core.types import Learner, Metrics, PyTree, Task


@dataclasses.dataclass(frozen=True)
class WithPostUpdate:
    """A learner's `loss`, with a rule that `meta_update` applies after each outer step.

    Whatever the rule counts is kept among the parameters, and so is saved and resumed with them.

    Attributes:
        post_update: `(before, after, metrics) -> params`, from the parameters on either side of the
            step and its mean metrics. Counts are read from `before`, which no optimizer touched.
    """

    loss: Callable[[PyTree, jax.Array, Task], tuple[jax.Array, Metrics]]
    post_update: Callable[[PyTree, PyTree, Metrics], PyTree]

    def __call__(self, params: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        return self.loss(params, key, task)


def apply_post_update(learner: Learner, before: PyTree, after: PyTree, metrics: Metrics) -> PyTree:
    """`after`, changed by the learner's rule if it has one."""
    if isinstance(learner.loss, WithPostUpdate):
        return learner.loss.post_update(before, after, metrics)
    return after
