"""Wording shared by the errors and notices about data."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

_log = logging.getLogger("tsa_jax.data")


def notice(message: str) -> None:
    """Tells the user about something that was decided or left out for them."""
    _log.warning("%s", message)


class Once(logging.Filter):
    """Lets each distinct message through the first time only."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_new = text not in self._shown
        self._shown.add(text)
        return is_new


@contextlib.contextmanager
def each_notice_once() -> Iterator[None]:
    """Drops repeated notices within a call that opens the same data several times."""
    once = Once()
    _log.addFilter(once)
    try:
        yield
    finally:
        _log.removeFilter(once)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Drops all notices, while the library itself stands in for a user."""
    level = _log.level
    _log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _log.setLevel(level)


def some(names: Iterable[object], limit: int = 5, total: int | None = None) -> str:
    """The first few names, and how many more there are, or how many more make `total`."""
    listed = [str(name) for name in names]
    more = (total or len(listed)) - limit
    return ", ".join(listed[:limit]) + (f" and {more:,} more" if more > 0 else "")


def counted(n: int, noun: str) -> str:
    """A count with its noun, such as `1 image` or `1,200 images`."""
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def reason(error: BaseException) -> str:
    """The message of another library's exception, shortened to one line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split()).rstrip(".")[:200]
