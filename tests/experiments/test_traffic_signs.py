"""The script is run on small images in GTSRB's layout, and never on GTSRB itself."""

import zipfile

import numpy as np
import pytest

from experiments import traffic_signs
from tsa_jax.core.errors import UserError
from tsa_jax.data import load_dataset

ROOT = "GTSRB/Final_Training/Images"


def write_gtsrb(path, count):
    """Red is the class and green the image's place in it, which the zip stores backwards."""
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(43):
            archive.writestr(f"{ROOT}/{number:05}/GT-{number:05}.csv", "Filename;Width;Height\n")
            for i in reversed(range(count(number))):
                image = b"P6 3 2 255\n" + bytes([number, i, 0]) * 6
                archive.writestr(f"{ROOT}/{number:05}/{i // 30:05}_{i % 30:05}.ppm", image)
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signs")
    source = write_gtsrb(folder / "gtsrb.zip", lambda number: 239 if number == 5 else 120)
    traffic_signs.build(source, folder / "traffic_signs.zip")
    return folder / "traffic_signs.zip"


@pytest.mark.slow
def test_the_subset_is_a_dataset_of_evenly_spaced_images(built):
    (signs,) = load_dataset(str(built), image_size=32)
    assert [len(signs.classes(split)) for split in ("train", "val", "test")] == [25, 8, 10]
    assert signs.classes("test")[0] == "sign_05"
    images = signs.take("test", np.zeros(120, int), np.arange(120))
    assert images.shape == (120, 32, 32, 3)
    assert sorted(images[:, 9, 9].tolist()) == [[5, i, 0] for i in range(0, 239, 2)]


def test_it_has_the_names_and_the_split_of_the_subset_that_was_scored(built, real_data):
    with zipfile.ZipFile(built) as ours, zipfile.ZipFile(real_data / built.name) as scored:
        assert set(ours.namelist()) == set(scored.namelist())


def test_a_folder_does_as_well_and_bad_input_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic_signs, "IMAGES", 2)
    source, output = write_gtsrb(tmp_path / "gtsrb.zip", lambda number: 3), tmp_path / "out.zip"
    with zipfile.ZipFile(source) as archive:
        archive.extractall(tmp_path / "unpacked")
    traffic_signs.build(source, tmp_path / "a.zip")
    traffic_signs.build(tmp_path / "unpacked" / ROOT, tmp_path / "b.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()
    (tmp_path / "unpacked" / ROOT / "00007/00000_00002.ppm").write_bytes(b"P6")
    short = write_gtsrb(tmp_path / "short.zip", lambda number: 1 if number == 40 else 2)
    for wrong, target, message in [
        (tmp_path / "unpacked", output, "00007/00000_00002.ppm cannot be read"),
        (short, output, "1 images in Final_Training/Images/00040"),
        (tmp_path / "absent", output, "no folder or zip"),
        (source, source, "exists"),
    ]:
        with pytest.raises(UserError, match=message):
            traffic_signs.build(wrong, target)
    assert not output.exists()
