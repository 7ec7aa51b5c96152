"""Walking through a run without running its programs, to learn which they are.

During a rehearsal a program is traced and noted, and answers with zeros. The code around it is the
code that trains, so there is no second list of programs to keep in step.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tsa_jax.core.types import PyTree


class Program(NamedTuple):
    """A function that each device runs on its row of every argument.

    Attributes:
        phase: The file that its phase leaves, or "" after the last phase.
        name: What it does there.
        traced: It, over the slice's mesh, ready to be lowered.
        resident: The bytes of data that stay on each device meanwhile, besides its arguments.
    """

    phase: str
    name: str
    traced: jax.stages.Traced
    resident: int


@dataclasses.dataclass
class _Stage:
    mesh: Any
    memory: int | None
    resident: Callable[[], PyTree] = list
    phase: str = ""
    programs: dict[Any, Program] = dataclasses.field(default_factory=dict)
    traces: dict[Any, jax.stages.Traced] = dataclasses.field(default_factory=dict)


_stages: list[_Stage] = []


def active() -> bool:
    """Whether programs are only being noted. A loop then stops after its first round."""
    return bool(_stages)


def device_memory() -> int | None:
    """The bytes of each device that is being rehearsed for; None for a CPU."""
    return _stages[-1].memory


def record(
    walk: Callable[[], object], mesh: Any, memory: int | None, resident: Callable[[], PyTree]
) -> list[Program]:
    """The programs that `walk` would run on a `mesh` of one axis, in order.

    Args:
        resident: Gives the arrays that stay on the devices between programs.
    """
    _stages.append(stage := _Stage(mesh, memory, resident))
    try:
        walk()
    finally:
        _stages.pop()
    return list(stage.programs.values())


@contextlib.contextmanager
def phase(file: str) -> Iterator[None]:
    """Files programs under the phase that leaves `file`."""
    stage = _stages[-1] if _stages else _Stage(None, None)
    outer, stage.phase = stage.phase, file
    try:
        yield
    finally:
        stage.phase = outer


def note(
    fn: Callable[..., PyTree], args: Sequence[PyTree], donate: Sequence[int] = (), name: str = ""
) -> PyTree:
    """Stands in for `pmap(fn)(*args)`. Only the shapes of `args` are read."""
    stage = _stages[-1]
    split = jax.P(*stage.mesh.axis_names)

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=jax.NamedSharding(stage.mesh, split))

    def on_device(*rows: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], rows)))

    shapes = jax.tree.map(shape, tuple(args))
    key = fn, jax.tree.structure(shapes), *jax.tree.leaves(shapes)
    if key not in stage.traces:
        everywhere = jax.shard_map(
            on_device, mesh=stage.mesh, in_specs=split, out_specs=split, check_vma=False
        )
        stage.traces[key] = jax.jit(everywhere, donate_argnums=donate).trace(*shapes)
    traced, given = stage.traces[key], set(map(id, jax.tree.leaves(args)))
    beside = sum(x[0].nbytes for x in jax.tree.leaves(stage.resident()) if id(x) not in given)
    stage.programs[stage.phase, key] = Program(stage.phase, name or fn.__name__, traced, beside)
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), traced.out_info)
