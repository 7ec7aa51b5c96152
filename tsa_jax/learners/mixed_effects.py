"""A mixed-effects model for the rows of a table, meta-learned from episodes.

With `h(x)` the inputs themselves beside a network's features, a task's means or logits are

    h(x) · (mean + basis z),    z ~ N(0, I),

A small support set with a rare class has uninformative labels. So the evidence also includes the
likelihood of the rows' inputs. Under TSA, this routes a task to the cluster of tasks whose inputs
resemble its own.

A few rows with a rare class say little through their labels, so the evidence also counts how well
the rows' inputs suit the model. Under TSA that sends a task to the cluster of tasks that look
like it.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from tsa_jax.clustering.routes import LOG_SHARE
from tsa_jax.core import linalg, padding, varying
from tsa_jax.core.config import PartialConfig
from tsa_jax.core.distributions import Evidenced, Predictive, Probabilistic
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Adapted, Batch, Learner, LossFn, Metrics, Padded, PyTree, Task
from tsa_jax.learners.method import Method
from tsa_jax.models.model import as_model

_NEWTON_STEPS, _STEP_SIZES = 5, (1.0, 0.4, 0.1, 0.02, 0.0)
_NEAR = 0.1  # The final Newton step is taken only if it is no larger than this.
_FEATURES = 32
_LEAST_NOISE, _JITTER = 0.01, 1e-6
# Where each learned scale starts. Slopes and features start small, and grow if the data ask for it.
_SCALES = {"features": 0.3, "slopes": 0.1, "offsets": 0.3, "noise": 0.8, "spread": 0.25}
_GROWTH = 2.0  # How much faster than other parameters the scales' logarithms move.
_ROW_SPREAD = 0.5  # About the deviation of a squashed input from row to row.


class _Posterior(NamedTuple):
    cholesky: jax.Array
    evidence: jax.Array
    stats: PyTree


def mixed_effects(model: Any, *, classify: bool, rank: int = 6, by_inputs: bool = True) -> Learner:
    """A Bayesian mixed-effects model, for regression or classification on tables.

    Inputs are standardized `[rows, columns]`, and targets are `[rows, 1]` or one-hot.
    `predict.evidence` gives the support's log marginal likelihood, and in regression
    `predict.distribution` gives a `Predictive`. An empty support gives the prior. The loss is the
    mean negative log-likelihood of the queries.

    Args:
        model: The feature network. It is given the inputs' `arcsinh`, which damps outliers, and the
            features are the `tanh` of its outputs.
        classify: Whether the targets are classes.
        rank: In how many directions a task can differ from the mean, besides its offsets.
        by_inputs: Whether the evidence counts the inputs as well as the targets.

    Example:
        >>> network = tsa_jax.models.MLP((), outputs=32)
        >>> learner = tsa_jax.learners.mixed_effects(network, classify=False)
    """
    if rank < 0:
        raise UserError(f"rank must be 0 or more, not {rank}.")
    network = as_model(model)

    def features(params: PyTree, x: jax.Array, stats: PyTree = None, mask: Any = None) -> PyTree:
        hidden, stats = network.apply(params["weights"], jnp.arcsinh(x), stats, mask=mask)
        hidden = _scale(params, "features") * jnp.tanh(hidden.reshape(len(x), -1))
        return jnp.concatenate([x, hidden, jnp.ones((len(x), 1))], axis=1), stats

    def init(key: jax.Array, support: Batch) -> PyTree:
        x, y = support.inputs, support.targets
        if getattr(x, "ndim", 0) != 2 or jnp.ndim(y) != 2 or (y.shape[1] > 1) != classify:
            raise UserError("mixed_effects needs rows of numbers, with one target or one class.")
        network_key, basis_key = jax.random.split(key)
        params = {"weights": network.init(network_key, x)}
        params["scales"] = {name: jnp.zeros(()) for name in _SCALES}
        params["scales"]["spread"] = jnp.zeros(2 * x.shape[1])
        shape = features(params, x)[0].shape[1], y.shape[1]
        return params | {
            "mean": jnp.zeros(shape),
            "slopes": jax.random.normal(basis_key, (*shape, rank)) / math.sqrt(4 * shape[0]),
            "unevenness": jnp.zeros(shape[0]),
            "center": jnp.zeros(2 * x.shape[1]),
            LOG_SHARE: jnp.zeros(()),
        }

    @jax.default_matmul_precision("highest")
    def adapt(params: PyTree, key: jax.Array, support: Batch) -> Adapted:
        rows = _cleared(support)
        hidden, stats = features(params, rows.inputs, mask=support.mask)
        basis = _basis(params)
        prior, design = hidden @ params["mean"], jnp.tensordot(hidden, basis, 1)
        if classify:
            z, cholesky, evidence = _laplace(prior, design, rows)
        else:
            z, cholesky, evidence = _gaussian(prior, design, rows, _noise(params, hidden))
        adapted = {**params, "mean": params["mean"] + basis @ z}
        if by_inputs:
            adapted["center"], fit = _input_evidence(params, rows)
            evidence += fit
        return Adapted(adapted, _Posterior(cholesky, evidence, stats))

    @jax.default_matmul_precision("highest")
    def logits(adapted: Adapted, inputs: jax.Array) -> jax.Array:
        return features(adapted.params, inputs, adapted.context.stats)[0] @ adapted.params["mean"]

    @jax.default_matmul_precision("highest")
    def distribution(adapted: Adapted, inputs: jax.Array) -> Predictive:
        params, known = adapted
        hidden = features(params, inputs, known.stats)[0]
        doubt = linalg.solve_lower(known.cholesky, (hidden @ _basis(params)[:, 0]).T)
        variances = jnp.square(doubt).sum(0) + jnp.square(_noise(params, hidden))
        return Predictive(jnp.zeros(1), (hidden @ params["mean"])[None], variances[None, :, None])

    def loss(params: PyTree, key: jax.Array, task: Task) -> tuple[jax.Array, Metrics]:
        adapted, query = adapt(params, key, task.support), _cleared(task.query)
        if classify:
            each = query.targets * jax.nn.log_softmax(logits(adapted, query.inputs))
        else:
            each = distribution(adapted, query.inputs).log_density(query.targets)
        return -padding.mean_of_rows(each.sum(1), query.mask), {}

    predict = Evidenced(logits, _evidence) if classify else Probabilistic(distribution, _evidence)
    return Learner(init, adapt, loss, predict)


def _evidence(adapted: Adapted) -> jax.Array:
    return adapted.context.evidence


def _scale(params: PyTree, name: str) -> jax.Array:
    return _SCALES[name] * jnp.exp(_GROWTH * params["scales"][name])


def _basis(params: PyTree) -> jax.Array:
    """`[features, outputs, rank + outputs]`. The offsets act through the last feature, a 1."""
    width, outputs = params["mean"].shape
    offsets = jnp.pad(jnp.eye(outputs)[None], ((width - 1, 0), (0, 0), (0, 0)))
    parts = _scale(params, "slopes") * params["slopes"], _scale(params, "offsets") * offsets
    return jnp.concatenate(parts, axis=-1)


def _noise(params: PyTree, hidden: jax.Array) -> jax.Array:
    """Each row's noise standard deviation, within a factor of `e**2` of the typical one."""
    uneven = 2 * jnp.tanh(0.05 * hidden @ params["unevenness"])
    return _LEAST_NOISE + _scale(params, "noise") * jnp.exp(uneven)


