"""Setting JAX up for a command: devices, hosts and the compilation cache."""

import contextlib
import os
from typing import Any

import jax
from absl import flags

from tsa_jax.cli import allocator
from tsa_jax.errors import UserError
from tsa_jax.files import cache_root
from tsa_jax.training import parallel

_CACHE_BYTES = 2 << 30
# CPU devices wait for each other in a collective. By default XLA aborts after 40 seconds of it.
_PATIENCE = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=3600 "
    "--xla_cpu_collective_timeout_seconds=86400 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=86400"
)


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags that say where a command runs."""
    where: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, for several hosts.", **where)
    flags.DEFINE_integer("num_processes", None, "How many processes take part.", 1, **where)
    flags.DEFINE_integer("process_id", None, "This process's number, from 0.", 0, **where)
    flags.DEFINE_boolean("detect_cluster", False, "Let JAX find a TPU pod or Slurm job.", **where)
    flags.DEFINE_integer("peer_timeout", 60, "Seconds until a silent host is dead.", 1, **where)
    flags.DEFINE_integer(
        "cpu_devices", None, "CPU devices in this process; by default one a core, to 4.", 1, **where
    )


def start(values: flags.FlagValues) -> None:
    """Applies those flags. It opens no socket unless they ask for several hosts."""
    prepare(values.cpu_devices)
    manual = (values.coordinator, values.num_processes, values.process_id)
    if all(value is None for value in manual):
        if values.detect_cluster:
            _connect(values)
    elif None in manual or values.detect_cluster:
        raise UserError(
            "Give --coordinator, --num_processes and --process_id, or --detect_cluster alone."
        )
    elif values.process_id >= values.num_processes:
        raise UserError(f"--process_id must be below --num_processes={values.num_processes}.")
    elif not values.coordinator.rpartition(":")[2].isdigit():
        raise UserError(f"--coordinator must be HOST:PORT. Got {values.coordinator!r}.")
    else:
        _connect(values)


def _connect(values: flags.FlagValues) -> None:
    try:
        parallel.connect(
            values.coordinator, values.num_processes, values.process_id, values.peer_timeout
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not join the other hosts: {str(error).splitlines()[0]} "
            "Check --coordinator, --num_processes and --process_id."
        ) from error


def prepare(cpu_devices: int | None = None, *, spread: bool = True) -> None:
    """Turns the compilation cache on and spreads CPU work over the cores, unless the user has."""
    allocator.tune()
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_collective" not in xla_flags:
        os.environ["XLA_FLAGS"] = f"{xla_flags} {_PATIENCE}".strip()
    chosen = "device_count" in xla_flags or jax.config.values["jax_num_cpu_devices"] > 0
    if cpu_devices or (spread and not chosen):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        even = max(count for count in (1, 2, 4) if count <= (cores or 1))
        jax.config.update("jax_num_cpu_devices", cpu_devices or even)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # With nowhere to write, commands only start slower.
            folder = cache_root() / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
