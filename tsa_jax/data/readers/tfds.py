"""TensorFlow Datasets. Prepared data is read without TensorFlow, TFRecord files included."""

import contextlib
import importlib.util
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.core.notices import reason, some
from tsa_jax.data.images.examples import Contents, Example
from tsa_jax.data.images.splits import UNSPLIT
from tsa_jax.data.readers import trees
from tsa_jax.io.files import cache_root

PREFIX = "tfds:"
_NAME = re.compile(r"(?P<builder>\w+)(?:/(?P<config>[\w.-]+))?(?::(?P<version>\d+\.\d+\.\d+))?")


def prepared_in(folder: pathlib.Path) -> pathlib.Path | None:
    """Returns `folder` if it is a prepared dataset, else its newest prepared version or None."""
    return folder if _is_prepared(folder) else _newest(folder, "", None)


def _is_prepared(folder: pathlib.Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("dataset_info.json", "features.json"))


def locate(name: str, data_dir: pathlib.Path, download: bool) -> pathlib.Path:
    """Returns the folder of `NAME[/CONFIG][:VERSION]`, preparing it in the cache if needed."""
    parsed = _NAME.fullmatch(name)
    if not parsed:
        raise UserError(f"Cannot read tfds:{name}. Write tfds:NAME, or tfds:NAME/CONFIG:1.0.0.")
    usual = pathlib.Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    for root in (data_dir, data_dir / "tensorflow_datasets", usual, cache_root() / "tfds"):
        if folder := _newest(root / parsed["builder"], parsed["config"], parsed["version"]):
            return folder
    if not download:
        raise UserError(
            f"tfds:{name} is not prepared in {data_dir} or {usual}, and downloads are off. Run "
            f"`tfds build {parsed['builder']}` where they work, and copy its folder to either."
        )
    return _prepare(name, **parsed.groupdict())


def _newest(folder: pathlib.Path, config: str | None, version: str | None) -> pathlib.Path | None:
    if config is None:
        configs = {info.parts[-3] for info in folder.glob("*/*.*.*/dataset_info.json")}
        with contextlib.suppress(OSError, ValueError, KeyError):
            default = json.loads((folder / ".config/metadata.json").read_bytes())
            configs = configs & {default["default_config_name"]} or configs
        if len(configs) > 1:
            raise UserError(
                f"{folder} has the configs {some(sorted(configs))}. Name one, as in "
                f"tfds:{folder.name}/{min(configs)}."
            )
        config = min(configs, default="")
    versions = [
        path
        for path in (folder / config).glob(version or "*")
        if re.fullmatch(r"\d+\.\d+\.\d+", path.name) and _is_prepared(path)
    ]
    return max(versions, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


def _prepare(name: str, builder: str, config: str | None, version: str | None) -> pathlib.Path:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import registered

    try:  # `tfds.builder` would ask a remote index about an unknown name.
        builder_class: Any = registered.imported_builder_cls(builder)
    except registered.DatasetNotFoundError as error:
        raise UserError(
            f"TensorFlow Datasets has no dataset {builder!r}. Check the name in its catalog, or "
            "set --data_dir to where you prepared it."
        ) from error
    install = (
        f"Preparing tfds:{name} needs TensorFlow: pip install 'tsa-jax[tensorflow]'. Data that "
        "is already prepared reads without it."
    )
    # Check now, because TFDS's own builders miss TensorFlow only after their download.
    built_in = builder_class.__module__.startswith("tensorflow_datasets.")
    if built_in and not importlib.util.find_spec("tensorflow"):
        raise UserError(install)
    file_format = "array_record" if importlib.util.find_spec("array_record") else "tfrecord"
    try:
        made = builder_class(
            data_dir=cache_root() / "tfds", config=config, version=version, file_format=file_format
        )
        _image_and_label(name, made.info)
        made.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except UserError:
        raise
    except Exception as error:  # Builders raise whatever their sources do.
        if isinstance(error, ImportError) and "tensorflow" in str(error).lower():
            raise UserError(install) from error
        raise UserError(
            f"Could not prepare tfds:{name}: {reason(error)}. Run `tfds build {builder}` to see "
            "more."
        ) from error
    return pathlib.Path(made.data_dir)


def _image_and_label(name: str, info: Any) -> tuple[str, str]:
    """Returns the keys of the image feature and the label feature."""
    from tensorflow_datasets import features

    given = dict(info.features.items()) if isinstance(info.features, features.FeaturesDict) else {}
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]

    def pick(kind: type, usual: str) -> str:
        keys = [key for key in sorted(given) if isinstance(given[key], kind)]
        choices = [key for key in (usual, *supervised) if key in keys]
        if not choices and len(keys) != 1:
            raise UserError(
                f"{name} has the features {some(sorted(given), 10)}. Choose a dataset with one "
                "image and one class label for each example."
            )
        return (choices or keys)[0]

    image = pick(features.Image, "image")
    label = given.get("label")
    if (
        isinstance(label, features.Tensor)
        and label.shape == ()
        and np.dtype(label.np_dtype).kind != "f"
    ):
        return image, "label"  # A plain number or text names a class too.
    return image, pick(features.ClassLabel, "label")


