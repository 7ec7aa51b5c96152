"""What a run needs to know about a network. Each network's file ends with its record."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tsa_jax.core.config import Config


class Architecture(NamedTuple):
    """How to build a network from a run's settings.

    Attributes:
        build: `(outputs, **options) -> module`; `outputs=None` asks for features. It is given the
            settings that it names, `compute_dtype`, and `network_options`.
        blocks: How many blocks it has, if it can be split between them as `ConvNet` can.
        defaults: Its own defaults for settings.
        width: The setting that makes it wider, for the `wide` control.
        pretrained: Whether it is an adapter, whose inputs are a frozen network's features.
    """

    build: Callable[..., Any]
    blocks: Callable[[Config], int] | None = None
    defaults: Mapping[str, Any] = {}
    width: str = "filters"
    pretrained: bool = False
