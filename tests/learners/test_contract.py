"""What the trainer and the evaluator rely on, checked on every learner in the registry."""

import functools

import jax
import numpy as np
import optax
import pytest

from tests.learners.helpers import (
    assert_close,
    blobs,
    flat,
    in_batches,
    key,
    mean_score,
    meta_train,
    padded,
    pick,
)
from tests.learners.registry import (
    DROPPING,
    IMAGES,
    LEARNERS,
    REGRESSORS,
    VECTORS,
    WITHOUT_INNER_LOOP,
)
from tests.toys import two_devices
from tsa_jax.core.errors import UserError
from tsa_jax.core.losses import MASKED_LOGIT, accuracy, outputs_on
from tsa_jax.core.post_update import apply_post_update
from tsa_jax.core.types import Batch, Task
from tsa_jax.training.updates import meta_update

TASK = pick(blobs(1, seed=0), 0)
every_learner = pytest.mark.parametrize("name", LEARNERS)
# Those left out treat padding and keys with the very code of another that is in.
KINDS = [name for name in LEARNERS if name not in ("fomaml", "meta_sgd", "matching_net")]
every_kind = pytest.mark.parametrize("name", KINDS)
with_regressors = pytest.mark.parametrize("name", [*LEARNERS, *REGRESSORS])
every_regressor = pytest.mark.parametrize("name", REGRESSORS)


def build(name, networks=VECTORS, **options):
    return (LEARNERS | REGRESSORS)[name](networks, **options)


@functools.cache
def start(name):
    return jax.device_get(jax.jit(build(name).init)(key(), TASK.support))


@functools.cache
def one_task(name):
    """`(params, task) -> (loss, metrics, meta-gradient, predictions)`, plain and compiled."""
    learner = build(name)

    def run(params, task):
        rng = jax.random.key(0)
        (loss, metrics), grads = jax.value_and_grad(learner.loss, has_aux=True)(params, rng, task)
        outputs = outputs_on(learner, learner.adapt(params, rng, task.support), task.query)
        return loss, metrics, grads, outputs

    return run, jax.jit(run)


@with_regressors
def test_shapes_under_jit(name):
    loss, metrics, grads, outputs = one_task(name)[1](start(name), TASK)
    assert all(np.shape(value) == () for value in [loss, *metrics.values()])
    assert outputs.shape == TASK.query.targets.shape
    assert np.isfinite(flat([loss, metrics, grads, outputs])).all()
    assert np.abs(flat(grads)).max() > 1e-3


@with_regressors
@pytest.mark.slow
def test_vmap_inside_pmap_equals_one_task_at_a_time(name):
    run, compiled = one_task(name)
    tasks = blobs(4, seed=1)
    mapped = jax.pmap(jax.vmap(run, (None, 0)), in_axes=(None, 0))
    arguments = (start(name), in_batches(tasks, 2))
    results = jax.device_get(mapped(*arguments))
    for index in range(4):
        alone = compiled(start(name), pick(tasks, index))
        assert_close(pick(results, divmod(index, 2)), alone, 1e-3)


@with_regressors
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow
def test_shard_map_equals_one_task_at_a_time(name, check_vma):
    """An outer step and the predictions. With `check_vma=False` this is what `pmap` runs."""
    learner, tasks, params = build(name), blobs(4, seed=1), start(name)
    update = meta_update(learner, optax.sgd(1.0))
    keys = jax.vmap(jax.random.key)(np.zeros(4, int))

    def answer(params, rng, task):
        return outputs_on(learner, learner.adapt(params, rng, task.support), task.query)

    def on_device(params, keys, tasks):
        state, metrics = update.step(update.init(params), keys, tasks, axis_name="tasks")
        return (state.params, metrics), jax.vmap(answer, (None, 0, 0))(params, keys, tasks)

    shared, split = jax.P(), jax.P("tasks")
    specs = {"in_specs": (shared, split, split), "out_specs": (shared, split)}
    sharded = jax.shard_map(on_device, mesh=two_devices(), check_vma=check_vma, **specs)
    (moved, metrics), outputs = jax.jit(sharded)(params, keys, tasks)

    loss, means, grads, expected = mean_over_tasks(name, tasks)
    means = {"loss": loss, **means}
    stepped = apply_post_update(learner, params, jax.tree.map(np.subtract, params, grads), means)
    assert_close((moved, metrics, outputs), (stepped, means, expected), 1e-3)


