"""The frozen head against the same sums done the long way."""

import jax
import numpy as np
import pytest

from tsa_jax.core.types import Batch, Padded
from tsa_jax.learners import calibration, frozen_head

fit, compare = jax.jit(frozen_head.fit), jax.jit(frozen_head.compare)
LABELS = np.repeat([0, 1, 2], [1, 4, 7])


def summaries(labels, width, seed=0, noise=0.7):
    centres = np.random.default_rng(0).normal(1, 1, (3, 2, width))
    x = centres[labels] + noise * np.random.default_rng(seed + 1).normal(size=centres[labels].shape)
    return x.astype(np.float32)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def joined(x):
    return unit((unit(x.astype(float)) * [[1], [0.5]]).reshape(len(x), -1))


def cosines(rows, labels, queries):
    means = np.stack([rows[labels == c].mean(0) for c in range(3)])
    residuals = rows - means[labels]
    values, axes = np.linalg.eigh(residuals.T @ residuals + 0.25 * np.eye(rows.shape[1]))
    return unit(queries @ axes / values**0.5) @ unit(means @ axes / values**0.5).T


@pytest.mark.parametrize("width", [4, 16], ids=["more rows than columns", "fewer"])
def test_cosines_and_their_leave_one_out_are_those_of_a_whitened_space(width):
    known, asked = summaries(LABELS, width), summaries(LABELS, width, seed=1)
    head = fit(Batch(known, np.eye(3)[LABELS]))
    rows, queries = (unit(joined(x) - 0.8 * joined(known).mean(0)) for x in (known, asked))
    np.testing.assert_allclose(compare(head, asked)[0], cosines(rows, LABELS, queries), atol=1e-4)
    assert head.testable.tolist() == [False] + [True] * 11
    for i in range(1, 12):
        # The centre moves to that of the others, and each class's mean follows it to first order.
        others, labels = np.delete(joined(known), i, 0), np.delete(LABELS, i)
        shift = 0.8 * (joined(known).mean(0) - others.mean(0))
        lengths = np.linalg.norm(joined(known) - 0.8 * joined(known).mean(0), axis=1)
        pulls = np.array([np.mean(1 / lengths[c == LABELS]) for c in range(3)])
        moved = np.delete(rows, i, 0) + pulls[labels, None] * shift
        without = cosines(moved, labels, joined(known)[i] - 0.8 * others.mean(0))
        np.testing.assert_allclose(unit(np.array(head.held_out[i])), unit(without), atol=1e-4)


def test_one_example_against_forty_is_estimated_as_fitting_again_would():
    rng, labels = np.random.default_rng(0), np.eye(2)[[0] + [1] * 40]
    known = np.float32(rng.normal(size=(2, 96)) + rng.normal(size=(41, 2, 96)))
    known[0] += rng.normal(size=(2, 96))

    def again(mask, example):
        head = frozen_head.fit(Padded(known, labels, mask))
        return frozen_head.logits(head, example[None])[0], head.held_out

    masks = np.arange(41) != np.arange(1, 42)[:, None]  # The last leaves nothing out.
    logits, held_out = jax.jit(jax.vmap(again))(masks, np.roll(known, -1, 0))
    truth = np.mean(np.asarray(logits)[:40].argmax(1) == 1)
    assert 0.6 < truth < 1
    assert np.mean(np.asarray(held_out)[40, 1:].argmax(1) == 1) == pytest.approx(truth, abs=0.051)


@pytest.mark.parametrize("signal", [0, 0.25, 0.4], ids=["no signal", "weak", "strong"])
def test_mean_confidence_follows_the_accuracy_whatever_the_prior_expects(signal):
    rng, labels = np.random.default_rng(1), np.arange(50) % 5
    centres = 1 + signal * rng.normal(size=(200, 5, 2, 32))
    images = np.float32(centres[:, labels] + rng.normal(size=(200, 50, 2, 32)))
    probabilities = np.asarray(_second_half_from_the_first(images))
    accuracy = np.mean(probabilities.argmax(2) == labels[25:])
    assert probabilities.max(2).mean() == pytest.approx(accuracy, abs=0.05)


@jax.jit
@jax.vmap
def _second_half_from_the_first(images):
    head = frozen_head.fit(Batch(images[:25], np.eye(5)[np.arange(25) % 5]))
    return jax.nn.softmax(frozen_head.logits(head, images[25:]))


def test_padding_and_other_features_change_nothing():
    known, asked = summaries(LABELS, 16), summaries(LABELS, 16, seed=1)
    inputs = np.concatenate([known, np.full((2, 2, 16), np.nan, np.float32)])
    targets = np.eye(4)[[*LABELS, 3, 0]]
    support = Padded({"after_03": -inputs, "after_12": inputs, "map": 0 * inputs}, targets, None)
    support = support._replace(mask=np.arange(14) < 12, classes=np.arange(4) < 3)
    answer = jax.jit(lambda batch: frozen_head.logits(frozen_head.fit(batch), asked))
    padded, plain = answer(support), frozen_head.logits(fit(Batch(known, np.eye(3)[LABELS])), asked)
    np.testing.assert_allclose(padded[:, :3], plain, rtol=1e-3, atol=1e-3)
    assert not jax.nn.softmax(padded)[:, 3].any()


def test_it_makes_no_lapack_call_which_could_hang_a_batch_of_tasks():
    assert "lapack" not in fit.lower(Batch(summaries(LABELS, 16), np.eye(3)[LABELS])).as_text()


def test_identical_examples_give_even_odds():
    same = np.ones((12, 2, 16), np.float32)
    head = fit(Batch(same, np.eye(3)[LABELS]))
    np.testing.assert_allclose(jax.nn.softmax(frozen_head.logits(head, same)), 1 / 3, atol=0.01)


def test_a_large_support_corrects_the_sharpness_to_its_own():
    rng, statistics = (
        np.random.default_rng(0),
        fit(Batch(summaries(LABELS, 16), np.eye(3)[LABELS]))[4],
    )
    found = calibration.Similarities(*rng.uniform(0.3, 0.6, (2, 4000, 3)).astype(np.float32))
    plain = np.array(calibration.logits(statistics, found, 0, fewer=1))
    for truth in (-1.0, -0.5):
        labels = np.eye(3)[(plain * np.exp(truth) + rng.gumbel(size=plain.shape)).argmax(1)]
        correction, _ = jax.jit(calibration.corrected)(statistics, found, labels)
        assert correction == pytest.approx(truth, abs=0.2)
