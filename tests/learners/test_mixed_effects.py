"""The mixed-effects learner against finite differences and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from tsa_jax import learners
from tsa_jax.core.types import Batch, Padded, Task
from tsa_jax.learners import mixed_effects
from tsa_jax.learners.mixed_effects import _student
from tsa_jax.learners.registry import METHODS
from tsa_jax.models.networks import MLP

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "options",
    [
        {"classify": False},
        {"classify": True},
        {"classify": False, "likelihood": "student", "timed": True, "training_rows": 50},
        {"classify": False, "likelihood": "negative_binomial"},
    ],
)
def test_the_gradient_is_right_and_padding_changes_nothing(options):
    rng, learner = np.random.default_rng(0), mixed_effects(MLP((), 3), rank=2, **options)
    x = rng.normal(size=(16, 2)).astype(np.float32)
    y = x[:, :1] ** 2
    if options["classify"]:
        y = np.eye(3, dtype=np.float32)[rng.integers(3, size=16)]
    elif options.get("likelihood") == "negative_binomial":
        y = np.round(3 * y)
    junk = [np.pad(a[:8], ((0, 3), (0, 0)), constant_values=np.nan) for a in (x, y)]
    plain = Task(Batch(x[:8], y[:8]), Batch(x[8:], y[8:]))
    padded = plain._replace(support=Padded(*junk, np.arange(11) < 8))
    start = jax.jit(learner.init)(KEY, plain.support)
    params, way = (
        jax.tree.map(lambda p: 0.4 * rng.normal(size=p.shape).astype(np.float32), start)
        for _ in range(2)
    )
    if "fixed" in start:
        params["fixed"], way["fixed"] = start["fixed"], jax.tree.map(np.zeros_like, start["fixed"])

    def loss(t, task):
        return learner.loss(jax.tree.map(lambda p, w: p + t * w, params, way), KEY, task)[0]

    value, slope = jax.jit(jax.value_and_grad(loss))(0.0, padded)
    around = np.array(jax.jit(jax.vmap(loss, (0, None)))(jnp.array([-3e-3, 0, 3e-3]), plain))
    assert value == pytest.approx(around[1], rel=1e-5)
    assert slope == pytest.approx((around[2] - around[0]) / 6e-3, rel=2e-2)


@pytest.mark.parametrize("freedom", [3.0, 6.0, 30.0])
def test_the_mixture_of_normals_has_the_interval_of_its_t_distribution(freedom):
    found = _student(jnp.array([2.0]), jnp.array([9.0]), jnp.array(freedom)).interval(0.9)
    np.testing.assert_allclose(
        np.ravel(found), scipy.stats.t.interval(0.9, freedom, 2, 3), rtol=0.04
    )


def test_no_module_hides_the_function_of_a_built_in_method():
    assert [name for name in METHODS if not callable(getattr(learners, name))] == []
