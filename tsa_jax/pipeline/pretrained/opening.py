"""Opening the pretrained network that a run or a stored classifier names, with the same weights."""

import functools

from tsa_jax.core.config import Config
from tsa_jax.core.errors import UserError
from tsa_jax.models.pretrained.hub import IN_FOLDER, PUBLISHED
from tsa_jax.models.pretrained.loading import Pretrained, open_pretrained


def open_network(config: Config) -> Pretrained:
    """The frozen network that settings name, unless its weights are not the ones they ask for."""
    return open_checked(config.network, config.weights, config.weights_sha256)


def open_checked(name: str, folder: str, sha256: str) -> Pretrained:
    """The network `name`, or the one in `folder` if that is given. `sha256` may be empty."""
    wanted = sha256 or (PUBLISHED[name].sha256 if name in PUBLISHED else "")
    which = f" whose model.safetensors has the SHA-256 {wanted}" if wanted else ""
    if name == IN_FOLDER and not folder:
        raise UserError(f"Give the pretrained checkpoint{which} as --network=FOLDER.")
    return _open_once(folder or name, wanted) if wanted else open_pretrained(folder or name)


@functools.lru_cache(maxsize=1)
def _open_once(name: str, sha256: str) -> Pretrained:
    network = open_pretrained(name)
    if network.sha256 != sha256:
        raise UserError(
            f"{network.name} has other weights than this model is for (SHA-256 {network.sha256}). "
            f"Give the checkpoint whose model.safetensors has the SHA-256 {sha256} as "
            "--network=FOLDER, or train in a new --workdir."
        )
    return network
