"""The devices of a named slice, which need not be here."""

import math
import os
import re
from typing import Any, NamedTuple

import jax

from tsa_jax.core import parallel
from tsa_jax.core.errors import UserError
from tsa_jax.training import memory, startup

_CHIP_GIB = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}
_MOST_DEVICES = 1024  # Each is played by a CPU device, which has threads of its own.


class Slice(NamedTuple):
    """What programs are compiled for.

    Attributes:
        mesh: Its devices, along `parallel.AXIS`. It is abstract if programs are only lowered.
        memory: The bytes of each device.
    """

    name: str
    platform: str
    mesh: Any
    memory: int

    @property
    def compiles(self) -> bool:
        return isinstance(self.mesh, jax.sharding.Mesh)


def open_slice(name: str, *, lower_only: bool = False) -> Slice:
    """Finds the slice, and starts JAX with as many CPU devices, for a run to be walked on."""
    kind, chips = _parse(name)
    os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")  # Before libtpu is loaded.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    devices = None if lower_only or kind == "cpu" else _tpu_devices(name)
    count = len(devices) if devices else chips
    startup.prepare(count)
    mesh: Any = jax.sharding.AbstractMesh((count,), (parallel.AXIS,))
    if not lower_only:
        mesh = jax.sharding.Mesh(devices or jax.devices(), (parallel.AXIS,))
    if kind == "cpu":
        return Slice(name, "cpu", mesh, memory.on_host() // count)
    # A chip's cores share its memory, where the compiler shows them as devices.
    return Slice(name, "tpu", mesh, (_CHIP_GIB[kind] << 30) * chips // count)


def _parse(name: str) -> tuple[str, int]:
    kind, _, shape = name.partition(":")
    axes = {"cpu": 1, "v5e": 2, "v6e": 2, "v4": 3, "v5p": 3}.get(kind, 0)
    if not (axes and re.fullmatch("x".join(["[1-9][0-9]{0,5}"] * axes), shape)):
        raise UserError(
            f"--topology={name} is not a slice. Write it like v5e:8x8, v6e:4x4, v4:2x2x1, "
            "v5p:4x4x4 or cpu:4."
        )
    if (chips := math.prod(map(int, shape.split("x")))) > _MOST_DEVICES:
        raise UserError(f"--topology={name} has {chips:,} chips. The limit is {_MOST_DEVICES:,}.")
    return kind, chips


def _tpu_devices(name: str) -> list[Any]:
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(platform="tpu", topology_name=name).devices
    except RuntimeError as error:
        if "not installed" in str(error):
            raise UserError(
                f"Compiling for {name} needs libtpu: pip install 'tsa-jax[tpu]'. Without it, "
                "--lower_only checks that the programs lower for a TPU."
            ) from None
        raise UserError(f"The TPU compiler refuses --topology={name}: {error}") from None
