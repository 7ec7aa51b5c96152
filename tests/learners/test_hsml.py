"""HSML against its equations."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    blobs,
    key,
    pick,
    predictions,
    random_like,
    random_params,
)
from tests.learners.registry import VECTORS
from tsa_jax.core.losses import cross_entropy
from tsa_jax.learners.hsml import hsml
from tsa_jax.learners.maml import maml
from tsa_jax.models.hierarchy import SoftHierarchy

TASK = pick(blobs(1, seed=0), 0)


def test_a_blank_gate_gives_maml_from_half_of_each_adapted_weight():
    learner = hsml(VECTORS.model, cross_entropy, width=4)
    params = random_params(learner, TASK.support)
    params["gate"]["opening"] = jax.tree.map(np.zeros_like, params["gate"]["opening"])
    halved = jax.tree.map(lambda w: w / 2, params["weights"])
    halved["BatchNorm_0"] = params["weights"]["BatchNorm_0"]
    plain = maml(VECTORS.model, cross_entropy, inner_lr=0.05)
    expected, _ = jax.jit(plain.loss)({"weights": halved}, key(), TASK)
    loss, metrics = jax.jit(learner.loss)(params, key(), TASK)
    assert_close(metrics["task_loss"], expected)
    assert_close(loss, expected + 0.01 * metrics["reconstruction"])


def test_hierarchy_matches_its_equations():
    module, g = SoftHierarchy(spread=2.0), np.float32([0.3, -1.0, 0.5])
    variables = random_like(jax.eval_shape(module.init, key(), g))
    w = variables["params"]

    def view(level, cluster, x):
        layer = w[f"update{level}"]
        return np.tanh(x @ layer["kernel"][:, cluster] + layer["bias"][cluster])

    p = softmax(-np.square(g - w["centres"]).sum(1) / 4)
    h = np.array([p[k] * view(0, k, g) for k in range(4)])
    q = softmax(h @ w["assign1"]["kernel"] + w["assign1"]["bias"], axis=1)
    u = [sum(q[k, m] * view(1, m, h[k]) for k in range(4)) for m in range(2)]
    root = view(2, 0, u[0]) + view(2, 0, u[1])
    assert_close(jax.jit(module.apply)(variables, g), (root, [p[None], q, np.ones((2, 1))]))


@jax.enable_x64(True)
def test_meta_gradient_matches_finite_differences():
    learner = hsml(VECTORS.model, cross_entropy, width=4, inner_steps=2)
    task = jax.tree.map(np.float64, TASK)
    params = random_params(learner, task.support)
    assert_gradient_matches_differences(lambda p: learner.loss(p, key(), task)[0], params)


@pytest.mark.parametrize("aggregator", ["mean", "recurrent"])
def test_only_the_recurrent_aggregator_sees_the_order(aggregator):
    learner = hsml(VECTORS.model, cross_entropy, width=4, aggregator=aggregator)
    params = random_params(learner, TASK.support)
    forward, backward = (
        predictions(learner, params, pick(TASK.support, slice(None, None, s)), TASK.query.inputs)
        for s in (1, -1)
    )
    assert np.allclose(forward, backward, atol=1e-4) == (aggregator == "mean")
