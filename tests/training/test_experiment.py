"""A directory of checkpoints belongs to one experiment."""

import contextlib
import shutil
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import tsa_jax
from tests.toys import Planes, assert_trees_equal, linear_maml
from tsa_jax import learners
from tsa_jax.data import RegressionTasks
from tsa_jax.models import MLP

PARAMS = {"weights": np.array([[0.3], [-0.2]], np.float32)}
FIRST = {
    "update": tsa_jax.meta_update(linear_maml(), optax.adam(0.05)),
    "params": PARAMS,
    "tasks": Planes(),
    "steps": 6,
}


class Doubled(Planes):
    def sample(self, split, indices):
        return jax.tree.map(lambda x: 2 * x, super().sample(split, indices))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, tsa_jax.train(**FIRST, checkpoints=tsa_jax.Checkpoints(folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed"),
        ({"params": {"weights": PARAMS["weights"][::-1]}}, "start"),
        ({"update": tsa_jax.meta_update(linear_maml(), optax.adam(0.04))}, "optimizer"),
        ({"update": tsa_jax.meta_update(linear_maml(), optax.adam(0.05, b2=0.99))}, "optimizer"),
        ({"update": tsa_jax.meta_update(linear_maml(steps=1), optax.adam(0.05))}, "learner"),
        ({"tasks": Doubled()}, "tasks"),
        ({"first_task": 3}, "first_task"),
        ({"meta_batch": 3}, "meta_batch"),
        ({"schedule": lambda step: 1 / (1 + step)}, "schedule"),
        ({"steps": 5}, "past steps=5"),
    ],
)
def test_another_experiment_is_refused(finished, change, cause):
    with pytest.raises(tsa_jax.UserError, match=f"another experiment .*{cause}"):
        tsa_jax.train(**FIRST | change, checkpoints=tsa_jax.Checkpoints(finished[0]))


def test_the_same_experiment_returns_its_weights_or_goes_on(finished, tmp_path):
    checkpoints = tsa_jax.Checkpoints(shutil.copytree(finished[0], tmp_path / "copy"))
    assert_trees_equal(tsa_jax.train(**FIRST, checkpoints=checkpoints), finished[1])
    longer = FIRST | {"steps": 9}
    assert_trees_equal(tsa_jax.train(**longer, checkpoints=checkpoints), tsa_jax.train(**longer))


def test_unchecked_checkpoints_take_a_change_and_still_know_their_start(tmp_path):
    first = tsa_jax.train(**FIRST, checkpoints=tsa_jax.Checkpoints(tmp_path, check=False))
    assert_trees_equal(tsa_jax.train(**FIRST, checkpoints=tsa_jax.Checkpoints(tmp_path)), first)
    with pytest.raises(tsa_jax.UserError, match="not the same start"):
        tsa_jax.train(**FIRST | {"params": first}, checkpoints=tsa_jax.Checkpoints(tmp_path))
    halted = FIRST | {"steps": 8, "schedule": lambda step: 0.0}
    found = tsa_jax.train(**halted, checkpoints=tsa_jax.Checkpoints(tmp_path, check=False))
    assert_trees_equal(found, first)


def test_rounding_is_not_another_experiment(tmp_path):
    learner, tasks = learners.maml(MLP((8,), 1), tsa_jax.mean_squared_error), RegressionTasks()
    options = {"steps": 3, "meta_batch": 24, "checkpoints": tsa_jax.Checkpoints(tmp_path)}
    params = tsa_jax.initialize(learner, tasks)
    first, again = (
        tsa_jax.train(
            tsa_jax.meta_update(learner, optax.adam(1e-3), task_chunk=n), p, tasks, **options
        )
        for n, p in ((1, params), (3, jax.tree.map(lambda x: x * np.float32(1 + 2e-7), params)))
    )
    assert_trees_equal(again, first)


def curve_update(inner_lr, outer_lr):
    options = {"inner_lr": inner_lr, "inner_clip": 10.0}
    learner = learners.maml(MLP((16,), 1), tsa_jax.mean_squared_error, **options)
    return tsa_jax.meta_update(learner, optax.adam(outer_lr))


@contextlib.contextmanager
def products_in_bfloat16():
    """A stand-in for a TPU, which rounds the factors of every matrix product."""
    multiply = jax.lax.dot_general_p.bind

    def rounded(*factors, **options):
        return multiply(*(jax.lax.reduce_precision(x, 8, 7) for x in factors), **options)

    # The precision is a key of JAX's caches, so no program is shared with the other tests.
    with (
        jax.default_matmul_precision("bfloat16"),
        mock.patch.object(jax.lax.dot_general_p, "bind", rounded),
    ):
        yield


@pytest.mark.slow
def test_rounded_products_resume_and_real_differences_do_not(tmp_path):
    tasks, same = RegressionTasks(), curve_update(0.004, 3e-3)
    params = tsa_jax.initialize(learners.maml(MLP((16,), 1), tsa_jax.mean_squared_error), tasks)

    def train(folder="exact", update=same, start=params):
        checkpoints = tsa_jax.Checkpoints(tmp_path / folder)
        return tsa_jax.train(update, start, tasks, steps=3, checkpoints=checkpoints)

    first = train()
    with products_in_bfloat16():
        rounded = train("rounded")
        assert_trees_equal(train(), first)
        # A start that is computed, as the clusters' are, is rounded too.
        assert_trees_equal(train(start=jax.tree.map(lambda x: x * 1.003, params)), first)
        for changes, cause in [
            ({"update": curve_update(0.004, 2.4e-3)}, "optimizer"),
            ({"update": curve_update(0.002, 3e-3)}, "learner"),
            ({"start": jax.tree.map(lambda x: x * 1.1, params)}, "start"),
        ]:
            with pytest.raises(tsa_jax.UserError, match=f"another experiment .*{cause}"):
                train(**changes)
    assert_trees_equal(train("rounded"), rounded)
    assert jax.tree.leaves(jax.tree.map(np.array_equal, rounded, first)).count(False) > 0


def test_in_float32_a_rate_that_differs_by_one_percent_is_still_refused(finished):
    update = tsa_jax.meta_update(linear_maml(), optax.adam(0.0505))
    with pytest.raises(tsa_jax.UserError, match=r"another experiment .*optimizer"):
        tsa_jax.train(**FIRST | {"update": update}, checkpoints=tsa_jax.Checkpoints(finished[0]))
