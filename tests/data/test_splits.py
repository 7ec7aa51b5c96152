import numpy as np
import pytest

from tests.data.helpers import ROWS, SPLITS, assert_standard
from tsa_jax.core.errors import UserError
from tsa_jax.data import dataset_from_arrays
from tsa_jax.data.images.splits import complete


def sizes(split_of):
    return [list(split_of.values()).count(split) for split in SPLITS]


@pytest.mark.parametrize(
    ("n", "min_classes", "expected"),
    [
        (100, None, [64, 16, 20]),
        (15, 2, [5, 5, 5]),
        (7, None, [3, 2, 2]),
        (43, 10, [23, 10, 10]),
        (2, None, [2, 0, 0]),
    ],
)
def test_automatic_split_sizes(n, min_classes, expected):
    assert sizes(complete("x", {f"c{i}": "" for i in range(n)}, min_classes)) == expected


def test_automatic_split_is_pinned_by_the_hashes_of_the_names():
    # SHA-256 starts with 18ac for d, 252f for f, 2e7d for c, 3e23 for b, 3f79 for e, ca97 for a.
    expected = {"d": "test", "f": "test", "c": "val", "b": "val", "e": "train", "a": "train"}
    for order in ("abcdef", "fedcba"):
        assert complete("x", dict.fromkeys(order, "")) == expected


def test_a_missing_split_comes_from_train_with_a_notice(caplog):
    given = {f"c{i}": "train" if i < 30 else "test" for i in range(36)}
    result = complete("pets", given)
    assert sizes(result) == [24, 6, 6]
    assert all(result[f"c{i}"] == "test" for i in range(30, 36))
    assert "pets has no val split: 6 of its 30" in caplog.text


@pytest.mark.parametrize("convert", [np.stack, list, lambda images: np.stack(images) / 255])
def test_arrays_with_given_splits(convert):
    images, labels = convert([row[3] for row in ROWS]), [row[1] for row in ROWS]
    assert_standard(dataset_from_arrays(images, labels, splits=SPLITS))
    held_out = {"valid": SPLITS["val"], "test": SPLITS["test"]}
    assert_standard(dataset_from_arrays(images, labels, splits=held_out))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 1]}, "3 images and labels of shape"),
        ({"labels": np.eye(3)}, "not one-hot"),
        ({"labels": [0, np.nan, 1]}, "A label is nan"),
        ({"images": np.zeros((3, 3, 8, 8))}, "channels last"),
        ({"images": np.full((3, 8, 8), 200.0)}, "floats from 0 to 1"),
        ({"images": np.full((3, 8, 8), np.nan)}, "nan"),
        ({"splits": {"train": [0, 1], "test": [1, 2]}}, r"1 \(test, train\)"),
        ({"splits": {"train": [0], "test": [1]}}, "leaves out the labels 2"),
        ({"splits": {"test": [7]}}, "no image has: 7"),
        ({"image_size": 0}, "from 1 to 1024"),
    ],
)
def test_bad_arrays_are_explained(change, message):
    with pytest.raises(UserError, match=message):
        dataset_from_arrays(**{"images": np.zeros((3, 8, 8)), "labels": [0, 1, 2]} | change)


def test_the_same_images_in_two_splits_get_a_notice(caplog):
    dataset_from_arrays(np.ones((2, 4, 4)), ["a", "b"], splits={"train": ["a"], "test": ["b"]})
    assert "same images in classes of different splits: a = b" in caplog.text
