"""The choice between a linear head and a prototype head, for every method built on MAML.

A linear head is the network's last layer, so it serves a fixed number of classes. A prototype head
is computed from each task's support set (see `proto_maml`), so it serves any number.

MAML, FOMAML, ANIL, Meta-SGD, HSML, MMAML and XB-MAML all get their head here. `builder` turns a
run's settings into a method's arguments, and the method passes those to `maml_with_head`.
"""

from collections.abc import Callable
from typing import Any

import jax

from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Batch, Learner, LossFn, PyTree
from tsa_jax.learners.maml import maml
from tsa_jax.learners.proto_maml import proto_maml
from tsa_jax.models.model import as_body, chain


def maml_with_head(
    model: Any,
    loss_fn: LossFn,
    *,
    prototypes: bool = False,
    stored: bool = False,
    ways: int | None = None,
    mirror_average: bool = False,
    inner_loss: str = "plain",
    **options: Any,
) -> Learner:
    """Returns `proto_maml` if `prototypes` is true, and `maml` otherwise.

    The other named options are `proto_maml`'s, and `options` are those that both learners take.
    The prototype head always trains with cross-entropy, and so ignores `loss_fn`.
    """
    if prototypes:
        return proto_maml(
            model,
            stored=stored,
            ways=ways,
            mirror_average=mirror_average,
            inner_loss=inner_loss,
            **options,
        )
    if mirror_average or inner_loss != "plain":
        raise UserError("mirror_average and inner_loss need the prototype head.")
    return maml(model, loss_fn, **options)


def builder(factory: Callable[..., Learner], *, head_only: bool = False) -> Callable[..., Learner]:
    """Makes the `Method.build` of a method that takes either head.

    The result splits a run's network into a `body`, which is meta-learned but not adapted, and the
    `model` that adapts. For a prototype head, the network has no output layer.

    Args:
        factory: A learner's factory that takes `body` and the arguments of `maml_with_head`.
        head_only: Put every block into the body, as ANIL does, and not just `frozen_blocks`.
    """

    def build(
        network: Any,
        loss_fn: LossFn,
        *,
        outputs: int,
        head: str,
        frozen_blocks: int,
        stored: bool,
        mirror_average: bool = False,
        inner_loss: str = "plain",
        **options: Any,
    ) -> Learner:
        prototypes = head == "prototype"
        body_blocks = None if head_only else frozen_blocks
        body, model = network.split(None if prototypes else outputs, body_blocks)
        arguments = {"model": model, "body": body}
        if prototypes:
            arguments |= {"prototypes": True, "stored": stored, "ways": outputs}
            arguments |= {"mirror_average": mirror_average, "inner_loss": inner_loss}
        return factory(loss_fn=loss_fn, **arguments | options)

    return build


def support_features(model: Any, body: Any, params: PyTree, support: Batch) -> jax.Array:
    """The support's centred features `[rows, features]` under `proto_maml`'s unadapted `params`.

    The task encoders of HSML and MMAML read these. No gradient flows back into the network.
    """
    network, fixed = chain(as_body(body), model), jax.lax.stop_gradient(params)
    found = network.apply(fixed["weights"], support.inputs, fixed.get("stats"), mask=support.mask)
    return found[0] - fixed.get("centre", 0)
