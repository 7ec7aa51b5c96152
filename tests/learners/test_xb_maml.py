"""XB-MAML against closed forms, on a linear model whose weights are the vectors in question."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

from tests.learners.helpers import assert_close, half_square, key
from tsa_jax import Batch, Task, UserError, meta_update
from tsa_jax.learners import xb_maml
from tsa_jax.models import as_model

SIZE, RATE, TEMPERATURE, PENALTY = 5, 0.3, 2.0, 0.1
BASES = np.float32(np.random.default_rng(0).normal(size=(4, SIZE)))
S, Q = np.float32(np.random.default_rng(1).normal(size=(2, SIZE)))
ROWS = np.eye(SIZE, dtype=np.float32) * SIZE**0.5  # So each loss is half a squared distance.
TASK = Task(Batch(ROWS, ROWS @ S), Batch(ROWS, ROWS @ Q))


def build(**options):
    own = {"temperature": TEMPERATURE, "orthogonality": PENALTY, "most_bases": 4}
    model = as_model(lambda w, x: x @ w, BASES[0])
    return xb_maml(model, half_square, inner_lr=RATE, inner_steps=2, **own | options)


def holding(learner, bases, count):
    params = learner.init(key(), TASK.support)
    growth = params["growth"] | {"count": np.float32(count)}
    return {"weights": bases[0], "others": bases[1:], "growth": growth}


@jax.jit
def loss_and_gradient(params):
    return jax.value_and_grad(build().loss, has_aux=True)(params, key(), TASK)


@pytest.mark.parametrize(("count", "apart"), [(1, 1), (3, 1), (3, 1e-3)])
def test_the_loss_its_gradient_and_the_drift_match_closed_forms(count, apart):
    every = BASES[0] + np.float32(apart) * (BASES - BASES[0])
    (loss, metrics), grads = loss_and_gradient(holding(build(), every, count))
    bases = np.float64(every[:count])
    shares = softmax(-np.square(bases - S).sum(1) / 2 / TEMPERATURE)
    end = S + (1 - RATE) ** 2 * (shares @ bases - S)
    dots, weight = bases @ bases.T * (1 - np.eye(count)), PENALTY / max(count - 1, 1)
    assert_close(metrics["task_loss"], np.square(end - Q).sum() / 2)
    assert_close(loss - metrics["task_loss"], weight * np.abs(dots).sum() / 2)

    expected = np.outer(shares, (1 - RATE) ** 2 * (end - Q)) + weight * np.sign(dots) @ bases
    found = np.vstack([grads["weights"], grads["others"]])
    assert_close(found, np.pad(expected, ((0, 4 - count), (0, 0))))
    rest = end - np.linalg.lstsq(bases.T, end)[0] @ bases
    assert_close(metrics["drift"], np.linalg.norm(rest) / np.linalg.norm(end), 1e-4)


def test_a_basis_is_added_only_while_the_drift_rises_and_there_is_room():
    learner = build(patience=40)

    @jax.jit
    def counts(drifts):
        def step(params, drift):
            params = learner.loss.post_update(params, params, {"drift": drift})
            return params, params["growth"]["count"]

        return jax.lax.scan(step, holding(learner, BASES, 1), drifts)[1]

    rising = np.linspace(0.1, 0.5, 300, dtype=np.float32)
    # The mean takes 20 steps to settle, and then must rise at 17 looks, 2 steps apart.
    assert list(np.flatnonzero(np.diff(counts(rising), prepend=1)) + 1) == [54, 108, 162]
    assert counts(rising[::-1]).max() == 1
    assert counts(np.random.default_rng(0).permutation(rising)).max() == 1


def test_outer_steps_add_the_least_bases_at_the_mean_of_the_others():
    learner = build(least_bases=3, noise=1e-3)
    update = meta_update(learner, optax.adamw(0.1, weight_decay=0.5))
    batch = jax.tree.map(lambda x: x[None], (key(), TASK))
    step = jax.jit(lambda state: update.step(state, *batch)[0])
    state = step(update.init(holding(learner, BASES, 2)))
    *old, new = np.vstack([state.params["weights"], state.params["others"][:2]])
    assert 1e-4 < np.abs(new - np.mean(old, 0)).max() < 5e-3
    assert step(state).params["growth"]["count"] == 3


@pytest.mark.parametrize(
    "options", [{"least_bases": 5}, {"most_bases": 2.5}, {"patience": 0}, {"temperature": 0}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        build(**options)
