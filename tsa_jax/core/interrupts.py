"""Turning SIGTERM and Ctrl-C into a request, which loops honour once their work is saved."""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

# The seconds that a process is given to stop by itself.
GRACE = 60.0
GRACE_IF_IDLE = 15.0
GRACE_IF_REPEATED = 2.0
_TICK = 0.25

_received: list[int] = []
_watching = threading.Lock()


class Interrupted(Exception):
    """A signal stopped the run, on this host or another."""

    def __init__(self) -> None:
        super().__init__("Stopped by a signal.")
        self.signal = _received[0] if _received else int(signal.SIGTERM)


def requested() -> bool:
    """Whether this process has been asked to stop."""
    return bool(_received)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this block a signal only sets `requested`. A second Ctrl-C stops at once."""

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if _in_main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def enforced() -> Iterator[None]:
    """Ends the process if it does not leave this block soon after SIGTERM or a second Ctrl-C.

    Only the command line uses it: the library never ends its caller's process.

    Python runs a handler only between two instructions of the main thread, so never while that
    is stuck in native code. But it writes each signal's number to a pipe at once.
    """
    if not _in_main_thread() or not _watching.acquire(blocking=False):
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer)
    watcher = threading.Thread(target=_watch, args=(reader,), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writer, b"\0")  # Not the pipe's end, which a forked child would put off.
        watcher.join()
        os.close(reader)
        os.close(writer)
        _watching.release()


def _watch(reader: int) -> None:
    """Counts in ticks, so that time for which the process was suspended is not held against it."""
    signals: list[int] = []
    left, idle, used, counting = GRACE, 0.0, time.process_time(), False
    while left > 0 and idle < GRACE_IF_IDLE:
        if select.select([reader], [], [], _TICK if counting else None)[0]:
            if not (number := os.read(reader, 1)[0]):
                return
            if number == signal.SIGINT and signals:
                left, counting = min(left, GRACE_IF_REPEATED), True
            counting |= number == signal.SIGTERM
            if number in (signal.SIGINT, signal.SIGTERM):
                signals.append(number)
        else:
            before, used = used, time.process_time()
            left, idle = left - _TICK, idle + _TICK if used - before < _TICK / 100 else 0.0
    with contextlib.suppress(OSError):
        os.write(2, b"\nStopped by force, as it did not respond. Any checkpoints are intact.\n")
    os._exit(128 + signals[0])


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