def _cleared(batch: Batch | Padded) -> Padded:
    mask = padding.real_rows(batch)
    return Padded(padding.blank(batch.inputs, mask), padding.blank(batch.targets, mask), mask)


def _input_evidence(params: PyTree, rows: Padded) -> tuple[jax.Array, jax.Array]:
    """Summarizes the support's inputs, and returns that summary and its log density.

    The summary is the first two moments of each column's `tanh`. Its variance under the model is
    larger when there are fewer rows.
    """
    squashed, count = jnp.tanh(rows.inputs), rows.mask.sum()
    summary = padding.mean_of_rows(jnp.hstack([squashed, jnp.square(squashed)]), rows.mask)
    variance = jnp.square(_scale(params, "spread")) + _ROW_SPREAD**2 / jnp.maximum(count, 1)
    fit = norm.logpdf(summary, params["center"], jnp.sqrt(variance)).sum()
    return summary, jnp.where(count > 0, fit, 0)


def _factor(gram: jax.Array) -> jax.Array:
    """The Cholesky factor of `z`'s precision."""
    eye = jnp.eye(len(gram))
    return linalg.cholesky(eye + gram + _JITTER * jnp.trace(gram) * eye)


@jax.default_matmul_precision("highest")
def _gaussian(prior: jax.Array, design: jax.Array, rows: Padded, noise: jax.Array) -> PyTree:
    """`z`'s posterior mean and factored precision, and the targets' log evidence."""
    weights = rows.mask / noise
    design, residuals = design[:, 0] * weights[:, None], (rows.targets - prior)[:, 0] * weights
    cholesky = _factor(design.T @ design)
    z = linalg.solve_factored(cholesky, design.T @ residuals)
    misfit = jnp.square(residuals - design @ z).sum() + z @ z
    spread = jnp.sum(rows.mask * jnp.log(math.sqrt(2 * math.pi) * noise))
    return z, cholesky, -misfit / 2 - spread - jnp.log(jnp.diag(cholesky)).sum()


