"""Loss functions that return `(loss, aux)`, as they often do in JAX."""

import jax
import numpy as np
import optax
import pytest

import tsa_jax
from tests.learners.helpers import assert_close, key, padded
from tests.toys import Planes
from tsa_jax import learners
from tsa_jax.models import MLP

MSE = tsa_jax.mean_squared_error
TASK = jax.tree.map(lambda x: x[0], Planes().sample("train", np.arange(1)))


def with_aux(outputs, targets):
    return MSE(outputs, targets), {"mae": abs(outputs - targets).mean(), "outputs": outputs}


def test_adapt_descends_the_loss_of_a_pair():
    def loss(w, centre):
        return (w - centre) ** 2 / 2, {"w": w}

    assert tsa_jax.adapt(loss, 0.0, 4.0, steps=2, learning_rate=0.5) == 3


@pytest.mark.parametrize("task", [TASK, tsa_jax.Task(*map(padded, TASK))], ids=["plain", "padded"])
def test_the_scalars_of_aux_are_metrics_of_the_queries(task):
    learner, plain = (learners.maml(MLP((), 1), fn, inner_steps=1) for fn in (with_aux, MSE))
    params = plain.init(key(), TASK.support)
    outputs = plain.predict(plain.adapt(params, key(), TASK.support), TASK.query.inputs)
    errors = np.asarray(outputs) - TASK.query.targets
    expected = np.square(errors).mean(), {"mae": np.abs(errors).mean()}
    assert_close(jax.jit(learner.loss)(params, key(), task), expected)


@pytest.mark.parametrize(
    "name", ["cavia", "hsml", "imaml", "maml_plus_plus", "meta_lstm", "reptile", "xb_maml"]
)
def test_the_other_learners_take_a_pair_too(name):
    learner = getattr(learners, name)(MLP((), 1), with_aux)
    params = jax.eval_shape(learner.init, key(), TASK.support)
    loss, metrics = jax.eval_shape(learner.loss, params, key(), TASK)
    # Reptile scores no queries.
    assert loss.shape == () and ("mae" in metrics) == (name != "reptile")


def test_a_pair_is_trained_on_logged_and_scored():
    learner, tasks, lines = learners.maml(MLP((), 1), with_aux, inner_steps=1), Planes(), []
    update, start = tsa_jax.meta_update(learner, optax.sgd(0.1)), tsa_jax.initialize(learner, tasks)
    params = tsa_jax.train(update, start, tasks, steps=2, log=lambda _, line: lines.append(line))
    assert [set(line) for line in lines] == [{"loss", "mae"}] * 2
    pair, alone = (
        tsa_jax.evaluate(learner, params, tasks, fn, episodes=2) for fn in (with_aux, MSE)
    )
    assert pair.mean == pytest.approx(alone.mean)


def test_a_loss_of_each_example_is_refused():
    learner = learners.maml(MLP((), 1), optax.squared_error)
    with pytest.raises(tsa_jax.UserError, match=r"scalar.*\(40, 1\).*mean"):
        learner.adapt(learner.init(key(), TASK.support), key(), TASK.support)
