"""Episodes whose classes have unequal numbers of queries, as in Veilleux et al. (2021)."""

import copy
from typing import Any

import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice
from tsa_jax.core.types import PyTree, Task, TaskSource
from tsa_jax.data import draws
from tsa_jax.data.images.episodes import ImageTasks


class UnequalQueries:
    """The episodes of `tasks`, with the same total of queries divided unequally among classes.

    The classes' shares are drawn from a symmetric Dirichlet distribution, and a class may get none.
    A class's queries repeat once they outnumber what the smallest class of the split could supply.

    Args:
        concentration: The distribution's parameter. The smaller, the more unequal.
    """

    def __init__(self, tasks: ImageTasks, concentration: float) -> None:
        self.tasks, self.concentration, self.domains = tasks, concentration, tasks.domains

    def precomputed_for(self, params: PyTree) -> "UnequalQueries":
        return UnequalQueries(self.tasks.precomputed_for(params), self.concentration)

    def counts(self, split: str, indices: np.ndarray) -> np.ndarray:
        """Draws the number of queries for each label, `[tasks, ways]`."""
        from scipy.special import gammaincinv

        real = self.tasks.classes(split, indices) >= 0
        keys = draws.split(draws.keys(indices, self.tasks.seed, split, "shares"), self.tasks.ways)
        gammas = gammaincinv(self.concentration, draws.uniform(keys))
        gammas = np.maximum(gammas, np.finfo(float).tiny) * real
        totals = self.tasks.queries * real.sum(1, keepdims=True)
        counts, remainders = np.divmod(totals * (gammas / gammas.sum(1, keepdims=True)), 1)
        ranks = np.argsort(
            np.argsort(-remainders, kind="stable")
        )  # The largest remainders round up.
        return (counts + (ranks < totals - counts.sum(1, keepdims=True))).astype(np.int64)

    def supply(self, split: str) -> int:
        """Returns how many queries a class can have before its images must repeat."""
        return min(int(one.counts(split).min()) for one in self.tasks.datasets) - self.tasks.shots

    def sample(self, split: str, indices: np.ndarray) -> Task:
        indices = np.atleast_1d(indices)
        pairs = zip(indices, self.counts(split, indices), strict=True)
        each = [self._task(split, index, counts) for index, counts in pairs]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *each)

    def _task(self, split: str, index: int, counts: np.ndarray) -> Task:
        ways, enlarged = self.tasks.ways, copy.copy(self.tasks)
        enlarged.queries = min(int(counts.max()), self.supply(split))
        support, query = enlarged.sample(split, np.array([index]))
        positions, labels = np.nonzero(np.arange(counts.max())[:, None] < counts)
        rows = positions % enlarged.queries * ways + labels
        # Rows are missing only if the task has padding classes. Its last row is then padding, so
        # fill up with that row.
        rows = np.pad(rows, (0, ways * self.tasks.queries - len(rows)), constant_values=-1)
        fields = {name: x for name, x in query._asdict().items() if name != "classes"}
        return Task(support, query._replace(**jax.tree.map(lambda x: x[:, rows], fields)))


def check(tasks: TaskSource, concentration: float) -> None:
    """Refuses a concentration that cannot apply to `tasks`."""
    if concentration and not isinstance(tasks, ImageTasks):
        raise UserError("--query_dirichlet is for episodes of an image dataset. Leave it out.")
    if 0 < concentration < 0.01:
        raise UserError(f"--query_dirichlet must be 0, or 0.01 or more. Got {concentration}.")


def for_scoring(tasks: Any, concentration: float, split: str, episodes: int) -> TaskSource:
    """Wraps `tasks` in `UnequalQueries`, unless `concentration` is 0."""
    check(tasks, concentration)
    if not concentration:
        return tasks
    unequal = UnequalQueries(tasks, concentration)
    most = unequal.counts(split, np.arange(episodes * len(tasks.domains))).max(1)
    if share := np.mean(most > unequal.supply(split)):
        notice(
            f"Some queries are repeated in {share:.1%} of the episodes, because the smallest "
            f"{split} class has {unequal.supply(split)} images besides the support."
        )
    return unequal


def in_title(concentration: float) -> str:
    """Returns the suffix that marks unequal query counts in a task's title."""
    return f", unequal query counts (Dirichlet {concentration:g})" if concentration else ""
