"""Episodes for a network whose last blocks have adapters, and a quick way to score them.

An image's inputs include the tokens that enter the adapted blocks, so a learner can run those
blocks itself. To do so for every episode would repeat the same work hundreds of times: the blocks'
output depends only on the image and on the task's cluster. So in a pass over many episodes it is
computed once for each pair, and given in place of the tokens.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from tsa_jax.core.types import Clustered, PyTree
from tsa_jax.data.images.feature_episodes import FeatureTasks, Rows
from tsa_jax.io import named_arrays
from tsa_jax.learners import fallback
from tsa_jax.learners.lora_head import TUNED
from tsa_jax.models.pretrained.features import TOKENS, image_descriptors
from tsa_jax.models.pretrained.last_blocks import LastBlocks

_KEPT_TABLES = 64


class TokenTasks(FeatureTasks):
    """`FeatureTasks` whose features include the `TOKENS` for these adapted `blocks`."""

    _gather_plan = FeatureTasks._gather_plan  # Devices can still gather these episodes.

    def __init__(self, *args: Any, blocks: LastBlocks, **options: Any) -> None:
        super().__init__(*args, **options)
        self.blocks = blocks
        self._tables: dict[Hashable, np.ndarray] = {}
        self._descriptors: dict[str, np.ndarray] = {}

    def precomputed_for(self, params: PyTree) -> FeatureTasks:
        """The same episodes, with `TUNED` in place of `TOKENS`, for these parameters only."""
        return _PrecomputedTasks(self, jax.device_get(params))

    def tuned(self, lora: PyTree, split: str, rows: np.ndarray) -> np.ndarray:
        """The adapted blocks' output for these rows of a split, each computed at most once."""
        tokens, key = self.features(split)[TOKENS], (split, _digest(lora))
        if (table := self._tables.pop(key, None)) is None:
            table = np.full((len(tokens), self.width(split)), np.nan, np.float32)
        self._tables[key] = table  # The most recently used come last.
        for old in list(self._tables)[:-_KEPT_TABLES]:
            del self._tables[old]
        if len(missing := np.unique(rows[np.isnan(table[rows, 0])])):
            table[missing] = self.blocks.embed(lora, (tokens[row] for row in missing))
        return table[rows]

    def width(self, split: str) -> int:
        """The length of the last block's feature vector."""
        features = self.features(split)
        return features[max(name for name in features if name.startswith("after_"))].shape[-1]

    def descriptors(self, split: str) -> np.ndarray:
        """Each image's `image_descriptors`."""
        if split not in self._descriptors:
            self._descriptors[split] = np.asarray(jax.jit(image_descriptors)(self.features(split)))
        return self._descriptors[split]


class _PrecomputedTasks(TokenTasks):
    def __init__(self, tasks: TokenTasks, params: PyTree) -> None:
        vars(self).update(vars(tasks))  # The features and the tables are shared.
        self._params = params
        # A baseline has no adapters.
        has_adapters = isinstance(params, Clustered | fallback.GatedParams)
        self._adapters = fallback.learned_parts(params) if has_adapters else [None]

    def _inputs(self, split: str, indices: np.ndarray) -> tuple[Rows, Rows]:
        rows, known = self._rows(split, indices), self.ways * self.shots
        tuned = np.zeros((*rows.shape, self.width(split)), np.float32)
        clusters = self._route(split, indices, rows[:, :known])
        for cluster in np.unique(clusters):
            params = self._adapters[cluster]
            if params is not None and params.share > 0:
                chosen = clusters == cluster
                tuned[chosen] = self.tuned(params.lora, split, rows[chosen])

        def take(part: slice) -> Rows:
            features = self.features(split).items()
            frozen = {name: x.take(rows[:, part], 0) for name, x in features if name != TOKENS}
            return frozen | {TUNED: tuned[:, part]}

        return take(slice(known)), take(slice(known, None))

    def _route(self, split: str, indices: np.ndarray, support: np.ndarray) -> np.ndarray:
        """The cluster that the learner will choose: the nearest to the support's mean."""
        if len(self._adapters) == 1:
            return np.zeros(len(indices), int)
        position, label = np.divmod(np.arange(support.shape[1]), self.ways)
        real = position < self._shots(split, indices)[:, label]
        means = self.descriptors(split)[support].mean(1, np.float64, where=real[..., None])
        return np.square(means[:, None] - self._params.centroids).sum(2).argmin(1)


def _digest(lora: PyTree) -> str:
    return named_arrays.digest(named_arrays.flatten(lora))
