"""The records of MAML, FOMAML, ANIL and Meta-SGD. Each runs as `maml` or as `proto_maml`."""

import functools
from typing import Any

import jax

from tsa_jax.core.config import PartialConfig
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Batch, Learner, LossFn, PyTree
from tsa_jax.learners.maml import maml
from tsa_jax.learners.method import CONV_NET, Method
from tsa_jax.learners.proto_maml import proto_maml
from tsa_jax.models.model import as_model, chain


def descent(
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
    """`maml`; or with `prototypes`, `proto_maml`, whose loss is always cross-entropy."""
    if prototypes:
        own: dict[str, Any] = {"mirror_average": mirror_average, "inner_loss": inner_loss}
        return proto_maml(model, stored=stored, ways=ways, **options | own)
    if mirror_average or inner_loss != "plain":
        raise UserError("mirror_average and inner_loss need the prototype head.")
    return maml(model, loss_fn, **options)


def headed(
    network: Any,
    outputs: int,
    head: str,
    frozen_blocks: int | None,
    stored: bool,
    mirror: bool,
    inner_loss: str,
) -> dict[str, Any]:
    """`descent`'s model and options, from a run's network and settings."""
    body, model = network.split(None if head == "prototype" else outputs, frozen_blocks)
    kind: dict[str, Any] = {"prototypes": True, "stored": stored, "ways": outputs}
    kind |= {"mirror_average": mirror, "inner_loss": inner_loss}
    return {"model": model, "body": body, **(kind if head == "prototype" else {})}


def features_of(model: Any, body: Any, params: PyTree, support: Batch) -> jax.Array:
    """The support's features before `proto_maml` adapts, as constants for an encoder of tasks."""
    network = chain(as_model(lambda _, x: x, {}) if body is None else body, model)
    fixed = jax.lax.stop_gradient(params)
    found = network.apply(fixed["weights"], support.inputs, fixed.get("stats"), mask=support.mask)
    return found[0] - fixed.get("centre", 0)


def _build(
    head_only: bool,
    fixed: dict[str, Any],
    network: Any,
    loss_fn: LossFn,
    *,
    outputs: int,
    head: str,
    frozen_blocks: int,
    stored: bool,
    inner_loss: str = "plain",
    mirror_average: bool = False,
    **options: Any,
) -> Learner:
    frozen = None if head_only else frozen_blocks
    parts = headed(network, outputs, head, frozen, stored, mirror_average, inner_loss)
    return descent(loss_fn=loss_fn, **parts | fixed | options)


def _member(title: str, head_only: bool = False, **fixed: bool) -> Method:
    build = functools.partial(_build, head_only, fixed)
    return Method(title, build, maml, clusterable=True, prototype_head=True)


def _anil_paper(run: PartialConfig) -> dict[str, Any]:
    images = dict(CONV_NET, filters=64, inner_lr=0.1, test_steps=5, meta_batch=32)
    return images if run.images else {}


def _anil_quick(run: PartialConfig) -> dict[str, Any]:
    # With a prototype head none of ANIL's weights move, so there is no change to cluster.
    return {"signature": "moments"} if run.images else _five_steps(run)


def _meta_sgd_paper(run: PartialConfig) -> dict[str, Any]:
    return {"inner_steps": 1, "test_steps": 1, **({"inner_lr": 0.01} if run.images else {})}


def _five_steps(run: PartialConfig) -> dict[str, Any]:
    return {} if run.images else {"inner_steps": 5, "test_steps": 5}


MAML = _member("MAML")
FOMAML = _member("FOMAML", first_order=True)
ANIL = _member("ANIL", head_only=True)._replace(paper=_anil_paper, quick=_anil_quick)
META_SGD = _member("Meta-SGD", learn_rates=True)._replace(paper=_meta_sgd_paper, quick=_five_steps)
