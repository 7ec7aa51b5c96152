"""The 95% interval of a mean over seeds, which covers both the seeds and the test tasks.

Each seed's score has two sources of error: its training, and the tasks that it was tested on. If
every seed draws its own tasks, both sources show in the scatter of the scores, and Student's t
interval across seeds covers both. If the seeds are tested on the same tasks, the sampling error of
those tasks shifts all the scores together. It then does not show in their scatter, and more seeds
do not reduce it, so it is added to the interval.
"""

import math
from collections.abc import Sequence

import numpy as np

from tsa_jax.io.results import Record
from tsa_jax.training.evaluation import estimate

_SIGNIFICANCE = 0.01


def mean_of_seeds(
    means: Sequence[float], intervals: Sequence[float], same_tasks: bool
) -> tuple[float, float | None]:
    """The mean of one estimate for each seed, and the half-width of its interval.

    On the same tasks the interval errs on the wide side, because noise that depends on both the
    seed and the task is counted in full. One seed shows nothing about seeds, and gets None.

    Args:
        intervals: The half-width of each seed's own interval, over its tasks.
        same_tasks: Whether the seeds were tested on the same tasks.
    """
    mean, over_seeds = estimate(np.asarray(means))
    if len(means) < 2:
        return mean, None
    over_tasks = math.sqrt(np.mean(np.square(intervals)))
    if same_tasks:
        return mean, math.hypot(over_seeds, over_tasks)
    # A few seeds may agree by chance, so the interval is at least the sampling error of all their
    # tasks together.
    return mean, max(over_seeds, over_tasks / math.sqrt(len(means)))


def share_tasks(records: Sequence[Record]) -> bool:
    """Whether the results of several seeds were scored on the same tasks."""
    names = [results["episode_set"] for results in records if results.get("episode_set")]
    if "table" in records[0] or len(set(names)) < len(names):
        return True
    # A user's source may give the same tasks whatever the seed, which only the scores can show.
    scores = [results.get("per_episode", ()) for results in records]
    if len({len(row) for row in scores}) > 1:
        return False
    return _vary_together(np.array(scores, float), len(records[0]["by_domain"]))


def _vary_together(scores: np.ndarray, domains: int) -> bool:
    """The F-test for an effect of the episode in `[seeds, episodes]`, within each domain."""
    from scipy.special import fdtrc

    seeds, episodes = scores.shape
    if seeds < 2 or episodes < 2 * domains:
        return False
    scores = scores.reshape(seeds, -1, domains)
    scores = scores - scores.mean(1, keepdims=True)
    effects, freedom = scores.mean(0), episodes - domains
    between = seeds * np.sum(effects**2) / freedom
    residual = np.sum((scores - effects) ** 2) / (freedom * (seeds - 1))
    if residual == 0:
        return bool(between > 0)
    return bool(fdtrc(freedom, freedom * (seeds - 1), between / residual) < _SIGNIFICANCE)