# One learner for each way in which a meta-gradient is made.
@pytest.mark.parametrize("name", ["maml", "proto_maml", "reptile", "imaml", "meta_lstm"])
def test_a_users_own_gradient_under_shard_map_is_that_of_the_mean_loss(name):
    learner, tasks = build(name), blobs(2, seed=1)

    def mean_loss(params, tasks):
        task = jax.tree.map(lambda x: x[0], tasks)
        return jax.lax.pmean(learner.loss(params, jax.random.key(0), task)[0], "tasks")

    specs = {"in_specs": (jax.P(), jax.P("tasks")), "out_specs": jax.P()}
    sharded = jax.shard_map(jax.grad(mean_loss), mesh=two_devices(), **specs)
    assert_close(jax.jit(sharded)(start(name), tasks), mean_over_tasks(name, tasks)[2], 1e-3)


def mean_over_tasks(name, tasks):
    """The mean loss, metrics and meta-gradient under `jit`, and every task's predictions."""
    count = len(tasks.query.targets)
    each = [one_task(name)[1](start(name), pick(tasks, index)) for index in range(count)]
    *training, outputs = jax.tree.map(lambda *rows: np.stack(rows), *each)
    return *jax.tree.map(lambda rows: rows.mean(0), training), outputs


@with_regressors
def test_checkpoint_round_trip(name, tmp_path):
    import orbax.checkpoint as ocp

    shapes = jax.eval_shape(build(name).init, key(1), TASK.support)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", start(name))
        checkpointer.wait_until_finished()
        blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        restored = checkpointer.restore(tmp_path / "params", blank)
    compiled = one_task(name)[1]
    assert_close(compiled(restored, TASK), compiled(start(name), TASK), 0)


@with_regressors
@pytest.mark.slow
def test_learns_to_ignore_noisy_inputs(name):
    learner, steps = build(name), 600
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))
    if name.endswith("reptile"):
        steps, optimizer = 2000, optax.sgd(optax.linear_schedule(1.0, 0.0, 2000))
    train = jax.jit(lambda params, tasks: meta_train(learner, params, tasks, optimizer))
    score = jax.jit(lambda params, tasks: mean_score(learner, params, tasks, accuracy))
    trained = train(start(name), in_batches(blobs(2 * steps, seed=2), 2))
    before, after = (score(params, blobs(100, seed=3)) for params in (start(name), trained))
    assert before < 0.6 and after > 0.8


@functools.cache
def answers(name, mode):
    """`task -> predictions`, compiled."""
    learner = build(name, bn_mode=mode)

    def run(params, task):
        adapted = learner.adapt(params, jax.random.key(0), task.support)
        return outputs_on(learner, adapted, task.query)

    return functools.partial(jax.jit(run), start(name))


@every_learner
@pytest.mark.parametrize("mode", ["support", "support_plus_one", "transductive"])
def test_only_transductive_queries_affect_each_other(name, mode):
    changed = jax.tree.map(np.copy, TASK)
    changed.query.inputs[1:] = 3 * changed.query.inputs[1:] + 1
    first, second = (answers(name, mode)(task)[0] for task in (TASK, changed))
    assert (np.abs(first - second).max() > 1e-5) == (mode == "transductive")


def awkward(classes=(True, True, True)):
    """`TASK` with inputs in a dict, integer labels and padding. Rows of other classes join that."""

    def convert(batch):
        inputs = {"a": batch.inputs[:, :4], "b": batch.inputs[:, 4:].reshape(-1, 2, 3)}
        rows = padded(Batch(inputs, batch.targets.argmax(1)), np.array(classes))
        return rows._replace(mask=rows.mask & np.isin(rows.targets, np.flatnonzero(classes)))

    return Task(*map(convert, TASK))


