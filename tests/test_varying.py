"""`pmap`, and `shard_map` with either `check_vma`, give the answers of `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tsa_jax
from tests.toys import Planes, assert_trees_close, linear_maml, two_devices
from tsa_jax import learners, signatures
from tsa_jax.core.distributions import Predictive
from tsa_jax.models import MLP, ConvNet

pytestmark = pytest.mark.slow

every_way = pytest.mark.parametrize("way", ["pmap", "checked", "unchecked"])
MSE = tsa_jax.mean_squared_error
CENTRES = np.float32([1, 10])


def on_two_devices(way, fn, shared, split):
    """Runs `fn(shared, its half of split) -> (shared result, split result)` on each device."""
    if way == "pmap":
        halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), split)
        same, own = jax.device_get(jax.pmap(fn, "tasks", in_axes=(None, 0))(shared, halves))
        return jax.tree.map(lambda x: x[0], same), jax.tree.map(np.concatenate, own)
    specs = jax.P(), jax.P("tasks")
    options = {"in_specs": specs, "out_specs": specs, "check_vma": way == "checked"}
    return jax.jit(jax.shard_map(fn, mesh=two_devices(), **options))(shared, split)


def bowl(w, centre):
    return jnp.square(w - centre).sum() / 2


@every_way
def test_each_device_adapts_to_its_own_task(way):
    def fit(start, centre):
        once = {"steps": 1, "learning_rate": 1.0}
        given = tsa_jax.adapt(bowl, start, centre, **once)
        closed_over = tsa_jax.adapt(lambda w, _: bowl(w, centre), jnp.zeros(1), None, **once)
        momentum = optax.sgd(0.5, 0.5)
        path = tsa_jax.adapt(bowl, start, centre, steps=2, optimizer=momentum, trajectory=True)[1]
        own_steps = tsa_jax.adapt(bowl, start, 8.0, steps=jnp.int32(centre[0]), learning_rate=0.5)
        return tsa_jax.adapt(bowl, start, 3.0, **once), (given, closed_over, path.T, own_steps)

    same, own = on_two_devices(way, fit, np.zeros(1, np.float32), CENTRES)
    np.testing.assert_allclose(same, [3])
    expected = [1, 10], [1, 10], [[0, 0.5, 1], [0, 5, 10]], [4, 8 - 8 / 1024]
    assert_trees_close(own, tuple(map(np.array, expected)))


def test_a_task_whose_examples_are_split_over_a_second_axis_is_adapted_to_whole():
    def fit(examples):
        def loss(w, examples):
            return jax.lax.pmean(bowl(w, examples), "examples")

        return tsa_jax.adapt(loss, jnp.zeros(1), examples, steps=1, learning_rate=1.0)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("tasks", "examples"))
    specs = {"in_specs": jax.P("tasks", "examples"), "out_specs": jax.P("tasks")}
    found = jax.shard_map(fit, mesh=mesh, **specs)(np.float32([[1, 3], [10, 30]]))
    np.testing.assert_allclose(found, [2, 20])


MAML = linear_maml()
ALPACA = learners.alpaca(MLP((3,)), rank=2)
ROUTES = {
    "centroid": learners.route_by_centroid(signatures.weights(MAML)),
    "initialization": learners.route_by_initialization(MAML),
    "support_loss": learners.route_by_support_loss(MAML, MSE),
    "soft": learners.route_softly(MAML, MSE, logits=False, temperature=100.0),
    "evidence": learners.route_by_evidence(ALPACA),
}


def step_and_route(name, params, batch, axis_name="tasks"):
    route, (keys, tasks) = ROUTES[name], batch
    update = tsa_jax.cluster_update(ALPACA if name == "evidence" else MAML, route, optax.sgd(0.1))
    stepped = update.step(update.init(params), keys, tasks, axis_name=axis_name)
    return stepped, jax.vmap(route, (None, 0, 0))(params, keys, tasks.support)


@functools.cache
def routing_problem(name):
    """Three clusters, six tasks, and what one device makes of them."""
    keys, tasks = jax.random.split(jax.random.PRNGKey(0), 6), Planes().sample("train", np.arange(6))
    places = np.float32([[1, 0], [-1, 0], [0, 1]])
    params = tsa_jax.Clustered(
        {"weights": places[..., None]}, MAML.init(None, tasks.support), places
    )
    if name == "evidence":
        stack = jax.jit(jax.vmap(ALPACA.init))(keys, tasks.support)
        params = tsa_jax.Clustered(jax.tree.map(lambda x: np.asarray(x)[:3], stack), None, places)
    batch = np.asarray(keys), tasks
    alone = jax.jit(functools.partial(step_and_route, name, axis_name=None))(params, batch)
    return params, batch, alone


@every_way
@pytest.mark.parametrize("name", ROUTES)
def test_routes_and_the_cluster_update(name, way):
    params, batch, expected = routing_problem(name)
    found = on_two_devices(way, functools.partial(step_and_route, name), params, batch)
    assert len(set(expected[1].tolist())) > 1
    assert_trees_close(found, expected, 1e-4, 1e-4)


def test_a_learner_that_takes_its_own_inner_gradient_is_updated_correctly():
    def loss(w, key, task):
        return bowl(w - 0.5 * jax.grad(bowl)(w, task.support), task.query), {}

    update = tsa_jax.meta_update(MAML._replace(loss=loss), optax.sgd(1.0))

    def step(w, tasks):
        return update.step(update.init(w), jnp.zeros(1), tasks, axis_name="tasks")[0].params, ()

    # Each task's gradient at 0 is (c / 2 - c) / 2.
    moved, _ = on_two_devices("checked", step, np.float32(0), tsa_jax.Task(CENTRES, CENTRES))
    assert moved == pytest.approx(CENTRES.mean() / 4)


@functools.cache
def clustering_problem():
    points = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
    points[:, 0] += 8 * (np.arange(24) % 3)
    return points, tsa_jax.kmeans(jax.random.key(0), points, 3, restarts=2)


@every_way
def test_kmeans_on_split_points(way):
    def fit(_, points):
        found = tsa_jax.kmeans(jax.random.key(0), points, 3, restarts=2, axis_name="tasks")
        return found._replace(labels=None), found.labels

    points, expected = clustering_problem()
    found, labels = on_two_devices(way, fit, (), points)
    assert_trees_close(found._replace(labels=labels), expected, 1e-4, 1e-5)


def test_a_separate_kmeans_on_each_device():
    def fit(_, points):
        return (), tsa_jax.kmeans(jax.random.key(0), points, 3, restarts=2).centroids

    points, expected = clustering_problem()
    _, found = on_two_devices("checked", fit, (), np.concatenate([points, 2 * points]))
    assert_trees_close(found, np.concatenate([expected.centroids, 2 * expected.centroids]), 1e-4)


def test_intervals_of_a_mixture_whose_weights_alone_differ_between_devices():
    def upper_bound(means, log_weights):
        return (), Predictive(log_weights[0], means, jnp.ones_like(means)).interval(0.95)[1]

    log_weights = np.float32([[0, -50], [-50, 0]])
    _, found = on_two_devices("checked", upper_bound, CENTRES.reshape(2, 1, 1), log_weights)
    np.testing.assert_allclose(found.ravel(), CENTRES + 1.96, atol=1e-3)


@pytest.mark.parametrize("formulation", ["cpu", "pooled"])
def test_a_convolutional_networks_meta_update(formulation):
    # The images are large enough for the CPU's own first block, which has further primitives.
    side = 32 if formulation == "cpu" else 4
    images = np.random.default_rng(0).uniform(size=(2, 4, 7, side, side, 1)).astype(np.float32)
    labels = np.tile(np.arange(7) % 2, (4, 1))
    batch = np.zeros((4, 2), np.uint32), tsa_jax.Task(*(tsa_jax.Batch(x, labels) for x in images))
    network = ConvNet(2, filters=16, depth=2)
    learner = learners.maml(network, tsa_jax.cross_entropy, inner_lr=0.01, inner_steps=1)
    update = tsa_jax.meta_update(learner, optax.sgd(1.0))

    def step(params, batch, axis_name="tasks"):
        return update.step(update.init(params), *batch, axis_name=axis_name), ()

    with tsa_jax.formulation(formulation):
        params = jax.jit(learner.init)(jax.random.key(0), tsa_jax.Batch(images[0, 0], None))
        expected = jax.jit(functools.partial(step, axis_name=None))(params, batch)
        found = on_two_devices("checked", step, jax.device_get(params), batch)
    assert_trees_close(found, expected, 1e-3, 1e-4)
