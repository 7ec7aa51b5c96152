"""The platform that programs are being written for.

It is JAX's backend, except while they are compiled for hardware that is not here.
"""

import contextlib
from collections.abc import Iterator

import jax

_chosen: list[str] = []


def platform() -> str:
    """`cpu`, `gpu` or `tpu`. Code that picks a formulation asks this, and not JAX."""
    return _chosen[-1] if _chosen else jax.default_backend()


@contextlib.contextmanager
def targeting(name: str) -> Iterator[None]:
    """Traces the formulations of the platform `name`, whatever the backend is.

    JAX's caches do not know the target, so they are emptied on the way in and out.
    """
    _chosen.append(name)
    jax.clear_caches()
    try:
        yield
    finally:
        _chosen.pop()
        jax.clear_caches()
