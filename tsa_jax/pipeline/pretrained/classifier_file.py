"""A `Classifier` as one safetensors file. It holds the examples' features, and no pixels."""

import os
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tsa_jax.data.images.feature_episodes import Rows
from tsa_jax.io import model_file
from tsa_jax.io.model_file import StoredModel
from tsa_jax.pipeline.pretrained.tuning import Tuning


class Known(NamedTuple):
    """A classifier's examples, sorted by class name and then by content.

    Attributes:
        labels, names: Each one's class, and what messages call it.
        hashes: The hash of its pixels.
        features: By name, including the `TOKENS` once they have been computed.
    """

    labels: list[str]
    names: list[str]
    hashes: list[int]
    features: Rows


class Stored(NamedTuple):
    """Everything that a classifier is made of.

    Attributes:
        config: Its `network`, `weights_sha256`, `image_size`, `bit_depth` and `adapt`.
        held_out: `[examples, classes]`, each example's probabilities when it was held out.
    """

    config: dict[str, Any]
    classes: tuple[str, ...]
    known: Known
    tuning: Tuning
    held_out: np.ndarray


def write(path: str | os.PathLike[str], stored: Stored) -> None:
    """Writes the file. Examples keep their file names, without the folders above their class."""
    known, tuning = stored.known, stored.tuning
    about = {
        "config": stored.config,
        "classes": stored.classes,
        "labels": known.labels,
        "names": [
            f"{label}/{os.path.basename(name)}" if os.sep in name else name
            for label, name in zip(known.labels, known.names, strict=True)
        ],
        "weights": list(tuning.weights.items()),
        "report": tuning.report,
    }
    arrays = {
        "features": known.features,
        "adapters": {str(i): adapter for i, adapter in enumerate(tuning.adapters)},
        "hashes": np.array(known.hashes, np.uint64),
        "held_out": stored.held_out,
    }
    flat = {name: np.ascontiguousarray(x) for name, x in flatten_dict(arrays, sep="/").items()}
    model_file.write_model(path, StoredModel(model_file.CLASSIFIER, about, flat))


def parse(file: StoredModel) -> Stored:
    """The contents of a model file that `write` wrote."""
    about, arrays = file.about, unflatten_dict(file.arrays, sep="/")
    known = Known(about["labels"], about["names"], arrays["hashes"].tolist(), arrays["features"])
    adapters = [adapter for _, adapter in sorted(arrays.get("adapters", {}).items())]
    tuning = Tuning(dict(about["weights"]), adapters, about["report"])
    return Stored(about["config"], tuple(about["classes"]), known, tuning, arrays["held_out"])
