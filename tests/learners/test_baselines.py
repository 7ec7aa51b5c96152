"""The compared methods as the command line builds them."""

import jax
import numpy as np
import optax
import pytest

from tests.learners.helpers import in_batches, key, mean_score, meta_train, pick
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import mean_squared_error
from tsa_jax.data import RegressionTasks, dataset_from_arrays
from tsa_jax.pipeline import presets
from tsa_jax.training import optimizers

OTHERS = ["reptile", "matching_net", "protonet", "meta_lstm", "hsml", "mmaml", "imaml"]


@pytest.mark.parametrize("method", [*OTHERS, "anil", "meta_sgd"])
@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.slow
def test_settings_build_an_image_classifier(method, preset):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 32, 32, 3), np.uint8)
    data = dataset_from_arrays(pixels, np.arange(300) % 30)
    given = {"method": method, "preset": preset, "dataset": data, "ways": 10, "shots": 5}
    plan, _ = presets.resolve(given)
    support = plan.problem.blank_support()

    def run(steps):
        learner = plan.adapting_for(steps)
        adapted = learner.adapt(learner.init(key(), support), key(), support)
        return learner.predict(adapted, support.inputs[:2])

    assert jax.eval_shape(run, 1).shape == (2, 10)


@pytest.mark.parametrize("method", [name for name in OTHERS if name != "protonet"])
@pytest.mark.slow
def test_learns_regression(method):
    given = {"method": method, "hidden": (16, 16), "inner_steps": 3, "inner_lr": 0.005}
    plan, _ = presets.resolve(given)
    learner, source = plan.base, RegressionTasks()
    tasks, held_out = source.sample("train", np.arange(1600)), source.sample("val", np.arange(150))
    decay = optax.scale_by_schedule(optax.linear_schedule(1.0, 0.0, 400))
    optimizer = optax.chain(optimizers.optimizer(plan.config, plan.config.outer_lr), decay)
    params = jax.jit(learner.init)(key(), pick(tasks, 0).support)
    trained = jax.jit(lambda p, t: meta_train(learner, p, t, optimizer))(
        params, in_batches(tasks, 4)
    )
    score = jax.jit(lambda p, t: mean_score(learner, p, t, mean_squared_error))
    assert score(trained, held_out) < 0.7 * score(params, held_out)


def test_protonet_refuses_regression():
    with pytest.raises(UserError, match="only classifies"):
        presets.resolve({"method": "protonet"})[0].shapes()
