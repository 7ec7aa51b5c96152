"""How a setting is declared, and how a value given for it is checked and converted."""

import ast
import copy
import dataclasses
import difflib
import enum
import json
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tsa_jax.core.errors import UserError

_NUMBERS: Any = numbers.Real
_LARGEST_INTEGER = 2**31 - 1
_REFERENCE = re.compile(r"(.+\.py|(?!tfds:)[^\W\d][\w.]*):([^\W\d][\w.]*)", re.DOTALL)
_PYTHON_OBJECT = re.compile(r"<python:(.*)>", re.DOTALL)
T = TypeVar("T")


class Role(enum.Flag):
    """What becomes of a setting when a run is resumed, reused or scored again."""

    NONE = 0
    IDENTITY = enum.auto()
    """It says which run is meant, so a resumed run never takes it from the stored settings."""
    CHANGEABLE = enum.auto()
    """It may change between stopping and resuming."""
    SCORING = enum.auto()
    """`tsa-jax evaluate` may change it."""
    NETWORK = enum.auto()
    """It shapes the weights, so a run that reuses another's must have the same value."""
    INHERITED = enum.auto()
    """It carries over from the run of `--init_from` or `--warm_from`, unless it is given."""
    LEARNER = enum.auto()
    """It carries over from the run of `--init_from` only."""
    BUDGET = enum.auto()
    """The reused run has spent it, so that run's value overrides a given one."""


class Setting(NamedTuple):
    """A keyword of `tsa_jax.run`, and the flag of the same name.

    Attributes:
        default: Its value unless a preset has another. Its type is the setting's type.
        choices: The strings that it may be.
        least, most: The range of a number.
    """

    name: str
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    least: float = 0
    most: float = math.inf
    role: Role = Role.NONE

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


def setting(
    default: T,
    help: str,
    role: Role = Role.NONE,
    *,
    choices: tuple[str, ...] = (),
    least: float = 0,
    most: float = math.inf,
) -> T:
    """Declares a field of a dataclass as a setting. `settings_of` reads the declarations back."""
    declared = Setting("", default, help, choices, least, most, role)
    return dataclasses.field(
        default_factory=lambda: copy.copy(default), metadata={"setting": declared}
    )


def settings_of(group: type) -> dict[str, Setting]:
    """The settings that a dataclass declares, by name."""
    return {
        field.name: field.metadata["setting"]._replace(name=field.name)
        for field in dataclasses.fields(group)
    }


def is_user_code(value: str) -> bool:
    """Whether a setting's value stands for the user's code, and not for a name or a path."""
    is_reference = split_reference(value) is not None and not os.path.exists(value)
    return is_reference or is_python_object(value)


def is_python_object(value: str) -> bool:
    """Whether a stored value stands for an object that was passed in and cannot be imported."""
    return _PYTHON_OBJECT.fullmatch(value) is not None


def split_reference(value: str) -> tuple[str, str] | None:
    """The two parts of `FILE.py:NAME` or `package.module:NAME`; None for any other text."""
    match = _REFERENCE.fullmatch(value)
    return (match[1], match[2]) if match else None


def short_name(value: str) -> str:
    """The NAME of a reference to the user's code. A built-in name is returned as it is."""
    return value.removesuffix(">").rpartition(":")[2] if is_user_code(value) else value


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
