"""Wording shared by the errors and notices about data."""

import logging
from collections.abc import Iterable


def notice(message: str) -> None:
    """Tells the user about something that was decided or left out for them."""
    logging.getLogger("tsa_jax.data").warning("%s", message)


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def reason(error: BaseException) -> str:
    """What a library's exception says, on one line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split()).rstrip(".")[:200]
