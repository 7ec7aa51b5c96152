"""The least memory that a computation needs, from its shapes, and the most that there is."""

import contextlib
import math
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tsa_jax.core.types import PyTree

# Others may be fused away, so that their results never exist. Ours are those of `models.cpu`.
_STORED = ("conv_general", "dot_general", "scan", "while", "tsa_jax")


def size_of(tree: PyTree) -> int:
    """The bytes of a tree of arrays or of shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def working_set(fn: Callable[..., Any], *shapes: PyTree) -> int:
    """The largest result of any one product, convolution or loop in `fn`. Nothing is computed."""

    def largest(jaxprs: Iterable[Any]) -> int:
        sizes = [0]
        for step in (step for jaxpr in jaxprs for step in jaxpr.eqns):
            sizes.append(largest(jaxprs_in_params(step.params)))
            if any(name in step.primitive.name for name in _STORED):
                sizes.append(size_of([x.aval for x in step.outvars if hasattr(x.aval, "shape")]))
        return max(sizes)

    return largest([jax.make_jaxpr(fn)(*shapes).jaxpr])


def on_host() -> int:
    """The machine's memory, or less if a container or `ulimit` allows less."""
    import psutil

    bounds, process = [psutil.virtual_memory().total], psutil.Process()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            bounds.append(int(pathlib.Path("/sys/fs/cgroup", name).read_text()))
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for limit, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(limit)[0]) != psutil.RLIM_INFINITY:
                bounds.append(max(0, most - taken))
    return min(bounds)
