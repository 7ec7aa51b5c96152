"""Frozen parameters are arguments of the compiled programs, and not constants in them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tsa_jax
from tests.toys import Planes, assert_trees_close
from tsa_jax import learners
from tsa_jax.core import constants, parallel
from tsa_jax.models import as_model
from tsa_jax.training import dispatch, evaluation


def sizes_of_programs(learner, tasks, metric):
    """The length of the text of the training step and of scoring, which includes any constants."""
    support = jax.tree.map(lambda x: x[0], tasks.sample("train", np.arange(1)).support)
    params = parallel.placeholders(jax.eval_shape(learner.init, jax.random.key(0), support))
    calls = [
        dispatch.step_call(tsa_jax.meta_update(learner, optax.adam(1e-3)), params, tasks, 8),
        *evaluation.measuring_calls(learner, params, tasks, evaluation.Score(metric), "val", None),
    ]
    mesh = jax.sharding.Mesh(jax.devices(), (parallel.AXIS,))
    return [len(call.program.trace(mesh, *call.args).lower().as_text()) for call in calls]


def two_layers(width, frozen):
    rng = np.random.default_rng(0)
    shapes = {"wide": (2, width), "narrow": (width, 2), "head": (2, 1)}
    params = {name: np.float32(rng.normal(size=x) / x[0]) for name, x in shapes.items()}

    def apply(p, x):
        return jnp.tanh(x @ p["wide"]) @ p["narrow"] @ p["head"]

    if frozen:
        model = as_model(apply, params, frozen="wide|narrow")
    else:  # NumPy arrays that a function closes over stay constants.
        model = as_model(lambda p, x: apply(params | p, x), {"head": params["head"]})
    return learners.maml(model, tsa_jax.mean_squared_error, inner_lr=0.1, inner_steps=2)


def test_programs_do_not_grow_with_the_frozen_parameters():
    hoisted, embedded = (
        sizes_of_programs(two_layers(50_000, frozen), Planes(), tsa_jax.mean_squared_error)
        for frozen in (True, False)
    )
    assert max(hoisted) < 200_000 and min(embedded) > 800_000  # Their 800 kB, as text.


def test_training_and_scoring_give_what_constants_would():
    def trained(frozen):
        learner, tasks = two_layers(6, frozen), Planes()
        update = tsa_jax.meta_update(learner, optax.adam(1e-2))
        params = tsa_jax.train(update, tsa_jax.initialize(learner, tasks), tasks, steps=3)
        scores = tsa_jax.evaluate(learner, params, tasks, tsa_jax.mean_squared_error, episodes=2)
        return params, scores.per_episode

    assert_trees_close(trained(True), trained(False))


def test_a_function_is_traced_once_for_each_shape_and_may_meet_new_constants():
    tables, traces = {n: jnp.arange(float(n)) for n in (2, 3)}, []

    def weigh(x):
        traces.append(x.shape)
        return {"sum": x @ tables[len(x)]}

    compiled = constants.jit(weigh)
    assert [compiled(np.ones(n))["sum"] for n in (2, 3, 2)] == [1, 3, 1]
    assert traces == [(2,), (3,)]


@pytest.mark.slow
def test_no_program_holds_a_frozen_dinov2(pretrained):
    network = pretrained("dinov2_small")

    def apply(p, images):
        summary = network.module.apply(p["dinov2"], images, after=[12], method="layers")[0]
        return summary[:, 0] @ p["head"]

    params = {"dinov2": network.weights, "head": np.zeros((384, 2), np.float32)}
    model = as_model(apply, params, frozen="^dinov2")
    learner = learners.maml(model, tsa_jax.cross_entropy, inner_steps=1)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 28, 28, 3), np.uint8)
    dataset = tsa_jax.data.dataset_from_arrays(pixels, np.arange(30) % 15)
    tasks = tsa_jax.data.ImageTasks(dataset, ways=2, shots=1, queries=1)
    assert max(sizes_of_programs(learner, tasks, tsa_jax.accuracy)) < 2_000_000  # It has 88 MB.
