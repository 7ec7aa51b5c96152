"""MAML with a head that starts from the class prototypes, so that it serves any ways and shots.

The head scores the cosine between a centred feature vector and each class's mean support
feature. Adaptation moves the network, and adds a free correction to each prototype. Nothing in
the parameters depends on the number or the order of the classes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax import adaptation
from tsa_jax.errors import UserError
from tsa_jax.learners.maml import split_offsets
from tsa_jax.losses import cross_entropy
from tsa_jax.models import modes
from tsa_jax.models.model import Model, as_model, chain
from tsa_jax.types import Adapted, Batch, Learner, Metrics, PyTree, Task

_SHARPNESS = 10.0  # What cosines are multiplied by at the start of training.
_REFINEMENTS = 5


class _Context(NamedTuple):
    norm: PyTree
    support: Batch  # Adapted features, and one-hot labels.
    correction: jax.Array


def proto_maml(
    model: Any,
    *,
    inner_lr: float = 0.01,
    inner_steps: int = 3,
    test_steps: int | jax.Array | None = None,
    first_order: bool = False,
    learn_rates: bool = False,
    body: Any = None,
    inner_clip: float | None = None,
    bn_mode: str = "support",
    stored: bool = False,
    remat: bool = False,
) -> Learner:
    """A classifier for one-hot targets. `model` returns features; other options are `maml`'s.

    Features are centred on the mean of the examples that `bn_mode` names. In `transductive`
    mode those are the support and the queries, and the queries also refine the prototypes.

    Args:
        stored: Keep batch-norm statistics and a feature centre among the parameters (`"stats"`
            and `"centre"`), for a warm start to fill in. The network then uses those statistics
            in every mode, and `bn_mode="stored"` uses that centre.
    """
    if bn_mode != "stored":
        modes.check_mode(bn_mode)
    elif not stored:
        raise UserError("bn_mode='stored' needs stored=True.")
    top = as_model(model)
    trunk = (
        as_model(body) if body is not None else Model(lambda *_: {}, lambda _, x, s=None: (x, {}))
    )
    network = chain(trunk, top)

    def init(key: jax.Array, support: Batch) -> PyTree:
        if support.targets.ndim != 2:
            raise UserError("proto_maml needs one-hot targets, of shape [examples, classes].")
        weights = network.init(key, support.inputs)
        params = {"weights": weights, "log_sharpness": jnp.log(jnp.float32(_SHARPNESS))}
        if stored:
            features, params["stats"] = network.apply(weights, support.inputs)
            params["centre"] = features.mean(0)
        if learn_rates:
            adapting = split_offsets(weights["head"])[0], jnp.zeros(())
            params["rates"] = jax.tree.map(lambda w: jnp.full_like(w, inner_lr), adapting)
        return params

    def statistics(params: PyTree) -> PyTree:
        return jax.lax.stop_gradient(params["stats"]) if stored else {"body": None, "head": None}

    def fit(params: PyTree, support: Batch, steps: int | jax.Array, mode: str) -> Adapted:
        weights, stats = params["weights"], statistics(params)
        hidden, body_stats = trunk.apply(weights["body"], support.inputs, stats["body"])
        start, merge = split_offsets(weights["head"])
        inner_mode = "stored" if stored else "support"

        def support_loss(adapting: PyTree, hidden: jax.Array) -> jax.Array:
            features = top.apply(merge(adapting[0]), hidden, stats["head"])[0]
            context = _Context(None, Batch(features, support.targets), adapting[1])
            return cross_entropy(_logits(params, context, features, inner_mode), support.targets)

        shape = jax.eval_shape(top.apply, weights["head"], hidden, stats["head"])[0]
        end, correction = adaptation.adapt(
            support_loss,
            (start, jnp.zeros((support.targets.shape[1], shape.shape[1]), shape.dtype)),
            hidden,
            steps=steps,
            learning_rate=params.get("rates", inner_lr),
            first_order=first_order,
            clip=inner_clip,
            remat=remat,
        )
        weights = {**weights, "head": merge(end)}
        features, head_stats = top.apply(weights["head"], hidden, stats["head"])
        norm = {"body": body_stats, "head": head_stats}
        if not stored and mode != "support":
            norm = modes.remember(network, weights, support.inputs, mode)
        context = _Context(norm, Batch(features, support.targets), correction)
        return Adapted({**params, "weights": weights}, context)

    def adapt(params: PyTree, key: jax.Array, support: Batch) -> Adapted:
        return fit(params, support, inner_steps if test_steps is None else test_steps, bn_mode)

    def predict(adapted: Adapted, inputs: jax.Array, mode: str = bn_mode) -> jax.Array:
        params, context = adapted
        norm_mode = "support" if stored else mode
        features = modes.answer(network, params["weights"], context.norm, inputs, norm_mode)
        return _logits(params, context, features, mode)

    def loss(params: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        mode = "stored" if stored else modes.training_mode(bn_mode)
        logits = predict(fit(params, task.support, inner_steps, mode), task.query.inputs, mode)
        return cross_entropy(logits, task.query.targets), {}

    return Learner(init, adapt, loss, predict)


def _logits(params: PyTree, context: _Context, features: jax.Array, mode: str) -> jax.Array:
    if mode == "support_plus_one":
        return jax.vmap(lambda row: _logits(params, context, row[None], "pooled")[0])(features)
    known, labels = context.support
    if mode == "stored":
        centre = params["centre"]
    else:
        centre = (known if mode == "support" else jnp.concatenate([known, features])).mean(0)
    queries, sums = _unit(features - centre), labels.T @ _unit(known - centre)

    def scores(sums: jax.Array) -> jax.Array:
        return jnp.exp(params["log_sharpness"]) * queries @ (_unit(sums) + context.correction).T

    logits = scores(sums)
    for _ in range(_REFINEMENTS if mode == "transductive" else 0):
        logits = scores(sums + jax.nn.softmax(logits).T @ queries)  # A step of soft k-means.
    return logits


def _unit(rows: jax.Array) -> jax.Array:
    return rows * jax.lax.rsqrt(jnp.sum(rows * rows, axis=-1, keepdims=True) + 1e-6)
