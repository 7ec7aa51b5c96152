"""The platform that programs are being written for.

It is JAX's backend, except while they are compiled for hardware that is not here.
"""

import contextlib
from collections.abc import Iterator

import jax

_chosen: list[tuple[str, int | None]] = []  # The platform, and the bytes of each of its devices.


def platform() -> str:
    """`cpu`, `gpu` or `tpu`. Code that picks a formulation asks this, and not JAX."""
    return _chosen[-1][0] if _chosen else jax.default_backend()


def device_memory() -> int | None:
    """The bytes of memory on one accelerator; None where the devices share the host's memory."""
    if _chosen:
        return _chosen[-1][1]
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@contextlib.contextmanager
def targeting(name: str, device_memory: int | None = None) -> Iterator[None]:
    """Traces the formulations of the platform `name`, whatever the backend is.

    JAX's caches do not know the target, so they are emptied on the way in and out.
    """
    _chosen.append((name, device_memory))
    jax.clear_caches()
    try:
        yield
    finally:
        _chosen.pop()
        jax.clear_caches()
