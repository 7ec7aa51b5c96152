"""Finding a pretrained network's files: on the Hugging Face Hub, or in a folder."""

import pathlib
from typing import NamedTuple

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import notice, reason
from tsa_jax.data.images.benchmarks import offline

FILES = ("config.json", "model.safetensors")
IN_FOLDER = "pretrained"  # What a run calls the network in the folder `--weights`.


class Published(NamedTuple):
    """One revision of a repository, and the size and checksum of its weights."""

    repository: str
    revision: str
    megabytes: int
    sha256: str


PUBLISHED = {
    "dinov2_small": Published(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        88,
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "resnet18": Published(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        47,
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
}
# These are for Python alone: the commands read images.
TEXT_ENCODERS = {
    "minilm": Published(
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        91,
        "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
    ),
}


def in_folder(folder: pathlib.Path) -> list[pathlib.Path]:
    """The config and the weights in a folder."""
    if not folder.is_dir():
        raise UserError(
            f"{folder} is neither a pretrained network ({', '.join(PUBLISHED)}; for text, "
            f"{', '.join(TEXT_ENCODERS)}) nor a folder that holds one's {' and '.join(FILES)}."
        )
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise UserError(f"{folder} lacks {' and '.join(missing)}. Copy that from the publisher.")
    return [folder / name for name in FILES]


def fetch(published: Published) -> list[pathlib.Path]:
    """The config and the weights in the Hub's cache. Only what is missing touches the network."""
    import huggingface_hub as hub

    repository, revision = published.repository, published.revision
    cached = [hub.try_to_load_from_cache(repository, name, revision=revision) for name in FILES]
    if all(isinstance(path, str) for path in cached):
        return [pathlib.Path(str(path)) for path in cached]
    remedy = (
        f"Try again online, or copy {' and '.join(FILES)} from https://huggingface.co/"
        f"{repository} into a folder and name that folder as the network."
    )
    if offline() or hub.constants.HF_HUB_OFFLINE:
        switch = "TSA_JAX_OFFLINE" if offline() else "HF_HUB_OFFLINE"
        raise UserError(f"{repository} is not in the cache, and {switch} is set. {remedy}")
    notice(f"Downloading {repository} ({published.megabytes} MB), once.")
    try:
        paths = [hub.hf_hub_download(repository, name, revision=revision) for name in FILES]
    except Exception as error:  # Each version of the client has its own HTTP library's errors.
        raise UserError(f"Could not download {repository} ({reason(error)}). {remedy}") from error
    return [pathlib.Path(path) for path in paths]
