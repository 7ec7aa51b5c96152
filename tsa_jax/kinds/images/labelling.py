"""From a support's pixels to the logits of new images, with a trained model.

The answer depends on the images alone, and not on their order or their files' names. Dropout,
recurrent encoders and a linear head all make a learner sensitive to order, so the examples are
sorted by their content, and the classes by name.
"""

import collections
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from tsa_jax.core.notices import notice
from tsa_jax.core.types import Batch, Clustered, PyTree
from tsa_jax.data.images.spool import Spool
from tsa_jax.data.readers.support import Support
from tsa_jax.kinds.images import blocks, cross_validation
from tsa_jax.learners import fallback
from tsa_jax.pipeline import limits
from tsa_jax.pipeline.trained import Trained

_BATCH = 32
_WHY_FROZEN = {
    fallback.FAR: "These examples are far from every cluster that the model was trained on",
    fallback.UNCHANGED: "On tasks like this one no adapter did better in validation",
}


class Labelled(NamedTuple):
    """The model's `[images, classes]` logits, the factor that calibrates them, and the cluster."""

    logits: np.ndarray
    scale: float
    cluster: int | None


class Labeller:
    """A trained model's compiled programs, with at most `block` images in its network at once.

    Args:
        read: Makes the model's inputs of uint8 images.
    """

    def __init__(self, trained: Trained, block: int, read: Callable[[np.ndarray], PyTree]) -> None:
        self._trained, self._block, self._read = trained, block, read
        plan, self._largest_support = blocks.in_blocks(trained.plan, block)
        learner = plan.learner_for(trained.params)
        self._adapt, self._predict = jax.jit(learner.adapt), jax.jit(learner.predict)
        self._key = jax.random.key(plan.config.seed)
        self._transductive = plan.bn_mode in ("transductive", "own")

    def __call__(self, known: Support, pixels: Spool) -> Labelled:
        names = sorted(known.classes, key=lambda name: name.split("/"))  # As folders are listed.
        place = {name: i for i, name in enumerate(names)}
        columns = np.array([place[name] for name in known.classes])
        labels, targets = columns[known.labels], np.eye(len(names), dtype=np.float32)
        order = np.lexsort((labels, blocks.content_ranks(known.pixels)))
        parts = order[blocks.support_blocks(labels[order], self._largest_support)]
        groups = self._query_groups(pixels)
        self._check(parts, len(names), len(groups[0]) if self._transductive else self._width)

        total, clusters, scales = np.zeros((len(pixels), len(names)), np.float32), [], []
        for rows in parts:
            support = Batch(self._inputs(known.pixels, rows), targets[labels[rows]])
            adapted = self._adapt(self._trained.params, self._key, support)
            total += self._answers(adapted, pixels, groups)
            cluster, why_frozen = self._route(adapted)
            clusters.append(cluster)
            if why_frozen:  # The frozen head tests itself on the examples.
                notice(f"{why_frozen}, so the frozen network answers.")
            elif not scales:
                scales.append(
                    cross_validation.logit_scale(partial(self._test, support), labels[rows])
                )
        cluster = collections.Counter(clusters).most_common(1)[0][0]
        return Labelled(total[:, columns] / len(parts), scales[0] if scales else 1.0, cluster)

    @property
    def _width(self) -> int:
        """Padded to this many rows, an image gets the very same answer alone and in any batch."""
        return min(_BATCH, self._block)

    def _query_groups(self, pixels: Spool) -> list[np.ndarray]:
        if not self._transductive:
            return np.split(np.arange(len(pixels)), range(self._width, len(pixels), self._width))
        groups = list(blocks.query_blocks(blocks.content_ranks(pixels), self._block))
        if len(groups) > 1:
            notice(f"The images share statistics within blocks of {len(groups[0]):,}.")
        return groups

    def _check(self, parts: np.ndarray, classes: int, asked: int) -> None:
        plan = self._trained.changed({"ways": classes, "min_ways": 0}).plan
        limits.check_prediction(
            blocks.in_blocks(plan, self._block)[0], parts.shape[1], classes, asked
        )
        if len(parts) > 1:
            notice(
                f"The support is too large to adapt to at once, so the answers from {len(parts)} "
                f"parts of {parts.shape[1]:,} images are averaged. If you have the memory, "
                f"--block_size={len(np.unique(parts))} uses it whole."
            )

    def _inputs(self, pixels: Spool, rows: np.ndarray) -> PyTree:
        """Reads a block at a time, so that only the inputs are ever in memory together."""
        each = [
            self._read(pixels[x])
            for x in np.split(rows, range(self._block, len(rows), self._block))
        ]
        return jax.tree.map(lambda *x: np.concatenate(x), *each)

    def _answers(self, adapted: PyTree, pixels: Spool, groups: list[np.ndarray]) -> np.ndarray:
        found = []
        for rows in groups:
            spare = 0 if self._transductive else self._width - len(rows)
            logits = self._predict(adapted, _padded(self._read(pixels[rows]), spare))
            found.append(np.asarray(logits)[: len(rows)])
        first = np.unique(np.concatenate(groups), return_index=True)[1]
        return np.concatenate(found)[first]

    def _test(self, support: Batch, known: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """The logits of the support's `asked` rows, after adapting to its `known` rows."""
        params = self._trained.params
        if self._trained.plan.network.pretrained:  # It is the adapter that is being tested.
            params = fallback.without_fallback(params)
        adapted = self._adapt(params, self._key, jax.tree.map(lambda x: x[known], support))
        return np.asarray(self._predict(adapted, jax.tree.map(lambda x: x[asked], support.inputs)))

    def _route(self, adapted: PyTree) -> tuple[int | None, str | None]:
        """The cluster that answers; or, if a frozen network does, why."""
        cluster, state = adapted if isinstance(self._trained.params, Clustered) else (None, adapted)
        pretrained = self._trained.plan.network.pretrained
        if pretrained and (why := _WHY_FROZEN.get(fallback.standing_of(state))):
            return None, why
        return None if cluster is None else int(cluster), None


def _padded(inputs: PyTree, spare: int) -> PyTree:
    return jax.tree.map(lambda x: np.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)]), inputs)
