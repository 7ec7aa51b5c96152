"""Traces of a few steps of each training phase, for XProf, TensorBoard and Perfetto."""

import contextlib
import os
from collections.abc import Iterator

import jax

from tsa_jax.core import parallel
from tsa_jax.core.settings import Setting
from tsa_jax.io.files import as_path, staged

SETTING = Setting("profile", False, "Trace a few steps of each phase into WORKDIR/profile.")
_SETTLING, _TRACED = 20, 10  # The steps that are skipped first, and the steps that are traced.


def window(step: int, steps: int) -> tuple[int, int]:
    """The first step to trace in a loop that goes on from `step`, and the step to stop at."""
    first = step + min(_SETTLING, (steps - step) // 2)
    return first, first + _TRACED


@contextlib.contextmanager
def traced(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Traces the leading host into `directory`."""
    if not parallel.is_leader():
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Following every call would slow the host down.
    with (
        staged(as_path(directory)) as folder,
        jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options),
    ):
        yield
