"""Clustered parameters and routes that do not belong together."""

import jax
import numpy as np
import optax
import pytest

import tsa_jax
from tests.toys import Planes, linear_maml
from tsa_jax import UserError, learners, signatures

MAML, MSE = linear_maml(), tsa_jax.mean_squared_error
PARAMS = {"weights": np.array([[0.3], [-0.2]], np.float32)}
BY_WEIGHTS = learners.route_by_centroid(signatures.weights(MAML))


def evaluate(route, params):
    return tsa_jax.evaluate(learners.tsa(MAML, route), params, Planes(), MSE, episodes=2)


def train(route, params):
    update = tsa_jax.cluster_update(MAML, route, optax.sgd(0.01))
    return tsa_jax.train(update, params, Planes(), steps=2)


def by_hand(initializations, centroids):
    stack = {"weights": np.zeros((initializations, 2, 1), np.float32)}
    return tsa_jax.Clustered(stack, PARAMS, np.ones(centroids, np.float32))


@pytest.mark.parametrize("use", [evaluate, train])
@pytest.mark.parametrize(
    ("route", "params", "message"),
    [
        (BY_WEIGHTS, by_hand(3, (4, 2)), r"4 centroids.*\(3, 2, 1\)"),
        (BY_WEIGHTS, by_hand(3, (1, 2)), r"1 centroids.*\(3, 2, 1\)"),
        (learners.route_softly(MAML, MSE, logits=False, temperature=1), by_hand(3, (4, 2)), "4 c"),
        (BY_WEIGHTS, by_hand(3, (3, 5)), r"signature has shape \(2,\).*\(3, 5\)"),
        (BY_WEIGHTS, PARAMS, "a Clustered, not a dict"),
    ],
)
def test_parts_of_the_wrong_shape_are_refused(use, route, params, message):
    with pytest.raises(UserError, match=message):
        use(route, params)


@pytest.mark.parametrize("cluster", [3, -1])
def test_a_cluster_that_does_not_exist_is_refused(cluster):
    def route(params, key, support):
        return jax.numpy.int32(cluster) + (support.inputs[0, 0] > 100)

    with pytest.raises(UserError, match=f"chose cluster {cluster}.*0 to 2"):
        evaluate(route, by_hand(3, (3, 2)))
    with pytest.raises(UserError, match="cluster which does not exist"):
        train(route, by_hand(3, (3, 2)))
    with pytest.raises(UserError, match="3 clusters, so 3 is not one"):
        by_hand(3, (3, 2)).initialization(3)


@pytest.fixture(scope="module")
def trained():
    found = tsa_jax.cluster_tasks(
        MAML, PARAMS, Planes(), signatures.weights(MAML), clusters=3, count=24
    )
    return train(BY_WEIGHTS, found.params)


@pytest.mark.parametrize("use", [evaluate, train])
@pytest.mark.parametrize(
    "signature", [signatures.magnitude(MAML), signatures.weights(linear_maml(steps=1))]
)
@pytest.mark.slow
def test_another_signature_of_the_same_size_is_refused(trained, use, signature):
    with pytest.raises(UserError, match="not the one that these centroids were computed from"):
        use(learners.route_by_centroid(signature), trained)


def test_the_same_signature_written_another_way_is_accepted(trained):
    def change(params, key, support):
        return (MAML.adapt(params, key, support).params["weights"] - params["weights"])[:, 0] * 1.0

    clusters = evaluate(learners.route_by_centroid(change), trained).clusters
    assert sorted(clusters[:3]) == [0, 1, 2] and list(clusters[3:]) == list(clusters[:3])