@every_kind
def test_padding_pytrees_and_integer_labels_change_nothing(name):
    run, task = one_task(name)[1], awkward()
    *training, outputs = run(start(name), task)
    assert_close((*training, outputs[task.query.mask]), run(start(name), TASK), 2e-4)

    fewer = awkward((True, False, True))
    *training, outputs = run(start(name), fewer)
    assert np.abs(flat([training, outputs[:, ::2]])).max() < 1e4
    assert (outputs[:, 1] == np.float32(MASKED_LOGIT)).all()


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "transductive") for name in KINDS]
    + [(name, "support_plus_one") for name in ("maml", "mmaml", "protonet", "proto_maml")],
)
@pytest.mark.slow
def test_padding_changes_no_prediction_in_the_other_modes(name, mode):
    run, task = answers(name, mode), awkward()
    assert_close(run(task)[task.query.mask], run(TASK), 2e-4)


@every_regressor
@pytest.mark.slow
def test_a_regressor_is_inductive_and_takes_padding_and_pytrees(name):
    run, task = one_task(name)[1], awkward()
    task = Task(
        *(
            rows._replace(targets=padded(batch).targets, classes=None)
            for rows, batch in zip(task, TASK, strict=True)
        )
    )
    *training, outputs = run(start(name), task)
    assert_close((*training, outputs[task.query.mask]), run(start(name), TASK), 2e-4)
    changed = jax.tree.map(np.copy, TASK)
    changed.query.inputs[1:] = 3 * changed.query.inputs[1:] + 1
    assert_close(run(start(name), changed)[-1][0], outputs[task.query.mask][0], 2e-4)


@pytest.mark.parametrize("name", [*KINDS, *REGRESSORS])
@pytest.mark.slow
def test_dropout_is_on_in_training_and_off_in_prediction(name):
    learner = build(name, DROPPING)

    @jax.jit
    def run(params, rng):
        adapted = learner.adapt(params, rng, TASK.support)
        outputs = learner.predict(adapted, TASK.query.inputs[[0, 0, 0, 1]])
        return learner.loss(params, rng, TASK)[0], outputs

    (loss, outputs), (other, _) = (run(start(name), key(seed)) for seed in (0, 1))
    assert abs(loss - one_task(name)[1](start(name), TASK)[0]) > 1e-3 and abs(loss - other) > 1e-3
    assert_close(outputs[1:3], outputs[:2])


@every_learner
def test_parameters_do_not_depend_on_mode_shots_or_steps(name):
    options = {} if name in WITHOUT_INNER_LOOP else {"test_steps": 1}
    other = build(name, bn_mode="support_plus_one", **options)
    shapes = jax.eval_shape(other.init, key(), pick(TASK.support, slice(3)))
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, start(name))


@pytest.mark.parametrize("name", [name for name in LEARNERS if name not in WITHOUT_INNER_LOOP])
@pytest.mark.slow
def test_test_steps_may_be_traced(name):
    def fit(params, steps):
        learner = build(name, test_steps=steps)
        adapted = learner.adapt(params, key(), TASK.support)
        if name.startswith("tsa_"):
            assert jax.tree.structure(adapted[1].params) == jax.tree.structure(params.reference)
        else:
            assert jax.tree.structure(adapted.params) == jax.tree.structure(params)
        return learner.predict(adapted, TASK.support.inputs)

    traced = jax.jit(fit)
    assert_close(traced(start(name), 3), jax.jit(lambda params: fit(params, 3))(start(name)))
    none, some = (
        optax.softmax_cross_entropy(traced(start(name), steps), TASK.support.targets).mean()
        for steps in (0, 3)
    )
    assert some < none


@with_regressors
@pytest.mark.slow
def test_finite_on_constant_images(name):
    learner = build(name, IMAGES)

    @jax.jit
    def run(task):
        params = learner.init(key(), task.support)
        outputs = learner.predict(learner.adapt(params, key(), task.support), task.query.inputs)
        return outputs, jax.value_and_grad(learner.loss, has_aux=True)(params, key(), task)

    for value in (0.0, 1.0):
        batch = Batch(np.full((3, 4, 4, 3), value, np.float32), np.eye(3, dtype=np.float32))
        assert np.isfinite(flat(run(Task(batch, batch)))).all()


@every_learner
def test_unknown_mode_is_refused(name):
    with pytest.raises(UserError, match="bn_mode"):
        build(name, bn_mode="running")
