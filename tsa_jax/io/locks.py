"""Locks that keep two processes from writing to one workdir or one cache file."""

import contextlib
import itertools
import pathlib
from collections.abc import Iterator

from tsa_jax.core.notices import notice
from tsa_jax.io import lease
from tsa_jax.io.files import is_url

_SECONDS_BEFORE_NOTICE = 2


def acquire(
    lock_file: pathlib.Path, directory: pathlib.Path, timeout: float = 0
) -> contextlib.ExitStack:
    """Takes a file lock, or a lease where the storage has no file locks, as in a bucket.

    Args:
        lock_file: The file to lock. Its folder is created if it is missing.
        directory: Where the lease is kept if one is needed. Errors name it.
        timeout: How many seconds to wait for a file lock that another process holds.

    Returns:
        A context manager that releases the lock when it exits.

    Raises:
        lease.Taken: If another live process holds the lock.
    """
    import filelock

    held = contextlib.ExitStack()
    if not is_url(lock_file):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        # A soft lock would outlive a process that was killed on another host.
        lock = filelock.FileLock(lock_file, timeout=timeout, fallback_to_soft=False)
        try:
            held.enter_context(lock)
            return held
        except filelock.Timeout:
            raise lease.Taken(directory) from None
        except OSError as error:
            if error.errno not in lease.NO_LOCKS:
                raise
    held.enter_context(lease.held(directory))
    return held


@contextlib.contextmanager
def cache_lock(path: pathlib.Path, name: str) -> Iterator[None]:
    """Locks the cache entry at `path`, waiting for as long as another process holds it.

    A long wait is announced with `name`, which says what is being prepared.
    """
    lock_file, lease_directory = path.with_suffix(".lock"), path.with_suffix(".turns")
    for attempt in itertools.count():
        if attempt == 1:
            notice(f"Waiting for another process that is preparing {name}.")
        with contextlib.suppress(lease.Taken):
            held = acquire(lock_file, lease_directory, _SECONDS_BEFORE_NOTICE)
            break
    with held:
        yield
