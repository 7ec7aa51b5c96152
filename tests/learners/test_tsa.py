import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tsa_jax
from tests.toys import Planes, assert_trees_close, linear_maml
from tsa_jax import learners, signatures
from tsa_jax.models import ConvNet, as_model

KEY, BASE = jax.random.key(0), linear_maml(steps=20, rate=0.2)
ORIGIN = {"weights": np.zeros((2, 1), np.float32)}
# Nearest to the sideways, rising and falling tasks, in that order.
PLACES = np.array([[0, 4], [4, 0], [-4, 0]], np.float32)
PARAMS = tsa_jax.Clustered({"weights": PLACES[:, :, None]}, ORIGIN, PLACES)
TASKS = Planes().sample("train", np.arange(6))
ROUTES = {
    "centroid": learners.route_by_centroid(signatures.weights(BASE)),
    "initialization": learners.route_by_initialization(BASE),
    "support_loss": learners.route_by_support_loss(linear_maml(0), tsa_jax.mean_squared_error),
}


@pytest.mark.parametrize("name", ROUTES)
def test_routes_pick_the_nearest_and_only_centroids_ignore_training(name):
    choose = jax.jit(jax.vmap(ROUTES[name], (None, None, 0)))
    assert choose(PARAMS, KEY, TASKS.support).tolist() == [1, 2, 0] * 2
    swapped = PARAMS._replace(initializations={"weights": PLACES[::-1, :, None]})
    expected = [1, 2, 0] if name == "centroid" else [1, 0, 2]
    assert choose(swapped, KEY, TASKS.support).tolist() == expected * 2


def test_the_gradient_reaches_the_routed_initialization_alone():
    base, task = linear_maml(), jax.tree.map(lambda x: x[0], TASKS)
    wrapped = learners.tsa(base, ROUTES["centroid"])
    grads = jax.jit(jax.grad(lambda p: wrapped.loss(p, KEY, task)[0]))(PARAMS)
    own = jax.jit(jax.grad(lambda p: base.loss(p, KEY, task)[0]))(PARAMS.initialization(1))
    expected = jax.tree.map(np.zeros_like, PARAMS)
    expected.initializations["weights"][1] = own["weights"]
    assert np.abs(own["weights"]).max() > 1e-3
    assert_trees_close(grads, expected)


def test_magnitude_ignores_the_sign_of_the_update_and_weights_does_not():
    support = jax.tree.map(lambda x: x[0], TASKS.support)
    negated = support._replace(targets=-support.targets)
    one_step = linear_maml(steps=1)
    change = 0.1 * 2 * support.inputs.T @ support.targets / 40
    weights, magnitude = signatures.weights(one_step), signatures.magnitude(one_step)
    assert_trees_close(weights(ORIGIN, KEY, negated), -change[:, 0], rtol=1e-4)
    logs = np.log(np.abs(change[:, 0]) + 1e-6)
    assert_trees_close(magnitude(ORIGIN, KEY, negated), logs - logs.mean(), 1e-4)
    nothing = support._replace(targets=0 * support.targets)
    assert np.isfinite(magnitude(ORIGIN, KEY, nothing)).all()


def test_moments_are_the_log_variances_of_the_convolution():
    model = as_model(ConvNet(filters=3, depth=1))
    images = np.random.default_rng(0).random((4, 4, 4, 3), np.float32)
    params = jax.jit(model.init)(KEY, images)
    signature = jax.jit(signatures.moments(lambda p, x: model.apply(p, x)[1]))
    maps = jax.lax.conv_general_dilated(
        images, params["block0"]["kernel"], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    found = signature(params, KEY, tsa_jax.Batch(images, None))
    assert_trees_close(found, np.log(np.var(maps, (0, 1, 2)) + 1e-6), rtol=1e-3)


@pytest.mark.parametrize("kind", ["noise", "constant", "periodic"])
def test_projection_keeps_lengths(kind):
    vector = {
        "noise": np.random.default_rng(0).normal(size=200_001),
        "constant": np.ones(200_001),
        "periodic": np.resize([1.0, -1.0], 200_001),
    }[kind]
    small = jax.jit(signatures.project, static_argnums=1)(jnp.asarray(vector), 4096)
    assert small.shape == (4096,)
    assert np.linalg.norm(small) == pytest.approx(np.linalg.norm(vector), rel=0.05)


def test_a_learner_without_adapted_weights_is_refused():
    metric_learner = BASE._replace(adapt=lambda params, key, support: support)
    with pytest.raises(tsa_jax.UserError, match="gradient-based"):
        signatures.weights(metric_learner)(ORIGIN, KEY, TASKS.support)
