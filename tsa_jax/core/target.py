"""The platform that programs are being traced for.

It is JAX's default backend, except while `tsa-jax compile` compiles for other hardware.
"""

import contextlib
from collections.abc import Iterator

import jax

_chosen: list[tuple[str, int | None]] = []  # The platform, and the bytes of each of its devices.


def platform() -> str:
    """`cpu`, `gpu` or `tpu`. Code that depends on the platform must ask this, and not JAX."""
    return _chosen[-1][0] if _chosen else jax.default_backend()


def device_memory() -> int | None:
    """The bytes of memory on one accelerator; None where the devices share the host's memory."""
    if _chosen:
        return _chosen[-1][1]
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@contextlib.contextmanager
def targeting(name: str, device_memory: int | None = None) -> Iterator[None]:
    """Traces the formulations of the platform `name`, whatever the backend is.

    JAX's cache keys do not include the target, so its caches are cleared on entry and on exit.
    """
    _chosen.append((name, device_memory))
    jax.clear_caches()
    try:
        yield
    finally:
        _chosen.pop()
        jax.clear_caches()