def read(folder: pathlib.Path) -> Contents:
    """Lists a prepared dataset's examples. TFDS's splits share their classes, and are merged."""
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:
        raise UserError(f"Cannot read {folder}: {reason(error)}. Prepare it again.") from error
    info: Any = builder.info
    image_key, label_key = _image_and_label(str(folder), info)
    # Omniglot's small1 and small2 repeat images of its train split.
    splits = [s for s in sorted(info.splits) if info.name != "omniglot" or s[:5] != "small"]
    names = getattr(info.features[label_key], "names", None)
    decoders = {image_key: tfds.decode.SkipDecoding()}
    unlabelled = dict.fromkeys(splits, 0)

    def examples() -> Iterator[Example]:
        for split in splits:
            for row, features in enumerate(_features(builder, split, decoders)):
                label = features[label_key]
                label = label.decode() if isinstance(label, bytes) else label
                if not isinstance(label, str) and label < 0:
                    unlabelled[split] += 1
                    continue
                name = names[label] if names else str(label)
                where = f"Image {row} of the {split} split in {folder}"
                yield Example(UNSPLIT, name, bytes(features[image_key]), where)

    def notices() -> Iterator[str]:
        for split, count in unlabelled.items():
            if count:
                yield f"Left out {count:,} unlabelled images of the {split} split of {info.name}."

    return Contents(examples(), sum(info.splits[s].num_examples for s in splits), notices())


def _features(builder: Any, split: str, decoders: dict[str, Any]) -> Iterator[dict[str, Any]]:
    info, count = builder.info, 0
    try:
        if info.file_format is None or info.file_format.value == "tfrecord":
            for path in info.splits[split].filepaths:
                for record in _tf_records(trees.disk_file(path)):
                    count += 1
                    yield info.features.deserialize_example_np(record, decoders=decoders)
        else:
            for features in builder.as_data_source(split, decoders=decoders):
                count += 1
                yield features
        if count != info.splits[split].num_examples:
            raise ValueError(f"it has {count} of its {info.splits[split].num_examples} examples")
    except UserError:
        raise
    except Exception as error:  # Each file format has its own errors.
        raise UserError(
            f"Cannot read the {split} split in {builder.data_dir}: {reason(error)}. Prepare it "
            "again."
        ) from error


def _tf_records(file: trees.File) -> Iterator[bytes]:
    """Yields a TFRecord file's records: each is an 8-byte length, a CRC, the data and a CRC."""
    with file.open() as stream:
        while header := stream.read(12):
            length = int.from_bytes(header[:8], "little")
            if len(header) < 12 or stream.tell() + length + 4 > file.size:
                raise EOFError("it is cut off")
            yield stream.read(length + 4)[:length]
