"""With a prototype head, TSA's baselines begin exactly where MAML does after a warm start."""

import functools

import jax
import numpy as np
import pytest

from tests.learners.helpers import assert_close, flat, key, random_like
from tsa_jax import Batch, Task, UserError
from tsa_jax.data import dataset_from_arrays
from tsa_jax.models import grafting
from tsa_jax.pipeline import presets
from tsa_jax.training import supervised

DATA = dataset_from_arrays(np.zeros((180, 4, 4, 3), np.uint8), np.arange(180) % 30)
SMALL = {"dataset": [DATA], "filters": 2, "depth": 2, "ways": 2, "shots": 2, "inner_steps": 1}
LABELS = np.float32(np.eye(2)[[0, 1, 0, 1]])
TASK = Task(*(Batch(x, LABELS) for x in random_like(np.zeros((2, 4, 4, 4, 3)))))
OWN = {"hsml": "gate", "mmaml": "encoder", "xb_maml": "weights"}


def plan_for(method, **given):
    return presets.resolve(SMALL | {"method": method} | given)[0]


@functools.cache
def first_step(method):
    plan = plan_for(method, head="prototype", inner_lr=0.1, inner_loss="held_out")
    warm = jax.tree.map(np.abs, random_like(supervised.shapes(plan.network, plan.problem.support)))

    def run(rng):
        params = grafting.graft(plan.base.init(rng, TASK.support), warm)
        return jax.value_and_grad(plan.base.loss, has_aux=True)(params, rng, TASK)

    return jax.jit(run)(key())


@pytest.mark.parametrize("method", OWN)
@pytest.mark.slow
def test_the_first_loss_is_mamls_and_the_methods_own_part_learns(method):
    ((loss, metrics), grads), ((expected, _), _) = first_step(method), first_step("maml")
    assert_close(metrics.get("task_loss", loss), expected)
    assert np.abs(flat(grads[OWN[method]])).max() > 0 and np.isfinite(flat(grads)).all()


@pytest.mark.parametrize("method", OWN)
def test_the_parameters_serve_any_number_of_classes(method):
    two, three = (plan_for(method, head="prototype", ways=n).shapes() for n in (2, 3))
    assert two == three


@pytest.mark.parametrize("method", ["hsml", "mmaml"])
def test_the_warm_recipe_waits_to_be_asked_for(method):
    usual, asked = plan_for(method).config, plan_for(method, head="prototype").config
    assert (usual.warm_steps, usual.head, usual.bn_mode) == (0, "linear", "support")
    assert asked.warm_steps > 0 and asked.bn_mode == "stored"


def test_mmaml_refuses_a_network_that_it_cannot_modulate():
    with pytest.raises(UserError, match="--norm_scale"):
        plan_for("mmaml", head="prototype", norm_scale=False).shapes()


def test_given_method_options_join_those_of_the_preset():
    usual = plan_for("xb_maml").config.method_options
    given = plan_for("xb_maml", method_options="temperature=3").config.method_options
    assert len(usual) > 1 and given == usual | {"temperature": 3}
