"""Progress bars with a time estimate. With several processes, only the first draws them."""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Iterator
from typing import Any

from tsa_jax.core import parallel

_HIDDEN = contextvars.ContextVar("hidden", default=False)


def bar(label: str | None, total: int, unit: str, done: int = 0) -> Any:
    """A tqdm bar on standard error; silent without a label. In a log it is redrawn rarely."""
    from tqdm import tqdm

    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        disable=label is None or not parallel.is_leader() or _HIDDEN.get(),
        mininterval=0.2 if sys.stderr.isatty() else 20,
        maxinterval=60,
        dynamic_ncols=True,
    )


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Hides the bars and the phases' log messages, for a run whose results are thrown away."""
    phases = logging.getLogger("tsa_jax.pipeline")
    level, token = phases.level, _HIDDEN.set(True)
    phases.setLevel(logging.WARNING)
    try:
        yield
    finally:
        phases.setLevel(level)
        _HIDDEN.reset(token)
