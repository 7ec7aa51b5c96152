"""Temperature scaling, and the folds that a trained model is tested on."""

import jax
import numpy as np
import pytest
from scipy import special

from tsa_jax.kinds.images import cross_validation
from tsa_jax.learners import temperature

log_scale = jax.jit(temperature.log_scale)


@pytest.mark.parametrize("scale", [0.01, 0.3, 1, 5])
def test_many_examples_undo_any_wrong_scale(scale):
    rng = np.random.default_rng(0)
    true = 2 * rng.normal(size=(4000, 4))
    labels = np.eye(4)[(true + rng.gumbel(size=true.shape)).argmax(1)]
    assert log_scale(true / scale, labels) == pytest.approx(np.log(scale), abs=0.1)


def test_examples_with_no_label_count_for_nothing():
    logits = np.random.default_rng(0).normal(size=(4000, 4))
    assert log_scale(logits, np.zeros((4000, 4))) == 0
    labels = np.eye(4)[logits.argmin(1)] * (np.arange(4000) < 25)[:, None]
    scale = np.exp(log_scale(logits, labels))
    assert scale == pytest.approx(np.exp(log_scale(logits[:25], labels[:25])), rel=0.01)
    assert special.softmax(scale * logits, 1).max() < 0.27  # All 25 are wrong, so it is guessing.


@pytest.mark.parametrize("seed", range(20))
def test_folds_are_disjoint_and_leave_every_class_an_example(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, rng.choice([3, 8, 300]), rng.integers(2, 7))
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    turns, testable = cross_validation.folds(labels), counts[counts > 1].sum()
    assert len(set(turns.ravel())) == turns.size >= min(testable - 4, 100)
    for rows in turns:
        assert set(np.delete(labels, rows)) == set(labels)
    np.testing.assert_array_equal(cross_validation.folds(labels.max() - labels), turns)