@jax.default_matmul_precision("highest")
def _laplace(prior: jax.Array, design: jax.Array, rows: Padded) -> PyTree:
    """Like `_gaussian`, for classification, by Laplace's approximation at the mode of `z`."""

    def log_joint(z: jax.Array, prior: jax.Array, design: jax.Array) -> jax.Array:
        return jnp.sum(rows.targets * jax.nn.log_softmax(prior + design @ z)) - z @ z / 2

    def newton(z: jax.Array, prior: jax.Array, design: jax.Array) -> tuple[jax.Array, jax.Array]:
        shares = jax.nn.softmax(prior + design @ z) * rows.mask[:, None]
        centered = design - jnp.einsum("nc,ncr->nr", shares, design)[:, None]
        cholesky = _factor(jnp.einsum("nc,ncr,ncs->rs", shares, centered, centered))
        slope = jnp.einsum("nc,ncr->r", rows.targets - shares, design) - z
        return linalg.solve_factored(cholesky, slope), cholesky

    fixed = jax.lax.stop_gradient((prior, design))

    def improve(_: jax.Array, z: jax.Array) -> jax.Array:
        tried = z + jnp.array(_STEP_SIZES)[:, None] * newton(z, *fixed)[0]
        return tried[jnp.argmax(jax.vmap(log_joint, (0, None, None))(tried, *fixed))]

    z = varying.fori_loop(0, _NEWTON_STEPS, improve, jnp.zeros(design.shape[-1]))
    # Rounding stalls the line search near the mode, so finish with a full Newton step.
    # Differentiating that step gives the implicit derivative of the mode.
    step, cholesky = newton(z, prior, design)
    z += step - jax.lax.stop_gradient(step) * (jnp.abs(step).max() > _NEAR)
    return z, cholesky, log_joint(z, prior, design) - jnp.log(jnp.diag(cholesky)).sum()


def _build(network: Any, loss_fn: LossFn, *, classify: bool, **options: Any) -> Learner:
    return mixed_effects(network(_FEATURES), classify=classify, **options)


def _preset(run: PartialConfig) -> dict[str, Any]:
    """Uses one layer of features, because deeper networks overfit a small table."""
    return {"hidden": (), "routing": "evidence", "cluster_lr": 2e-3}


MIXED_EFFECTS = Method(
    "Mixed effects", _build, mixed_effects, _preset, clusterable=True, takes_images=False
)
