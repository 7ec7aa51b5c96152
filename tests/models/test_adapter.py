"""The adapter, its closed-form fit, and the distance that bounds where it is used."""

import itertools

import jax
import numpy as np
import scipy.linalg

from tsa_jax.core.types import Padded
from tsa_jax.learners.fallback import OodGate
from tsa_jax.models.adapter import Adapter, whitening


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_at_full_rank_it_whitens_by_the_regularized_covariance_within_classes():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(3, 1, 5)) + rng.normal(size=(3, 10, 5)) @ rng.random((5, 5)))
    features, shares = {"after_01": x.reshape(30, 1, 5)}, np.array([0.5, 0.3, 0.2])
    classes = [(slice(10 * i, 10 * i + 10), share) for i, share in enumerate(shares)]
    weights = {**whitening(features, classes, rank=7), "gates": np.zeros(1, np.float32)}
    within = sum(share * np.cov(rows.T, bias=True) for rows, share in zip(x, shares, strict=True))
    root = scipy.linalg.sqrtm(within + np.trace(within) / 5 * np.eye(5))
    expected = unit((x.reshape(30, 5) - shares @ x.mean(1)) @ np.linalg.inv(root))
    found = jax.jit(Adapter(rank=1).apply)({"params": weights}, features)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_cosine_is_the_gated_mean_of_the_views_cosines():
    rng = np.random.default_rng(0)
    features = {"after_01": rng.normal(size=(2, 2, 6)), "map": rng.normal(size=(2, 4, 6))}
    weights = jax.tree.map(np.zeros_like, jax.jit(Adapter().init)(jax.random.key(0), features))
    apply, views = jax.jit(Adapter().apply), [*features["after_01"].swapaxes(0, 1), features["map"]]
    cosines = [np.dot(*unit(view.reshape(2, -1))) for view in views]
    np.testing.assert_allclose(np.dot(*apply(weights, features)), np.mean(cosines), atol=1e-6)
    weights["params"]["gates"] = np.float32([0, 0, 9])
    np.testing.assert_allclose(np.dot(*apply(weights, features)), cosines[2], atol=1e-6)


def test_distance_is_the_mean_product_of_different_classes_whatever_the_padding():
    rng = np.random.default_rng(0)
    x, mean, variance = rng.normal(size=(7, 1, 4)), rng.normal(size=4), 1 + rng.random(4)
    labels, real = np.array([0, 1, 2, 0, 0, 3, 1]), np.arange(7) < 5
    scores = (unit(x[:, 0]) - mean) / np.sqrt(variance)
    means = [scores[real & (labels == label)].mean(0) for label in range(3)]
    expected = np.mean([a * b for a, b in itertools.combinations(means, 2)])
    x[~real] = np.nan
    support = Padded({"after_01": x}, np.eye(4)[labels], real)
    found = jax.jit(OodGate.distance)(OodGate(mean, variance, 1, 1), support)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
