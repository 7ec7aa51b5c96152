"""Meta-LSTM against its equations."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from tests.learners.helpers import (
    assert_close,
    half_square,
    key,
    meta_gradient,
    quadratic_task,
    random_params,
    scalar_model,
)
from tsa_jax.core.errors import UserError
from tsa_jax.learners.meta_lstm import meta_lstm, preprocess

TASK = quadratic_task(a=2, s=1, q=0.5)


def build(**options):
    return meta_lstm(scalar_model(2.0), half_square, inner_steps=3, **options)


def test_preprocess():
    values = np.float32([1, 0, -np.exp(5), np.exp(-10) / 2])
    assert_close(jax.jit(preprocess)(values).T, np.array([[0, 1], [-1, 0], [0.5, -1], [-1, 0.5]]))


def test_starts_in_the_authors_ranges():
    optimizer = jax.jit(build().init)(key(), TASK.support)["optimizer"]
    forget, rate = np.asarray(optimizer["gate_bias"])
    assert 4 <= forget <= 5 and -5 <= rate <= -4
    assert optimizer["gates"].shape == (2, 22) and np.abs(optimizer["gates"]).max() <= 0.01


def test_constant_gates_give_decayed_descent_and_no_second_derivative():
    params = {**random_params(build(), TASK.support), "weights": 2.0}
    params["optimizer"].update(gates=np.zeros((2, 22)), gate_bias=np.array([2.0, -1.0]))
    theta = 2.0
    for _ in range(3):
        theta = expit(2) * theta - expit(-1) * 2 * (theta - 1)
    loss, grads = meta_gradient(build(), params, TASK)
    assert_close((loss, grads["weights"]), ((theta - 0.5) ** 2 / 2, expit(2) ** 3 * (theta - 0.5)))


def test_matches_the_recurrence_written_out_for_one_weight():
    params = random_params(build(), TASK.support)
    lstm, (w_f, w_i), (b_f, b_i) = (params["optimizer"][k] for k in ("lstm", "gates", "gate_bias"))
    theta, h, c, forget, rate = float(params["weights"]), np.zeros(20), np.zeros(20), 0, 0
    for _ in range(3):
        loss, g = (theta - 1) ** 2, 2 * (theta - 1)
        inputs = np.r_[np.log(loss) / 10, 1, np.log(abs(g)) / 10, np.sign(g), h, 1]
        i, f, u, o = (lstm @ inputs).reshape(4, 20)
        c = expit(f) * c + expit(i) * np.tanh(u)
        h = expit(o) * np.tanh(c)
        forget, rate = w_f @ np.r_[h, theta, forget] + b_f, w_i @ np.r_[h, theta, rate] + b_i
        theta = expit(forget) * theta - expit(rate) * g
    adapted = jax.jit(build().adapt)(params, key(), TASK.support)
    assert_close(adapted.params["weights"], theta, 1e-4)


def test_remat_gives_the_same_gradient_and_it_reaches_the_lstm():
    params = random_params(build(), TASK.support)
    loss, grads = meta_gradient(build(), params, TASK)
    assert_close(meta_gradient(build(remat=True), params, TASK), (loss, grads))
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(grads))


def test_a_rate_that_no_gate_can_give_is_refused():
    with pytest.raises(UserError, match="inner_lr"):
        build(inner_lr=1.0)
