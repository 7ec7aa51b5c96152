"""MAML++ against its recursion, on a model with one weight and one norm offset."""

import jax
import numpy as np
import pytest

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    half_square,
    key,
    predictions,
    quadratic_task,
)
from tsa_jax.learners import maml_plus_plus
from tsa_jax.models import as_model

TASK = quadratic_task(a=2, s=1, q=0.5)
RATES, SHIFTS = np.array([0.1, -0.05, 0.2]), np.array([0.3, -0.2, 0.4])
PARAMS = {
    "weights": {"w": 2.0, "norm_offset": 0.5},
    "rates": {"w": RATES, "norm_offset": None},
    "norms": {"w": None, "norm_offset": SHIFTS},
}


def build(**options):
    model = as_model(lambda w, x: (w["w"] + w["norm_offset"]) * x, PARAMS["weights"])
    return maml_plus_plus(model, half_square, inner_steps=3, anneal_steps=100, **options)


def slopes(steps):
    """What the model multiplies by after each of these inner steps."""
    w, found = 2.0, []
    for i in steps:
        w -= RATES[i] * 2 * (w + 0.5 + SHIFTS[i] - 1)
        found.append(w + 0.5 + SHIFTS[i])
    return np.array(found)


@jax.jit
def loss_at(step):
    return build().loss(PARAMS | {"step": step}, key(), TASK)


@pytest.mark.parametrize(("step", "share"), [(0, 1 / 3), (40, 0.2), (99, 0.01), (100, 0)])
def test_the_loss_moves_from_every_step_to_the_last(step, share):
    losses = np.square(slopes([0, 1, 2]) - 0.5) / 2
    expected = losses @ [share, share, 1 - 2 * share], {"task_loss": losses[-1]}
    assert_close(loss_at(np.float32(step)), expected)


def test_further_test_steps_repeat_the_last():
    found = predictions(build(test_steps=5), PARAMS, TASK.support, np.ones(1))
    assert_close(found, slopes([0, 1, 2, 2, 2])[-1:])


def test_outer_steps_are_counted():
    assert build().loss.post_update({"step": 7.0}, {"step": 6.5}, {}) == {"step": 8.0}


@jax.enable_x64(True)
def test_meta_gradient_matches_finite_differences():
    learner, (params, task) = build(remat=True), jax.tree.map(np.array, (PARAMS, TASK))
    assert_gradient_matches_differences(
        lambda p: learner.loss(p | {"step": 40.0}, key(), task)[0], params
    )
