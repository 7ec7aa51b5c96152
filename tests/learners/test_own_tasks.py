"""Tasks as people have them, beyond what the contract suite checks on every learner."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tsa_jax
from tests.learners.helpers import (
    assert_close,
    blobs,
    half_square,
    key,
    meta_gradient,
    padded,
    pick,
    predictions,
    quadratic_task,
    random_like,
    random_params,
    scalar_model,
)
from tests.learners.registry import LEARNERS, VECTORS, VectorEncoder, VectorNet
from tsa_jax import Batch, Task, UserError, cross_entropy, learners, signatures, theory
from tsa_jax.core.losses import MASKED_LOGIT, outputs_on
from tsa_jax.core.padding import side_by_side
from tsa_jax.learners.reptile import minibatch
from tsa_jax.models import MLP, as_model
from tsa_jax.models.modulated import ImageEncoder, ModulatedMLP, SequenceEncoder
from tsa_jax.models.partition import matching

TASK = pick(blobs(1, seed=0), 0)
PADDED = Task(*map(padded, TASK))
LABELLED = TASK.support._replace(targets=TASK.support.targets.argmax(1))
METRIC = ["protonet", "matching_net", "proto_maml"]


@pytest.mark.parametrize("name", METRIC)
def test_integer_labels_need_no_count_of_classes(name):
    learner = LEARNERS[name](VECTORS)
    params, inputs = random_params(learner, LABELLED), TASK.query.inputs
    logits = predictions(learner, params, LABELLED, inputs)
    assert_close(logits[:, :3], predictions(learner, params, TASK.support, inputs), 1e-4)
    assert (logits[:, 3:] == np.float32(MASKED_LOGIT)).all()
    told = LEARNERS[name](VECTORS, ways=3)
    shape = jax.eval_shape(lambda p: told.predict(told.adapt(p, key(), LABELLED), inputs), params)
    assert shape.shape == (9, 3)
    with pytest.raises(UserError, match="ways="):
        learner.adapt(params, key(), LABELLED._replace(targets=LABELLED.targets + 10))


@pytest.mark.parametrize("name", ["maml", "proto_maml"])
def test_a_padded_class_is_as_good_as_none_in_transductive_training(name):
    def widen(batch):
        targets = np.pad(batch.targets, ((0, 0), (0, 1)), constant_values=np.nan)
        return padded(batch._replace(targets=targets), np.arange(4) < 3)

    narrow, wide = (
        LEARNERS[name](VECTORS._replace(model=VectorNet(ways)), bn_mode="transductive")
        for ways in (3, 4)
    )
    task = Task(*map(widen, TASK))
    params, shapes = random_params(wide, task.support), random_params(narrow, TASK.support)

    def cut(tree):
        return jax.tree.map(lambda x, like: x[tuple(map(slice, like.shape))], tree, shapes)

    loss, grads = meta_gradient(wide, params, task)
    assert_close((loss, cut(grads)), meta_gradient(narrow, cut(params), TASK), 2e-4)


def test_padding_changes_no_signature_route_or_distance():
    learner = learners.maml(VECTORS.model, cross_entropy, inner_steps=1, bn_mode="transductive")
    params, model = random_params(learner, TASK.support), as_model(VECTORS.model)
    moments = signatures.moments(lambda p, x, mask=None: model.apply(p["weights"], x, mask=mask)[1])
    soft = learners.route_softly(learner, cross_entropy, logits=True, temperature=1)

    @jax.jit
    def describe(params, task):
        each = signatures.weights(learner), signatures.magnitude(learner), moments, soft.score
        distance = theory.distance_to_optimum(learner, cross_entropy, params, key(), task)
        return [signature(params, key(), task.support) for signature in each], distance

    assert_close(describe(params, PADDED), describe(params, TASK), 1e-3)
    with pytest.raises(UserError, match="mask"):
        signatures.moments(lambda p, x: model.apply(p["weights"], x)[1])(params, key(), PADDED[0])


def test_the_evaluator_hides_padded_queries_from_a_transductive_learner():
    class One:
        domains = ("one",)

        def sample(self, split, indices):
            return jax.tree.map(lambda x: np.stack([x] * len(indices)), PADDED)

    learner = learners.protonet(VECTORS.body, bn_mode="transductive")
    params = random_params(learner, TASK.support)
    score = tsa_jax.evaluate(learner, params, One(), cross_entropy, episodes=1).mean
    logits = predictions(learner, params, TASK.support, TASK.query.inputs)
    assert_close(score, cross_entropy(logits, TASK.query.targets), 1e-4)


@pytest.mark.parametrize("images", [False, True])
def test_mmaml_encoders_skip_padding(images):
    encoder = as_model(ImageEncoder((2,), 4) if images else SequenceEncoder((3,), 2, 1))
    support = random_like(Batch(np.zeros((4, 2, 2, 3)), np.zeros((4, 2))))
    params = random_like(jax.eval_shape(encoder.init, key(), support))
    encode = jax.jit(lambda batch: encoder.apply(params, batch, mask=batch.mask)[0])
    assert_close(encode(padded(support)), encode(support), 1e-4)


def test_an_encoder_that_may_read_padding_is_refused():
    learner = learners.mmaml(ModulatedMLP(3, (16,)), VectorEncoder(), cross_entropy)
    with pytest.raises(UserError, match="masked_encoder"):
        jax.eval_shape(learner.init, key(), PADDED.support)


class TwoHeads(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(4)(side_by_side(x[0] if isinstance(x, tuple) else x)))
        return {"kind": nn.Dense(3)(x), "place": nn.Dense(2)(x)}


def two_losses(outputs, targets):
    place = tsa_jax.mean_squared_error(outputs["place"], targets["place"])
    return cross_entropy(outputs["kind"], targets["kind"]) + place


SEVERAL = {
    "maml": learners.maml,
    "anil": lambda *both, **options: learners.anil(MLP((4,)), *both, **options),
    "reptile": learners.reptile,
    "imaml": learners.imaml,
    "meta_lstm": learners.meta_lstm,
    "hsml": lambda *both, **options: learners.hsml(*both, aggregator="mean", **options),
    "mmaml": lambda net, loss, **o: learners.mmaml(net, SequenceEncoder((1,), 1, 1), loss, **o),
    "matching_net": lambda net, loss, **options: learners.matching_net(
        MLP((4,)), lambda y, t: jnp.mean(y["place"] - t["place"]), readout="regression", **options
    ),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_outputs_and_targets_may_be_pytrees(name):
    learner = SEVERAL[name](TwoHeads(), two_losses, bn_mode="support_plus_one")
    x, kind = LABELLED
    rows = padded(Batch({"x": x}, {"kind": kind, "place": x[:, :2]}))

    def run(task):
        params = learner.init(key(), task.support)
        adapted = learner.adapt(params, key(), task.support)
        return learner.loss(params, key(), task)[0], outputs_on(learner, adapted, task.query)

    loss, outputs = jax.eval_shape(run, Task(rows, rows))
    assert loss.shape == () and outputs["place"].shape == (10, 2)


def test_minibatches_are_drawn_from_the_rows_of_a_pytree():
    rows = np.arange(20)
    batch = minibatch(key(), Batch({"a": rows, "b": -rows}, rows), 0, 4)
    assert len(set(batch.targets.tolist())) == 4
    assert_close(batch.inputs, {"a": batch.targets, "b": -batch.targets})


def test_a_minibatch_larger_than_the_real_rows_has_each_once():
    batch = minibatch(key(), padded(Batch(np.arange(3), np.arange(3))), 5, 4)
    assert batch.targets[batch.mask].tolist() == [0, 1, 2]


def test_each_inner_step_drops_different_units():
    def network(weights, x, key):
        return (x * weights * jax.random.bernoulli(key, 0.5, weights.shape)).sum(1)

    model = as_model(network, np.zeros(200, np.float32))
    learner = learners.maml(model, lambda y, _: -y.mean(), inner_lr=1.0, bn_mode="transductive")
    support = Batch(np.ones((1, 200), np.float32), np.zeros(1))
    kept = learner.adapt(learner.init(key(), support), key(), support).params["weights"]
    assert set(kept.tolist()) == {0, 1, 2, 3, 4, 5}


@pytest.mark.parametrize("optimizer", ["adam", optax.adam(0.25)])
def test_maml_takes_an_inner_optimizer(optimizer):
    # Adam's first step is its rate, however steep the loss: from 0 to 0.25, with a slope of 1.
    options = {"inner_lr": 0.25, "inner_steps": 1, "inner_optimizer": optimizer}
    learner = learners.maml(scalar_model(0.0), half_square, **options)
    loss, grads = meta_gradient(learner, {"weights": 0.0}, quadratic_task(a=9, s=2, q=1))
    assert_close((loss, grads["weights"]), (0.75**2 / 2, -0.75), 1e-4)


@pytest.mark.parametrize("name", ["proto_maml", "reptile"])
def test_other_inner_loops_take_an_optimizer(name):
    steps = {"inner_optimizer": optax.add_decayed_weights(-0.5), "inner_clip": 0, "test_steps": 2}
    learner = LEARNERS[name](VECTORS, **steps)
    params = random_params(learner, TASK.support)
    adapted = jax.jit(learner.adapt)(params, key(), TASK.support).params
    before, after = (matching(tree, "kernel") for tree in (params, adapted))
    assert_close(jax.tree.map(lambda x: x / 4, before), after)
