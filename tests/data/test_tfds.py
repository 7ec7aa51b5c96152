"""Real, tiny TFDS datasets, built from bytes in memory."""

import importlib.util
import io
import json
import struct

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorboardX.record_writer import masked_crc32c

from tests.data.helpers import PIXELS, ROWS, contents, encode
from tsa_jax.core.errors import UserError
from tsa_jax.data import load_dataset

pytest.importorskip("array_record")


class TinyAnimals(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=PIXELS)}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, _):
        unlabelled = [("", -1, "", ROWS[0][3])]
        parts = {"a": ROWS[:8], "b": ROWS[8:], "c": unlabelled}
        return {split: self._generate_examples(rows) for split, rows in parts.items()}

    def _generate_examples(self, rows):
        for i, (_, name, _, image) in enumerate(rows):
            yield i, {"photo": io.BytesIO(encode(image)), "kind": name}


def prepare(folder, file_format="array_record"):
    builder = TinyAnimals(data_dir=folder, file_format=file_format)
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return folder / "tiny_animals" / "1.0.0"


def to_tfrecord(folder):
    """Rewrites the shards in TFDS's default format, which it writes only with TensorFlow."""
    from array_record.python.array_record_module import ArrayRecordReader

    for shard in folder.glob("*.array_record-*"):
        with open(str(shard).replace(".array_record-", ".tfrecord-"), "wb") as file:
            for record in ArrayRecordReader(str(shard)).read_all():
                for field in (struct.pack("<Q", len(record)), record):
                    file.write(field + struct.pack("<I", masked_crc32c(field)))
        shard.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_prepared_data_is_split_by_class(tmp_path, file_format, caplog):
    if file_format == "tfrecord":
        to_tfrecord(prepare(tmp_path))
    else:
        prepare(tmp_path, file_format)
    (dataset,) = load_dataset("tfds:tiny_animals", data_dir=tmp_path)
    np.testing.assert_equal(contents(dataset), PIXELS)
    assert (dataset.name, len(dataset.classes("test"))) == ("tiny_animals", 2)
    assert "Left out 1 unlabelled images of the c split" in caplog.text
    assert load_dataset(tmp_path / "tiny_animals")[0].fingerprint == dataset.fingerprint


@pytest.mark.parametrize(("keep", "message"), [(-9, "is cut off"), (0, "0 of its 8 examples")])
def test_a_cut_off_shard_is_reported(tmp_path, keep, message):
    to_tfrecord(folder := prepare(tmp_path))
    (shard,) = folder.glob("*-a.tfrecord-*")
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(UserError, match=message):
        load_dataset("tfds:tiny_animals:1.0.0", data_dir=tmp_path)


def test_missing_data_is_prepared_unless_offline(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"not prepared in .* downloads are off"):
        load_dataset("tfds:tiny_animals", data_dir=tmp_path)
    monkeypatch.delenv("TSA_JAX_OFFLINE")  # This builder has nothing to download.
    np.testing.assert_equal(contents(*load_dataset("tfds:tiny_animals", data_dir=tmp_path)), PIXELS)
    with pytest.raises(UserError, match="has no dataset 'tiny_animalz'"):
        load_dataset("tfds:tiny_animalz", data_dir=tmp_path)


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed")
def test_a_builder_that_needs_tensorflow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.delenv("TSA_JAX_OFFLINE")
    arrays = [(0, {"photo": ROWS[0][3], "kind": 0})]  # TFDS encodes arrays with TensorFlow.
    monkeypatch.setattr(TinyAnimals, "_generate_examples", lambda *_: iter(arrays))
    with pytest.raises(UserError, match=r"pip install 'tsa-jax\[tensorflow\]'"):
        load_dataset("tfds:tiny_animals", data_dir=tmp_path)
