"""MMAML against its equations, and the strided layers that it and HSML use."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.learners.helpers import (
    assert_close,
    assert_gradient_matches_differences,
    blobs,
    flat,
    key,
    meta_gradient,
    pick,
    random_like,
    random_params,
)
from tsa_jax.core.losses import cross_entropy
from tsa_jax.core.types import Batch
from tsa_jax.learners.maml import maml
from tsa_jax.learners.mmaml import mmaml
from tsa_jax.models import MLP
from tsa_jax.models.cpu.strided import Conv, max_pool
from tsa_jax.models.modulated import ImageEncoder, ModulatedMLP, SequenceEncoder

TASK = pick(blobs(1, seed=0), 0)


def build(**options):
    encoder = SequenceEncoder((6,), units=2, layers=1)
    return mmaml(ModulatedMLP(3, (6,)), encoder, cross_entropy, **options)


def test_without_modulation_or_clipping_it_is_maml():
    learner = build(inner_clip=None)
    params = random_params(learner, TASK.support)
    params["encoder"]["film0"] = jax.tree.map(np.zeros_like, params["encoder"]["film0"])
    loss, grads = meta_gradient(learner, params, TASK)
    plain = maml(MLP((6,), 3), cross_entropy, inner_lr=0.05)
    expected = meta_gradient(plain, {"weights": params["weights"]}, TASK)
    assert_close((loss, {"weights": grads["weights"]}), expected)


def test_steps_are_clipped_and_leave_the_encoder_alone():
    learner = build(inner_clip=0.01, test_steps=2)
    params = random_params(learner, TASK.support)
    adapted = jax.jit(learner.adapt)(params, key(), TASK.support).params
    assert_close(np.abs(flat(adapted["weights"]) - flat(params["weights"])).max(), 0.001, 1e-6)
    assert_close(adapted["encoder"], params["encoder"], 0)


@jax.enable_x64(True)
def test_meta_gradient_matches_finite_differences():
    learner, task = build(inner_steps=2), jax.tree.map(np.float64, TASK)
    params = random_params(learner, task.support)
    assert_gradient_matches_differences(lambda p: learner.loss(p, key(), task)[0], params)


def test_image_encoder_ignores_order_and_labels():
    encoder, images = ImageEncoder((2, 4), code_size=8), random_like(np.zeros((3, 6, 6, 3)))
    variables = random_like(jax.eval_shape(encoder.init, key(), Batch(images, np.eye(3))))
    encode = jax.jit(lambda x, y: encoder.apply({"params": variables["params"]}, Batch(x, y)))
    modulation = flat(encode(images, np.eye(3)))
    assert_close(flat(encode(images[::-1], np.ones((3, 3)))), modulation)
    assert np.abs(flat(encode(-images, np.eye(3))) - modulation).max() > 1e-3


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1)])
def test_both_forms_of_conv_match_flax(size, stride, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    x, kernel = random_like((np.zeros((2, 7, 6, 3)), np.zeros((size, size, 3, 4))))
    reference = nn.Conv(4, (size, size), stride, padding=size // 2, use_bias=False)
    variables = {"params": {"kernel": kernel}}
    assert_close(jax.jit(Conv(4, size, stride).apply)(variables, x), reference.apply(variables, x))


def test_max_pool_matches_flax():
    x = random_like(np.zeros((2, 7, 6, 3)))
    expected = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
    assert_close(jax.jit(lambda x: max_pool(x, 3, 2))(x), expected, 0)
