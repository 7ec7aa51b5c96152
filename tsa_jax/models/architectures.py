"""The built-in values of `--network`."""

import pkgutil

from tsa_jax.models.architecture import Architecture
from tsa_jax.models.pretrained.hub import IN_FOLDER, PUBLISHED

_LISTED = {
    "conv4": "networks:CONV4",
    "mlp": "networks:DENSE",
    "resnet12": "resnet12:RESNET12",
    **dict.fromkeys([*PUBLISHED, IN_FOLDER], "adapter:ADAPTER"),
}
NETWORKS: dict[str, Architecture] = {
    name: pkgutil.resolve_name(f"{__package__}.{place}") for name, place in _LISTED.items()
}
