"""Which parameters the clusters have in common, under `--shared_blocks`."""

import jax
import numpy as np

from tsa_jax.core.config import ALL
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.models import grafting
from tsa_jax.models.model import as_model
from tsa_jax.pipeline.plan import Plan

_STATISTICS = ("stats", "centre")


def check(plan: Plan) -> None:
    """Refuses blocks that the network does not have."""
    config, blocks = plan.config, plan.network.blocks
    if config.shared_blocks and plan.network.pretrained:
        raise UserError("Clusters share a pretrained network already. Leave out --shared_blocks.")
    if config.shared_blocks != ALL and config.shared_blocks > blocks:
        raise UserError(
            f"--shared_blocks={config.shared_blocks} is more than the {blocks} blocks that "
            f"--network={config.network} can be split into."
        )


def own_weights(plan: Plan) -> PyTree:
    """The shapes of those weights of `network(None)` that each cluster has for itself."""
    blocks = plan.config.shared_blocks
    if blocks == ALL:
        return {}
    body, rest = plan.network.split(None, blocks)

    def init() -> PyTree:
        inputs, key = plan.problem.blank_support().inputs, jax.random.key(0)
        if body is not None:
            inputs = as_model(body).apply(as_model(body).init(key, inputs), inputs)[0]
        return as_model(rest).init(key, inputs)

    return jax.eval_shape(init)


def shared_arrays(plan: Plan) -> PyTree:
    """For each array of one initialization, whether it is shared; or None if none is."""
    blocks, shapes = plan.config.shared_blocks, plan.shapes()
    if not blocks:
        return None
    if blocks == ALL:
        return jax.tree.map_with_path(
            lambda path, _: getattr(path[0], "key", None) not in _STATISTICS, shapes
        )
    body, inputs = as_model(plan.network.split(None, blocks)[0]), plan.problem.support.inputs
    early = jax.eval_shape(body.init, jax.random.key(0), inputs)
    places = jax.tree.leaves(grafting.weights_within(shapes, early))
    return jax.tree.map(lambda x: any(x is place for place in places), shapes)


def tied(plan: Plan, params: Clustered) -> Clustered:
    """`params`, with every shared array at its value in θ*."""
    if (shared := shared_arrays(plan)) is None:
        return params
    stack = jax.tree.map(
        lambda common, each, one: np.stack([one] * len(each)) if common else each,
        shared,
        params.initializations,
        params.reference,
    )
    return params._replace(initializations=stack)
