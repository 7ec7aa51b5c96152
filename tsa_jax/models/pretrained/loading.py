"""Opening a pretrained network by its name or its folder."""

import dataclasses
import hashlib
import json
import os
import pathlib
from typing import Any

import flax.errors
import jax
import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason, some
from tsa_jax.core.types import PyTree
from tsa_jax.data.images.image_files import MAX_IMAGE_SIZE
from tsa_jax.models.pretrained import dinov2, hub, residual
from tsa_jax.models.pretrained.backbone import IMAGENET_SCALE, Backbone, InputScale

DEFAULT = "dinov2_small"
IMAGE_SIZE = 224  # What both families were trained on.


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """A network and its frozen weights.

    Attributes:
        name: What `open_pretrained` was given.
        module: The Flax module. `module.apply(weights, images)` gives the features.
        weights: Its variables, on the host. Pass them to a compiled function as an argument:
            closing over them would copy them into the program.
        revision: The publisher's commit, or `None` for a folder.
        sha256: The checksum of `model.safetensors`. If the input scale is not ImageNet's, it is
            the checksum of that and the scale together.
    """

    name: str
    module: Backbone
    weights: PyTree = dataclasses.field(repr=False)
    revision: str | None
    sha256: str

    def side(self, image_size: int) -> int:
        """`image_size`, rounded to a multiple of the network's stride."""
        stride = self.module.stride
        if not 2 * stride <= image_size <= MAX_IMAGE_SIZE:
            raise UserError(
                f"--image_size must be from {2 * stride} to {MAX_IMAGE_SIZE}, not {image_size}."
            )
        return round(image_size / stride) * stride


def open_pretrained(name: str | os.PathLike[str] = DEFAULT) -> Pretrained:
    """Opens `dinov2_small` or `resnet18`, downloading it once, or the checkpoint in a folder.

    A folder holds the `config.json` and `model.safetensors` of a DINOv2 in transformers' layout
    or of a ResNet in timm's. A `preprocessor_config.json` beside them sets the input scale.
    """
    name = os.fspath(name)
    published = hub.PUBLISHED.get(name)
    config, path = (
        hub.fetch(published) if published else hub.in_folder(pathlib.Path(name).expanduser())
    )
    with open(path, "rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if published and sha256 != published.sha256:
        raise UserError(
            f"The cached weights of {name} are cut off or damaged. Delete {path.parents[2]} and "
            "they will be downloaded again."
        )
    module, params = _read(config, path)
    if not published:
        _check_shapes(module, params, path)
    if module.input_scale != IMAGENET_SCALE:  # The same weights then give other features.
        sha256 = hashlib.sha256(json.dumps([sha256, module.input_scale]).encode()).hexdigest()
    return Pretrained(
        name, module, {"params": params}, published.revision if published else None, sha256
    )


def _read(config_path: pathlib.Path, path: pathlib.Path) -> tuple[Backbone, PyTree]:
    import safetensors.numpy

    config = _read_json(config_path)
    architecture = str(config.get("architecture") or config.get("model_type"))
    if architecture != "dinov2" and architecture not in residual.SIZES:
        raise UserError(
            f"{config_path} describes the architecture {architecture!r}, which is not supported. "
            f"Use a DINOv2 in transformers' layout, or timm's {', '.join(residual.SIZES)}."
        )
    try:
        stored = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is cut off or is not a safetensors file ({reason(error)}). Copy it again; "
            "a git clone needs `git lfs pull`."
        ) from error
    tensors = {name: value.astype(np.float32, copy=False) for name, value in stored.items()}
    try:
        module, params = (dinov2 if architecture == "dinov2" else residual).read(config, tensors)
    except UserError:
        raise
    except (KeyError, ValueError, TypeError) as error:
        raise _misfit(path, f"{type(error).__name__}: {reason(error)}") from error
    if tensors:
        raise _misfit(path, f"a {architecture} has no place for {some(sorted(tensors), 3)}")
    module = module.clone(input_scale=_input_scale(config, config_path.parent))
    return module, jax.tree.map(np.ascontiguousarray, params)


def _input_scale(config: dict[str, Any], folder: pathlib.Path) -> InputScale:
    """timm keeps the scale in its config, and transformers in a file beside it."""
    path, timm = folder / "preprocessor_config.json", config.get("pretrained_cfg", {})
    processor = _read_json(path) if path.is_file() else {}
    mean = timm.get("mean", processor.get("image_mean", IMAGENET_SCALE.mean))
    deviation = timm.get("std", processor.get("image_std", IMAGENET_SCALE.deviation))
    if not processor.get("do_normalize", True):
        mean, deviation = 0, 1
    # The processor's mean and deviation apply to bytes times this factor.
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    try:
        scale = [np.broadcast_to(x, 3) / (255 * factor) for x in (mean, deviation)]
    except (ValueError, TypeError) as error:
        raise UserError(
            f"The image mean and deviation in {folder} must each be one number or three, not "
            f"{mean} and {deviation}."
        ) from error
    if np.allclose(scale, IMAGENET_SCALE):
        return IMAGENET_SCALE
    return InputScale(*(tuple(x.tolist()) for x in scale))


def _check_shapes(module: Backbone, params: PyTree, path: pathlib.Path) -> None:
    """Refuses weights of other sizes than the config gives, such as a wide ResNet's."""
    images = jax.ShapeDtypeStruct((1, 2 * module.stride, 2 * module.stride, 3), np.float32)
    try:
        jax.eval_shape(module.apply, {"params": params}, images)
    except (flax.errors.FlaxError, ValueError, TypeError) as error:
        raise _misfit(path, reason(error)) from error


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({reason(error)}). Copy it again.") from error


def _misfit(path: pathlib.Path, cause: str) -> UserError:
    return UserError(
        f"{path} does not fit its config.json ({cause}). Copy both from the same model."
    )
