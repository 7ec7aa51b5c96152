"""Calibration: turning the cosine similarities of `frozen_head` into probabilities.

No single temperature suits all data: a margin of 0.1 is decisive among photos of objects, and means
little among road signs. So the logarithm of the sharpness (the inverse temperature) is a linear
function of a few statistics, the `CUES`, of the support set and of the image to label. If classes
have several examples, their leave-one-out accuracy then corrects the sharpness (see
`temperature.py`). A logistic model on the same cues gives the probability that the image belongs to
none of the classes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tsa_jax.core.losses import MASKED_LOGIT
from tsa_jax.learners import temperature

CUES = ("one", "1/ways", "noise", "top", "top/ways", "agreement", "spread", "distance", "excess")
# The weights of the cues. The key is the number of parts in the network's summary of an image: 1
# for a ResNet and 2 for DINOv2. The first row applies at one shot, and the second at many. They are
# fitted on validation classes by experiments/benchmarks/fit_calibration.py.
SHARPNESS = {
    1: (
        (0.82, -1.03, -1.24, -0.93, -1.79, 0.61, 0.29, -1.06, 0.14),
        (1.06, -1.48, -0.02, 1.94, -0.67, 0.85, -1.53, 0.82, 0.32),
    ),
    2: (
        (3.34, -0.22, -1.41, 0.04, -3.86, -2.10, 0.35, -0.69, 0.42),
        (2.98, -1.09, -0.11, 1.50, -0.60, -0.50, -0.48, 0.33, 0.61),
    ),
}
OUTSIDER = {
    1: (
        (0.77, -2.49, 0.81, -1.88, 3.73, 0.77, -3.78, 4.43, -2.04),
        (-0.03, -2.34, -0.28, -8.88, -0.06, -0.03, 0.06, -1.13, 6.62),
    ),
    2: (
        (3.10, -3.79, 0.22, -7.17, 2.17, -2.34, -3.28, 2.68, -2.16),
        (0.14, -3.12, -0.61, -12.79, 0.25, 0.49, 0.69, -2.65, 6.17),
    ),
}
# fmt: on
# The log sharpness is clipped to this range, for images unlike any that it was fitted on.
LOG_SHARPNESS = (0.0, 5.0)
_USUAL_VARIANCE = 0.02  # The typical variance of the cosines between unrelated classes.
_NEAREST = 0.02  # Smaller distances, as between duplicate images, are raised to this.


class Similarities(NamedTuple):
    """How similar each image is to each class. Both arrays are `[images, classes]`.

    Attributes:
        cosines: The cosine between the image and the class's prototype, in the head's metric.
        distances: The mean cosine distance from the image to the class's examples.
    """

    cosines: jax.Array
    distances: jax.Array


class SupportStatistics(NamedTuple):
    """The statistics of a support set that the calibration depends on.

    Attributes:
        counts: The examples of each class; 0 for padding.
        scatter: The sum of squared deviations of the cosines between pairs of classes.
        spread: The mean cosine distance between two examples.
        agreement: The mean cosine between the first and last parts of an example's summary.
        usual: The mean log distance from an example to the others of its class, over the classes
            that have several.
        weights: The network's rows of `SHARPNESS` and `OUTSIDER`, from `fitted_weights`.
    """

    counts: jax.Array
    scatter: jax.Array
    spread: jax.Array
    agreement: jax.Array
    usual: jax.Array
    weights: jax.Array


def fitted_weights(parts: int) -> jax.Array:
    """`[2, 2 * len(CUES)]`: `SHARPNESS` and `OUTSIDER` for summaries of this many parts."""
    return jnp.array([SHARPNESS[parts], OUTSIDER[parts]]).reshape(2, -1)


def support_statistics(
    labels: jax.Array,
    held_out: Similarities,
    *,
    between: jax.Array,
    spread: jax.Array,
    agreement: jax.Array,
    weights: jax.Array,
) -> SupportStatistics:
    """Collects the `SupportStatistics`. The last three arguments are stored as given.

    Args:
        labels: One-hot, `[examples, classes]`.
        held_out: Each example's similarities, computed with that example left out.
        between: `[classes, classes]`, the cosines between the classes' prototypes.
    """
    counts = labels.sum(0)
    pairs = jnp.triu(jnp.outer(counts, counts) > 0, 1)
    scatter = jnp.var(between, where=pairs) * pairs.sum()
    own = labels * (counts > 1)
    usual = jnp.sum(own * _log(held_out.distances)) / jnp.maximum(own.sum(), 1)
    return SupportStatistics(counts, scatter, spread, agreement, usual, weights)


def cues(support: SupportStatistics, found: Similarities, fewer: int = 0) -> jax.Array:
    """The inputs of the two linear models, `[images, 2 * len(CUES)]`.

    Each cue appears twice: times the mean of 1 / shots, and times one minus that mean. The fitted
    weights therefore interpolate between one shot and many.

    Args:
        fewer: Subtracted from each class's number of examples. It is 1 for leave-one-out.
    """
    present = support.counts > 0
    ways, cosines = present.sum(), jnp.where(present, found.cosines, -2)
    top, others = cosines.max(1), present & (jnp.arange(len(present)) != cosines.argmax(1)[:, None])
    scatter = jnp.var(cosines, 1, where=others) * (ways - 1) + support.scatter
    freedom = ways - 2 + ways * (ways - 1) / 2 - 1
    noise = jnp.log((scatter / _USUAL_VARIANCE + 2) / (freedom + 2)) / 2
    distance = _log(jnp.where(present, found.distances, 2).min(1))
    excess = jnp.where(support.counts.max() > 1, distance - support.usual, 0)
    columns = 1.0, 1 / ways, noise, top, top / ways, support.agreement, _log(support.spread)
    table = jnp.stack(jnp.broadcast_arrays(*columns, distance, excess), 1)
    single = jnp.mean(1 / jnp.maximum(support.counts - fewer, 1), where=present)
    return jnp.concatenate([single * table, (1 - single) * table], 1)


def logits(
    support: SupportStatistics, found: Similarities, correction: jax.Array | float, fewer: int = 0
) -> jax.Array:
    """The cosines times the sharpness, `[images, classes]`. `correction` adds to its logarithm."""
    log = jnp.clip(cues(support, found, fewer) @ support.weights[0], *LOG_SHARPNESS) + correction
    return jnp.where(support.counts > 0, jnp.exp(log)[:, None] * found.cosines, MASKED_LOGIT)


def corrected(
    support: SupportStatistics, held_out: Similarities, labels: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the correction to the log sharpness, and the leave-one-out logits with it.

    Examples whose row of `labels` is all zeros are left out of the test.
    """
    plain = logits(support, held_out, 0, fewer=1)
    correction = temperature.log_scale(plain, labels)
    return correction, plain * jnp.exp(correction)


def outsider(support: SupportStatistics, found: Similarities) -> jax.Array:
    """The probability that each image belongs to no class, with a prior of one quarter."""
    return jax.nn.sigmoid(cues(support, found) @ support.weights[1])


def _log(distance: jax.Array) -> jax.Array:
    return jnp.log(jnp.maximum(distance, _NEAREST))
