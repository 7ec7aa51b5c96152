"""Traces of a few steps of each training phase, for XProf, TensorBoard and Perfetto."""

import contextlib
import pathlib
from collections.abc import Iterator

import jax

from tsa_jax.core import parallel
from tsa_jax.core.settings import Setting
from tsa_jax.io.files import staged

SETTING = Setting("profile", False, "Trace a few steps of each phase into WORKDIR/profile.")
FOLDER = "profile"
_SETTLING, _TRACED = 20, 10  # Steps.
_asked = [False]


@contextlib.contextmanager
def enabled(on: object) -> Iterator[None]:
    """Whether the loops of a run leave traces. All hosts must agree."""
    _asked.append(on is not None and SETTING.check(on))
    try:
        yield
    finally:
        _asked.pop()


def window(step: int, steps: int) -> tuple[int, ...]:
    """The first step to trace of a loop that goes on from `step`, and the end; or nothing."""
    first = step + min(_SETTLING, (steps - step) // 2)
    return (first, first + _TRACED) if _asked[-1] else ()


@contextlib.contextmanager
def traced(checkpoints: pathlib.Path) -> Iterator[None]:
    """Traces the leader. For `RUN/checkpoints/PHASE`, the files go to `RUN/profile/PHASE`."""
    if not parallel.is_leader():
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Following every call would slow the host down.
    with (
        staged(checkpoints.parent.parent / FOLDER / checkpoints.name) as folder,
        jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options),
    ):
        yield
