"""Removing local folder names from settings that are about to be shared."""

import pathlib
import re
from collections.abc import Mapping
from typing import Any

# Matches a path that starts at the root, a home folder, a Windows drive or share, or a bucket.
_ABSOLUTE = re.compile(r"(/|~\w*/|[A-Za-z]:[\\/]|\\\\|(gs|s3|az|file)://).")
_NOT_PATHS = re.compile(r".*_columns?|frozen")  # Settings whose text may look like a path.


class PathRedactor:
    """Replaces each absolute path with its last part.

    Attributes:
        names: The replacement of each path that has been redacted so far.
    """

    def __init__(self, numbered: bool = False) -> None:
        """With `numbered`, different paths that end alike stay different, as `a` and `a (2)`."""
        self.names: dict[str, str] = {}
        self._numbered = numbered

    def settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a run's settings with every path redacted, also within lists and dicts."""
        return {
            name: value if _NOT_PATHS.fullmatch(name) else self._redacted(value)
            for name, value in config.items()
        }

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._redacted(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._redacted(inner) for inner in value]
        if not (isinstance(value, str) and _ABSOLUTE.match(value)):
            return value
        if value not in self.names:
            name = _last_part(value)
            earlier = sum(_last_part(path) == name for path in self.names)
            self.names[value] = f"{name} ({earlier + 1})" if earlier and self._numbered else name
        return self.names[value]


def _last_part(path: str) -> str:
    return pathlib.PurePosixPath(path.replace("\\", "/")).name
