"""What a run needs to know about a method. Each learner's file ends with its record."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tsa_jax.core.config import PartialConfig
from tsa_jax.core.types import Learner, PyTree, TaskSource

Preset = Callable[[PartialConfig], dict[str, Any]]
"""Returns defaults for a run, given the settings that are known so far."""


def unchanged(run: PartialConfig) -> dict[str, Any]:
    """The preset of a method that takes the task kind's defaults, which are MAML's."""
    return {}


class Method(NamedTuple):
    """How to build a learner from a run's settings, and what can be done with it.

    Attributes:
        title: Its name in tables and figures.
        build: `(network, loss_fn, **options) -> Learner`, where `network(outputs)` makes the
            run's network. It is given the options that it names: any setting, and `outputs`,
            `classify`, `images`, `stored`, `compute_dtype` and the problem's `facts`.
        forwards: The function that `build` passes its `**options` to. The inner loop's settings
            and `method_options` reach it, if it names them.
        paper: The settings in which its paper differs from MAML's.
        quick: The further changes that `preset="fast"` makes.
        clusterable: Whether TSA can wrap it.
        prototype_head: Whether it takes `head` and `frozen_blocks`; see `heads.py`.
        own_network: Whether it builds its own network in place of the run's, when its head is
            linear.
        traced_steps: Whether its `test_steps` may be a traced integer.
        signature_steps: The name of the setting that says how many inner steps its signature takes.
            If empty, one step is enough.
        classifies: Whether it supports classification.
        takes_images: Whether it supports images as inputs.
        warm_start_by_default: If false, a method that takes a prototype head gets that head and a
            warm start only when they are asked for.
        encodes_support: Whether, with a linear head, it has its own encoder of the support set.
            Such an encoder cannot process the rows in blocks.
        start: `(params, tasks) -> params`, which may fit fresh parameters to the training data
            before meta-training.
    """

    title: str
    build: Callable[..., Learner]
    forwards: Callable[..., Learner] | None = None
    paper: Preset = unchanged
    quick: Preset = unchanged
    clusterable: bool = False
    prototype_head: bool = False
    own_network: bool = False
    traced_steps: bool = True
    signature_steps: str = ""
    classifies: bool = True
    takes_images: bool = True
    warm_start_by_default: bool = True
    encodes_support: bool = False
    start: Callable[[PyTree, TaskSource], PyTree] = lambda params, tasks: params


# The four-block network as most papers after MAML configure it.
CONV_NET: dict[str, Any] = {"features": "flatten", "norm_scale": True, "outer_clip": 0.0}
# For methods whose authors train on one task a step and test with running batch-norm statistics.
# The `support` mode is the closest to that.
ONE_TASK: dict[str, Any] = {**CONV_NET, "meta_batch": 1, "bn_mode": "support"}


def few_minutes(run: PartialConfig, costs: tuple[float, float], queries: int = 5) -> dict[str, Any]:
    """Settings with which a method learns from scratch in about five minutes.

    Args:
        costs: The seconds that a support image and a query add to a step, at 32 px on two cores.
    """
    outer = {"outer_lr": 3e-3, "schedule": "cosine"}
    if not run.images:
        return dict(outer, hidden=(40, 40), queries=15, meta_batch=24, inner_clip=10.0, steps=5000)
    seconds = run.ways * (run.shots * costs[0] + queries * costs[1])
    return dict(outer, filters=32, queries=queries, steps=max(100, int(round(300 / seconds, -2))))
