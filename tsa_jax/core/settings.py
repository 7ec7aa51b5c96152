"""What a setting is, how its value is checked, and a read-only view of many."""

import ast
import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tsa_jax.core.errors import UserError

_NUMBERS: Any = numbers.Real
_LARGEST_INTEGER = 2**31 - 1


class Setting(NamedTuple):
    """A keyword of `tsa_jax.run`, and the flag of the same name.

    Attributes:
        default: Its value unless a preset has another, and in a stored run that lacks it. So it
            must keep the behaviour that runs had without the setting. Its type is the setting's.
        choices: The text that it may be.
        least, most: The range of a number.
        traits: Words from this list. `network`: a reused run fixes it. `inherited`: it carries
            over from any reused run, and `learner` from `init_from` only. `budget`: the reused
            run has spent it. `free`: it may change between a stop and a resume. `scoring`:
            `evaluate` may change it. `named`: it says which run is meant, so a resumed run never
            takes it from its record. `clusters`: only TSA uses it.
    """

    name: str
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    least: float = 0
    most: float = math.inf
    traits: str = ""

    def check(self, value: Any) -> Any:
        """`value` in this setting's own type, or a `UserError`."""
        if isinstance(self.default, dict):
            return _options(self.name, value)
        if isinstance(self.default, tuple):
            parts = value.split(",") if isinstance(value, str) else value
            parts = parts if isinstance(parts, Iterable) else [parts]
            kind = type(self.default[0]) if self.default else str
            return tuple(self._one(part, kind) for part in parts if part != "")
        return self._one(value, type(self.default))

    def _one(self, value: Any, kind: type) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, str) and value in self.choices:
            return value
        if kind is str and self.choices:
            raise self._wrong(f"one of: {', '.join(self.choices)}", value)
        if kind in (str, bool):
            if not isinstance(value, kind):
                raise self._wrong("text" if kind is str else "true or false", value)
            return value
        wanted = " or ".join(
            ["a whole number" if kind is int else "a finite number", *self.choices]
        )
        number: Any = _literal(value) if isinstance(value, str) else value
        if isinstance(number, bool) or not isinstance(number, _NUMBERS):
            raise self._wrong(wanted, value)
        if not self.least <= number < math.inf:
            raise self._wrong(f"a finite number, at least {self.least}", value)
        if (most := min(self.most, _LARGEST_INTEGER) if kind is int else self.most) < number:
            raise self._wrong(f"at most {most:,}", value)
        if kind is int and number % 1:
            raise self._wrong(wanted, value)
        return kind(number)

    def _wrong(self, wanted: str, value: Any) -> UserError:
        return UserError(f"--{self.name} must be {wanted}. Got {value!r}.")


class Settings(Mapping[str, Any]):
    """Values by name, which are attributes too."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values})"


def as_text(value: Any) -> str:
    """A value as it is written after a flag."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what was meant, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _options(flag: str, value: Any) -> dict[str, Any]:
    """Reads a dict, a JSON object, `a=1,b=(2,3)`, or a list of those."""
    found: dict[str, Any] = {}
    for part in value if isinstance(value, list | tuple) else [value]:
        if isinstance(part, str) and isinstance(_literal(part), dict):
            part = _literal(part)
        if isinstance(part, Mapping):
            found |= part
            continue
        for pair in filter(None, re.split(r",\s*(?=\w+\s*=)", str(part))):
            name, equals, text = (piece.strip() for piece in pair.partition("="))
            if not (equals and name.isidentifier()):
                raise UserError(f"--{flag} takes NAME=VALUE, as in rate=0.1,depth=3. Got {pair!r}.")
            found[name] = _literal(text)
    try:
        return json.loads(json.dumps(found, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"--{flag} is stored with the run, so it takes numbers, text and lists ({error}). "
            "Bind other values with functools.partial."
        ) from None


def _literal(text: str) -> Any:
    """The JSON or Python value that `text` spells, or else `text`."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError):
            continue
    return text
