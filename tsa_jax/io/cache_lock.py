"""Processes that share a cache take turns to fill it."""

import contextlib
import itertools
import pathlib
from collections.abc import Iterator

from tsa_jax.core.notices import notice
from tsa_jax.io import lease


@contextlib.contextmanager
def alone(path: pathlib.Path, name: str) -> Iterator[None]:
    """Holds the lock beside `path`. A long wait for it is announced."""
    import filelock

    # A soft lock would outlive a process that was killed on another host.
    lock = filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            if attempt == 1:
                notice(f"Waiting for another process that is preparing {name}.")
            with contextlib.suppress(filelock.Timeout, lease.Taken):
                try:
                    stack.enter_context(lock.acquire(timeout=2))
                except OSError as error:
                    if error.errno not in lease.NO_LOCKS:
                        raise
                    stack.enter_context(lease.held(path.with_suffix(".turns")))
                break
        yield
