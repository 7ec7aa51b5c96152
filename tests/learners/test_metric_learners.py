"""Matching Net and ProtoNet against their equations, on inputs that are their own embeddings."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from tests.learners.helpers import (
    assert_close,
    blobs,
    key,
    pick,
    predictions,
    random_like,
)
from tsa_jax.core.errors import UserError
from tsa_jax.core.types import Batch
from tsa_jax.learners.matching_net import matching_net
from tsa_jax.learners.protonet import protonet
from tsa_jax.models import as_model
from tsa_jax.models.recurrent import FullContext

IDENTITY = as_model(lambda params, x: x, {})
SUPPORT, QUERY = pick(blobs(1, seed=0), 0)


def outputs(learner, support=SUPPORT, inputs=QUERY.inputs):
    return np.asarray(predictions(learner, {"weights": {}}, support, inputs))


def test_matching_net_by_hand():
    # The cosines are 1, 0 and −1, and the first and last examples share a class.
    support = Batch(np.float32([[2, 0], [0, 3], [-1, 0]]), np.float32([[1, 0], [0, 1], [1, 0]]))
    query, total = np.float32([[5, 0]]), np.e + 1 + 1 / np.e
    attention = outputs(matching_net(IDENTITY), support, query)
    assert_close(np.exp(attention), np.array([[np.e + 1 / np.e, 1]]) / total)
    assert_close(outputs(matching_net(IDENTITY, readout="sum"), support, query), np.zeros((1, 2)))

    points = support._replace(targets=np.float32([[1], [2], [-3]]))
    learner = matching_net(IDENTITY, readout="regression", temperature=0.5)
    assert_close(outputs(learner, points, query)[0, 0], softmax([2, 0, -2]) @ [1, 2, -3])


def test_matching_net_readouts_agree_at_one_shot():
    support = pick(SUPPORT, slice(3))
    summed = outputs(matching_net(IDENTITY, readout="sum"), support)
    assert_close(outputs(matching_net(IDENTITY), support), log_softmax(summed, axis=1))


def test_matching_net_ignores_order_and_scale():
    scaled = SUPPORT._replace(inputs=SUPPORT.inputs * np.arange(1, 8)[:, None])
    learner = matching_net(IDENTITY)
    moved = outputs(learner, pick(scaled, slice(None, None, -1)), 3 * QUERY.inputs)
    assert_close(moved, outputs(learner))


def test_full_context_matches_its_equations():
    module, x, support = FullContext(10), QUERY.inputs[0], SUPPORT.inputs
    variables = random_like(jax.eval_shape(module.init, key(), QUERY.inputs, support), scale=0.2)
    weights, cell, zero = (
        variables["params"],
        jax.jit(nn.LSTMCell(10).apply),
        np.zeros(10, np.float32),
    )

    def read(name, rows):
        carry, seen = (zero, zero), []
        for row in rows:
            carry, output = cell({"params": weights["encoder"][name]}, carry, row)
            seen.append(output)
        return np.array(seen)

    g = support + read("forward", support) + read("backward", support[::-1])[::-1]
    c, h, r = zero, zero, g.mean(0)
    for _ in range(3):
        (c, _), output = cell({"params": weights["reader"]}, (c, h), np.r_[x, r])
        h = x + np.asarray(output)
        r = softmax(g @ h) @ g
    assert_close(jax.jit(module.apply)(variables, QUERY.inputs, support)[0], h)


def test_protonet_is_a_linear_head():
    labels = SUPPORT.targets.argmax(1)
    centres = np.array([SUPPORT.inputs[labels == k].mean(0) for k in range(3)])
    linear = QUERY.inputs @ (2 * centres).T - np.square(centres).sum(1)
    assert_close(softmax(outputs(protonet(IDENTITY)), axis=1), softmax(linear, axis=1))


@pytest.mark.parametrize("factory", [protonet, matching_net])
def test_a_class_without_examples_is_never_predicted(factory):
    logits = outputs(factory(IDENTITY), pick(SUPPORT, slice(2)))  # Classes 2 and 0.
    assert np.isfinite(logits).all() and softmax(logits, axis=1)[:, 1].max() < 1e-9


@pytest.mark.parametrize("factory", [protonet, matching_net])
@pytest.mark.parametrize("targets", [np.zeros((7, 1)), np.zeros(7)])
def test_targets_that_are_not_labels_are_refused(factory, targets):
    with pytest.raises(UserError, match="one-hot"):
        outputs(factory(IDENTITY), SUPPORT._replace(targets=targets))
