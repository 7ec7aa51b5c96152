"""Devices and hosts: the only module that calls `pmap` or `jax.distributed`.

Arrays that enter or leave a pmapped function have a first axis of this host's devices.
"""

import functools
import pickle
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from tsa_jax.core.constants import Hoisted
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import PyTree

AXIS = "devices"
T = TypeVar("T")
_replicas: dict[int, jax.Array] = {}  # Of frozen parameters, by the `id` of the original.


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


def warm_up_collectives() -> None:
    """Makes each kind of exchange once, while the hosts are still in step.

    On a CPU a group of devices waits only 30 seconds for its first, and a day for later ones.
    """
    if jax.process_count() > 1:
        from_leader(lambda: None)
        ones = np.ones(jax.local_device_count(), np.int32)
        of_all_hosts(ones)
        jax.block_until_ready(Program(lambda x: jax.lax.psum(x, AXIS))(ones))


def check_connected() -> None:
    """On a pod JAX sees every host unasked, but checkpoints and shared errors need `connect`."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"JAX sees {jax.process_count()} hosts, which have not joined each other. Give "
            "--detect_cluster; in Python, call jax.distributed.initialize() first."
        )


class Program:
    """`pmap(fn)` over every device of every host, with collectives over `AXIS`.

    Device arrays that `fn` closes over, such as frozen parameters, are passed as arguments.

    Args:
        donate: The arguments whose buffers the results may take over.
    """

    def __init__(self, fn: Callable[..., PyTree], donate: tuple[int, ...] = ()) -> None:
        self.fn, self._hoisted = fn, Hoisted(fn)
        self._donate = tuple(position + 1 for position in donate)
        self._run = jax.pmap(self._hoisted.function, axis_name=AXIS, donate_argnums=self._donate)

    def __call__(self, *args: PyTree) -> PyTree:
        return self._hoisted.call(lambda arrays: self._run(list(map(_replicas_of, arrays)), *args))

    def trace(self, mesh: Any, *args: PyTree) -> jax.stages.Traced:
        """Traces the program for a mesh whose devices need not be here. Only shapes are read."""
        sharding = jax.NamedSharding(mesh, jax.P(AXIS))

        def on_one_device(*rows: PyTree) -> PyTree:
            outputs = self._hoisted.function(*jax.tree.map(lambda x: x[0], rows))
            return jax.tree.map(lambda x: x[None], outputs)

        def sharded(x: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct((mesh.size, *shape), dtype, sharding=sharding)

        everywhere = jax.shard_map(
            on_one_device, mesh=mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS), check_vma=False
        )
        trace = jax.jit(everywhere, donate_argnums=self._donate).trace
        shapes = jax.tree.map(lambda x: sharded(x, x.shape[1:]), args)
        return self._hoisted.call(
            lambda arrays: trace([sharded(x, x.shape) for x in arrays], *shapes)
        )


class Call(NamedTuple):
    """A program with arguments of the shapes that a run would give it, for `tsa-jax compile`.

    Attributes:
        name: What the program does within its phase; empty for the phase's training step.
        resident: If an argument is a split that stays on the devices afterwards, its name and size.
    """

    name: str
    program: Program
    args: tuple[PyTree, ...]
    resident: tuple[Hashable, int] | None = None


def placeholders(shapes: PyTree, *leading: int) -> PyTree:
    """Arrays of zeros that take no memory, with these shapes after any `leading` axes."""
    return jax.tree.map(
        lambda x: np.broadcast_to(np.zeros((), x.dtype), (*leading, *x.shape)), shapes
    )


def _replicas_of(array: jax.Array) -> jax.Array:
    """A copy on each device, which all programs share for as long as the original lives."""
    if id(array) not in _replicas:
        _replicas[id(array)] = upload(replicate(np.array(array)))
        weakref.finalize(array, _replicas.pop, id(array))
    return _replicas[id(array)]


def is_leader() -> bool:
    """Whether this is the one process that writes logs and results."""
    return jax.process_index() == 0


def replicate(tree: PyTree) -> PyTree:
    """The same values for each local device."""
    count = jax.local_device_count()
    return jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree)


def upload(tree: PyTree) -> PyTree:
    """Starts sending each local device its row. On a CPU the result may share `tree`'s memory."""
    mesh = jax.sharding.Mesh(jax.local_devices(), (AXIS,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(AXIS)))


def place(tree: PyTree) -> PyTree:
    """Replicas with buffers of their own, which may be donated, laid out as `pmap` returns them."""
    return _copying_program()(replicate(tree))


@functools.cache
def _copying_program() -> Program:
    return Program(lambda values: values)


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
