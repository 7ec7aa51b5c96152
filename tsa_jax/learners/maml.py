"""MAML, and the three methods that are its inner loop with one option changed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tsa_jax import adaptation
from tsa_jax.models import modes
from tsa_jax.models.layers import OFFSET
from tsa_jax.models.model import as_model, chain
from tsa_jax.types import Adapted, Batch, Learner, LossFn, Metrics, PyTree, Task


def maml(
    model: Any,
    loss_fn: LossFn,
    *,
    inner_lr: float = 0.01,
    inner_steps: int = 5,
    test_steps: int | jax.Array | None = None,
    first_order: bool = False,
    learn_rates: bool = False,
    body: Any = None,
    inner_clip: float | None = None,
    bn_mode: str = "support",
    remat: bool = False,
) -> Learner:
    """Model-agnostic meta-learning (Finn et al. 2017).

    Parameters are `{"weights": ...}`, with `"rates"` beside them if those are learned. The
    offsets of this library's batch norm are meta-learned but not adapted, as in the original.

    Args:
        model: A Flax module, or anything else that `as_model` takes.
        loss_fn: `(outputs, targets) -> scalar`.
        inner_lr: The inner learning rate, on `loss_fn` as it is.
        inner_steps: Steps of adaptation in `loss`.
        test_steps: Steps of adaptation in `adapt`; `inner_steps` by default.
        first_order: Leave second derivatives out of the meta-gradient.
        learn_rates: Meta-learn one inner rate for every weight.
        body: A network in front of `model` that is meta-learned but not adapted.
        inner_clip: Clip each element of the inner gradients to this size.
        bn_mode: `transductive`, `support_plus_one` or `support`.
        remat: Recompute inner steps in the backward pass, to save memory.
    """
    modes.check_mode(bn_mode)
    head = as_model(model)
    trunk = None if body is None else as_model(body)
    network = head if trunk is None else chain(trunk, head)

    def init(key: jax.Array, support: Batch) -> PyTree:
        weights = network.init(key, support.inputs)
        if not learn_rates:
            return {"weights": weights}
        adapting, _ = split_offsets(weights if trunk is None else weights["head"])
        rates = jax.tree.map(lambda w: jnp.full_like(w, inner_lr), adapting)
        return {"weights": weights, "rates": rates}

    def fit(params: PyTree, support: Batch, steps: int | jax.Array, mode: str) -> Adapted:
        weights, batch = params["weights"], support
        if trunk is not None:
            batch = Batch(trunk.apply(weights["body"], support.inputs)[0], support.targets)
        start, merge = split_offsets(weights if trunk is None else weights["head"])
        end = adaptation.adapt(
            lambda w, batch: loss_fn(head.apply(merge(w), batch.inputs)[0], batch.targets),
            start,
            batch,
            steps=steps,
            learning_rate=params.get("rates", inner_lr),
            first_order=first_order,
            clip=inner_clip,
            remat=remat,
        )
        weights = merge(end) if trunk is None else {**weights, "head": merge(end)}
        context = modes.remember(network, weights, support.inputs, mode)
        return Adapted({**params, "weights": weights}, context)

    def adapt(params: PyTree, key: jax.Array, support: Batch) -> Adapted:
        return fit(params, support, inner_steps if test_steps is None else test_steps, bn_mode)

    def predict(adapted: Adapted, inputs: jax.Array, mode: str = bn_mode) -> jax.Array:
        return modes.answer(network, adapted.params["weights"], adapted.context, inputs, mode)

    def loss(params: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        mode = modes.training_mode(bn_mode)
        outputs = predict(fit(params, task.support, inner_steps, mode), task.query.inputs, mode)
        return loss_fn(outputs, task.query.targets), {}

    return Learner(init, adapt, loss, predict)


def fomaml(model: Any, loss_fn: LossFn, **options: Any) -> Learner:
    """First-order MAML. Takes `maml`'s options."""
    return maml(model, loss_fn, first_order=True, **options)


def anil(
    body: Any, head: Any, loss_fn: LossFn, *, inner_lr: float = 0.1, **options: Any
) -> Learner:
    """ANIL (Raghu et al. 2020): only `head` adapts, on features computed once."""
    return maml(head, loss_fn, body=body, inner_lr=inner_lr, **options)


def meta_sgd(model: Any, loss_fn: LossFn, *, inner_steps: int = 1, **options: Any) -> Learner:
    """Meta-SGD (Li et al. 2017): every weight has a learned inner rate, of either sign."""
    return maml(model, loss_fn, learn_rates=True, inner_steps=inner_steps, **options)


def split_offsets(weights: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Blanks the batch-norm offsets in `weights`, and returns a function that puts them back."""

    def blank(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array | None:
        return None if path and getattr(path[-1], "key", None) == OFFSET else leaf

    def merge(adapting: PyTree) -> PyTree:
        return jax.tree.map(lambda old, new: old if new is None else new, weights, adapting)

    return jax.tree_util.tree_map_with_path(blank, weights), merge
