"""Running a frozen network over many images, on every device, in bounded memory."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from tsa_jax.core import parallel, target
from tsa_jax.core.types import PyTree

# A CPU is fastest when a batch's activations fit its cache; an accelerator needs more to do.
_CPU_PIXELS, _ACCELERATOR_PIXELS = 224 * 224, 32 * 224 * 224


class Embedder:
    """Applies `fn(weights, images)` to a stream of images, as arrays or as `Backbone.pack` gives.

    Consecutive images of the same shape are batched, and split among this process's devices. Short
    batches are padded, so each shape is compiled once, and an image's result does not depend on the
    others.
    """

    def __init__(self, fn: Callable[[PyTree, PyTree], PyTree], weights: PyTree) -> None:
        mesh, split = jax.sharding.Mesh(jax.local_devices(), "images"), jax.P("images")
        each = jax.shard_map(
            fn, mesh=mesh, in_specs=(jax.P(), split), out_specs=split, check_vma=False
        )
        self._fn = jax.jit(each, compiler_options=_options())
        self._one, self._given, self._split = fn, weights, jax.NamedSharding(mesh, split)

    @functools.cached_property
    def _weights(self) -> PyTree:
        return jax.device_put(self._given, self._split.update(spec=jax.P()))

    def call(self, shape: tuple[int, ...]) -> parallel.Call:
        """The program that uint8 images of this shape would run."""
        inputs = self._given, jax.ShapeDtypeStruct((_share(shape), *shape), np.uint8)
        args = parallel.placeholders(inputs, jax.local_device_count())
        return parallel.Call("", parallel.Program(self._one), args)

    def __call__(self, images: Iterable[PyTree]) -> Iterator[PyTree]:
        """Yields each image's result, in order, as NumPy arrays."""
        running: collections.deque[tuple[PyTree, int]] = collections.deque()
        for batch, count in _batches(images):
            running.append((self._fn(self._weights, jax.device_put(batch, self._split)), count))
            if len(running) > 2:
                yield from _rows(*running.popleft())
        for results, count in running:
            yield from _rows(results, count)


def _share(shape: tuple[int, ...]) -> int:
    """How many images a device takes at a time."""
    pixels = _CPU_PIXELS if target.platform() == "cpu" else _ACCELERATOR_PIXELS
    return max(1, 3 * pixels // math.prod(shape))


def _batches(images: Iterable[PyTree]) -> Iterator[tuple[PyTree, int]]:
    for shape, alike in itertools.groupby(images, lambda image: jax.tree.leaves(image)[0].shape):
        size = _share(shape) * jax.local_device_count()
        while batch := list(itertools.islice(alike, size)):
            padded = batch + batch[:1] * (size - len(batch))
            yield jax.tree.map(lambda *rows: np.stack(rows), *padded), len(batch)


@functools.cache
def _options() -> dict[str, str | bool] | None:
    """On a CPU, asks for Eigen's kernels, where this XLA knows the option.

    Its default library takes a tenth longer on DINOv2, and three times as long on a ResNet.
    """
    options: dict[str, str | bool] = {"xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return None
    return options if target.platform() == "cpu" else None


def _rows(results: PyTree, count: int) -> Iterator[PyTree]:
    results = jax.device_get(results)
    for i in range(count):
        yield jax.tree.map(lambda x, i=i: x[i], results)
