import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tsa_jax
from tsa_jax.learners import proto_maml
from tsa_jax.models import MLP, ConvNet, as_model

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
LABELS = np.eye(3, dtype=np.float32)[[0, 1, 2, 2, 0]]
SUPPORT = tsa_jax.Batch(RNG.normal(size=(5, 4)).astype(np.float32), LABELS)
QUERIES = RNG.normal(size=(6, 4)).astype(np.float32)
IDENTITY = as_model(lambda params, x: x, {})


def answers(learner, support=SUPPORT, queries=QUERIES):
    def run(support, queries):
        return learner.predict(learner.adapt(learner.init(KEY, SUPPORT), KEY, support), queries)

    return np.asarray(jax.jit(run)(support, queries))


def test_before_adaptation_it_scores_centred_cosines():
    def unit(rows):
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    centre = SUPPORT.inputs.mean(0)
    expected = 10 * unit(QUERIES - centre) @ unit(LABELS.T @ unit(SUPPORT.inputs - centre)).T
    np.testing.assert_allclose(answers(proto_maml(IDENTITY, inner_steps=0)), expected, atol=1e-4)


def test_relabelling_permutes_the_logits_and_adaptation_fits_the_support():
    learner, order = proto_maml(MLP((6,), 5), inner_lr=0.05), [2, 0, 1]
    relabelled = answers(learner, SUPPORT._replace(targets=LABELS[:, order]), SUPPORT.inputs)
    adapted = answers(learner, queries=SUPPORT.inputs)
    np.testing.assert_allclose(relabelled, adapted[:, order], atol=1e-4)
    unadapted = answers(proto_maml(MLP((6,), 5), inner_steps=0), queries=SUPPORT.inputs)
    assert tsa_jax.cross_entropy(adapted, LABELS) < tsa_jax.cross_entropy(unadapted, LABELS)


@pytest.mark.parametrize("mode", ["stored", "support", "support_plus_one", "transductive"])
def test_queries_affect_each_other_in_transductive_mode_only(mode):
    learner = proto_maml(IDENTITY, bn_mode=mode, stored=True)
    same = np.allclose(answers(learner)[:1], answers(learner, queries=QUERIES[:1]), atol=1e-5)
    assert same == (mode != "transductive")


@pytest.mark.parametrize("counts", [(15, 15, 15, 15, 15), (45, 20, 6, 3, 1)])
def test_transduction_is_no_worse_than_induction_for_any_numbers_of_queries(counts):
    rng, known, asked = np.random.default_rng(1), np.arange(25) % 5, np.repeat(range(5), counts)
    centres = 0.5 * rng.normal(size=(300, 5, 16))
    examples, queries = (
        np.float32(centres[:, x] + rng.normal(size=(300, len(x), 16))) for x in (known, asked)
    )

    def accuracy(mode):
        learner = proto_maml(IDENTITY, inner_steps=0, bn_mode=mode)

        def answer(examples, queries):
            support = tsa_jax.Batch(examples, np.eye(5, dtype=np.float32)[known])
            return learner.predict(learner.adapt(learner.init(KEY, support), KEY, support), queries)

        return np.mean(jax.jit(jax.vmap(answer))(examples, queries).argmax(2) == asked)

    assert accuracy("transductive") > accuracy("support")


def test_stored_statistics_get_no_gradient():
    learner = proto_maml(ConvNet(filters=2, depth=1), inner_steps=1, stored=True, bn_mode="stored")
    batch = tsa_jax.Batch(RNG.random((5, 4, 4, 3), np.float32), LABELS)
    task = tsa_jax.Task(batch, batch._replace(inputs=batch.inputs[::-1]))
    grads = jax.jit(
        lambda: jax.grad(lambda p: learner.loss(p, KEY, task)[0])(learner.init(KEY, batch))
    )()
    assert not ravel_pytree(grads["stats"])[0].any()
    assert ravel_pytree(grads["weights"])[0].any()


def test_the_meta_gradient_matches_finite_differences():
    with jax.enable_x64():
        learner = proto_maml(MLP((), 4), body=MLP((), 4), inner_lr=0.05, learn_rates=True)
        task = jax.tree.map(jnp.float64, tsa_jax.Task(SUPPORT, tsa_jax.Batch(QUERIES[:5], LABELS)))
        flat, unflatten = ravel_pytree(jax.tree.map(jnp.float64, learner.init(KEY, SUPPORT)))
        loss = jax.jit(jax.value_and_grad(lambda x: learner.loss(unflatten(x), KEY, task)[0]))
        step = 1e-6 * RNG.normal(size=flat.shape)
        numeric = (loss(flat + step)[0] - loss(flat - step)[0]) / 2
        assert float(loss(flat)[1] @ step) == pytest.approx(float(numeric), rel=1e-5)


def test_mirror_average_scores_the_mean_of_each_image_and_its_mirror():
    pixels = as_model(lambda params, x: x.reshape(len(x), -1), {})
    images, queries = RNG.random((2, 5, 2, 3, 1), np.float32)
    support = tsa_jax.Batch(images, LABELS)

    def answer(support, queries, **options):
        learner = proto_maml(pixels, inner_steps=0, stored=True, **options)
        return learner.predict(learner.adapt(learner.init(KEY, support), KEY, support), queries)

    def folded(x):
        return (x + x[:, :, ::-1]) / 2

    found = answer(support, queries, mirror_average=True)
    expected = answer(support._replace(inputs=folded(images)), folded(queries))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert not np.allclose(found, answer(support, queries), atol=0.1)
    with pytest.raises(tsa_jax.UserError, match="needs images"):
        answers(proto_maml(IDENTITY, stored=True, mirror_average=True))
    with pytest.raises(tsa_jax.UserError, match="needs stored"):
        proto_maml(pixels, mirror_average=True)
