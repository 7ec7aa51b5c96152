import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tsa_jax
from tests.toys import Planes, assert_trees_close, assert_trees_equal, by_first_input, linear_maml

LEARNER = linear_maml()
PARAMS = {"weights": np.array([[0.3], [-0.2]], np.float32)}


def batch(clusters, start=0):
    tasks = Planes().sample("train", start + np.arange(len(clusters)))
    tasks.support.inputs[:, 0, 0] = clusters
    return jax.random.split(jax.random.key(0), len(clusters)), tasks


def clustered(count):
    stack = jax.tree.map(lambda x: np.stack([x] * count), PARAMS)
    return tsa_jax.Clustered(stack, PARAMS, np.zeros((count, 1), np.float32))


def mean_gradient(keys, tasks):
    def loss(params):
        return jax.vmap(LEARNER.loss, (None, 0, 0))(params, keys, tasks)[0].mean()

    return jax.jit(jax.grad(loss))(PARAMS)["weights"]


@pytest.mark.parametrize("chunk", [None, 1, 2])
def test_a_step_follows_the_mean_gradient_whatever_the_chunk(chunk):
    update = tsa_jax.meta_update(LEARNER, optax.sgd(0.1), task_chunk=chunk)
    keys, tasks = batch([0] * 5)
    state, _ = jax.jit(update.step)(update.init(PARAMS), keys, tasks, scale=0.5)
    assert_trees_close(
        state.params["weights"], PARAMS["weights"] - 0.05 * mean_gradient(keys, tasks)
    )


@pytest.mark.parametrize("devices", [2, 8])
@pytest.mark.parametrize("kind", ["single", "clustered"])
def test_devices_and_padding_do_not_change_the_update(devices, kind):
    if kind == "single":
        update, params = tsa_jax.meta_update(LEARNER, optax.sgd(0.1)), PARAMS
    else:
        update = tsa_jax.cluster_update(LEARNER, by_first_input, optax.sgd(0.1))
        params = clustered(3)
    keys, tasks = batch([0, 1, 1, 0, 1, 2, 2, 2])
    state = update.init(params)
    expected = jax.jit(update.step)(state, *jax.tree.map(lambda x: x[:5], (keys, tasks)))
    tasks.query.targets[5:] = np.nan  # Padding must not be looked at.
    shards = jax.tree.map(
        lambda x: x.reshape(devices, -1, *x.shape[1:]), (keys, tasks, np.arange(8) < 5)
    )
    step = jax.pmap(lambda k, t, m: update.step(state, k, t, mask=m, axis_name="d"), "d")
    assert_trees_close(jax.tree.map(lambda x: np.asarray(x)[-1], step(*shards)), expected)


def test_a_cluster_without_tasks_does_not_move():
    update = tsa_jax.cluster_update(LEARNER, by_first_input, optax.adamw(0.1, weight_decay=0.5))
    step = jax.jit(update.step)
    before, _ = step(update.init(clustered(3)), *batch([0, 1, 1]))  # Cluster 1 gains momentum.
    after, _ = step(before, *batch([0, 0, 0], start=3))
    for idle in (1, 2):
        assert_trees_equal(after.params.initialization(idle), before.params.initialization(idle))
        assert_trees_equal(
            *(jax.tree.map(lambda x, i=idle: x[i], s.optimizer) for s in (before, after))
        )
    assert_trees_equal(after.params.initialization(2), PARAMS)
    assert_trees_equal(after.params.reference, PARAMS)
    moved = [s.params.initialization(0)["weights"] for s in (before, after)]
    assert np.abs(moved[0] - moved[1]).min() > 1e-3


def test_a_cluster_waits_until_it_has_gathered_enough_tasks():
    update = tsa_jax.cluster_update(LEARNER, by_first_input, optax.sgd(0.1), gather=4)
    step, (keys, tasks) = jax.jit(update.step), batch([1, 1, 1, 1])
    state, _ = step(update.init(clustered(2)), *jax.tree.map(lambda x: x[:2], (keys, tasks)))
    assert_trees_equal(state.params, clustered(2))
    state, _ = step(state, *jax.tree.map(lambda x: x[2:], (keys, tasks)))
    expected = PARAMS["weights"] - 0.1 * mean_gradient(keys, tasks)
    assert_trees_close(state.params.initialization(1)["weights"], expected)
    again, _ = step(state, *jax.tree.map(lambda x: x[2:], (keys, tasks)))
    assert_trees_equal(again.params, state.params)


def test_one_cluster_takes_the_base_learners_steps():
    plain = tsa_jax.meta_update(LEARNER, optax.adam(0.1))
    routed = tsa_jax.cluster_update(LEARNER, by_first_input, optax.adam(0.1))
    ours, theirs = routed.init(clustered(1)), plain.init(PARAMS)
    steps = jax.jit(routed.step), jax.jit(plain.step)
    for i in range(3):
        ours, metrics = steps[0](ours, *batch([0, 0], 2 * i))
        theirs, expected = steps[1](theirs, *batch([0, 0], 2 * i))
        assert_trees_close(metrics, expected)
    assert_trees_close(ours.params.initialization(0), theirs.params)
    assert not jnp.allclose(theirs.params["weights"], PARAMS["weights"])


def test_shared_arrays_follow_the_whole_batch_and_the_rest_their_own_tasks():
    def loss(params, key, task):
        return task.support.inputs[1, 0] * (params["shared"] + params["own"]), {}

    learner, one = LEARNER._replace(loss=loss), {"shared": np.float32(1), "own": np.float32(1)}
    params = tsa_jax.Clustered(jax.tree.map(lambda x: np.full(3, x), one), one, np.zeros((3, 1)))
    mask = {"shared": True, "own": False}
    update = tsa_jax.cluster_update(learner, by_first_input, optax.sgd(1.0, 0.5), shared=mask)
    keys, tasks = batch([0, 0, 1])
    tasks.support.inputs[:, 1, 0] = 1, 3, 8  # Their gradients.
    step, state = jax.jit(update.step), update.init(params)
    for travelled in (1, 2.5):  # Momentum adds half of the first step to the second.
        state, _ = step(state, keys, tasks)
        expected = {"shared": np.full(3, 4), "own": np.array([2, 8, 0])}
        expected = jax.tree.map(lambda x, by=travelled: 1 - by * x, expected)
        assert_trees_close(state.params.initializations, expected)


@pytest.mark.parametrize("wrap", [lambda sgd: sgd, optax.inject_hyperparams])
def test_an_optimizers_schedule_follows_the_runs_step_and_adams_count_the_clusters(wrap):
    def loss(params, key, task):
        return params["weights"].sum(), {}

    # With a constant gradient, Adam moves each weight by the rate, if its bias correction is right.
    optimizer = wrap(optax.adam)(lambda step: 10.0**step)
    update = tsa_jax.cluster_update(
        LEARNER._replace(loss=loss), by_first_input, optimizer, gather=2
    )
    step, state = jax.jit(update.step), update.init(clustered(3))
    for clusters in ([0, 0], [0, 1], [0, 1], [2, 2]):
        state, _ = step(state, *batch(clusters))
    travelled = PARAMS["weights"][0, 0] - state.params.initializations["weights"][:, 0, 0]
    np.testing.assert_allclose(travelled, [1 + 100, 100, 1000], rtol=1e-4)
