"""A hook for learners whose parameters also change by a rule that is not a gradient step."""

import dataclasses
from collections.abc import Callable

import jax

from tsa_jax.core.types import Learner, Metrics, PyTree, Task


@dataclasses.dataclass(frozen=True)
class WithPostUpdate:
    """A learner's `loss`, with a rule that `meta_update` applies after each outer step.

    MAML++ counts its outer steps in this way, and XB-MAML adds initializations. The rule keeps its
    counters among the parameters, so checkpoints save and restore them.

    Attributes:
        post_update: `(before, after, metrics) -> params`, given the parameters before and after the
            optimizer's step, and the step's mean metrics. It should read counters from `before`,
            since weight decay may have changed those in `after`.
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
