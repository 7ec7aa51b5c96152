"""The posterior of one task's random effects `z`, under each likelihood of `mixed_effects`.

In every case the rows' means, log means or logits are `prior + design @ z`, with `z ~ N(0, I)`.
Each function takes the support's rows, in which padding is zeros, and is differentiable.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy

from tsa_jax.core import linalg, varying
from tsa_jax.core.types import Padded, PyTree

_JITTER = 1e-6
_NEWTON_STEPS, _STEP_SIZES = 5, (1.0, 0.4, 0.1, 0.02, 0.0)
_NEAR = 0.1  # The final Newton step is taken only if it is no larger than this.
_STUDENT_ROUNDS, _COUNT_ROUNDS = 3, 4
# A row counts fully up to the first of these standard deviations, and not at all beyond the second.
_SUSPECT, _WILD = 5.0, 8.0
_MEDIAN_SQUARE = 0.455  # Of a standard normal variable.
_FURTHEST_OFFSET = 3.0
_LARGEST_LOG_COUNT = 20.0


class Posterior(NamedTuple):
    """A normal approximation to the posterior of `z`.

    Attributes:
        root: Its covariance is `root.T @ root`.
        evidence: The log marginal likelihood of the rows' targets.
        variance: The task's own factor on every variance, which only `student` estimates.
        rows: How many rows counted.
    """

    z: jax.Array
    root: jax.Array
    evidence: jax.Array
    variance: jax.Array | float = 1.0
    rows: jax.Array | float = 0.0


@jax.jit
@jax.default_matmul_precision("highest")
def normal(prior: jax.Array, design: jax.Array, rows: Padded, noise: jax.Array) -> Posterior:
    """The exact posterior under normal noise of the standard deviations `noise`, `[rows]`."""
    residuals, weights = rows.targets[:, 0] - prior, rows.mask / jnp.square(noise)
    z, root, misfit = _ridge(design, residuals, weights)
    spread = jnp.sum(rows.mask * jnp.log(math.sqrt(2 * math.pi) * noise))
    return Posterior(z, root, -misfit / 2 - spread - _half_log_determinant(root))


@jax.jit
@jax.default_matmul_precision("highest")
def student(
    prior: jax.Array,
    design: jax.Array,
    rows: Padded,
    noise: jax.Array,
    tails: jax.Array,
    scale_rows: jax.Array,
) -> Posterior:
    """Student's t noise, in a task that has its own scale, by iteratively reweighted least squares.

    The task's factor on all variances has the conjugate inverse-gamma prior. The last column of
    `design` must be the task's offset.

    Args:
        tails: The degrees of freedom of the noise.
        scale_rows: How many rows the prior of the task's scale is worth.
    """
    residuals, noise_variance = rows.targets[:, 0] - prior, jnp.square(noise)
    level = _median(residuals, rows.mask)
    design, widening = _allowing_offset(design, level)

    def reweight(state: PyTree) -> PyTree:
        fitted, doubt, before = state
        squares = jnp.square(residuals - fitted) / (noise_variance + doubt)
        kept = _kept_shares(squares, rows.mask, before.variance)
        weights = kept * (tails + 1) / (tails + squares / before.variance) / noise_variance
        z, root, misfit = _ridge(design, residuals, weights)
        count = kept.sum()
        variance = (scale_rows + misfit) / (scale_rows + count)
        # The density of a multivariate t distribution.
        evidence = gammaln((scale_rows + count) / 2) - gammaln(scale_rows / 2)
        evidence -= (scale_rows + count) / 2 * jnp.log1p(misfit / scale_rows)
        evidence -= jnp.sum(kept * jnp.log(jnp.pi * scale_rows * noise_variance)) / 2
        evidence -= _half_log_determinant(root) + _cost_of_wild_rows(kept, rows.mask)
        found = Posterior(z, root, evidence, variance, count)
        return design @ z, _variances(root, design), found

    start = jnp.full_like(residuals, level), _slope_variances(design), _blank(design)
    return _in_prior_units(_repeat(reweight, start, _STUDENT_ROUNDS)[-1], widening)


@jax.jit
@jax.default_matmul_precision("highest")
def negative_binomial(
    prior: jax.Array, design: jax.Array, rows: Padded, dispersion: jax.Array
) -> Posterior:
    """Counts with the variance `mean + dispersion * mean**2`, by Fisher scoring on the log mean.

    The evidence is Laplace's approximation. The last column of `design` must be the task's offset.
    """
    counts = rows.targets[:, 0]
    level = _median(jnp.log((counts + 0.5) / (mean_count(prior) + 0.5)), rows.mask)
    design, widening = _allowing_offset(design, level)

    def reweight(state: PyTree) -> PyTree:
        fitted, doubt, around, _ = state
        mean = mean_count(fitted)
        inflation = 1 + doubt * mean / (1 + dispersion * mean)
        kept = _kept_shares(_deviance(counts, mean, dispersion) / inflation, rows.mask, 1.0)
        working = jnp.log(around) + counts / around - 1 - prior
        z, root, _ = _ridge(design, working, kept * around / (1 + dispersion * around))
        fitted = prior + design @ z
        evidence = jnp.sum(kept * count_log_density(counts, mean_count(fitted), dispersion))
        evidence -= z @ z / 2 + _half_log_determinant(root)
        evidence -= _cost_of_wild_rows(kept, rows.mask)
        found = Posterior(z, root, evidence, jnp.ones(()), kept.sum())
        return fitted, _variances(root, design), mean_count(fitted), found

    # The first step is taken around a point near each count, so that it cannot overshoot.
    around = (counts + mean_count(prior + level)) / 2
    start = prior + level, _slope_variances(design), around, _blank(design)
    return _in_prior_units(_repeat(reweight, start, _COUNT_ROUNDS)[-1], widening)


@jax.jit
@jax.default_matmul_precision("highest")
def categorical(prior: jax.Array, slopes: jax.Array, offset: jax.Array, rows: Padded) -> Posterior:
    """Classes, by Laplace's approximation at the mode of `z`.

    Args:
        prior: Logits, `[rows, classes]`.
        slopes: `[rows, classes, rank]`, which the first `rank` effects multiply.
        offset: Each of the other effects, times this, is added to one class's logit. Writing those
            out as columns of `slopes` would take memory in the square of the classes.
    """
    rank = slopes.shape[-1]

    def log_joint(
        z: jax.Array, prior: jax.Array, slopes: jax.Array, offset: jax.Array
    ) -> jax.Array:
        logits = prior + slopes @ z[:rank] + offset * z[rank:]
        return jnp.sum(rows.targets * jax.nn.log_softmax(logits)) - z @ z / 2

    def newton(z: jax.Array, prior: jax.Array, slopes: jax.Array, offset: jax.Array) -> PyTree:
        shares = jax.nn.softmax(prior + slopes @ z[:rank] + offset * z[rank:]) * rows.mask[:, None]
        centered = slopes - jnp.einsum("nc,ncr->nr", shares, slopes)[:, None]
        of_slopes = jnp.einsum("nc,ncr,ncs->rs", shares, centered, centered)
        mixed = offset * jnp.einsum("nc,ncr->cr", shares, centered)
        of_offsets = offset**2 * (jnp.diag(shares.sum(0)) - shares.T @ shares)
        root = _root(jnp.block([[of_slopes, mixed.T], [mixed, of_offsets]]))
        errors = rows.targets - shares
        slope = jnp.append(jnp.einsum("nc,ncr->r", errors, slopes), offset * errors.sum(0)) - z
        return root.T @ (root @ slope), root

    given = prior, slopes, offset
    fixed = jax.lax.stop_gradient(given)

    def improve(_: jax.Array, z: jax.Array) -> jax.Array:
        tried = z + jnp.array(_STEP_SIZES)[:, None] * newton(z, *fixed)[0]
        return tried[jnp.argmax(jax.vmap(lambda one: log_joint(one, *fixed))(tried))]

    z = varying.fori_loop(0, _NEWTON_STEPS, improve, jnp.zeros(rank + prior.shape[1]))
    # Rounding stalls the line search near the mode, so finish with a full Newton step.
    # Differentiating that step gives the implicit derivative of the mode.
    step, root = newton(z, *given)
    z += step - jax.lax.stop_gradient(step) * (jnp.abs(step).max() > _NEAR)
    return Posterior(z, root, log_joint(z, *given) - _half_log_determinant(root))


def mean_count(log_mean: jax.Array) -> jax.Array:
    """`exp`, within limits that keep its square and its reciprocal finite."""
    return jnp.exp(jnp.clip(log_mean, -_LARGEST_LOG_COUNT, _LARGEST_LOG_COUNT))


def count_log_density(counts: jax.Array, mean: jax.Array, dispersion: jax.Array) -> jax.Array:
    """The negative binomial distribution whose variance is `mean + dispersion * mean**2`."""
    size = 1 / dispersion
    ways = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
    return ways - size * jnp.log1p(mean / size) - counts * jnp.log1p(size / mean)


def _deviance(counts: jax.Array, mean: jax.Array, dispersion: jax.Array) -> jax.Array:
    """For counts, what the squared standardized residual is for normal noise."""
    size = 1 / dispersion
    own = xlogy(counts, jnp.maximum(counts, 1) / mean)
    return 2 * (own - (counts + size) * jnp.log((counts + size) / (mean + size)))


def _ridge(design: jax.Array, targets: jax.Array, weights: jax.Array) -> PyTree:
    """Minimizes `weights · (targets - design z)² + z · z`: `z`, its root, and the minimum."""
    targets = jnp.where(weights > 0, targets, 0)
    weighted = design.T * weights
    root = _root(weighted @ design)
    z = root.T @ (root @ (weighted @ targets))
    return z, root, weights @ jnp.square(targets - design @ z) + z @ z


def _root(gram: jax.Array) -> jax.Array:
    """The `root` of `z`'s covariance. The jitter keeps it real despite rounding."""
    return linalg.inverse_cholesky(gram + jnp.diag(1 + len(gram) * _JITTER * jnp.diag(gram)))


