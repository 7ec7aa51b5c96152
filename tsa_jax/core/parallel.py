"""Devices and hosts: the only module that calls `pmap` or `jax.distributed`.

Arrays that enter or leave a pmapped function have a first axis of this host's devices.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from tsa_jax.core import rehearsal
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree

AXIS = "devices"
T = TypeVar("T")


def connect(
    coordinator: str | None, processes: int | None, process_id: int | None, timeout: int
) -> None:
    """Joins the other hosts; with no coordinator, JAX detects a TPU pod or a Slurm job.

    Args:
        timeout: Seconds of silence after which a host is taken to be dead, and the rest exit.
    """
    # A preemption notice is SIGTERM, which the trainer handles itself.
    jax.config.update("jax_enable_preemption_service", False)
    options: dict[str, Any] = {"heartbeat_timeout_seconds": timeout}
    if coordinator is not None:
        options["cluster_detection_method"] = "deactivate"
        if coordinator.startswith(("127.", "localhost:", "[::1]:")):
            options["coordinator_bind_address"] = coordinator  # The default is every interface.
    jax.distributed.initialize(coordinator, processes, process_id, **options)


def greet() -> None:
    """Makes each kind of exchange once, while the hosts are still in step.

    On a CPU a group of devices waits only 30 seconds for its first, and a day for later ones.
    """
    if jax.process_count() > 1:
        from_leader(lambda: None)
        ones = np.ones(jax.local_device_count(), np.int32)
        of_all_hosts(ones)
        jax.block_until_ready(pmap(lambda x: jax.lax.psum(x, AXIS))(ones))


def check_connected() -> None:
    """On a pod JAX sees every host unasked, but checkpoints and shared errors need `connect`."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"JAX sees {jax.process_count()} hosts, which have not joined each other. Give "
            "--detect_cluster; in Python, call jax.distributed.initialize() first."
        )


def pmap(fn: Callable[..., PyTree], donate: tuple[int, ...] = ()) -> Callable[..., PyTree]:
    """Runs `fn` on every device of every host, with collectives over `AXIS`.

    Args:
        donate: The arguments whose buffers the results may take over.
    """
    run = jax.pmap(fn, axis_name=AXIS, donate_argnums=donate)
    return lambda *args: rehearsal.note(fn, args, donate) if rehearsal.active() else run(*args)


def is_leader() -> bool:
    """Whether this is the one process that writes logs and results."""
    return jax.process_index() == 0


def replicate(tree: PyTree) -> PyTree:
    """The same values for each local device."""
    count = jax.local_device_count()
    return jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree)


def upload(tree: PyTree) -> PyTree:
    """Starts sending each local device its row. On a CPU the result may share `tree`'s memory."""
    if rehearsal.active():
        return tree
    mesh = jax.sharding.Mesh(jax.local_devices(), (AXIS,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(AXIS)))


def place(tree: PyTree) -> PyTree:
    """Replicas with buffers of their own, which may be donated, laid out as `pmap` returns them."""
    return replicate(tree) if rehearsal.active() else pmap(_same)(replicate(tree))


def _same(values: PyTree) -> PyTree:
    return values


def first(tree: PyTree) -> PyTree:
    """The first local device's values, as NumPy arrays."""

    def fetch(x: Any) -> np.ndarray:
        shard = x.addressable_data(0) if isinstance(x, jax.Array) else x[0]
        return np.array(shard).reshape(x.shape[1:])

    return jax.tree.map(fetch, tree)


def local_slots(count: int) -> np.ndarray:
    """Deals slots `0, 1, ...` to all devices in equal runs, and returns this host's.

    Returns:
        `[local devices, ceil(count / devices)]`. Slots from `count` on are padding.
    """
    each = -(-count // jax.device_count())
    # pmap numbers devices host by host.
    before = sum(device.process_index < jax.process_index() for device in jax.devices())
    return (before + np.arange(jax.local_device_count()))[:, None] * each + np.arange(each)


def of_all_hosts(array: np.ndarray) -> np.ndarray:
    """Every host's array, joined along the first axis. All hosts must call this together."""
    if jax.process_count() == 1:
        return array
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(array, tiled=True))


def from_leader(fn: Callable[[], T]) -> T:
    """Calls `fn` in the leader alone. Every host gets its result, or raises its error.

    All hosts must call this together. It is why only the leader needs to see the workdir.
    """
    if jax.process_count() == 1:
        return fn()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    message, own = b"", None
    if is_leader():
        try:
            message = pickle.dumps((fn(), None))
        except Exception as error:  # Whatever it is, the other hosts must not wait for good.
            usual = type(error) is UserError or isinstance(error, OSError)
            told = error if usual else UserError(f"The leading host failed: {error!r}")
            message, own = pickle.dumps((None, told)), error
    size = int(broadcast_one_to_all(np.int32(len(message))))
    padded = 1 << max(size, 1024).bit_length()  # Few sizes, so few compilations.
    received = broadcast_one_to_all(np.frombuffer(message.ljust(padded, b"\0"), np.uint8))
    result, failure = pickle.loads(np.asarray(received, np.uint8)[:size].tobytes())
    if failure is not None:
        raise own or failure
    return result
