"""The examples that are built on `adapt` and on an outer step run, and learn."""

import jax
import numpy as np
import pytest

from experiments.examples import navigation, sweep
from tsa_jax import estimate

pytestmark = pytest.mark.slow


def test_a_meta_trained_policy_gains_more_from_one_step():
    found = navigation.main(steps=60, episodes=100)
    untrained, trained = found["untrained"], found["meta-trained"]
    for baseline in trained[:, 0], untrained[:, 1]:
        gain = estimate(trained[:, 1] - baseline)
        assert gain.mean > 3 * gain.ci95


def test_each_run_of_a_sweep_is_the_run_alone_and_learns(capsys):
    rates, sizes = [(0.003, 0.0), (0.003, 0.003)], {"steps": 400, "episodes": 300}
    errors = sweep.main(rates, seeds=(4, 7), **sizes)["test"]
    assert (errors[1] < 0.9 * errors[0]).all()
    assert "Chosen: inner 0.003  outer 0.003 " in capsys.readouterr().out
    alone = jax.jit(sweep.run)(np.float32(rates[1]), 7, sweep.draw(7, **sizes))
    np.testing.assert_allclose(alone["test"], errors[1, 1], rtol=0.01)
