"""Cached features: what they are, that they are made once, and the episodes drawn from them."""

import shutil

import jax
import numpy as np
import pytest

from tests.frozen_toys import CHECKPOINT, STORED, image
from tsa_jax.core import interrupts
from tsa_jax.data import ImageTasks, dataset_from_arrays
from tsa_jax.data.images.capping import capped
from tsa_jax.data.images.feature_episodes import FeatureTasks
from tsa_jax.models.pretrained import features
from tsa_jax.models.pretrained.feature_cache import cached_features
from tsa_jax.models.pretrained.loading import open_pretrained

NETWORK = open_pretrained(CHECKPOINT)
EXTRACTOR = features.Extractor(NETWORK, 8)


def dataset(domain="red", images=4, order=1):
    pairs = [(number, i) for number in range(15) for i in range(images)][::order]
    return dataset_from_arrays(np.stack([image(domain, *x) for x in pairs]), np.array(pairs)[:, 0])


def pixels(data, split):
    return np.concatenate([data.images(split, name) for name in data.classes(split)])


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """An empty cache, and the list of images that have gone through the network."""
    seen, describe = [], features.Extractor.__call__

    def counting(extractor, images):
        return describe(extractor, (seen.append(x) or x for x in images))

    monkeypatch.setenv("TSA_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(features.Extractor, "__call__", counting)
    return seen


def test_features_are_the_networks_and_only_what_is_missing_is_embedded(embedded, tmp_path):
    data = dataset(images=25)
    first = cached_features(EXTRACTOR, capped(data, 20), "val")
    expected = jax.jit(NETWORK.module.apply)(NETWORK.weights, pixels(capped(data, 20), "val"))
    np.testing.assert_allclose(first["after_02"][:, 0], expected, atol=2e-3)
    path = next(tmp_path.rglob("*.npy"))
    path.write_bytes(path.read_bytes()[:-1])
    again = cached_features(EXTRACTOR, capped(data, 20), "val")
    jax.tree.map(np.testing.assert_array_equal, again, first)
    assert len(embedded) == 5 * 20 + 20
    cached_features(EXTRACTOR, capped(data, 23), "val")
    assert len(embedded) == 5 * 20 + 20 + 5 * 3


DAMAGE = {
    "zeroed": lambda own, other: own[:-1000] + bytes(1000),
    "all zeroed": lambda own, other: bytes(len(own)),
    "one bit": lambda own, other: own[:-100] + bytes([own[-100] ^ 1]) + own[-99:],
    "another class's file": lambda own, other: other,
    "zeroed, with no checksum": lambda own, other: own[:-532] + bytes(500),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_computed_again(embedded, tmp_path, damage):
    first = cached_features(EXTRACTOR, dataset(), "val")
    path, other, *_ = sorted(tmp_path.rglob("*.npy"))
    sound = path.read_bytes()
    path.write_bytes(DAMAGE[damage](sound, other.read_bytes()))
    embedded.clear()
    again = cached_features(EXTRACTOR, dataset(), "val")
    jax.tree.map(np.testing.assert_array_equal, again, first)
    assert (len(embedded), path.read_bytes()) == (4, sound)


def test_a_signal_stops_the_pass_and_what_was_written_stays(embedded, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(interrupts.Interrupted):
        patch.setattr(interrupts, "requested", lambda: True)
        cached_features(EXTRACTOR, dataset(), "val")
    embedded.clear()
    cached_features(EXTRACTOR, dataset(), "val")
    assert len(embedded) == 4 * 4


def test_a_stored_cache_is_still_read_and_still_right(embedded, tmp_path):
    data = capped(dataset(), 2, 1)
    shutil.copytree(STORED / "features", tmp_path / "features")
    stored = cached_features(EXTRACTOR, data, "val")
    assert not embedded
    shutil.rmtree(tmp_path / "features")
    for name, fresh in cached_features(EXTRACTOR, data, "val").items():
        np.testing.assert_allclose(stored[name], fresh, atol=4e-3)


def test_a_cap_takes_the_same_images_in_any_order_of_files():
    a, b = (capped(dataset(order=order), 3, 2) for order in (1, -1))
    assert a.counts("train").tolist() == [3, 3]
    np.testing.assert_array_equal(pixels(a, "train"), pixels(b, "train"))


@pytest.mark.parametrize("varying", [{}, {"min_ways": 2, "min_shots": 1}])
def test_episodes_of_features_are_those_of_the_pixels(varying):
    both, options = [dataset(), dataset("green", 6)], dict(ways=3, shots=2, queries=2, **varying)
    ours = FeatureTasks(both, lambda data, split: {"x": pixels(data, split)}, **options)
    found, expected = (x.sample("test", np.arange(7)) for x in (ours, ImageTasks(both, **options)))
    for a, b in zip(found, expected, strict=True):
        jax.tree.map(
            np.testing.assert_array_equal, a._replace(inputs=a.inputs["x"] / np.float32(255)), b
        )
