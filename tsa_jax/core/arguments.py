"""Which keywords a user's function takes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any


def parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The parameters of `fn` by name; none for a built-in that hides them."""
    inner = fn if isinstance(fn, functools.partial) else functools.partial(fn)
    if isinstance(inner.func, type):  # NNX's metaclass hides a constructor's signature.
        fn = functools.partial(inner.func.__init__, None, *inner.args, **inner.keywords)  # type: ignore[misc]
    try:
        return inspect.signature(fn).parameters
    except ValueError:
        return {}


def takes(fn: Callable[..., Any], name: str) -> bool:
    """Whether `fn` can be called with the keyword `name`."""
    found = parameters(fn)
    return name in found or any(p.kind is p.VAR_KEYWORD for p in found.values())


def switches(training: bool) -> dict[str, bool]:
    """The usual keywords that tell a network whether it is training, with their values."""
    return {
        **dict.fromkeys(("train", "training", "is_training"), training),
        "deterministic": not training,
    }


def named_by(fn: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that `fn` has a parameter for."""
    found = parameters(fn)
    return {name: value for name, value in options.items() if name in found}
