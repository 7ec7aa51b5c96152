"""Solves and evidence ask an accelerator for float32 products, derivatives included."""

import re

import jax
import numpy as np
import pytest

from tsa_jax.core import target
from tsa_jax.core.types import Batch, Task
from tsa_jax.learners import frozen_head
from tsa_jax.learners.alpaca import alpaca
from tsa_jax.learners.mixed_effects import mixed_effects
from tsa_jax.models import MLP

KEY = jax.random.key(0)
ROWS, CLASSES = np.ones((6, 4), np.float32), np.eye(2, dtype=np.float32)[np.arange(6) % 2]


def assert_highest(monkeypatch, fn, *args):
    monkeypatch.setattr(target, "platform", lambda: "tpu")
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and "stablehlo.cholesky" in text
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.parametrize(
    ("learner", "targets"),
    [
        (alpaca(MLP(())), CLASSES),
        (mixed_effects(MLP((), 3), classify=False), CLASSES[:, :1]),
        (mixed_effects(MLP((), 3), classify=True), CLASSES),
    ],
)
def test_last_layers(monkeypatch, learner, targets):
    rows = Batch(ROWS, targets)

    def everything(params):
        adapted = learner.adapt(params, KEY, rows)
        gradient = jax.grad(lambda p: learner.loss(p, KEY, Task(rows, rows))[0])(params)
        return gradient, learner.predict(adapted, ROWS), learner.predict.evidence(adapted)

    assert_highest(monkeypatch, everything, jax.eval_shape(learner.init, KEY, rows))


def test_the_frozen_head(monkeypatch):
    def answers(x):
        head = frozen_head.fit(Batch(x, CLASSES))
        return frozen_head.logits(head, x), frozen_head.outsider(head, x)

    assert_highest(monkeypatch, answers, ROWS.reshape(6, 2, 2))
