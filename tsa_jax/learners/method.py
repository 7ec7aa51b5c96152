"""What a run needs to know about a method. Each learner's file ends with its record."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tsa_jax.core.config import PartialConfig
from tsa_jax.core.types import Learner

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
            `classify`, `images`, `stored` and `compute_dtype`.
        forwards: The function that `build` passes its `**options` to. The inner loop's settings
            and `method_options` reach it, if it names them.
        paper: Where its authors' settings differ from MAML's.
        quick: What `preset="fast"` changes in those.
        clusterable: TSA can wrap it.
        prototype_head: It takes `head` and `frozen_blocks`, and on images is warm-started by
            default.
        own_network: It builds a network of its own in place of the run's, unless its head is
            `prototype`.
        traced_steps: Its `test_steps` may be a traced integer.
        signature_steps: The setting that holds how many steps tell tasks apart, if one does not.
        classifies: Whether it can tell classes apart.
        takes_images: Whether its inputs may be pictures.
        warm_start_by_default: If false, a method that takes a prototype head gets that head and a
            warm start only when they are asked for.
        encodes_support: With a linear head it reads the support set with an encoder of its own,
            which cannot be run a block at a time.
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


# The usual network outside MAML's own code.
CONV_NET: dict[str, Any] = {"features": "flatten", "norm_scale": True, "outer_clip": 0.0}
# One task a step, in the nearest mode to the running statistics that these authors test with.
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
