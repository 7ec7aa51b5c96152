"""A pretrained network's last blocks with low-rank adapters, as a function of their input."""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from tsa_jax.core import constants, parallel
from tsa_jax.core.types import PyTree
from tsa_jax.models.low_rank import lora
from tsa_jax.models.model import Model
from tsa_jax.models.pretrained.loading import Pretrained

# The defaults: how many blocks are adapted, and the side of the images that they are trained on.
BLOCKS, SIDE = 3, 112
_BATCH = 10


class LastBlocks:
    """The last `count` blocks of a network."""

    def __init__(self, network: Pretrained, count: int) -> None:
        self._network, self._first = network, network.module.depth - count
        self._models: dict[int, Model] = {}

    def model(self, rank: int) -> Model:
        """From tokens to features. Its parameters are adapters on every kernel of the blocks."""
        if rank not in self._models:
            module, params = self._network.module, self._network.weights["params"]
            ours = tuple(f"block_{i}." for i in range(self._first, module.depth))

            def finish(params: PyTree, tokens: jax.Array) -> PyTree:
                x = tokens.astype(jnp.float32)
                return module.apply({"params": params}, x, self._first, method="finish")

            self._models[rank] = lora(
                finish, params, rank=rank, where=lambda name: name.startswith(ours)
            )
        return self._models[rank]

    def model_of(self, adapters: PyTree) -> Model:
        """The model that has parameters of this rank."""
        return self.model(len(next(iter(adapters.values()))["b"]))

    def embed(self, adapters: PyTree, tokens: Iterable[np.ndarray]) -> np.ndarray:
        """The features `[images, width]` of many images, from the tokens of each."""
        apply, found, tokens = constants.jit(self.model_of(adapters).apply), [], iter(tokens)
        while batch := list(itertools.islice(tokens, _BATCH)):
            padded = np.stack(batch + batch[:1] * (_BATCH - len(batch)))
            found.append(np.asarray(apply(adapters, padded)[0])[: len(batch)])
        return np.concatenate(found)

    def call(self, adapters: PyTree, shape: tuple[int, ...]) -> parallel.Call:
        """The program that `embed` would run on tokens of this shape."""
        tokens = jax.ShapeDtypeStruct((_BATCH, *shape), np.float16)
        args = parallel.placeholders((adapters, tokens), jax.local_device_count())
        return parallel.Call("embed", parallel.Program(self.model_of(adapters).apply), args)


@functools.lru_cache(maxsize=1)
def last_blocks_of(network: Pretrained, count: int) -> LastBlocks:
    """`LastBlocks`, made once, so that its users share compiled programs."""
    return LastBlocks(network, count)
