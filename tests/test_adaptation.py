"""The inner loop, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    flat,
    random_like,
)
from tsa_jax.core.adaptation import adapt
from tsa_jax.core.errors import UserError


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

    assert_close(jax.jit(jax.value_and_grad(end))(2.0), (1.512, slope))


@jax.enable_x64(True)
def test_gradients_in_weights_and_rates_match_finite_differences():
    rates = jax.tree.map(lambda w: np.full_like(w, 0.2), network_params())
    assert_gradient_matches_differences(
        lambda pair: query_loss(pair[0], learning_rate=pair[1]), (network_params(), rates)
    )


def test_first_order_differs_and_remat_does_not():
    def run(**options):
        return jax.jit(jax.value_and_grad(lambda p: query_loss(p, **options)))(network_params())

    plain, first_order = run(), run(first_order=True)
    assert_close(run(remat=True), plain)
    assert_close(first_order[0], plain[0])
    assert np.abs(flat(first_order[1]) - flat(plain[1])).max() > 0.01


def test_clip_bounds_each_element():
    start = np.array([10.0, 0.1, -10.0], np.float32)
    end = adapt(bowl, start, 0.0, steps=1, learning_rate=0.1, clip=1.0)
    assert_close(end, np.array([9.9, 0.08, -9.9]))


def test_steps_may_be_traced_or_zero():
    end = jax.jit(lambda steps: adapt(bowl, 2.0, 1.0, steps=steps, learning_rate=0.1))
    assert_close([end(0), end(1), end(3)], [2.0, 1.8, 1.512])
    assert adapt(bowl, 2.0, 1.0, steps=0, learning_rate=0.1) == 2.0


def test_negative_steps_are_refused():
    with pytest.raises(UserError, match="steps"):
        adapt(bowl, 2.0, 1.0, steps=-1, learning_rate=0.1)


def with_a_dead_unit(params, batch):
    """The gradients of one hidden unit's weights, and of any further parameter, are zero."""
    return network_loss({"w": params["w"], "v": params["v"] * jnp.arange(4)}, batch)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lion(0.1), optax.polyak_sgd()])
def test_an_optimizer_takes_the_steps_that_optax_does(optimizer):
    batch = random_like((np.zeros((5, 2)), np.zeros(5)), seed=7)

    def by_hand(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(with_a_dead_unit)(params, batch)
        updates, state = optimizer.update(grads, state, params, value=value)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def both(params):
        expected = jax.lax.scan(by_hand, (params, optimizer.init(params)), length=3)[0][0]
        return adapt(with_a_dead_unit, params, batch, steps=3, optimizer=optimizer), expected

    assert_close(*both(network_params()))


def test_the_meta_gradient_through_adam_is_right_where_gradients_are_zero():
    support, query = random_like([(np.zeros((5, 2)), np.zeros(5))] * 2, seed=7, scale=1)

    def after_adam(params):
        adam = optax.adam(params["rate"])
        return network_loss(
            adapt(with_a_dead_unit, params, support, steps=3, optimizer=adam), query
        )

    single = jax.jit(jax.grad(after_adam))({**network_params(), "rate": np.float32(0.1)})
    with jax.enable_x64(True):
        params = {**network_params(), "rate": np.float64(0.1)}
        assert_gradient_matches_differences(after_adam, params)
        assert_close(single, jax.jit(jax.grad(after_adam))(params), 1e-3)


def test_a_zero_gradient_still_has_its_second_derivative():
    def end(theta):
        return adapt(bowl, theta, 1.0, steps=3, learning_rate=0.1, optimizer=optax.sgd(1.0))

    assert_close(jax.jit(jax.value_and_grad(end))(1.0), (1.0, 0.512))


def test_each_step_has_its_own_key_and_a_place_in_the_trajectory():
    def noisy(theta, _, key):
        return theta * jax.random.normal(key)

    key = jax.random.key(3)
    end, path = adapt(noisy, 0.0, None, steps=3, learning_rate=1.0, key=key, trajectory=True)
    draws = [jax.random.normal(jax.random.fold_in(key, i)) for i in range(3)]
    assert_close((end, path), (-sum(draws), -np.cumsum([0, *draws])))


def test_a_rate_or_an_optimizer_is_needed():
    with pytest.raises(UserError, match="learning_rate or an optimizer"):
        adapt(bowl, 2.0, 1.0, steps=1)
