"""A table model's answers in the target's own units, and the calibration of their intervals.

Calibration finds the one factor by which the model's 90% intervals must be widened or narrowed to
hold 90% of held-out targets, as split conformal prediction does. Each task counts once.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core.types import Padded
from tsa_jax.data.tables.encoding import COUNT, REAL, Encoding
from tsa_jax.training.inference import COVERAGE_LEVEL, Answer

FACTORS = 2 ** (np.arange(-8, 41) / 16)
"""The factors that calibration chooses among."""

UNCHANGED = int(np.searchsorted(FACTORS, 1))
_NORMAL_BOUND = 1.6448536269514722  # Of the central 90% interval, in standard deviations.
_MOST_DEVIATIONS, _LEAST_COUNT = 7.0, 1e-6


class Estimates(NamedTuple):
    """Answers on the scale that the model works on, each `[..., rows, outputs]`.

    Attributes:
        mean: Means, or class probabilities.
        lower, upper, variance: The 90% interval and the variance; None if the method gives none.
    """

    mean: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    variance: np.ndarray | None = None

    def moved_to(self, mean: np.ndarray) -> "Estimates":
        """Another model's means, with this one's uncertainty around them."""
        if self.lower is None or self.upper is None:
            return Estimates(mean)
        shift = mean - self.mean
        return Estimates(mean, self.lower + shift, self.upper + shift, self.variance)


@dataclasses.dataclass(frozen=True)
class AsEstimates:
    """Keeps the `Estimates` of one task's answer. Equal instances share a compiled program."""

    classify: bool

    def __call__(self, found: Answer, *_: object) -> Estimates:
        outputs = found.outputs.reshape(len(found.outputs), -1)
        if self.classify:
            return Estimates._make([jax.nn.softmax(outputs), None, None, None])
        if not found.distribution:
            return Estimates(outputs)
        bounds = found.distribution.interval(COVERAGE_LEVEL)
        return Estimates._make([outputs, *bounds, found.distribution.variance()])


def decoded(encoding: Encoding, outputs: np.ndarray, support: Padded) -> np.ndarray:
    """Stacked outputs in the target's units. They stay at 0 or above if all known targets do."""
    values = encoding.decode(outputs)
    if not encoding.nonnegative:
        return values
    zero = encoding.targets(np.zeros(1))[0, 0] if encoding.target_type == REAL else -np.inf
    has_negative = ((support.targets[..., 0] < zero) & support.mask).any(1)
    return np.where(has_negative[:, None, None], values, np.maximum(values, 0))


def bounds(
    encoding: Encoding, found: Estimates, support: Padded, factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the intervals, widened by `factor`, in the target's units."""
    from scipy.special import ndtr
    from scipy.stats import nbinom

    assert found.lower is not None and found.upper is not None
    if encoding.target_type == COUNT:
        tail, shape = ndtr(-min(factor * _NORMAL_BOUND, _MOST_DEVIATIONS)), _counts(encoding, found)
        return nbinom.ppf(tail, *shape), nbinom.isf(tail, *shape)
    low, high = (found.mean + factor * (end - found.mean) for end in (found.lower, found.upper))
    return decoded(encoding, low, support), decoded(encoding, high, support)


def needed_factors(encoding: Encoding, found: Estimates, targets: np.ndarray) -> np.ndarray:
    """For each encoded target, the least factor with which its interval would hold it."""
    from scipy.special import ndtri
    from scipy.stats import nbinom

    assert found.lower is not None and found.upper is not None
    if encoding.target_type == COUNT:
        counts, shape = np.round(encoding.decode(targets)), _counts(encoding, found)
        tail = np.minimum(nbinom.cdf(counts, *shape), nbinom.sf(counts - 1, *shape))
        return np.maximum(-ndtri(tail), 0)[..., 0] / _NORMAL_BOUND
    reach = np.abs(np.where(targets < found.mean, found.lower, found.upper) - found.mean)
    return (np.abs(targets - found.mean) / np.maximum(reach, 1e-12))[..., 0]


def calibration_index(coverages: np.ndarray) -> int:
    """Which of `FACTORS` to use, given the coverage `[units, factors]` of independent units.

    Intervals that hold too little are widened until they hold 90%. They are narrowed only as far
    as the coverage stays a standard error above that, since a few units may be easy by chance.
    """
    mean, count = coverages.mean(0), len(coverages)
    if mean[UNCHANGED] < COVERAGE_LEVEL:
        return int(np.append(np.flatnonzero(mean >= COVERAGE_LEVEL), len(FACTORS) - 1)[0])
    if count < 2:
        return UNCHANGED
    is_short = mean - coverages.std(0, ddof=1) / np.sqrt(count) < COVERAGE_LEVEL
    return int(np.append(-1, np.flatnonzero(is_short[:UNCHANGED]))[-1]) + 1


def _counts(encoding: Encoding, found: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """The `n` and `p` of SciPy's negative binomial distribution with these means and variances."""
    assert found.variance is not None
    mean = np.maximum(encoding.decode(found.mean), _LEAST_COUNT)
    variance = np.maximum(encoding.scale**2 * found.variance.astype(np.float64), 1.001 * mean)
    return mean**2 / (variance - mean), mean / variance