def _half_log_determinant(root: jax.Array) -> jax.Array:
    """That of the precision."""
    return -jnp.log(jnp.diag(root)).sum()


def _variances(root: jax.Array, design: jax.Array) -> jax.Array:
    """The posterior variance of `design @ z` in each row."""
    return jnp.square(root @ design.T).sum(0)


def _slope_variances(design: jax.Array) -> jax.Array:
    """The prior variance of each row, once the task's offset is known."""
    return jnp.square(design[:, :-1]).sum(1)


def _median(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The median of the real values, or 0 if there are none. Of two, it is the smaller in size."""
    count = mask.sum()
    order = jnp.argsort(jax.lax.stop_gradient(jnp.where(mask, values, jnp.inf)))
    low, high = values[order[jnp.maximum(count - 1, 0) // 2]], values[order[count // 2]]
    return jnp.where(count > 0, jnp.where(jnp.abs(low) <= jnp.abs(high), low, high), 0)


def _kept_shares(squares: jax.Array, mask: jax.Array, variance: jax.Array | float) -> jax.Array:
    """How much each row counts, from its squared standardized residual.

    The scale is at least the one that the median residual implies, so most rows always count.
    """
    scale = jnp.maximum(jnp.maximum(variance, 1), _median(squares, mask) / _MEDIAN_SQUARE)
    return mask * jnp.clip((_WILD**2 - squares / scale) / (_WILD**2 - _SUSPECT**2), 0, 1)


def _cost_of_wild_rows(kept: jax.Array, mask: jax.Array) -> jax.Array:
    """Leaving a row out must not raise the evidence, or the cluster that fits worst would win."""
    return jnp.sum(mask - kept) * _SUSPECT**2 / 2


def _allowing_offset(design: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Widens the offset's prior for a task far from all others, which gives it heavy tails.

    Returns:
        The new design, and the factor on each of its columns.
    """
    spread = jnp.maximum(jnp.abs(design[:, -1]).max(), 1e-6)
    factor = jnp.maximum(1, jnp.abs(level) / (_FURTHEST_OFFSET * spread))
    widening = jnp.ones(design.shape[1]).at[-1].set(factor)
    return design * widening, widening


def _in_prior_units(found: Posterior, widening: jax.Array) -> Posterior:
    """The posterior for the design that `_allowing_offset` was given."""
    return found._replace(z=found.z * widening, root=found.root * widening)


def _blank(design: jax.Array) -> Posterior:
    size, one = design.shape[1], jnp.ones(())
    return Posterior(jnp.zeros(size), jnp.eye(size), one, one, one)


def _repeat(step: Callable[[PyTree], PyTree], start: PyTree, rounds: int) -> PyTree:
    return varying.fori_loop(0, rounds, lambda _, state: step(state), start)
