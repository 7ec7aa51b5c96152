"""Turning SIGTERM and Ctrl-C into a request, which loops honour once their work is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_received: list[int] = []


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

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
