"""Predicting from more images than fit in a network at once."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from tsa_jax.data.images.copies import image_hash
from tsa_jax.data.images.spool import Spool
from tsa_jax.models.blockwise import blockwise
from tsa_jax.models.model import Model
from tsa_jax.pipeline.network_maker import NetworkMaker
from tsa_jax.pipeline.plan import Plan

_MAP_NUMBERS = 2**26  # In the first block's output. A gradient holds several such maps.
_INPUT_NUMBERS = 2**27  # In the support's inputs, which stay in memory while a model adapts.
# With a linear head, these read the support with networks of their own.
_OWN_ENCODERS = ("hsml", "mmaml")


def block_size(image_size: int, filters: int, frozen_blocks: int) -> int:
    """How many images go through a network at once. It is the same on every machine."""
    room = 4 if frozen_blocks else 1  # A block that does not adapt keeps nothing for a gradient.
    return max(4, room * _MAP_NUMBERS // (image_size**2 * filters))


def in_blocks(plan: Plan, size: int) -> tuple[Plan, int]:
    """A plan whose network takes `size` images at a time, and the largest support it can adapt to.

    The user's own method may need the network as it is, so it adapts to one block at most.
    """
    config = plan.config
    if "method" in plan.code or (config.base_method in _OWN_ENCODERS and config.head == "linear"):
        return plan, size
    blocked: Any = plan.changed(config)
    blocked.network = _BlockwiseMaker(plan.network, size, built_in="network" not in plan.code)
    numbers = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(plan.problem.support.inputs))
    return blocked, max(size, _INPUT_NUMBERS // numbers)


class _BlockwiseMaker:
    """A `NetworkMaker` whose networks run in blocks."""

    def __init__(self, maker: NetworkMaker, size: int, built_in: bool) -> None:
        self._maker, self._wrap = maker, partial(blockwise, size=size, built_in=built_in)
        self.blocks, self.pretrained = maker.blocks, maker.pretrained

    def __call__(self, outputs: int | None = None) -> Model:
        return self._wrap(self._maker(outputs))

    def split(self, outputs: int | None, blocks: int | None) -> tuple[Model | None, Model]:
        body, rest = self._maker.split(outputs, blocks)
        return None if body is None else self._wrap(body), self._wrap(rest)


def content_ranks(pixels: Spool) -> np.ndarray:
    """Each image's rank in an order that depends on the pixels alone. Copies share a rank."""
    hashes = [image_hash(pixels[[row]].tobytes()) for row in range(len(pixels))]
    return np.unique(hashes, return_inverse=True)[1]


def support_blocks(labels: np.ndarray, most: int) -> np.ndarray:
    """Rows of the support, `[parts, rows]`: at most `most`, unless there are more classes.

    Every part has every class, in its share of the whole, and every image is in a part. A
    class whose images run out starts again from its first.
    """
    if len(labels) <= most:
        return np.arange(len(labels))[None]
    counts = np.bincount(labels)
    blocks = -(-len(labels) // most)
    while (shares := -(-counts // blocks)).sum() > max(most, len(counts)):
        blocks += 1
    each = [
        np.resize(np.flatnonzero(labels == label), (blocks, share))
        for label, share in enumerate(shares)
    ]
    return np.sort(np.hstack(each))


def query_blocks(ranks: np.ndarray, most: int) -> np.ndarray:
    """Rows of queries that share statistics, `[blocks, rows]`. The last may repeat a few.

    They are dealt by their `content_ranks`, as a sorted folder would give a block one class.
    """
    blocks = -(-len(ranks) // most)
    places = np.resize(np.arange(len(ranks)), (blocks, -(-len(ranks) // blocks)))
    return np.argsort(ranks, kind="stable")[np.sort(places)]
