"""The inner loop, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    flat,
    jit,
    random_like,
)
from tsa_jax.adaptation import adapt
from tsa_jax.errors import UserError


def bowl(theta, centre):
    return 2 * jnp.square(theta - centre).sum() / 2


def network_loss(params, batch):
    x, y = batch
    return jnp.mean(jnp.square(jnp.tanh(x @ params["w"]) @ params["v"] - y))


def query_loss(params, **options):
    support, query = random_like([(np.zeros((5, 2)), np.zeros(5))] * 2, seed=7, scale=1)
    options = {"steps": 3, "learning_rate": 0.3, **options}
    return network_loss(adapt(network_loss, params, support, **options), query)


def network_params():
    return random_like({"w": np.zeros((2, 4)), "v": np.zeros(4)})


@pytest.mark.parametrize(("first_order", "slope"), [(False, 0.512), (True, 1.0)])
def test_closed_form_on_a_quadratic(first_order, slope):
    # Each step multiplies the distance to the centre by 1 − 0.1 × 2, and 0.8³ = 0.512.
    def end(theta):
        return adapt(bowl, theta, 1.0, steps=3, learning_rate=0.1, first_order=first_order)

    assert_close(jit(jax.value_and_grad(end))(2.0), (1.512, slope))


@jax.enable_x64(True)
def test_gradients_in_weights_and_rates_match_finite_differences():
    rates = jax.tree.map(lambda w: np.full_like(w, 0.2), network_params())
    assert_gradient_matches_differences(
        lambda pair: query_loss(pair[0], learning_rate=pair[1]), (network_params(), rates)
    )


def test_first_order_differs_and_remat_does_not():
    def run(**options):
        return jit(jax.value_and_grad(lambda p: query_loss(p, **options)))(network_params())

    plain, first_order = run(), run(first_order=True)
    assert_close(run(remat=True), plain)
    assert_close(first_order[0], plain[0])
    assert np.abs(flat(first_order[1]) - flat(plain[1])).max() > 0.01


def test_clip_bounds_each_element():
    start = np.array([10.0, 0.1, -10.0], np.float32)
    end = adapt(bowl, start, 0.0, steps=1, learning_rate=0.1, clip=1.0)
    assert_close(end, np.array([9.9, 0.08, -9.9]))


def test_steps_may_be_traced_or_zero():
    end = jit(lambda steps: adapt(bowl, 2.0, 1.0, steps=steps, learning_rate=0.1))
    assert_close([end(0), end(1), end(3)], [2.0, 1.8, 1.512])
    assert adapt(bowl, 2.0, 1.0, steps=0, learning_rate=0.1) == 2.0


def test_negative_steps_are_refused():
    with pytest.raises(UserError, match="steps"):
        adapt(bowl, 2.0, 1.0, steps=-1, learning_rate=0.1)
