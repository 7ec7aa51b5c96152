"""The built-in values of `--network`."""

import pkgutil

from tsa_jax.models.architecture import Architecture
from tsa_jax.models.pretrained.hub import IN_FOLDER, PUBLISHED, TEXT_ENCODERS

_LISTED = {
    "conv4": "networks:CONV4",
    "mlp": "networks:DENSE",
    "resnet12": "resnet12:RESNET12",
    # A text encoder is listed so that `open_pretrained` can explain why a run cannot use it.
    **dict.fromkeys([*PUBLISHED, *TEXT_ENCODERS, IN_FOLDER], "adapter:ADAPTER"),
}
NETWORKS: dict[str, Architecture] = {
    name: pkgutil.resolve_name(f"{__package__}.{place}") for name, place in _LISTED.items()
}
